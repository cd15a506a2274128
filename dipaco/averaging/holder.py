"""One peer's part in one module's rounds: it pools offers, proposes commits, and follows better logs.

Tell it what happened, then `poll` it for what to do. `poll` decides from the present state alone, so a lost,
repeated or late message only delays things.

Invariants:
- `log` moves only to a log that wins over it, and only once the driver has checked and saved it. It goes back only from
  a head whose state nobody has had for `patience_seconds`, from commits that a wrong clock dated ahead, or from a
  recent commit that doesn't recompute, or that has proved harmful since we followed it.
- At most one `Merge`, `MergePart` or `Adopt` is under way.
- A commit is saved before it is announced.
- Nothing that another peer says can put off a close beyond the time at which an input is overdue, and one turn
  more for screening.
"""

import math
from collections import deque
from dataclasses import replace

from dipaco.averaging.actions import (
    Accuse,
    Action,
    Adopt,
    Announce,
    Audit,
    FetchBlobs,
    FetchLog,
    FetchPayload,
    Job,
    Merge,
    Merged,
    MergedPart,
    MergePart,
    Notify,
    Screen,
)
from dipaco.averaging.catch_up import CatchUp, first_void
from dipaco.averaging.group import Group
from dipaco.averaging.log import Log, is_early
from dipaco.averaging.misconduct import EquivocationDetector, note_refusal, reputation_refusal
from dipaco.averaging.pace import TIMED_AFTER_COMMITS, Pace
from dipaco.averaging.proposer import Proposer
from dipaco.averaging.refusals import Refusal, RefusalKind
from dipaco.averaging.reputation import BANNED_WITHIN_COMMITS, Reputation
from dipaco.averaging.rules import SNAPSHOT_EVERY_COMMITS, STALL_ROUNDS, is_future
from dipaco.run.events import Topic
from dipaco.run.keys import Key, short
from dipaco.run.messages import Bundle, Head, Input
from dipaco.run.store import Blob

MOST_MISSED_COMMITS = 2  # in a row, by a trainer that rounds wait for


