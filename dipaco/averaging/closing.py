"""Rule 3: when a holder merges what it has, and what it then signs."""

import math

from dipaco.averaging.actions import Merge, Merged, MergePart, Offer
from dipaco.averaging.group import Group
from dipaco.averaging.log import Log
from dipaco.averaging.merge import tokens_by_path
from dipaco.averaging.offering import Offering
from dipaco.averaging.pool import Pool
from dipaco.averaging.rules import Rules
from dipaco.run.bundle import Input, contributions_in, seal
from dipaco.run.config import MAX_COMMIT_INPUTS
from dipaco.run.keys import Key
from dipaco.run.messages import Commit, Partial
from dipaco.run.store import Blob

OVERDUE_ROUNDS = 2


class Closing:
    """The root cell closes the round. A cell below it merges its inputs once a round, and passes that up.

    Whatever its cell, a holder whose inputs are overdue closes the round itself.
    """

    def __init__(self, key: Key, rules: Rules, now: float, lock_step: bool) -> None:
        self._key = key
        self._rules = rules
        self._lock_step = lock_step
        self.opened_at = now
        self.offering = Offering(key.id, rules)
        self.wake_at = math.inf
        self.clear()

    def clear(self) -> None:
        self.pool = Pool(self._rules.module, MAX_COMMIT_INPUTS if self._lock_step else self._rules.pool_size)
        self.passed: Input | None = None  # to the cell above, in this round

    def open_round(self, now: float, log: Log) -> None:
        self.opened_at, self.passed = now, None
        self.pool.open_round(log)

    def next_job(self, now: float, log: Log, group: Group, catching_up: bool) -> Merge | MergePart | None:
        rules, inputs, oldest = self._rules, self.pool.inputs, self.pool.oldest_arrival
        self.wake_at = math.inf
        complete = self.pool.complete_since(now, group)
        if self._lock_step or not inputs:
            return Merge(log, inputs) if now >= complete else None
        our_turn = group.ranked(rules.module, log.round + 1).index(self._key.id) * rules.turn_seconds
        deadline = max(self.opened_at + rules.round_seconds, oldest) + (1 + group.height / 2) * rules.turn_seconds
        due = math.inf if catching_up else min(complete, deadline) + our_turn
        overdue = oldest + (OVERDUE_ROUNDS + len(group.digits)) * rules.round_seconds + our_turn
        rested = min(log.next_close_ms(self._key.id) / 1000, self.opened_at + rules.least_close_ms / 1000)
        close_at = max(overdue if group.digits else min(due, overdue), rested)
        pass_at = due if group.digits and not self.passed else math.inf
        if now >= close_at:
            return Merge(log, inputs)
        if now >= pass_at and len(inputs) > 1:
            expected = tokens_by_path(log.newest_contributions)
            paths = sorted({each.body.path for each in contributions_in(*inputs)})
            return MergePart(log, inputs, {path: expected[path] for path in paths})
        if now >= pass_at:
            self.passed, pass_at = inputs[0], math.inf
        self.wake_at = min(close_at, pass_at)
        return None

    def offers(self, now: float, log: Log, group: Group) -> list[Offer]:
        return self.offering.poll(now, self.passed, group.above, log) if self.passed and group.above else []

    def pass_up(self, job: MergePart, payload: Blob) -> None:
        partial = Partial(
            run=self._rules.run,
            module=self._rules.module,
            inputs=tuple(each.id for each in job.inputs),
            crowd_tokens=job.crowd_tokens,
            payload=payload,
        )
        self.passed = seal(self._key, partial, job.inputs)

    def with_commit(self, now: float, job: Merge, merged: Merged) -> Log:
        commit = Commit(
            run=self._rules.run,
            module=self._rules.module,
            round=job.log.round + 1,
            parent=job.log.head.commit,
            time_ms=max(int(now * 1000), job.log.next_close_ms(self._key.id)),
            lock_step=self._lock_step,
            inputs=tuple(each.id for each in job.inputs),
            update=merged.update,
            state=merged.state,
        )
        return job.log.extended([seal(self._key, commit, job.inputs)])
