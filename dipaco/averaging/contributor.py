"""A trainer's side of a round: when it contributes to a module, what it signs, and what became of it.

A round is only ever shortened, as a longer one would miss the proposer's deadline.

Invariants:
- At most one contribution is outstanding. Whether it is, is read from the log, so a switch of branch revives it.
  One that was signed meanwhile, as its trainer left, is sent after it.
- Sequence numbers rise, and are never below the clock's milliseconds, so none is reused even if the disk is lost.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from dipaco.averaging.actions import Notify, Offer
from dipaco.averaging.group import Offering
from dipaco.averaging.holder import Holder
from dipaco.averaging.log import Log
from dipaco.averaging.misconduct import may_coincide
from dipaco.averaging.refusals import RefusalKind
from dipaco.averaging.rules import STALE_AFTER_COMMITS
from dipaco.averaging.tokens import counted_tokens
from dipaco.averaging.weighing import ESTABLISHED_AFTER, kept_share
from dipaco.run.events import Topic
from dipaco.run.keys import Key, short
from dipaco.run.messages import Contribution, Entry, author_of, incarnation_at
from dipaco.run.signed import Signed, sign
from dipaco.run.store import Blob

TOLERATED_LEAD = 0.05  # of a round
SLOW_BEYOND = 1.1  # times the module's pace
SEQUENCE_SPREAD = 1000


def first_shares(slots: int) -> list[float]:
    """Return how much of a full round each slot's first round on a path is. This staggers the slots' uploads."""
    return [(slot + 1) / slots for slot in range(slots)]


def nudges(unsent_steps: Sequence[int], sent: int) -> dict[int, float]:
    """Return shorter rounds for the slots that sent only just before slot `sent`, so that uploads stay staggered.

    They move away by no more than a lead that is tolerated, so they stay in step with their other trainers.
    """
    least_gap = unsent_steps[sent] / (2 * len(unsent_steps))
    return {slot: 1 - TOLERATED_LEAD for slot, steps in enumerate(unsent_steps) if steps < least_gap}


@dataclass(frozen=True)
class PseudoGradient:
    """One slot's encoded and stored work, ready to be signed."""

    path: int
    steps: int
    loss: float | None
    payload: Blob
    norm: float
    held_out_loss: float | None = None
    base_loss: float | None = None
    worsening: bool = False


