"""Keepers and their budgets, in the simulator."""

import pytest

from dipaco.averaging.rules import Rules
from dipaco.run.events import Topic
from tests.support.simulator.scenes import SHARED, log_of, recover, wait_for_merges, world_with
from tests.support.simulator.verdict import best_on_disk, require_completion


def kept_files(world, machine):
    return {blob for blob in world.run.files if machine.folder().store.has(blob)}


def test_status_names_single_copies_until_keepers_come():
    with world_with() as world:
        (founder,) = world.found()
        world.wait(1)
        status = world.status(founder)
        assert status.single_copy == len(world.run.files) and SHARED in status.single_copies[0]
        for _ in range(2):
            world.add().start(founder)
        recover(world)
        status = world.status(founder)
        assert status.single_copy == 0 and not status.single_copies


def test_a_volunteer_with_no_budget_keeps_only_its_own_path():
    with world_with("model.experts=[2,2]") as world:
        founder, *_ = world.found(3)
        frugal = world.add(keep_bytes=0).start(founder)
        world.wait(12)
        path = frugal.node.heartbeat.presence.path
        assert set(frugal.node.replicas) == set(world.run.topology.paths[path].modules)
        data = set(world.run.index.files())
        assert kept_files(world, frugal) & data == set(world.run.index.files_of(path))


def test_a_founder_keeps_the_files_of_its_dir_whatever_its_budget_and_restores_them():
    with world_with() as world:
        founder = world.add("bootstrap", source=world.run, keep_bytes=1).start()
        wait_for_merges(world, *(world.add().start(founder) for _ in range(2)))
        world.wait(6)
        assert kept_files(world, founder) == set(world.run.files)
        for machine in world.machines[1:]:
            machine.kill()
        last = world.run.files[-1]
        founder.damage(lambda paths: next(path for path in paths if path.endswith(last.id)))
        stored, content = founder.folder().store.path(last), world.run.store.get(last)
        world.wait_until(lambda: stored.is_file() and stored.read_bytes() == content, 100, "the repair")


@pytest.mark.parametrize("seed", range(4))
def test_newcomers_who_download_snapshots_slowly_hold_up_no_round(seed):
    with world_with("model.experts=[1]", seed=seed) as world:
        founder, trainer = world.found(1)
        world.wait(9)
        for _ in range(6):
            newcomer = world.add()
            newcomer.download_rate = log_of(founder).state_at(8).size / (6 * world.round_seconds)
            newcomer.start(founder)
        for _ in range(8):
            world.wait(0.5)
            assert log_of(founder).round >= log_of(trainer).round - 1


def test_a_finished_volunteer_waits_for_a_bootstrap_node_that_returns_at_the_last_moment():
    with world_with("training.tokens_per_path=600") as world:
        founder, trainer = world.found(1)
        wait_for_merges(world, trainer)
        world.wait_until(lambda: kept_files(world, trainer) == set(world.run.files), 6, "the files to spread")
        founder.kill()
        world.wait_until(lambda: trainer.said("to confirm the final state"), 30, "the end of training")
        world.wait(1.5)
        trainer.upload_rate = 70_000 / world.round_seconds
        founder.start(trainer)
        world.wait_until(lambda: not trainer.up, 8, "the volunteer to leave")
        assert founder.count(Topic.COMPLETE) and not trainer.said("No bootstrap node confirmed")


def test_a_volunteer_does_not_leave_with_a_head_that_is_about_to_lose():
    """With this seed, slow links give a module rival last commits, and the bootstrap node first has a loser."""
    with world_with("model.experts=[2,2]", "training.tokens_per_path=300", seed=2) as world:
        founder, *volunteers = world.found(4)
        size = Rules.of(world.run.phase, SHARED).update_size
        for each in (founder, *volunteers):
            each.speed = world.random.choice([2, 4, 5, 8])
            each.download_rate = size / 3 if each is founder else world.random.choice([1e9, size, size / 3])
        require_completion(world, founder)
        for each in volunteers:
            assert not each.said("No bootstrap node confirmed")
            assert all(head is best_on_disk(world, module) for module, head in world.checkers.heads[each].items())
