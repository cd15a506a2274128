"""A volunteer's modules take turns on its link, and it trains while they travel."""

from itertools import pairwise

import pytest

from dipaco.averaging.contributor import nudges
from dipaco.peer.resources import TrafficEstimate
from dipaco.run.folder import RunFolder
from dipaco.run.presets import overridden
from tests.support.simulator.scenes import world_with


def test_the_modules_of_a_path_are_sent_half_a_round_apart():
    with world_with("model.experts=[1,1]", "training.inner_steps=20") as world:
        _, peer, _ = world.found(2)
        world.wait(10)
        ours = sorted(
            (each.body for each in world.checkers.sent if each.signer == peer.key.id), key=lambda each: each.sequence
        )
        gaps = [(later.sequence - earlier.sequence) for earlier, later in pairwise(ours)]
        assert len(ours) > 12 and all(earlier.module != later.module for earlier, later in pairwise(ours))
        assert min(gaps) > 0.4 * max(gaps)


def test_only_a_module_that_was_sent_just_before_is_moved():
    assert list(nudges([100, 50], sent=0)) == []
    assert list(nudges([100, 3, 60], sent=0)) == [1]


def test_the_traffic_follows_the_settings_and_too_much_for_a_home_is_warned_of(make_run):
    manifest = RunFolder.open(make_run()).manifest
    usual = TrafficEstimate.of(manifest)
    assert usual.round_bytes / manifest.config.model.path_parameters == pytest.approx(1.07, abs=0.01)
    heavy = overridden(manifest.config, ["outer.payload=float32", "training.round_seconds=1"])
    assert (
        usual.warning is None
        and "21 Mbit/s" in TrafficEstimate.of(manifest.model_copy(update={"config": heavy})).warning
    )
