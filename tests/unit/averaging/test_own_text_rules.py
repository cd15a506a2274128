"""What the protocol does otherwise in a run whose volunteers bring their own text."""

import numpy as np
import pytest

from dipaco.averaging.gross_harm import HARMFUL, HARMLESS, does_gross_harm, with_shuffled_targets
from dipaco.averaging.log import Log
from dipaco.averaging.rules import Rules
from dipaco.monitoring.status import build_status
from dipaco.run.errors import DipacoError
from dipaco.run.phase import Phase
from dipaco.run.policy import Policy
from dipaco.run.presets import load_config
from dipaco.run.signed import sign
from dipaco.run.token_marks import NOT_A_TARGET, STARTS
from dipaco.storage.divergence import HealthReader
from dipaco.training.loss_trend import LossTrend
from tests.support.logs import closed, work
from tests.support.protocol_world import MODULE, ORGANISER, rules_with, small_run

LOCAL = "data.allow_local=true"


def losses(in_order, shuffled):
    return np.array([[in_order], [shuffled]]) + np.random.default_rng(int(10 * shuffled)).normal(0, 0.1, (2, 16))


@pytest.mark.parametrize(
    ("after", "harms"),
    [((4, 6), False), ((6, 7.5), False), ((4.2, 4.6), True), ((9, 11), True), ((np.nan, 6), True)],
    ids=["no change", "another language", "shuffled labels", "ruin", "not finite"],
)
def test_a_higher_loss_alone_is_no_gross_harm(after, harms):
    assert does_gross_harm(losses(4, 6), losses(*after)) == harms


def test_a_very_low_loss_may_double():
    assert not does_gross_harm(losses(0.2, 6), losses(0.7, 6))


def test_a_model_that_makes_no_use_of_order_has_none_to_lose():
    assert not does_gross_harm(losses(6, 6), losses(6.2, 5.9))


def test_our_own_changes_set_no_standard():
    assert {(HARMLESS.verdict(usual), HARMFUL.verdict(usual)) for usual in (0, 1e-9, 1e9)} == {("helps", "harms")}


def test_shuffling_leaves_prompts_and_bounds_in_place():
    rows = np.arange(40).reshape(2, 20)
    rows[:, :5] |= NOT_A_TARGET
    rows[:, 10] |= STARTS
    shuffled = with_shuffled_targets(rows, 0)
    assert np.array_equal(shuffled[:, [0, 1, 2, 3, 4, 10]], rows[:, [0, 1, 2, 3, 4, 10]])
    assert np.array_equal(np.sort(shuffled), np.sort(rows)) and not np.array_equal(shuffled, rows)


def test_the_samples_size_weighs_no_path_and_limits_no_crowd():
    def weights(*settings):
        log = Log(rules_with("training.tokens_per_path=409600", *settings, shard_tokens=(100, 100, 900, 900)))
        return log.weigh([work(log, number, path=path) for number, path in enumerate([0, 0, 0, 2, 2, 2])]).weights

    assert len(set(weights("swarm.screening=false"))) > 2
    assert len(set(weights("swarm.screening=false", LOCAL))) == 1
    with pytest.raises(DipacoError, match="weigh_shards"):
        load_config("tiny", [LOCAL, "outer.weigh_shards=true"])


def test_a_worse_held_out_loss_is_divergence_only_with_a_worse_training_loss():
    def alarms(*settings):
        run = sign(ORGANISER, small_run(*settings).body.model_copy(update={"seed_losses": (5.0,) * 4}))
        log, found = Log(Rules.of(Phase(Policy(run)), MODULE)), []
        for worsening in (False, True, False):
            fields = {"path": 0, "loss": None, "held_out_loss": 9.0, "worsening": worsening}
            log = closed(log, *(work(log, number, **fields) for number in range(2)))
            found.append(HealthReader().read({MODULE: log}).diverged)
        return found

    assert alarms(LOCAL) == [False, True, False] and alarms() == [True, True, True]


def logs_of_a_run(*rises, liar=0.0):
    """After each round of three volunteers on own text, whose loss on the sample is so much above the seed's."""
    lengths = f"training.tokens_per_path={len(rises) * 10240}", f"training.milestones={len(rises)}"
    run = small_run(LOCAL, "model.experts=[1]", "swarm.screening=false", *lengths, shard_tokens=(1000,))
    run = sign(ORGANISER, run.body.model_copy(update={"seed_losses": (5.0,)}))
    log = Log(Rules.of(Phase(Policy(run)), "level0-expert0"))
    for rise in rises:
        losses = enumerate([5 + rise, 5 + rise, 5 + rise + liar])
        log = closed(log, *(work(log, n, path=0, tokens=10240, loss=None, held_out_loss=each) for n, each in losses))
        yield {log.rules.module: log}


@pytest.mark.parametrize(("end", "words"), [(-0.05, None), (0.1, "a little worse on"), (0.26, "clearly worse on")])
def test_a_run_that_ends_worse_on_its_sample_says_so_and_only_a_clear_rise_is_an_alarm(end, words):
    *during, last = logs_of_a_run(-0.1, -0.2, 0.9, end)
    assert not any(HealthReader().read(logs).warning for logs in during)
    warning, status = HealthReader().read(last).warning, build_status(last)
    assert status.complete and status.best_milestone == 2
    assert status.diverged == (end > 0.2) and status.alarms == [warning] * status.diverged
    assert all(each in warning for each in (words, "may rightly", "--milestone 2")) if words else warning is None


@pytest.mark.parametrize(("rise", "liar"), [(-0.1, 9), (0.5, -4)])
def test_one_volunteers_word_does_not_decide_how_a_run_has_ended(rise, liar):
    *_, last = logs_of_a_run(rise, rise, liar=liar)
    assert HealthReader().read(last).diverged == (rise > 0)


def test_noisy_losses_are_no_trend_and_a_jump_is():
    trend = LossTrend()
    for loss in np.random.default_rng(0).normal(3, 0.4, 2000):
        trend.add(loss)
        assert not trend.worsening
    for _ in range(8):
        trend.add(7)
    assert trend.worsening
