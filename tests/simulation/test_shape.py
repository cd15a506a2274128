"""Runs that choose their own shape, among whole nodes in the simulator."""

from statistics import fmean

import pytest

from dipaco.averaging.shape import Shape
from dipaco.run.policy import Rollback, RollbackPoint, Sharding
from dipaco.run.store import Blob
from dipaco.storage.logs import load_logs
from dipaco.storage.progress import at_milestone
from tests.support.simulator.promises import Promise, Violation
from tests.support.simulator.scenes import SHARED, log_of, recover, wait_for_merges
from tests.support.simulator.toy import tree_of
from tests.support.simulator.verdict import require_completion, require_one_split
from tests.support.simulator.world import World

ENDLESS = 10**9
ROUND_TOKENS = 99
SPLIT = "The experts have split"
EVERY_SIZE = tree_of((0, 0, 0, 1, 1))  # path 3 is split from path 1, and not from 3 % 3
TWO_OR_FOUR = tree_of((0, 0, 1, 1), (1, 2, 4))
FOUR = tree_of((0, 0, 1, 1), (1, 4))


def choosing(tree, tokens, earliest, *settings, seed=0):
    """A run of so many tokens, which may split once it has `earliest`."""
    length = [f"training.tokens_per_path={tokens}", f"growth.at=[{earliest / tokens}]", "training.least_rounds=1"]
    return World(seed, *length, "training.round_seconds=12", *settings, tree=tree)


def paths_of(machine):
    return machine.node and machine.node.context.folder.phase.paths


def logs_of(machine):
    return load_logs(machine.node.context.folder)


def tokens_before_the_split(founder):
    return log_of(founder).prefix(sum(entry.body.paths == 1 for entry in log_of(founder).entries)).head.tokens


def test_a_run_splits_into_a_path_for_each_volunteer_who_came_and_completes():
    with choosing(EVERY_SIZE, 4000, 2000) as world:
        founder, *_ = world.found(3)
        world.wait(3)
        assert world.status(founder).shape.endswith("Lately it has had about 3 volunteers.")
        require_completion(world, founder)
        status = world.status(founder)
        assert status.shape == "It split into 3 paths: about 3 volunteers were training, and its text has 5 kinds."
        assert status.complete and not status.alarms and len({each.digest for each in status.modules}) == 3
        assert 2000 <= tokens_before_the_split(founder) < 2000 + 6 * ROUND_TOKENS
        assert 4000 <= sum(row.tokens for row in status.credit) < 4000 + 6 * ROUND_TOKENS


@pytest.mark.parametrize(
    ("tree", "speeds"),
    [(tree_of((0, 0), needs=((1,), (2, 1))), [1, 1]), pytest.param(TWO_OR_FOUR, [3, 0.2, 0.2], marks=pytest.mark.long)],
)
def test_too_few_volunteers_or_one_among_very_slow_ones_complete_it_as_one_path(tree, speeds):
    with choosing(tree, 1000 * len(speeds), 1000) as world:
        (founder,) = world.found()
        for speed in speeds:
            world.add(speed=speed).start(founder)
        require_completion(world, founder)
        status = world.status(founder)
        assert status.complete and len(status.paths) == 1 and len(status.credit) == len(speeds) and not status.alarms
        assert (
            status.shape == f"It stays one path: a split takes {tree.least_crowd} volunteers, and fewer came in time."
        )


@pytest.mark.long
@pytest.mark.parametrize(("arrival", "paths"), [(0.65, 4), (0.83, 1)])
def test_volunteers_who_come_late_are_all_counted_unless_it_is_too_late(arrival, paths):
    with choosing(EVERY_SIZE, 12_000, 6000) as world:
        founder, first = world.found(1, speed=10)
        world.wait_until(lambda: founder.node and log_of(founder).head.tokens >= arrival * 12_000 - 700, 60, "65%")
        first.speed = 1
        world.wait(4)
        assert log_of(founder).head.tokens / 12_000 == pytest.approx(arrival, abs=0.025)
        for _ in range(3):
            world.add().start(founder)
        world.wait_until(lambda: founder.said(SPLIT) or log_of(founder).is_complete, 12, "a split or the end")
        assert len(world.status(founder).paths) == paths


def test_a_volunteer_who_takes_over_from_another_is_no_crowd():
    with choosing(TWO_OR_FOUR, ENDLESS, 100) as world:
        founder, first = world.found(1)
        world.wait(5)
        first.kill()
        wait_for_merges(world, world.add().start(founder))
        world.wait(5)
        assert world.shapes() == {1}


@pytest.mark.long
@pytest.mark.parametrize(("tree", "others", "their_paths"), [(TWO_OR_FOUR, 2, 2), (FOUR, 3, 1), (FOUR, 1, 1)])
def test_the_sides_of_a_partition_that_chose_differently_heal_to_the_deeper_split(tree, others, their_paths):
    """With three volunteers on one path, that side's log has more work than any of the other side's."""
    with choosing(tree, ENDLESS, 2500) as world:
        founder, *volunteers = world.found(4 + others)
        wait_for_merges(world, *volunteers)
        world.partition(volunteers[:4])
        world.wait_until(lambda: {*map(paths_of, volunteers[:4])} == {4}, 15, "four paths on one side")
        world.wait(5)
        assert {*map(paths_of, [founder, *volunteers[4:]])} == {their_paths}
        world.heal()
        world.wait_until(lambda: world.shapes() == {4}, 4, "one shape")
        assert len(world.status(founder).paths) == 4
        recover(world)


