"""Misconduct that signed headers show by themselves: refusals that are the signer's fault, and equivocation."""

from collections import OrderedDict
from collections.abc import Iterable

from dipaco.averaging.actions import Accuse
from dipaco.averaging.log import Log
from dipaco.averaging.refusals import Refusal, RefusalKind
from dipaco.averaging.reputation import Reputation
from dipaco.averaging.rules import Rules
from dipaco.run.evidence import Evidence, RoundMessage, conflict_key, must_be_unique
from dipaco.run.messages import Bundle, Contribution, Input, contributions_in
from dipaco.run.schema import hash_of

MAX_REMEMBERED = 128
LEAST_DISTINCT_SEQUENCES = 3


def reputation_refusal(reputation: Reputation, log: Log, offered: Input) -> Refusal | None:
    """Refuse an input whose signer is banned, or that has the work of a key that the run doesn't admit."""
    barred = (reputation.work_refusal(each.signer, log.certificate_of(each)) for each in contributions_in(offered))
    reason = reputation.ban_reason(offered.signer) or next(filter(None, barred), None)
    return Refusal(RefusalKind.BAD_SIGNER, reason=reason) if reason else None


def may_coincide(rules: Rules, work: Contribution) -> bool:
    """Return whether it rests on so few sequences that two honest trainers may draw the same, and make one change."""
    return work.tokens < LEAST_DISTINCT_SEQUENCES * rules.config.model.context


def note_refusal(reputation: Reputation, log: Log, offered: Input, refusal: Refusal | None) -> None:
    """Hold a refusal against the signer if it is of a kind that honest nodes avoid. Most are nobody's fault."""
    kind = refusal.kind if refusal else None
    if kind not in (RefusalKind.COPY, RefusalKind.ZERO, RefusalKind.IMPOSSIBLE) or isinstance(offered, Bundle):
        return
    if offered.body.revision > log.rules.phase.revision:  # that may allow larger changes
        return
    if kind is RefusalKind.COPY and may_coincide(log.rules, offered.body):
        return
    if kind is not RefusalKind.COPY or not (duplicate := log.duplicate_of(offered)):
        return reputation.note_conduct(
            offered.signer, offered.id, "harms" if kind is RefusalKind.IMPOSSIBLE else "unclear"
        )
    merged_in, other = duplicate
    if other.signer == offered.signer:
        innocent = other.body.base == offered.body.base  # a reinstall takes the same steps from the same state
    else:
        innocent = merged_in > offered.body.base_round  # so that one may be the copy
    if not innocent:
        reputation.note_conduct(offered.signer, offered.id, "harms")


class EquivocationDetector:
    """Finds a key that has signed two commits on one parent, or two contributions with one sequence number."""

    def __init__(self, reputation: Reputation) -> None:
        self._reputation = reputation
        self._seen: OrderedDict[object, RoundMessage] = OrderedDict()

    def see_fork(self, ours: Log, theirs: Log) -> list[Accuse]:
        """Check the commits at which two logs part, and the contributions that they merge directly."""
        fork, messages = ours.fork_round(theirs), list[RoundMessage]()
        for entry in (*ours.entries[fork : fork + 1], *theirs.entries[fork : fork + 1]):
            messages += [entry, *(each for each in entry.inputs if not isinstance(each, Bundle))]
        return self.see(messages)

    def see(self, messages: Iterable[RoundMessage]) -> list[Accuse]:
        """Check messages against those seen before.

        A reinstalled node can't know what it signed before, so messages of two incarnations prove nothing.
        """
        accusations = []
        for message in filter(must_be_unique, messages):
            first = self._seen.setdefault(conflict_key(message), message)
            if len(self._seen) > MAX_REMEMBERED:
                self._seen.popitem(last=False)
            if first == message or message.signer in self._reputation.convicted:
                continue
            if first.body.incarnation == message.body.incarnation:
                accusations.append(Accuse(Evidence.of_two(first, message)))
            else:
                self._reputation.note_conduct(message.signer, hash_of(first.id, message.id), "unclear")
        return accusations
