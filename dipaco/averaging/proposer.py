"""Proposing: when a holder merges what it has, and the commit or partial merge that it then signs."""

import math
from collections.abc import Callable

from dipaco.averaging.actions import Merge, Merged, MergedPart, MergePart, Offer, Screen
from dipaco.averaging.group import Group, Offering
from dipaco.averaging.log import Log
from dipaco.averaging.pace import Pace
from dipaco.averaging.pool import Pool
from dipaco.averaging.rules import STALE_AFTER_COMMITS, Rules
from dipaco.averaging.weighing import tokens_by_path
from dipaco.run.config import MAX_COMMIT_INPUTS
from dipaco.run.keys import Key
from dipaco.run.messages import Commit, Input, Partial, incarnation_at, sign_bundle

OVERDUE_ROUNDS = 2


class Proposer:
    """Decides when to merge the pool. Each holder in the rotation waits one turn longer than the one before.

    The root cell closes the round with a commit. A cell below it merges its inputs once a round, and passes that up.
    Whatever its cell, a holder whose inputs are overdue closes the round itself.
    """

    def __init__(self, key: Key, rules: Rules, now: float, lock_step: bool, certificate: str | None) -> None:
        self._key = key
        self._rules = rules
        self._lock_step = lock_step
        self._certificate = None if rules.policy.is_open else certificate
        self._incarnation = incarnation_at(now)
        self._closed_round = 0
        self._screening_since = math.inf
        self.opened_at = now
        self.offering = Offering(key.id, rules)
        self.wake_at = math.inf
        self.clear()

    def clear(self) -> None:
        rules = self._rules
        self.pool = Pool(rules.module, MAX_COMMIT_INPUTS if self._lock_step else rules.pool_size, rules.screening)
        self.passed: Input | None = None  # to the cell above, in this round

    def open_round(self, now: float, log: Log) -> None:
        self.opened_at, self.passed, self._screening_since = now, None, math.inf
        self.pool.open_round(log)

    def next_job(self, now: float, log: Log, group: Group, pace: Pace, catching_up: bool) -> Merge | MergePart | None:
        """Return the merge that is due, if any. Otherwise `wake_at` says when one may be."""
        rules, inputs, oldest = self._rules, self.pool.inputs, self.pool.oldest_arrival
        self.wake_at = math.inf
        if rules.is_over(now):
            return None
        complete, expected_in = self.pool.complete_since(now, group), pace.seconds
        if self.pool.is_fetching_work_from(log.round - STALE_AFTER_COMMITS // 2):  # or a slow link's would go stale
            complete, expected_in = math.inf, rules.round_seconds
        if any(pace.would_go_stale(key) for key, _ in group.trainers):
            expected_in = rules.round_seconds
        if self._lock_step or not inputs:
            return Merge(log, inputs, log.weigh(inputs)) if now >= complete else None
        our_turn = group.ranked(log).index(self._key.id) * rules.turn_seconds
        deadline = max(self.opened_at + expected_in, oldest) + (1 + group.height / 2) * rules.turn_seconds
        due = math.inf if catching_up else min(complete, deadline) + our_turn
        overdue = oldest + (OVERDUE_ROUNDS + len(group.digits)) * rules.round_seconds + our_turn
        rested = min(log.next_close_ms(self._key.id) / 1000, self.opened_at + rules.least_close_ms / 1000)
        close_at = max(overdue if group.digits else min(due, overdue), rested)
        pass_at = due if group.digits and not self.passed else math.inf
        if now >= min(close_at, pass_at):
            self._screening_since = min(self._screening_since, now)
            given_up_at, inputs = self._screening_since + rules.turn_seconds, self.pool.admitted()
            if not inputs or (inputs != self.pool.inputs and now < given_up_at):
                self.wake_at = given_up_at
                return None
        if now >= close_at:
            return Merge(log, inputs, log.weigh(inputs))
        if now >= pass_at and len(inputs) > 1:
            expected = tokens_by_path({each: each.body.tokens for each in log.newest_contributions})
            return MergePart(log, inputs, log.weigh(inputs, expected))
        if now >= pass_at:
            self.passed, pass_at = inputs[0], math.inf
        self.wake_at = min(close_at, pass_at)
        return None

    def screenings(self, log: Log, group: Group, is_proven: Callable[[str], bool]) -> list[Screen]:
        """Return the inputs to screen now.

        Probes cost training time, so later ranks leave proven keys until their turn.
        """
        if self._lock_step or not self.pool.inputs:
            return []
        our_turn = self._screening_since < math.inf or group.ranked(log)[0] == self._key.id
        due = (each for each in self.pool.inputs if our_turn or not is_proven(each.signer))
        return [Screen(log, each) for each in self.pool.start_screening(due)]

    def offers(self, now: float, log: Log, group: Group) -> list[Offer]:
        """Return the offers that are due of what we pass to the cell above."""
        return self.offering.poll(now, self.passed, group.above, log) if self.passed and group.above else []

    def pass_up(self, job: MergePart, merged: MergedPart) -> None:
        """Sign a partial merge for the cell above."""
        partial = Partial(
            run=self._rules.run,
            module=self._rules.module,
            inputs=tuple(each.id for each in job.inputs),
            weights=job.weighing.weights,
            payload=merged.payload,
            norm=merged.norm,
        )
        self.passed = sign_bundle(self._key, partial, job.inputs)

    def with_commit(self, now: float, job: Merge, merged: Merged) -> Log:
        """Sign the commit for a finished merge, and return the log with it."""
        if job.log.round < self._closed_round:  # we went back, and may have closed on this parent before
            self._incarnation = max(self._incarnation + 1, incarnation_at(now))
        self._closed_round = job.log.round + 1
        commit = Commit(
            run=self._rules.run,
            module=self._rules.module,
            round=job.log.round + 1,
            parent=job.log.head.commit,
            rules=self._rules.version,
            revision=self._rules.phase.revision,
            paths=self._rules.phase.paths,
            time_ms=max(int(min(now * 1000, self._rules.final_ms)), job.log.next_close_ms(self._key.id)),
            incarnation=self._incarnation,
            lock_step=self._lock_step,
            checkpoint=self._rules.checkpoint,
            inputs=tuple(each.id for each in job.inputs),
            usual=job.weighing.usual,
            weights=job.weighing.weights,
            update=merged.update,
            state=merged.state,
            certificate=self._certificate,
        )
        return job.log.extended([sign_bundle(self._key, commit, job.inputs)])
