"""Catching up: hears of a head that may be better, then gets its log and whatever rebuilds its state."""

import math
from collections import deque
from typing import Literal

from dipaco.averaging.actions import Audit, FetchBlobs, FetchLog
from dipaco.averaging.fork_choice import backed_round, others_than, wins
from dipaco.averaging.group import Group, preference
from dipaco.averaging.log import Log, head_order, is_early, outranks
from dipaco.averaging.reputation import Reputation
from dipaco.averaging.rules import KEPT_FOR_JOINERS_COMMITS, SNAPSHOT_EVERY_COMMITS, STALE_AFTER_COMMITS, Rules
from dipaco.run.messages import Entry, Head

MAX_CLAIMS = 1024
MAX_DECLINED = 64
MAX_TRIMMED_COMMITS = 32  # each trim costs a pass over the log, so beyond that the whole branch is declined
VOID_WITHIN_COMMITS = 8  # deeper, a holder has no state to go back to
Stage = Literal["idle", "fetching log", "has log", "fetching blobs", "has blobs", "auditing", "ready"]


def first_void(log: Log, reputation: Reputation) -> Entry | None:
    """Return the first of the log's recent commits that is known not to recompute."""
    recent = log.entries.last(VOID_WITHIN_COMMITS) if reputation.void else ()
    return next((entry for entry in recent if reputation.void.get(entry.signer) == entry.id), None)