class Contributor:
    """Times, signs and offers one trainer's contributions to one module."""

    def __init__(self, key: Key, holder: Holder, lane: int = 0, certificate: str | None = None) -> None:
        self._certificate = certificate
        self._incarnation = incarnation_at(holder.opened_at)
        self._sequence = 0  # the highest that we have signed
        self._key = key
        self._holder = holder
        self._rules = holder.log.rules
        self._lane = lane
        self.last: Signed[Contribution] | None = None
        self.queued: deque[Signed[Contribution]] = deque()
        self._reported: bool | None = None  # whether we last told of it as merged
        self._sent_at = self._started_at = 0.0
        self._sent_in_round = 0
        self.offering = Offering(key.id, self._rules)
        self._steps_while_waiting = 0
        self._share = 1.0  # of a full round, for the next contribution
        self.dropped = 0  # how many were refused for good

    @property
    def outstanding(self) -> Signed[Contribution] | None:
        """Our contribution that the next commit could still merge, if there is one."""
        return self.last if self.last and not self._holder.log.refusal(self.last) else None

    def start(self, now: float) -> None:
        """Note that training of this module begins, or begins again."""
        self._started_at, self._share = now, 1.0

    def shorten(self, share: float) -> None:
        """Make the next contribution due after this share of a full round, in steps or in time."""
        self._share = min(self._share, share)

    def end_round(self) -> None:
        """Note that the work for a contribution has been taken, so what follows is a full round again."""
        self._share = 1.0

    def due(self, now: float, steps: int) -> bool:
        """Return whether to contribute now. Ask before every step, with the steps since the last contribution."""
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
        opened, pace = max(self._holder.opened_at, since), self._holder.pace
        deadline = min(opened + self._share * length, since + 2 * length)
        # A slow trainer sends early, or the others would wait for it: before the step that would end too late.
        paced = steps >= pace.least_steps and now + (now - since) / steps >= opened + pace.seconds
        is_slow = (now - since) / steps * full_round > SLOW_BEYOND * pace.seconds
        return steps >= self._share * full_round + lead or now >= deadline or (is_slow and paced)

    def sign(self, now: float, base: Log, work: PseudoGradient) -> Signed[Contribution]:
        """Sign work that was trained from the head of `base`. The caller saves the result, then calls `enqueue`."""
        config = self._rules.config
        log = self._holder.log
        filed, self._sequence = log.certificates.get(self._key.id), self._next_sequence(now, work)
        certificate_is_filed = (
            filed and filed.text == self._certificate and log.round > filed.round + STALE_AFTER_COMMITS
        )
        contribution = Contribution(
            run=self._rules.run,
            module=self._rules.module,
            lane=self._lane,
            sequence=self._sequence,
            incarnation=self._incarnation,
            base=base.head.commit,
            base_round=base.round,
            revision=self._rules.phase.revision,
            path=work.path,
            steps=work.steps,
            tokens=min(work.steps * config.step_tokens, config.token_cap),
            loss=work.loss,
            worsening=work.worsening,
            held_out_loss=work.held_out_loss,
            base_loss=work.base_loss,
            payload=work.payload,
            norm=work.norm,
            certificate=None if certificate_is_filed else self._certificate,
        )
        return sign(self._key, contribution)

    def enqueue(self, now: float, contribution: Signed[Contribution]) -> None:
        """Make it the outstanding contribution, or queue it behind the one that is."""
        self._sequence = max(self._sequence, contribution.body.sequence)
        if self.outstanding:
            return self.queued.append(contribution)
        self.last, self._sent_at, self._sent_in_round = contribution, now, self._holder.log.round
        self._steps_while_waiting = 0
        self._reported = self._holder.log.has_merged(contribution) or None

    def abandon(self) -> Notify:
        """Drop the outstanding contribution: its payload is lost, so nobody can merge it."""
        assert self.last
        notice, self.last = self._drop(self.last, "its file is damaged or gone. Check the disk"), None
        return notice

    def poll(self, now: float) -> list[Offer | Notify]:
        """Return the offers that are due, or the news of what became of the last contribution."""
        contribution, holder = self.outstanding, self._holder
        if contribution is None:
            report = self._report()
            if self.queued:
                self.enqueue(now, self.queued.popleft())
                report += self.poll(now)
            return report
        if self._rules.is_over(now):
            self.last = None
            return [
                Notify(f"our {contribution.body.tokens:,} tokens came after the organiser's end", lost=contribution)
            ]
        self._reported = None
        holder.offer(contribution, self._key.id)  # so that it is merged even if nobody else can be reached
        return [*self.offering.poll(now, contribution, holder.group, holder.log)]

    def _next_sequence(self, now: float, work: PseudoGradient) -> int:
        merged = self._holder.log.sequences.get((self._key.id, self._lane), 0)
        used, now_ms = max(merged, self._sequence), int(now * 1000)
        if now_ms > used or self._lane:
            return max(now_ms, used + 1)
        # A clock was wrong, so the numbers after `used` may have been signed before a disk was lost.
        return used + 1 + int(work.payload.id, 16) % SEQUENCE_SPREAD

    def _report(self) -> list[Offer | Notify]:
        """Tell the user, once, that the last contribution was merged or dropped."""
        log = self._holder.log
        if self.last is None or self._reported == log.has_merged(self.last):
            return []
        self._reported, body = log.has_merged(self.last), self.last.body
        if not self._reported:
            refusal, duplicate = log.refusal(self.last), log.duplicate_of(self.last)
            assert refusal, "or it would be outstanding"
            if refusal.kind is RefusalKind.COMPLETE:
                return [Notify(f"our last {body.tokens:,} tokens weren't needed, as {refusal}", lost=self.last)]
            if refusal.kind is RefusalKind.COPY and duplicate and duplicate[1].signer == self._key.id:
                return [self._drop(self.last, "this key has sent the same change before")]
            if refusal.kind is RefusalKind.COPY and may_coincide(self._rules, body):
                return [self._drop(self.last, "another trainer drew the same text, and made the same change")]
            if refusal.kind is RefusalKind.COPY and duplicate:
                self._holder.reputation.note_conduct(duplicate[1].signer, f"copy {duplicate[1].id}", "harms")
                return [self._drop(self.last, f"{short(duplicate[1].signer)} passed the same change off as its own")]
            return [self._drop(self.last, f"{refusal}. If this recurs, check this machine's connection")]
        recent = reversed(log.entries[body.base_round :])
        entry = next((entry for entry in recent if self.last in entry.contributions), None)
        round = entry.body.round if entry else log.round
        remarks = [f"they came too late for round {round - 1}"] * (round > self._sent_in_round + 1)
        remarks += self._bounds_on(self.last, entry) if entry else []
        text = f"round {round} has our {body.tokens:,} tokens"
        text += "" if body.loss is None else f" (loss {body.loss:.3f})"
        counted = counted_tokens(self._rules, entry.body.usual, body) if entry else None
        return [Notify(text, Topic.MERGED, merged=self.last, counted=counted, remarks=tuple(remarks))]

    def _bounds_on(self, contribution: Signed[Contribution], entry: Entry) -> list[str]:
        """Return remarks on whatever limited a merged contribution's credit or weight."""
        counted = counted_tokens(self._rules, entry.body.usual, contribution.body)
        before = self._holder.log.merges_of(author_of(contribution)) - 1
        kept = kept_share(self._rules, entry.body.usual, contribution, established=before >= ESTABLISHED_AFTER)
        few = [f"{counted:,} count, as the change is small for so many"] * (counted < contribution.body.tokens)
        ours = (weight for each, weight in zip(entry.inputs, entry.body.weights, strict=True) if each == contribution)
        left_out = next(ours, 1) * contribution.body.tokens <= 1 < len(entry.inputs)
        few += ["they weigh little, as the corpus is too small for so many trainers"] * (left_out and kept == 1)
        return few + ["the change is unusually large, so it was scaled down"] * (kept < 1)

    def _drop(self, contribution: Signed[Contribution], reason: str) -> Notify:
        self.dropped += 1
        return Notify(
            f"our {contribution.body.tokens:,} tokens were dropped, as {reason}", Topic.WORK_DROPPED, contribution
        )
