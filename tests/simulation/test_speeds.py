"""Volunteers of very different speeds, links and numbers, in the simulator."""

import math
from dataclasses import replace

import pytest

from tests.support.simulator import cheats
from tests.support.simulator.runs import finish
from tests.support.simulator.scenes import LARGE_MODULE, SHARED, log_of, wait_for_merges, world_with

STEPS = 20


@pytest.mark.parametrize(
    ("fast", "slow", "experts", "rounds"),
    [
        ([10], [2.5, 1], "[2,2]", 50),
        ([4], [0.2], "[1]", 100),
        pytest.param([2], [0.1], "[1,2]", 50, marks=pytest.mark.long),
    ],
)
def test_nearly_all_tokens_count_and_slow_volunteers_never_make_the_run_later(fast, slow, experts, rounds):
    alone, mixed = (finish(speeds, experts, rounds, STEPS) for speeds in (fast, fast + slow))
    assert mixed.round_lengths <= alone.round_lengths
    assert mixed.counted_share() >= 0.95 and mixed.counted_share(slice(1)) >= 0.95


@pytest.mark.long
@pytest.mark.parametrize(("fast", "rounds"), [([4], 50), ([4] * 5, 200)])
def test_beyond_a_useful_crowd_a_slow_volunteer_counts_and_costs_little_time(fast, rounds):
    alone, mixed = (finish(speeds, "[1]", rounds, STEPS) for speeds in (fast, [*fast, 0.2]))
    assert mixed.round_lengths <= 1.03 * alone.round_lengths
    assert mixed.counted_share() >= 0.95 and mixed.counted_share(slice(-1, None)) >= 0.95


def test_invented_tokens_count_for_at_most_32_usual_contributions():
    class Boundless(cheats.Cheat):
        def change(self, change, module):
            return change * 20

        def work(self, work):
            return replace(work, steps=10_000 * work.steps)

    with world_with("model.experts=[1]") as world:
        founder, *_ = world.found(3, speed=0.5)
        cheat = Boundless(world.add(speed=0.5)).machine.start(founder)
        world.wait(8)
        log = log_of(founder)
        commits = [each for each in log.entries if any(work.signer == cheat.key.id for work in each.contributions)]
        assert 0 < log.tokens_by_key[cheat.key.id] <= sum(32 * each.body.usual.tokens for each in commits)
        assert log.tokens_by_key[cheat.key.id] < 32 * len(commits) * world.config.round_tokens


@pytest.mark.parametrize("in_company", [True, False])
def test_ctrl_c_sends_the_round_in_hand_or_keeps_it_for_the_next_start(in_company):
    with world_with("model.experts=[1]", f"training.inner_steps={STEPS}", "training.round_seconds=60") as world:
        founder, peer, other = world.found(2)
        world.wait(3)
        if not in_company:  # so that the round stays open, with one contribution outstanding and more steps behind it
            other.speed = 0
        held, trainer = peer.node.replicas[SHARED], peer.process.trainer
        world.wait_until(
            lambda: trainer.unsent_steps(0) > 2 and (in_company or held.contributor.outstanding), 4, "work"
        )
        asked_at = world.scheduler.now
        peer.interrupt()
        while peer.up:
            world.scheduler.run_until(world.scheduler.now + 0.1)
        assert world.scheduler.now < asked_at + 5
        trained, peer.speed = peer.tokens_trained, 0
        if not in_company:
            assert peer.said("The last work is saved")
            peer.start()
        world.wait_until(lambda: log_of(founder).tokens_by_key[peer.key.id] == trained, 5, "all of its tokens to count")


@pytest.mark.parametrize("volunteers", [12, pytest.param(300, marks=pytest.mark.long)])
def test_a_crowd_takes_the_planned_outer_steps_and_all_of_it_is_credited(volunteers):
    run = finish([1] * volunteers, "[1]", 40, 3, "training.least_rounds=10")
    assert 10 <= run.logs[SHARED].round <= 12
    assert all(run.credited) and run.counted_share() > 0.8


def join_slowly(world, rounds_for_a_snapshot):
    founder, *_ = world.found(2)
    world.wait_until(
        lambda: founder.node and log_of(founder).round == 23, 40, "a snapshot that is about to be replaced"
    )
    joiner, commit_seconds = world.add(), world.now * world.round_seconds / 23
    joiner.download_rate = log_of(founder).state_at(8).size / (rounds_for_a_snapshot * commit_seconds)
    return founder, joiner.start(founder)


@pytest.mark.long
def test_a_joiner_catches_up_although_its_snapshot_takes_longer_than_holders_keep_one():
    with world_with(*LARGE_MODULE) as world:
        founder, joiner = join_slowly(world, 10)
        world.wait_until(lambda: joiner.node and SHARED in joiner.node.replicas, 10, "it to take the module on")
        world.wait_until(lambda: log_of(joiner).round > log_of(founder).round - 4, 80, "the joiner to catch up")
        joiner.download_rate = math.inf
        wait_for_merges(world, joiner)


def test_a_holder_keeps_an_old_snapshot_only_while_someone_downloads_it():
    with world_with("model.experts=[1]", "training.round_seconds=4") as world:
        founder, _ = world.found(1)
        world.wait_until(lambda: founder.node and log_of(founder).snapshot_round, 20, "a snapshot")
        replica = founder.node.replicas[SHARED]
        needed = replica.log.blobs_for(8)[0]
        while replica.log.older_snapshot_round <= 8:
            replica.note_download(needed)
            world.wait(1)
        assert needed in replica.blobs_in_use()
        world.wait_until(lambda: needed not in replica.blobs_in_use(), 6, "the snapshot to be let go")


def test_a_joiner_whose_link_cant_carry_the_updates_is_told_so():
    with world_with(*LARGE_MODULE) as world:
        _, joiner = join_slowly(world, 30)
        world.wait_until(lambda: joiner.said("this link is too slow for the run"), 15, "the reason")
