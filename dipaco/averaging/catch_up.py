"""Rules 5 and 7: hear of a better head, then get its log and whatever rebuilds its state."""

import math
from collections import deque
from typing import Literal

from dipaco.averaging.actions import FetchBlobs, FetchLog
from dipaco.averaging.group import Group, preference
from dipaco.averaging.log import Log, beats, is_early, merit
from dipaco.averaging.rules import STALE_AFTER_COMMITS, Rules
from dipaco.run.messages import Head

MAX_CLAIMS = 1024
MAX_VOID_COMMITS = 256


class CatchUp:
    """Pursues one log at a time. A claim proves nothing, so one that fails costs its maker a pause and no more."""

    def __init__(self, rules: Rules, me: str) -> None:
        self._rules = rules
        self._me = me
        self._claims: dict[str, Head] = {}
        self._paused_until: dict[str | None, float] = {}
        self._void: deque[str] = deque(maxlen=MAX_VOID_COMMITS)
        self._stage: Literal["idle", "fetching log", "has log", "fetching blobs", "has blobs"] = "idle"
        self._second_try = False
        self._best: Head | None = None
        self.failing = False
        self.source: str | None = None
        self.target: Log | None = None

    @property
    def busy(self) -> bool:
        return self._stage != "idle"

    @property
    def fetched_target(self) -> Log | None:
        return self.target if self._stage == "has blobs" else None

    @property
    def wake_at(self) -> float:
        return min(self._paused_until.values(), default=math.inf)

    def hear(self, peer: str, head: Head) -> None:
        known = self._claims.get(peer)
        if beats(head, known) if known else len(self._claims) < MAX_CLAIMS:
            self._claims[peer] = head
        self._best = max(self._best or head, head, key=merit)

    def behind(self, log: Log) -> bool:
        return any(beats(head, log.head) for head in self._claims.values())

    def far_behind(self, log: Log) -> bool:
        """Work done on this log would be stale on one that we have heard of, even if its holder has gone since."""
        best = self._best
        return best is not None and beats(best, log.head) and best.round > log.round + STALE_AFTER_COMMITS

    def poll(self, now: float, log: Log, has_state: bool, group: Group) -> list[FetchLog | FetchBlobs]:
        if self._stage not in ("idle", "has log") or (has_state and not self._claims and not self.target):
            return []
        if self.target is None:
            self._paused_until = {peer: until for peer, until in self._paused_until.items() if until > now}
            self._claims = {peer: head for peer, head in self._claims.items() if beats(head, log.head)}
            if better := self._claims.keys() - self._paused_until.keys():
                self.source = max(better, key=lambda peer: (merit(self._claims[peer]), preference(self._me, peer)))
                self._stage = "fetching log"
                del self._claims[self.source]
                return [FetchLog(self.source, log)]
            if has_state or None in self._paused_until:
                return []
            self.source, self.target = None, log  # nobody is ahead, but we lack the state of our own head
        fork = log.fork_round(self.target)
        recent = fork >= max(log.older_snapshot_round, self.target.older_snapshot_round)
        # Each way can fail alone: holders drop old updates, and a lost snapshot may be rebuilt only from our older one.
        replay = recent and not self._second_try if has_state else self._second_try and self.target is log
        blobs = self.target.updates_after(fork) if replay else self.target.head_blobs()
        self._stage = "fetching blobs"
        return [FetchBlobs(tuple(blobs), group.sources(self._me, self.source))]

    def got_log(self, now: float, theirs: Log, ours: Log) -> str | None:
        """Returns why some of it must wait, if it must."""
        self._stage = "idle"
        reason = None
        for entry in theirs.entries[ours.fork_round(theirs) :]:
            if entry.id in self._void:
                reason = "has failed its checks before"
            elif is_early(entry, now):
                reason = "is dated in the future, so it waits; its clock or ours is wrong"
            if reason:
                reason = f"round {entry.body.round} {reason}"
                theirs = theirs.prefix(entry.body.round - 1)
                break
        if beats(theirs.head, ours.head):
            self.target, self._stage = theirs, "has log"
        elif theirs.head != ours.head or reason:
            self._pause(now)
        return reason

    def got_blobs(self) -> None:
        self._stage = "has blobs"

    def finish(self) -> None:
        self.target, self._stage, self._second_try = None, "idle", False
        self.failing &= self.source is None  # restoring our own head is no sign that others can be reached

    @property
    def exhausted(self) -> bool:
        """Both ways to the state have just failed."""
        return self.failing and not self._second_try and not self.busy

    def fail(self, now: float, void_commit: str | None = None) -> None:
        self._second_try = self.target is not None and not self._second_try
        self.failing = True
        self.target, self._stage = None, "idle"
        self._pause(now)
        if void_commit:
            self._void.append(void_commit)

    def _pause(self, now: float) -> None:
        self._paused_until[self.source] = now + self._rules.retry_seconds