def test_a_run_that_is_complete_keeps_its_shape():
    with choosing(FOUR, 1000, 500) as world:
        founder, _ = world.found(1)
        require_completion(world, founder)
        late = world.add("bootstrap").start(founder)
        world.wait(2)
        late.node.phase._next_paths = 4
        world.wait(3)
        assert paths_of(late) == 4 and paths_of(founder) == len(world.status(founder).paths) == 1


def test_one_node_can_make_the_run_split_but_not_early():
    with choosing(FOUR, ENDLESS, 1000) as world:
        founder, *volunteers = world.found(2)
        hasty = world.add("bootstrap").start(founder)
        wait_for_merges(world, *volunteers)
        hasty.node.phase._next_paths = 4
        world.checkers.exempt(Promise.SPLIT_WAS_CHOSEN, *world.machines)  # no commit has chosen it
        world.wait(2)
        assert paths_of(hasty) == 4 and len(world.status(founder).paths) == 1
        require_one_split(world)
        assert tokens_before_the_split(founder) >= 1000 and "some node had split" in world.status(founder).shape


@pytest.mark.long
def test_a_newcomer_and_a_node_that_was_away_go_straight_to_the_chosen_shape():
    with choosing(EVERY_SIZE, ENDLESS, 1200) as world:
        founder, away, restarted, *_ = world.found(4)
        wait_for_merges(world, away, restarted)
        away.kill()
        world.wait_until(lambda: founder.said(SPLIT), 12, "the split")
        world.wait(2)
        restarted.kill(power_cut=True)
        late = world.add().start(founder)
        wait_for_merges(world, late, away.start(), restarted.start())
        assert world.shapes() == {3}  # and not five, as it chooses once
        assert late.output.index(late.said(SPLIT)[0]) < late.output.index(late.said("Chose path")[0])
        recover(world)


@pytest.mark.long
def test_a_path_with_twice_the_share_gets_twice_the_volunteers_and_all_end_together():
    with choosing(tree_of((0, 0), shares=(2, 1)), 10_000, 1000) as world:
        founder, *_ = world.found(6)
        require_completion(world, founder)
        large, small = logs_of(founder).values()
        crowds = [
            fmean(len(each.contributions) for each in log.entries if each.body.paths > 1) for log in (large, small)
        ]
        assert crowds == pytest.approx([4, 2], abs=0.6)
        assert abs(large.latest_ms - small.latest_ms) < 3000 * world.round_seconds
        assert (
            1.8
            < (large.head.tokens - (shared := tokens_before_the_split(founder))) / (small.head.tokens - shared)
            < 2.2
        )
        paths = world.status(founder).paths
        assert [path.target_tokens for path in paths] == [6667, 3334]
        assert sum(path.tokens_merged for path in paths) == pytest.approx(
            large.head.tokens + small.head.tokens - shared, 0.01
        )


def test_volunteers_dont_stay_for_shards_that_nobody_has_if_the_length_is_the_same():
    with choosing(tree_of((0, 0, 0)), 1203, 300) as world:  # three paths get 1,203 tokens, and two get 1,202
        founder, *_ = world.found(2)
        require_one_split(world)
        manifest = world.run.manifest
        world.revise(founder, sharding=Sharding(router=manifest.router, index=Blob.of(b"lost"), shards=manifest.shards))
        require_completion(world, founder)


@pytest.mark.long
def test_a_run_that_is_taken_back_before_its_split_chooses_again():
    with choosing(EVERY_SIZE, 6000, 3000) as world:
        founder, gone, *_ = world.found(3)
        require_one_split(world)
        world.wait(2)
        gone.kill()
        for promise in (Promise.NO_WORSE_HEAD, Promise.SWITCH_TOLD, Promise.LAST_COPY_KEPT):  # as the organiser asks
            world.checkers.exempt(promise, *world.machines)
        head = at_milestone(logs_of(founder), 2)[SHARED].head
        world.revise(
            founder, rollback=Rollback(paths=1, points={SHARED: RollbackPoint(round=head.round, commit=head.commit)})
        )
        world.wait_until(lambda: world.shapes() == {1}, 3, "the rollback")
        wait_for_merges(world, gone.start())
        gone.kill()
        require_completion(world, founder)
        assert len(world.status(founder).paths) == 2


def test_the_checkers_catch_a_split_that_no_commit_chose(monkeypatch):
    monkeypatch.setattr(Shape, "after", lambda *arguments: Shape(4))
    with choosing(FOUR, ENDLESS, 100) as world, pytest.raises(Violation) as caught:
        world.found(1)
        world.wait(6)
    assert caught.value.promise is Promise.SPLIT_WAS_CHOSEN
