"""What tests of one situation in the simulator share."""

from dipaco.run.events import Topic
from tests.support.simulator.verdict import require_agreement, require_progress
from tests.support.simulator.world import World

SHARED = "level0-expert0"
LARGE_MODULE = ("model.experts=[1]", "model.vocabulary=40000")  # a snapshot of five chunks


def world_with(*settings, seed=0):
    return World(seed, "model.experts=[1,2]", "training.round_seconds=12", *settings)


def recover(world):
    require_progress(world)
    require_agreement(world)


def wait_for_merges(world, *machines, rounds=6):
    before = {machine: machine.count(Topic.MERGED) for machine in machines}
    world.wait_until(lambda: all(each.count(Topic.MERGED) > before[each] for each in machines), rounds, "merges")


def log_of(machine, module=SHARED):
    return machine.node.replicas[module].holder.log


def notices_of(status, machine):
    return " ".join(next(peer for peer in status.peers if peer.id == machine.key.id).notices)