class Holder:
    """The state machine of one replica of a module."""

    def __init__(
        self,
        key: Key,
        log: Log,
        has_state: bool,
        now: float,
        reputation: Reputation,
        certificate: str | None = None,
        lock_step: bool = False,
    ) -> None:
        self.reputation = reputation
        self.log = log
        self.has_state = has_state
        self.group = Group(frozenset([key.id]), frozenset())
        self.proposer = Proposer(key, log.rules, now, lock_step, certificate)
        self.claimed_pace = log.pace
        self._saved = log
        self._me = key.id
        self._rules = log.rules
        self._catch_up = CatchUp(log.rules, key.id, reputation)
        self._equivocations = EquivocationDetector(reputation)
        self._job: Merge | MergePart | Adopt | None = None
        self._outbox: list[Action] = []
        self._stranded_since = math.inf
        self._steps_back = 0
        self._missed: dict[str, int] = {}  # commits in a row, by each trainer
        self._latest_ms = 0
        self._firm_round = max(0, log.round - BANNED_WITHIN_COMMITS)  # no harm takes us back beyond it
        self._left: deque[str] = deque(maxlen=BANNED_WITHIN_COMMITS)
        self._has_left_harm = False  # so we lack a state for a moment, and still mustn't take just any
        self._tolerates_harm = False  # we knew of it when we took this log, as after a stall agreement matters more

    @property
    def opened_at(self) -> float:
        """When this holder adopted its head, and so began the present round."""
        return self.proposer.opened_at

    @property
    def timers(self) -> tuple[float, ...]:
        """The times at which `poll` may have more to do although nothing has happened. Past ones mean nothing."""
        return self.proposer.wake_at, self.proposer.offering.wake_at, self._catch_up.wake_at

    @property
    def current(self) -> bool:
        """Whether it has a state, and knows of no better one."""
        return self.has_state and not self._catch_up.busy and not self._catch_up.behind(self.log)

    @property
    def pace(self) -> Pace:
        return self.claimed_pace if self.log.round < TIMED_AFTER_COMMITS else self.log.pace

    @property
    def absent(self) -> frozenset[str]:
        """The trainers who have had nothing in the last few commits, and aren't known to be that slow."""
        missing = (key for key, missed in self._missed.items() if missed > MOST_MISSED_COMMITS)
        return frozenset(key for key in missing if not self.pace.would_go_stale(key))

    @property
    def is_stranded(self) -> bool:
        """Whether it has no state, or only one that is far behind."""
        return not self.has_state or self._catch_up.far_behind(self.log)

    @property
    def pursued(self) -> Log | None:
        """The log whose state it is fetching."""
        return self._catch_up.target

    def usable(self, now: float) -> bool:
        """Return whether its state is fit to train from: not far behind, or the best to be had after a long wait."""
        return self.has_state and (not self._catch_up.far_behind(self.log) or self._out_of_patience(now))

    def cut_off(self, now: float) -> bool:
        """Return whether it has failed to get a usable state, and is still waiting for one."""
        return self._catch_up.failing and not self.usable(now)

    def see_group(self, group: Group) -> None:
        """Take the module's present holders. Rounds won't wait for stragglers, suspects, or those who send nothing."""
        suspects = self.absent.union(filter(self.reputation.is_suspect, group.holders))
        trainers = frozenset(each for each in group.trainers if not self.pace.is_straggler(each[0]))
        self.group, holders = group, group.holders | {self._me}
        if suspects or (holders, trainers) != (group.holders, group.trainers):
            self.group = replace(group, holders=holders, trainers=trainers or group.trainers, suspects=suspects)
        self._catch_up.see_group(group)
        self._catch_up.training = (self._me, 0) in group.trainers
        if not self.proposer.pool.inputs:
            self.proposer.pool.ask_again("undecided")  # a trainer may have vouched for it by now

    def hear(self, peer: str, head: Head) -> None:
        """Note the head that a peer says it has."""
        self._catch_up.hear(peer, head, self.log)

    def offer(self, offered: Input, sender: str) -> Refusal | None:
        """Add an input to the pool. Return why not, if it is refused."""
        pool = self.proposer.pool
        if pool.has(offered):
            return pool.refusal(offered)
        if not isinstance(offered, Bundle):
            self._outbox += self._equivocations.see([offered])
        if sender == self._me:
            return self.log.refusal(offered) or pool.add(offered, sender, ours=True)
        log, reputation = self.log, self.reputation
        refusal = (
            log.refusal(offered)
            or reputation_refusal(reputation, log, offered)
            or pool.add(offered, sender, ours=False)
        )
        note_refusal(reputation, log, offered, refusal)
        return refusal

    def lose_state(self) -> None:
        """Have the state fetched again, as something on disk is damaged."""
        self.has_state = False

    def poll(self, now: float) -> list[Action]:
        """Return the actions that are due. The driver answers each `Job` with `done` or `failed`."""
        self._disown_the_future(now)
        if not self._job and (void := first_void(self.log, self.reputation)):
            self._go_back(void.body.round - 1, f"round {void.body.round} doesn't recompute", "Its closer is shunned")
        self._leave_harm()
        last_change_at = max(self.opened_at, self._catch_up.declined_at)
        self._catch_up.is_cautious = now < last_change_at + STALL_ROUNDS * self._rules.round_seconds
        is_at_the_end = self.log.round > 0 and (self.log.is_complete or self._rules.is_over(now))
        self._catch_up.settled = is_at_the_end and now > self.opened_at + self._rules.patience_seconds
        self._catch_up.may_object = (self.has_state or self._has_left_harm) and self._catch_up.is_cautious
        self._stranded_since = min(self._stranded_since, now) if self.is_stranded else math.inf
        actions: list[Action] = [
            *self.proposer.pool.start_fetches(self._me),
            *self._adoption(),
            *self._catch_up.poll(now, self.log, self.has_state, self.group),
            *self._merging(now),
            *(self.proposer.screenings(self.log, self.group, self.reputation.is_proven) if self.has_state else ()),
            *self.proposer.offers(now, self.log, self.group),
        ]
        actions, self._outbox = self._outbox + actions, []
        return actions

    def done(self, now: float, job: Job, result: object = None) -> None:
        """Take a job's result. Each job's docstring in `actions.py` says what that is."""
        match job, result:
            case FetchPayload(offered), str() as problem:
                self.reputation.note_conduct(offered.signer, offered.id, "harms")
                self._refuse(offered, Refusal(RefusalKind.BAD_PAYLOAD, problem=problem))
            case FetchPayload(offered), None:
                self.proposer.pool.arrived(now, offered)
            case Screen(_, offered), "refused":
                self._refuse(
                    offered, reputation_refusal(self.reputation, self.log, offered) or Refusal(RefusalKind.FAILED_PROBE)
                )
            case Screen(_, offered), "admitted":
                self.proposer.pool.screened(offered, "admitted")
            case Screen(_, offered), "undecided":
                self.proposer.pool.screened(offered, "undecided")
            case FetchLog(), Log() as theirs:
                self._outbox += self._equivocations.see_fork(self.log, theirs)
                self._explain(self._catch_up.got_log(now, theirs, self.log))
            case Audit(), _:
                self._explain(self._catch_up.got_audit(now, self.log))
            case FetchBlobs(), _:
                self._catch_up.got_blobs()
            case Merge() as merge, Merged() as merged:
                self._job = Adopt(self.proposer.with_commit(now, merge, merged), self._saved, merged_here=True)
                self._outbox.append(self._job)
            case MergePart() as part, MergedPart() as merged_part:
                self._job = None
                self.proposer.pass_up(part, merged_part)
            case Adopt() as adopt, list() as evidence:
                self._outbox += map(Accuse, evidence)
                self._adopted(now, adopt)
            case _:
                raise TypeError(f"{result!r} is no result of {job!r}")

    def failed(self, now: float, job: Job, reason: str) -> None:
        """Take a job's failure. What is still needed is asked for again by a later `poll`."""
        if isinstance(job, Screen):
            return self.proposer.pool.drop(job.input)  # its author offers it again
        if isinstance(job, FetchPayload):
            self.proposer.pool.drop(job.input)
            self._outbox.append(Notify(f"left out the work of {short(job.input.signer)} for now: {reason}"))
            return
        if job is self._job:
            self._job = None
        if isinstance(job, Merge | MergePart) or (isinstance(job, Adopt) and job.merged_here):
            # What we had stored is no good. Authors offer again, and holders have the state.
            self.proposer.clear()
            self.has_state = False
            self._outbox.append(
                Notify(f"couldn't close round {self.log.round + 1}, and is repairing: {reason}", Topic.FAILED_MERGE)
            )
        else:
            self._catch_up.fail(now)
            self._outbox.append(Notify(f"couldn't catch up, and will try again: {reason}", Topic.CATCH_UP))
            if not self.has_state and not self._job and self._catch_up.exhausted and self._out_of_patience(now):
                self._step_back()

    def blobs_in_use(self) -> list[Blob]:
        logs = filter(None, [self.log, self._catch_up.target, self._job.log if self._job else None])
        payloads = (each.body.payload for each in filter(None, [*self.proposer.pool.offered(), self.proposer.passed]))
        return [*payloads, *(blob for log in logs for blob in log.kept_blobs())]

    def waiting_for(self) -> str:
        """Return why the round is still open, in words."""
        if not self.current:
            return "fetching a newer state"
        first = self.group.ranked(self.log)[0]
        if first != self._me:
            return f"waiting for {short(first)} to close the round"
        if self.proposer.passed:
            return "waiting for the cells above ours to close the round"
        awaited = self.proposer.pool.awaited(self.group)
        return f"waiting for {', '.join(awaited[:5])} to add to the round" if awaited else "closing the round"

    def _refuse(self, offered: Input, refusal: Refusal) -> None:
        self.proposer.pool.screened(offered, "refused", refusal)
        self._outbox.append(
            Notify(f"refused the work of {short(offered.signer)}, as {refusal}", Topic.THEIR_WORK_REFUSED)
        )

    def _explain(self, reason: str | None) -> None:
        if reason:
            self._outbox.append(
                Notify(f"in the log of {short(self._catch_up.source or self._me)}, {reason}", Topic.CATCH_UP)
            )

    def _out_of_patience(self, now: float) -> bool:
        return now > self._stranded_since + self._rules.patience_seconds

    def _step_back(self) -> None:
        """Go back one round, to look for a state that can be had. Beyond two snapshots, only the seed is stored."""
        if self.log.round:
            self._steps_back += 1
            round = self.log.round - 1 if self._steps_back <= 2 * SNAPSHOT_EVERY_COMMITS else 0
            self._go_back(round, "nobody has had its state for a long time", "Restart any node that held it")

    def _leave_harm(self) -> None:
        """As a trainer, go back from recent commits that have proved harmful. Each is left once, so this ends."""
        if self._job or self._tolerates_harm or not self._catch_up.training or self._catch_up.settled:
            return
        first = self.reputation.first_distrusted(self.log, self._firm_round)
        if first and first.id not in self._left:
            self._left.append(first.id)
            self._has_left_harm = True
            self._go_back(first.body.round - 1, f"round {first.body.round} has proved harmful", "Nothing to do")

    def _disown_the_future(self, now: float) -> None:
        """Drop the commits that our clock dated ahead, once it is right. Other holders would refuse them."""
        self._latest_ms = max(self._latest_ms, int(now * 1000))
        set_back = is_future(self._latest_ms, now)  # so those in sight were seen at another time
        if self._job or set_back or not is_future(self.log.latest_ms, now):
            return
        if len(self.group.holders | self.group.others) > 1:
            first = next(entry for entry in self.log.entries if is_early(entry, now))
            self._go_back(first.body.round - 1, "this machine's clock was ahead", "Keep automatic time on")

    def _go_back(self, round: int, reason: str, advice: str) -> None:
        self.log, self.has_state = self.log.prefix(round), False
        self.proposer.clear()
        self._outbox.append(Notify(f"{reason}, so we go back to round {round}. {advice}", Topic.FORK))

    def _adoption(self) -> list[Adopt]:
        """Return the job that adopts a log whose blobs have come, if it still wins."""
        target = self._catch_up.fetched_target
        if self._job or target is None:
            return []
        if self._catch_up.prefers(target, self.log) or (target.head == self.log.head and not self.has_state):
            self._job = Adopt(target, self._saved)
            return [self._job]
        self._catch_up.finish()
        return []

    def _merging(self, now: float) -> list[Merge | MergePart]:
        if self._job or not self.has_state:
            return []
        self._job = job = self.proposer.next_job(now, self.log, self.group, self.pace, self._catch_up.busy)
        return [job] if job else []

    def _adopted(self, now: float, job: Adopt) -> None:
        """Move to a log that the driver has saved, announce it, and open the next round."""
        log, fork = job.log, self._saved.fork_round(job.log)
        if fork < self._saved.round:
            tokens = sum(each.body.tokens for each in self._saved.undone_by(log))
            cost = (
                f"{tokens:,} tokens of the old one are undone, and will be trained again"
                if tokens
                else "no work was lost"
            )
            self._outbox.append(
                Notify(
                    f"switched to a better branch after round {fork}, ending in {log.head.commit[:8]}; {cost}",
                    Topic.FORK,
                )
            )
        told_by = None if job.merged_here else self._catch_up.source
        if not job.merged_here:
            self._catch_up.finish()
        if log.head != self.log.head:
            authors = {each.signer for each in log.newest_contributions}
            self._missed = {key: self._missed.get(key, 0) + 1 for key, _ in self.group.trainers if key not in authors}
            followers = self.group.followers(self._me, log, told_by)
            self._outbox += [Announce(peer, log.head) for peer in followers]
        self.log, self._saved, self.has_state, self._job, self._steps_back = log, log, True, None, 0
        self._firm_round = max(self._firm_round, log.round - BANNED_WITHIN_COMMITS)
        harmful = self.reputation.first_distrusted(log, self._firm_round)
        self._tolerates_harm = harmful is not None and not self._catch_up.is_cautious
        self._has_left_harm = False
        self.proposer.open_round(now, log)
