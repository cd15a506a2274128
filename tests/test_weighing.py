"""What inputs weigh and count for, from their headers and the log."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dipaco.averaging.log import Log, beats
from dipaco.averaging.merge import in_merge_order
from dipaco.run.store import Blob
from tests.protocol_world import ROUND_SECONDS, commit, contribution, key, rules_with

RULES = rules_with()
FULL = RULES.config.round_tokens
ROUND_MS = 1000 * ROUND_SECONDS


def work(log, number, time_ms=None, **fields):
    time_ms = (log.round + 1) * ROUND_MS if time_ms is None else time_ms
    payload = Blob(id=Blob.of(f"{number} {time_ms}".encode()).id, size=log.rules.payload_size)
    usual = {"sequence": time_ms, "base_round": log.round, "path": number % 4, "norm": 1.0, "payload": payload}
    return contribution(log.rules, key(number), np.zeros(log.rules.size, np.float32), **usual | fields)[0]


def closed(log, *inputs):
    return log.extended([commit(log, *in_merge_order(inputs), time_ms=max(each.body.sequence for each in inputs))])


def after_calm_rounds(keys, rounds=4, rules=RULES):
    log = Log(rules)
    for _ in range(rounds):
        log = closed(log, *(work(log, number) for number in range(keys)))
    return log


CALM = after_calm_rounds(2)


def test_paths_weigh_by_shard_and_share_of_a_round_and_a_crowd_outvotes_nobody():
    log = Log(rules_with("swarm.screening=false", shard_tokens=(1000, 3000, 1000, 1000)))

    def weights(*done):
        return log.weigh([work(log, at, path=path, tokens=tokens) for at, (path, tokens) in enumerate(done)]).weights

    assert weights((0, FULL), (1, FULL)) == (0.25, 0.75)
    assert weights((0, FULL), (2, 3 * FULL)) == (0.5, 0.5)
    assert weights((0, FULL), (2, FULL // 4)) == (0.8, 0.2)
    assert weights((0, FULL), (0, 3 * FULL), (2, FULL)) == (0.125, 0.375, 0.5)


@pytest.mark.parametrize(("group", "longest"), [(1, 3), (2, 1.5), (4, 1.5)])
def test_a_huge_change_is_clipped_in_a_group_of_any_size(group, longest):
    log = after_calm_rounds(group)
    huge, *others = log.weigh([work(log, 0, norm=1e5), *(work(log, number) for number in range(1, group))]).weights
    assert huge * 1e5 * group == pytest.approx(longest)
    assert others == [1 / group] * (group - 1)


def test_a_modules_first_commit_is_bounded_by_what_the_optimiser_could_do():
    log, training = Log(RULES), RULES.config.training
    (weight,) = log.weigh([work(log, 0, norm=1e5)]).weights
    assert weight * 1e5 == pytest.approx(training.learning_rate * training.inner_steps * RULES.size**0.5)


def test_a_tiny_change_gets_nobody_else_clipped():
    log = after_calm_rounds(2)
    assert log.weigh([work(log, 0, norm=1e-20), work(log, 1)]).weights == (0.5, 0.5)


def test_a_lone_trainer_whose_changes_grow_through_warm_up_is_clipped_little():
    log = Log(RULES)
    for round in range(12):
        log = closed(log, work(log, 0, norm=0.05 * (1 + 2 * min(round, 7))))
    assert min(entry.body.weights[0] for entry in log.entries) > 0.7


@pytest.mark.parametrize(("norm", "counted"), [(1.0, FULL), (2.0, 4 * FULL)])
def test_many_tokens_count_only_if_the_change_bears_them_out(norm, counted):
    log = after_calm_rounds(3)
    after = closed(log, work(log, 0, tokens=4 * FULL, norm=norm), work(log, 1), work(log, 2))
    assert after.tokens_by_key[key(0).id] - log.tokens_by_key[key(0).id] == pytest.approx(counted, abs=1)


def test_any_number_of_new_keys_weigh_as_much_as_a_paths_others_and_dont_move_the_norm():
    log = after_calm_rounds(1)
    weighing = log.weigh([work(log, 0), *(work(log, number, path=0, norm=1.9) for number in range(1, 20))])
    assert weighing.weights[0] == pytest.approx(0.5, abs=0.001) and weighing.usual.norm == pytest.approx(1)


def test_two_keys_that_commit_as_fast_as_they_may_with_invented_tokens_dont_outgrow_six():
    start = honest = private = after_calm_rounds(8)
    for _ in range(2):
        honest = closed(honest, *(work(honest, number) for number in range(6)))
    for time_ms in range(start.latest_ms + 5000, honest.latest_ms + 30_001, 5000):
        private = closed(private, *(work(private, key, time_ms, tokens=4 * FULL, norm=2.0) for key in (6, 7)))
    assert private.head.tokens > 5 * honest.head.tokens
    assert beats(honest.head, private.head)


def test_merit_cant_be_earned_for_the_time_before_a_fork():
    start = private = after_calm_rounds(2, rounds=20)
    for round in range(1, 21):
        backdated = work(private, 5, round * ROUND_MS)
        private = private.extended([commit(private, backdated, closer=key(5), time_ms=round * ROUND_MS)])
    assert private.head.merit - start.head.merit == 2 * FULL


@given(st.lists(st.tuples(st.integers(1, 4 * FULL), st.floats(1e-300, 1e12)), min_size=1, max_size=4))
def test_whatever_headers_say_a_commit_is_bounded_and_beats_its_parent(claims):
    log = CALM
    inputs = [work(log, number, tokens=tokens, norm=norm, steps=10**13) for number, (tokens, norm) in enumerate(claims)]
    after = closed(log, *inputs)
    entry = after.entries[-1]
    assert sum(weight * each.body.norm for weight, each in zip(entry.body.weights, entry.inputs, strict=True)) < 12
    assert beats(after.head, log.head)
