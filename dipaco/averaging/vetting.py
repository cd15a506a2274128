"""What the headers of an offer say about its signer, before any payload is fetched."""

from dipaco.averaging.log import Log
from dipaco.averaging.trust import Trust
from dipaco.averaging.validity import COPY, IMPOSSIBLE, ZERO
from dipaco.run.bundle import Bundle, Input


def distrust(trust: Trust, log: Log, offered: Input) -> str | None:
    """Why we take nothing from those behind it. A partial merge has no card; the node checks that of its sender."""
    if isinstance(offered, Bundle):
        barred = (trust.bar_on_work(each.signer, log.card_of(each)) for each in offered.contributions)
        return trust.reason_to_shun(offered.signer) or next(filter(None, barred), None)
    return trust.reason_to_shun(offered.signer) or trust.bar_on_work(offered.signer, log.card_of(offered))


def note_refusal(trust: Trust, log: Log, offered: Input, reason: str | None) -> None:
    """Most refusals are nobody's fault."""
    if reason not in (COPY, ZERO, IMPOSSIBLE) or isinstance(offered, Bundle):
        return
    if offered.body.revision > log.rules.phase.revision:  # that may allow larger changes
        return
    if reason != COPY or not (twin := log.twin_of(offered)):
        return trust.note_conduct(offered.signer, offered.id, "harms" if reason == IMPOSSIBLE else "unclear")
    merged_in, other = twin
    if other.signer == offered.signer:
        innocent = other.body.base == offered.body.base  # a reinstall takes the same steps from the same state
    else:
        innocent = merged_in > offered.body.base_round  # so that one may be the copy
    if not innocent:
        trust.note_conduct(offered.signer, offered.id, "harms")