class CatchUp:
    """Pursues one other holder's log at a time.

    A head that a peer claims proves nothing, so a claim that fails costs that peer a pause and no more.
    """

    def __init__(self, rules: Rules, me: str, reputation: Reputation) -> None:
        self._reputation = reputation
        self._rules = rules
        self._me = me
        self._claims: dict[str, Head] = {}
        self._heads: dict[str, Head] = {}  # of the holders in sight
        self._rivals: dict[str, float] = {}  # those with less work on another branch, and when to look at it
        self._overruled: dict[str, float] = {}  # those whose claim of more work has lost, and until when
        self._joined_at: int | None = None  # the round of our first state, if we took that on trust
        self._is_closing_a_gap = False  # it has just had a snapshot or some of many updates, so holders keep the rest
        self._paused_until: dict[str | None, float] = {}
        self._declined: deque[str] = deque(maxlen=MAX_DECLINED)  # heads
        self._stage: Stage = "idle"
        self._second_try = False
        self._best: Head | None = None
        self._best_from = ""
        self._pursued: Head | None = None
        self.is_cautious = False  # we want a second holder's word; after a stall, agreement matters more
        self.settled = False  # our log has been the run's end for long
        self.may_object = False  # we may decline commits; this also ends after a stall
        self.declined_at = -math.inf
        self.training = False
        self.failing = False
        self.source: str | None = None
        self.target: Log | None = None

    @property
    def busy(self) -> bool:
        return self._stage != "idle"

    @property
    def fetched_target(self) -> Log | None:
        return self.target if self._stage == "ready" else None

    @property
    def wake_at(self) -> float:
        """When the next pause ends."""
        return min(self._paused_until.values(), default=math.inf)

    def see_group(self, group: Group) -> None:
        self._heads = {
            peer: head for peer, head in self._heads.items() if peer in group.holders or peer in group.others
        }

    def prefers(self, theirs: Log, ours: Log) -> bool:
        """Return whether their log wins fork choice against ours."""
        return wins(theirs, ours, self._heads | {self._me: ours.head})

    def hear(self, peer: str, head: Head, ours: Log) -> None:
        """Note a peer's head, and queue it to be fetched if it outranks ours."""
        if peer in self._heads or len(self._heads) < MAX_CLAIMS:
            self._heads[peer] = head
        if (
            not outranks(head, ours.head)
            or peer in self._overruled
            or (self.may_object and head.commit in self._declined)
        ):
            return
        known = self._claims.get(peer)
        if outranks(head, known) if known else len(self._claims) < MAX_CLAIMS:
            self._claims[peer] = head
        if self._best is None or outranks(head, self._best):
            self._best, self._best_from = head, peer

    def behind(self, log: Log) -> bool:
        """Return whether a better head is waiting to be fetched."""
        return any(outranks(head, log.head) for head in self._claims.values())

    def far_behind(self, log: Log) -> bool:
        """Return whether work on this log would be stale on one that we have heard of, even from a peer now gone."""
        best = self._best
        return best is not None and outranks(best, log.head) and best.round > log.round + STALE_AFTER_COMMITS

    def poll(self, now: float, log: Log, has_state: bool, group: Group) -> list[FetchLog | FetchBlobs | Audit]:
        """Return the next job: fetch the best claimed log, then the blobs of its state, then audit it."""
        if self._overruled:
            self._overruled = {peer: until for peer, until in self._overruled.items() if until > now}
        if self._stage == "has blobs" and self.target:
            self._stage = "auditing"
            return [Audit(self.target, log.fork_round(self.target))]
        if self._stage not in ("idle", "has log"):
            return []
        if has_state and not self._claims and not self.target:
            return self._look_at_a_rival(now, log)
        if self.target is None:
            self._paused_until = {peer: until for peer, until in self._paused_until.items() if until > now}
            self._claims = {peer: head for peer, head in self._claims.items() if outranks(head, log.head)}
            if better := self._claims.keys() - self._paused_until.keys():
                self.source = max(better, key=lambda peer: (head_order(self._claims[peer]), preference(self._me, peer)))
                self._stage = "fetching log"
                self._pursued = self._claims.pop(self.source)
                return [FetchLog(self.source, log)]
            if has_state or None in self._paused_until:
                return []
            self.source, self.target = None, log  # nobody is ahead, but we lack the state of our own head
        fork = log.fork_round(self.target)
        recent = fork >= max(log.older_snapshot_round, self.target.older_snapshot_round)
        # Each way can fail alone: holders drop old updates, and a lost snapshot may be rebuilt only from our older one.
        replay = recent and not self._second_try if has_state else self._second_try and self.target is log
        in_steps = self._is_closing_a_gap and has_state and not self._second_try and fork == log.round
        if in_steps and not replay and self.target.round <= fork + KEPT_FOR_JOINERS_COMMITS:
            self.target, replay = self.target.prefix(fork + SNAPSHOT_EVERY_COMMITS), True
        self._is_closing_a_gap = not replay or self.target.round > fork + 1
        if not replay and not log.round and self.target.snapshot_round:
            self._joined_at = self.target.round
        blobs = self.target.updates_after(fork) if replay else self.target.head_blobs()
        self._stage = "fetching blobs"
        return [FetchBlobs(tuple(blobs), group.sources(self._me, self.source))]

    def got_log(self, now: float, theirs: Log, ours: Log) -> str | None:
        """Consider a fetched log. Return why we don't follow all of it, if we don't."""
        if self._pursued and outranks(self._pursued, theirs.head):
            self._disbelieve_source()
        return self._consider(now, theirs, ours)

    def got_blobs(self) -> None:
        self._stage = "has blobs" if self.may_object and self._rules.screening else "ready"

    def got_audit(self, now: float, ours: Log) -> str | None:
        """Consider the target again after its audit. Return why we don't follow all of it, if we don't."""
        assert self.target
        if self._obstacle(now, self.target, ours) is None:
            self._stage = "ready"
            return None
        target, self.target = self.target, None
        return self._consider(now, target, ours)

    def finish(self) -> None:
        self.target, self._stage, self._second_try = None, "idle", False
        self.failing &= self.source is None  # restoring our own head is no sign that others can be reached

    @property
    def exhausted(self) -> bool:
        """Whether both ways to the state, by replay and by snapshot, have just failed."""
        return self.failing and not self._second_try and not self.busy

    def fail(self, now: float) -> None:
        """Give up the target and pause its source. The next try takes the other way to the state."""
        self._second_try = self.target is not None and not self._second_try
        self.failing = True
        self.target, self._stage = None, "idle"
        self._pause(now)

    def _look_at_a_rival(self, now: float, log: Log) -> list[FetchLog | FetchBlobs | Audit]:
        """Fetch the log of a holder that stays on a branch with less work. It may have a reason to disbelieve ours."""
        length, usual = self._rules.round_seconds, {log.head.commit, log.commit_at(max(0, log.round - 1))}
        lesser = (peer for peer, head in self._heads.items() if head.commit not in usual and not log.has(head))
        self._rivals = {
            peer: self._rivals.get(peer, now + length) for peer in lesser if not outranks(self._heads[peer], log.head)
        }
        due = [peer for peer, at in self._rivals.items() if at <= now]
        if not due or not self._rules.screening:
            return []
        self.source, self._pursued, self._stage = min(due, key=self._rivals.__getitem__), None, "fetching log"
        self._rivals = {peer: now + length * (1 + (peer == self.source)) for peer in self._rivals}
        return [FetchLog(self.source, log)]

    def _consider(self, now: float, theirs: Log, ours: Log) -> str | None:
        """Trim their log to what we can follow, and make that the target if it wins. Return why it was trimmed."""
        self._stage, reason, head = "idle", None, theirs.head
        shared, round = ours.fork_round(theirs), theirs.round
        while obstacle := self._obstacle(now, theirs, ours):
            entry, reason = obstacle[0], f"round {obstacle[0].body.round} {obstacle[1]}"
            deep = theirs.round < round - MAX_TRIMMED_COMMITS and entry.body.round > shared
            theirs = theirs.prefix(shared if deep else entry.body.round - 1)
            if not is_early(entry, now) and not self._rules.is_ahead(entry.body):
                if head.commit not in self._declined:  # or each new look at a rival would put off giving way
                    self._declined.append(head.commit)
                    self.declined_at = now if self.may_object else self.declined_at
                self._disbelieve_source()
        if (backed := self._backed_round(theirs, ours)) < theirs.round:
            theirs, reason = theirs.prefix(backed), f"round {backed + 1} is on no other holder, so it waits for one"
            self._overrule_source(now + self._rules.turn_seconds)
        if self.prefers(theirs, ours):
            self.target, self._stage = theirs, "has log"
        elif outranks(theirs.head, ours.head):
            reason = f"round {shared + 1} starts a branch with more tokens than its keys had time for, so ours stays"
            self._overrule_source(now + self._rules.round_seconds)
        elif theirs.head != ours.head or reason:
            self._pause(now)
        return reason

    def _backed_round(self, theirs: Log, ours: Log) -> int:
        """Return how far we follow their log, given how far other holders have it.

        Nothing shows that a snapshot is what its log makes, or that a commit is as old as its date. So a newcomer wants
        a second holder's word for the first, and a finished run for the second.
        """
        fork, others = ours.fork_round(theirs), others_than(self.source, theirs, self._heads)
        backed, is_initial_peer = max(fork, backed_round(theirs, others)), self.source in self._reputation.initial_ids
        if self.settled and fork == ours.round and not is_initial_peer:
            return backed
        is_new = not ours.round or (self._joined_at is not None and fork < self._joined_at + 2 * SNAPSHOT_EVERY_COMMITS)
        can_replay = ours.round and fork == ours.round >= theirs.older_snapshot_round
        is_in_doubt = (
            self.is_cautious and self._rules.screening and is_new and not can_replay and len(others) > is_initial_peer
        )
        return backed if is_in_doubt and backed < theirs.snapshot_round else theirs.round

    def _obstacle(self, now: float, theirs: Log, ours: Log) -> tuple[Entry, str] | None:
        """Return a commit of theirs that we can't follow, and why."""
        fork = ours.fork_round(theirs)
        if early := next((entry for entry in theirs.entries[fork:] if is_early(entry, now)), None):
            return early, "is dated in the future, so it waits; its clock or ours is wrong"
        if ahead := next((entry for entry in theirs.entries[fork:] if self._rules.is_ahead(entry.body)), None):
            return ahead, "is of a later phase of the run, so it waits until this node has moved on"
        if void := first_void(theirs, self._reputation):
            return void, "doesn't recompute, so it is void"
        if objection := self.may_object and self._reputation.first_objection(theirs, fork, self.training):
            return objection[0], f"{objection[1]}, so we don't follow it"
        return None

    def _overrule_source(self, until: float) -> None:
        """Ignore the source's claims until then."""
        if self.source:
            self._overruled[self.source] = until
            self._claims.pop(self.source, None)
        self._disbelieve_source()

    def _disbelieve_source(self) -> None:
        """Stop counting the source's head as the best that we have heard of."""
        if self._best_from == self.source:
            self._best = None

    def _pause(self, now: float) -> None:
        self._paused_until[self.source] = now + self._rules.retry_seconds
