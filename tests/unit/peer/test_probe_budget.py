"""The time that loss probes get."""

from collections import Counter
from random import Random

import pytest

from dipaco.peer.probe_budget import MOST_NEEDED_AT_ONCE, ProbeBudget
from dipaco.run.presets import load_config

ROUNDS, OFFERS = 400, 8


def sampled_in(preset, probe_steps, needed_steps=0):
    """Returns the share of time that samples take, and how many fall on each place in a round's order."""
    config, places = load_config(preset), Counter()
    budget, steps = ProbeBudget(config, lambda: 0, Random(0)), config.training.inner_steps
    for _ in range(ROUNDS):
        for _ in range(steps):
            budget.count_step(1)
        for _ in range(round(needed_steps / probe_steps)):
            budget.count_probe(8, probe_steps)
        for place in [place for place in range(OFFERS) if budget.allows(needed=False)]:
            budget.count_probe(8, probe_steps)
            places[place] += 1
    return places.total() * probe_steps / (ROUNDS * steps), places


@pytest.mark.parametrize("probe_steps", [0.25, 2])
def test_samples_take_a_fixed_share_of_long_rounds_however_slow_a_probe_is(probe_steps):
    assert sampled_in("consumer", probe_steps)[0] == pytest.approx(0.004, rel=0.15)


def test_short_rounds_get_a_sample_each_and_no_place_in_the_order_is_safe():
    _, places = sampled_in("tiny", 2 / 3)
    assert places.total() == pytest.approx(ROUNDS, rel=0.15) and places[OFFERS - 1] > places[0] / 3


@pytest.mark.parametrize(("needed_steps", "share"), [(0.25, 0.0023), (3, 0.001)])
def test_samples_get_what_needed_probes_leave_and_never_nothing(needed_steps, share):
    assert sampled_in("consumer", 0.25, needed_steps)[0] == pytest.approx(share, rel=0.15)


def test_a_flood_of_offers_has_a_limit():
    budget = ProbeBudget(load_config("tiny"), lambda: 0, Random(0))
    budget.count_step(1)
    assert sum(budget.allows(needed=False) for _ in range(1000)) == 1
    assert sum(budget.allows(needed=True) for _ in range(1000)) == MOST_NEEDED_AT_ONCE
