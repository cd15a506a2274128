"""One peer's part in one module's rounds: rules 2 to 5 and 7.

Tell it what happened, then `poll` it for what to do. `poll` decides from the present state alone, so a lost,
repeated or late message only delays things.

Invariants:
- `log` moves only to a log that beats it, and only once the driver has checked and saved it. The one exception is
  a head whose state nobody has had for `patience_seconds`.
- At most one `Merge` or `Adopt` is under way.
- A commit is saved before it is announced.
- Nothing that another peer says can put off a close by more than two round lengths and this holder's turn.
"""

import math

from dipaco.averaging.actions import (
    Action,
    Adopt,
    Announce,
    FetchBlobs,
    FetchLog,
    FetchPayload,
    Job,
    Merge,
    Merged,
    Say,
)
from dipaco.averaging.catch_up import CatchUp
from dipaco.averaging.group import Group
from dipaco.averaging.log import Log, beats
from dipaco.averaging.pool import Pool
from dipaco.averaging.rules import SNAPSHOT_EVERY_COMMITS
from dipaco.run.keys import Key, short
from dipaco.run.messages import Commit, Contribution, Head, open_commit
from dipaco.run.signed import Signed, sign
from dipaco.run.store import Blob


class Holder:
    def __init__(self, key: Key, log: Log, has_state: bool, now: float, lock_step: bool = False) -> None:
        self.log = log
        self.has_state = has_state
        self.group = Group(frozenset([key.id]), frozenset())
        self.opened_at = now  # when this holder took up its head
        self._key = key
        self._rules = log.rules
        self._lock_step = lock_step
        self._pool = Pool()
        self._catch_up = CatchUp(log.rules, key.id)
        self._job: Merge | Adopt | None = None
        self._outbox: list[Action] = []
        self._stranded_since = math.inf
        self._steps_back = 0

    @property
    def current(self) -> bool:
        """It has a state, and knows of no better one."""
        return self.has_state and not self._catch_up.busy and not self._catch_up.behind(self.log)

    def usable(self, now: float) -> bool:
        """Its state is fit to train from: not far behind another, or the best that could be had in a long wait."""
        return self.has_state and (not self._catch_up.far_behind(self.log) or self._out_of_patience(now))

    def cut_off(self, now: float) -> bool:
        """It tried for a usable state and failed, and is still waiting for one."""
        return self._catch_up.failing and not self.usable(now)

    def see_group(self, group: Group) -> None:
        self.group = Group(group.holders | {self._key.id}, group.trainers)

    def hear(self, peer: str, head: Head) -> None:
        self._catch_up.hear(peer, head)

    def offer(self, contribution: Signed[Contribution]) -> str | None:
        """Returns why not, if it is refused."""
        return self.log.refusal(contribution) or self._pool.add(contribution)

    def lose_state(self) -> None:
        """Something on disk is damaged, so the state must be fetched again."""
        self.has_state = False

    def poll(self, now: float) -> list[Action]:
        me = self._key.id
        stranded = not self.has_state or self._catch_up.far_behind(self.log)
        self._stranded_since = min(self._stranded_since, now) if stranded else math.inf
        actions: list[Action] = [
            *(FetchPayload(each, self.group.sources(me, each.signer)) for each in self._pool.start_fetches()),
            *self._next_job(now),
            *self._catch_up.poll(now, self.log, self.has_state, self.group),
        ]
        actions, self._outbox = self._outbox + actions, []
        return actions

    def done(self, now: float, job: Job, result: object = None) -> None:
        match job, result:
            case FetchPayload(contribution), _:
                self._pool.arrived(now, contribution)
            case FetchLog(peer), Log() as theirs:
                if reason := self._catch_up.got_log(now, theirs, self.log):
                    self._say(f"in the log of {short(peer)}, {reason}")
            case FetchBlobs(), _:
                self._catch_up.got_blobs()
            case Merge() as merge, Merged() as merged:
                self._job = Adopt(self._with_commit(now, merge, merged), self.log, merged_here=True)
                self._outbox.append(self._job)
            case Adopt(log), _:
                self._adopted(now, log)
            case _:
                raise TypeError(f"{result!r} is no result of {job!r}")

    def failed(self, now: float, job: Job, reason: str, void_commit: str | None = None) -> None:
        if isinstance(job, FetchPayload):
            self._pool.drop(job.contribution)
            self._say(f"left out a contribution of {short(job.contribution.signer)} for now: {reason}")
            return
        if isinstance(job, Merge | Adopt):
            self._job = None
        if isinstance(job, Merge) or (isinstance(job, Adopt) and job.log is not self._catch_up.target):
            # What we had stored is no good. Authors offer again, and holders have the state.
            self._pool, self.has_state = Pool(), False
            self._say(f"couldn't close round {self.log.round + 1}: {reason}")
        else:
            self._catch_up.fail(now, void_commit)
            self._say(f"couldn't catch up, and will try again: {reason}")
            if not self.has_state and self._catch_up.exhausted and self._out_of_patience(now):
                self._step_back()

    def blobs_in_use(self) -> list[Blob]:
        logs = filter(None, [self.log, self._catch_up.target, self._job.log if self._job else None])
        payloads = (each.body.payload for each in self._pool.contributions())
        return [*payloads, *(blob for log in logs for blob in log.kept_blobs())]

    def waiting_for(self) -> str:
        """Why the round is still open, in words."""
        if not self.current:
            return "fetching a newer state"
        ranked = self.group.ranked(self._rules.module, self.log.round + 1)
        if ranked[0] != self._key.id:
            return f"waiting for {short(ranked[0])} to close the round"
        absent = sorted(short(peer) for peer, _ in self._pool.absent(self.group))
        return f"waiting for {', '.join(absent[:5])} to add to the round" if absent else "closing the round"

    def _out_of_patience(self, now: float) -> bool:
        return now > self._stranded_since + self._rules.patience_seconds

    def _step_back(self) -> None:
        """Try the round before. Further back than two snapshots, only the seed is stored anywhere."""
        if self.log.round:
            self._steps_back += 1
            self.log = self.log.prefix(self.log.round - 1 if self._steps_back <= 2 * SNAPSHOT_EVERY_COMMITS else 0)
            self._say(f"nobody has had its state for a long time, so we go back to round {self.log.round}")

    def _next_job(self, now: float) -> list[Merge | Adopt]:
        if self._job:
            return []
        target = self._catch_up.target
        if target and self._catch_up.fetched:
            if beats(target.head, self.log.head) or (target.head == self.log.head and not self.has_state):
                self._job = Adopt(target, self.log)
            else:
                self._catch_up.finish()
        if not self._job and self.has_state and now >= self._close_at(now):
            self._job = Merge(self.log, self._pool.inputs())
        return [self._job] if self._job else []

    def _close_at(self, now: float) -> float:
        rules, oldest = self._rules, self._pool.oldest_arrival()
        complete = self._pool.complete_since(now, self.group)
        if self._lock_step or oldest == math.inf:
            return complete
        deadline = max(self.opened_at + rules.round_seconds, oldest) + rules.turn_seconds
        overdue = oldest + 2 * rules.round_seconds
        due = overdue if self._catch_up.busy else min(complete, deadline, overdue)
        rank = self.group.ranked(rules.module, self.log.round + 1).index(self._key.id)
        return max(due + rank * rules.turn_seconds, self.log.next_close_ms(self._key.id) / 1000)

    def _with_commit(self, now: float, merge: Merge, merged: Merged) -> Log:
        commit = Commit(
            run=self._rules.run,
            module=self._rules.module,
            round=self.log.round + 1,
            parent=self.log.head.commit,
            time_ms=max(int(now * 1000), self.log.next_close_ms(self._key.id)),
            lock_step=self._lock_step,
            inputs=tuple(each.text for each in merge.inputs),
            update=merged.update,
            state=merged.state,
        )
        return self.log.extended([open_commit(sign(self._key, commit).text)])

    def _adopted(self, now: float, log: Log) -> None:
        fork = self.log.fork_round(log)
        if fork < self.log.round:
            undone = [each for entry in self.log.entries[fork:] for each in entry.inputs if not log.has_merged(each)]
            tokens = sum(each.body.tokens for each in undone)
            cost = f"{tokens:,} tokens of the old one are undone" if tokens else "no work was lost"
            self._say(f"switched to a better branch after round {fork}; {cost}")
        if log is self._catch_up.target:
            self._catch_up.finish()
        else:
            self._outbox += [Announce(peer, log.head) for peer in self.group.sources(self._key.id)]
        self.log, self.has_state, self.opened_at, self._job = log, True, now, None
        self._steps_back = 0
        self._pool.open_round(log)

    def _say(self, text: str) -> None:
        self._outbox.append(Say(f"{self._rules.module}: {text}"))
