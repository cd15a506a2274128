"""What inputs weigh and count for, from their headers and the log."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dipaco.averaging.log import Log, outranks
from tests.support.logs import FULL, RULES, after_calm_rounds, closed, work
from tests.support.protocol_world import key, rules_with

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
    assert weight * 1e5 == pytest.approx(RULES.peak_rate * training.inner_steps * RULES.size**0.5)


def test_that_bound_allows_for_an_embeddings_higher_rate():
    plain, fast = (Log(rules_with(f"training.embedding_rate_factor={factor}")) for factor in (1, 10))
    (before,), (after,) = (log.weigh([work(log, 0, norm=1e5)]).weights for log in (plain, fast))
    assert 2 * before < after <= 10.001 * before


def test_a_few_faint_first_steps_get_nobody_clipped_in_a_modules_first_commit():
    log = Log(rules_with())
    full = [work(log, number, path=number) for number in range(2)]
    faint = [work(log, number, path=number - 2, tokens=FULL // 20, norm=0.01) for number in (2, 3)]
    assert log.weigh([*full, *faint]).usual == log.weigh(full).usual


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


@pytest.mark.parametrize(
    ("trainers", "tokens_of_others"), [(3, FULL), (4, FULL), (8, FULL), (8, FULL // 4), (8, 4 * FULL)]
)
def test_a_fast_trainers_work_advances_the_run_in_full_whoever_the_others_are(trainers, tokens_of_others):
    log = Log(RULES)
    for _ in range(3):
        before = log.tokens_by_path.total()
        others = (work(log, number, tokens=tokens_of_others) for number in range(1, trainers))
        log = closed(log, work(log, 0, tokens=4 * FULL, norm=2.0), *others)
    assert log.tokens_by_path.total() - before == 4 * FULL + (trainers - 1) * tokens_of_others


def test_half_of_a_modules_trainers_cant_keep_the_usual_norm_from_falling_with_the_rate():
    log = Log(rules_with(f"training.tokens_per_path={40 * FULL}"))
    for round in range(36):
        norm = min(1, 2 - round / 20)
        log = closed(log, *(work(log, number, norm=norm * (5 if number < 2 else 1)) for number in range(4)))
    assert log.entries[-1].body.usual.norm == pytest.approx(norm, rel=0.1)


def test_any_number_of_new_keys_weigh_as_much_as_a_paths_others_and_dont_move_the_norm():
    log = after_calm_rounds(1)
    weighing = log.weigh([work(log, 0), *(work(log, number, path=0, norm=1.9) for number in range(1, 20))])
    assert weighing.weights[0] == pytest.approx(0.5, abs=0.001) and weighing.usual.norm == pytest.approx(1)


def test_a_path_whose_rate_has_decayed_gets_all_of_its_tokens_beside_one_at_the_peak():
    log = Log(rules_with(f"training.tokens_per_path={40 * FULL}"))
    for _ in range(34):
        log = closed(log, work(log, 0))
    for _ in range(3):
        log = closed(log, work(log, 1))
    after = closed(log, work(log, 0, tokens=4 * FULL, norm=0.4), work(log, 1))
    assert after.tokens_by_key[key(0).id] == 38 * FULL


@pytest.mark.parametrize(("trainers", "advance"), [(1, 1), (3, 3), (4, 4), (40, 4)])
def test_a_commit_advances_a_path_by_a_useful_crowd_at_most_and_credits_all(trainers, advance):
    log = Log(rules_with(f"training.tokens_per_path={40 * FULL}", "training.least_rounds=10"))
    log = closed(log, *(work(log, number, path=0) for number in range(trainers)))
    assert (log.tokens_by_path[0], log.tokens_by_key.total()) == (advance * FULL, trainers * FULL)


@pytest.mark.parametrize(("shard_tokens", "heard"), [(1000, 4), (10**7, 40)])
def test_a_crowd_that_would_learn_its_shard_by_heart_is_heard_only_in_part(shard_tokens, heard):
    settings = f"training.tokens_per_path={40 * FULL}", "training.least_rounds=10", "swarm.screening=false"
    log = Log(rules_with(*settings, shard_tokens=[shard_tokens] * 4))
    log = closed(log, work(log, 39, path=0))
    for _ in range(3):
        log = closed(log, *(work(log, number, path=0) for number in range(40)))
        weights = log.entries[-1].body.weights
        assert sum(sorted(weights)[-heard:]) > 0.99 and max(weights) == pytest.approx(1 / heard, rel=0.01)
        assert weights[[each.signer for each in log.newest_contributions].index(key(39).id)] == max(weights)
    assert log.head.tokens == 121 * FULL


@given(st.lists(st.tuples(st.integers(1, 4 * FULL), st.floats(1e-300, 1e12)), min_size=1, max_size=4))
def test_whatever_headers_say_a_commit_is_bounded_and_beats_its_parent(claims):
    log = CALM
    inputs = [work(log, number, tokens=tokens, norm=norm, steps=10**13) for number, (tokens, norm) in enumerate(claims)]
    after = closed(log, *inputs)
    entry = after.entries[-1]
    assert sum(weight * each.body.norm for weight, each in zip(entry.body.weights, entry.inputs, strict=True)) < 12
    assert outranks(after.head, log.head)
