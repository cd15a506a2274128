"""Rule 1: when a trainer contributes to a module, to whom, and what became of it.

Invariants:
- At most one contribution is outstanding. Whether it is, is read from the log, so a switch of branch revives it.
- Sequence numbers rise, and are never below the clock's milliseconds, so none is reused even if the disk is lost.
"""

from dataclasses import dataclass

from dipaco.averaging.actions import Offer, Say
from dipaco.averaging.holder import Holder
from dipaco.averaging.log import Log
from dipaco.run.keys import Key
from dipaco.run.messages import Contribution
from dipaco.run.signed import Signed, sign
from dipaco.run.store import Blob

TOLERATED_LEAD = 0.05  # of a round


@dataclass(frozen=True)
class Work:
    path: int
    steps: int
    loss: float
    payload: Blob


class Contributor:
    def __init__(self, key: Key, holder: Holder, lane: int = 0) -> None:
        self._key = key
        self._holder = holder
        self._rules = holder.log.rules
        self._lane = lane
        self._last: Signed[Contribution] | None = None
        self._reported: bool | None = None  # whether we last told of it as merged
        self._sent_at = self._started_at = 0.0
        self._offer_again_at: dict[str, float] = {}
        self._offered_on = ""
        self._steps_while_waiting = 0
        self.dropped = 0  # how many were refused for good

    @property
    def outstanding(self) -> Signed[Contribution] | None:
        return self._last if self._last and not self._holder.log.refusal(self._last) else None

    def start(self, now: float) -> None:
        """Training of this module begins, or begins again."""
        self._started_at = now

    def due(self, now: float, steps: int) -> bool:
        """Ask before every step, with the steps taken since the last contribution."""
        if self.outstanding:
            self._steps_while_waiting = steps
        if not steps or self.outstanding:
            return False
        # A trainer that ran ahead takes a longer round, and so falls into step with the others. Otherwise its lead
        # grows, until every merge reaches it a whole round late.
        full_round = self._rules.config.training.inner_steps
        lead = max(0, self._steps_while_waiting - int(full_round * TOLERATED_LEAD))
        length = self._rules.round_seconds
        since = max(self._started_at, self._sent_at)
        deadline = min(max(self._holder.opened_at, since) + length, since + 2 * length)
        return steps >= full_round + lead or now >= deadline

    def sign(self, now: float, base: Log, work: Work) -> Signed[Contribution]:
        """The caller saves the result, then calls `send`."""
        config = self._rules.config
        merged = self._holder.log.sequences.get((self._key.id, self._lane), 0)
        contribution = Contribution(
            run=self._rules.run,
            module=self._rules.module,
            lane=self._lane,
            sequence=max(merged + 1, self._last.body.sequence + 1 if self._last else 0, int(now * 1000)),
            base=base.head.commit,
            base_round=base.round,
            path=work.path,
            steps=work.steps,
            tokens=min(work.steps * config.step_tokens, config.token_cap),
            loss=work.loss,
            payload=work.payload,
        )
        return sign(self._key, contribution)

    def send(self, now: float, contribution: Signed[Contribution]) -> None:
        self._last, self._sent_at, self._offer_again_at = contribution, now, {}
        self._steps_while_waiting = 0
        self._reported = self._holder.log.has_merged(contribution) or None

    def abandon(self) -> None:
        """The outstanding contribution's payload is lost, so nobody can merge it."""
        self._last = None
        self.dropped += 1

    def offer_failed(self, now: float, peer: str) -> None:
        self._offer_again_at[peer] = now + self._rules.retry_seconds

    def poll(self, now: float) -> list[Offer | Say]:
        contribution, holder, rules = self.outstanding, self._holder, self._rules
        if contribution is None:
            return self._report()
        self._reported = None
        holder.offer(contribution)  # so that it is merged even if nobody else can be reached
        if self._offered_on != holder.log.head.commit:
            self._offered_on, self._offer_again_at = holder.log.head.commit, {}
        missed_turns = max(0, int((now - self._sent_at - rules.round_seconds) // rules.turn_seconds))
        closers = holder.group.ranked(rules.module, holder.log.round + 1)[: 2 + missed_turns]
        peers = [peer for peer in closers if peer != self._key.id and now >= self._offer_again_at.get(peer, 0)]
        self._offer_again_at.update(dict.fromkeys(peers, now + rules.turn_seconds))
        return [Offer(peer, contribution) for peer in peers]

    def _report(self) -> list[Offer | Say]:
        log = self._holder.log
        if self._last is None or self._reported == log.has_merged(self._last):
            return []
        self._reported, body = log.has_merged(self._last), self._last.body
        if self._reported:
            return [Say(f"{body.module}: round {log.round} has our {body.tokens:,} tokens (loss {body.loss:.3f})")]
        self.dropped += 1
        return [Say(f"{body.module}: our {body.tokens:,} tokens were dropped, as {log.refusal(self._last)}")]
