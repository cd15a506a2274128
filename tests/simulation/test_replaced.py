"""What a node keeps of the branches that it gives up."""

from dipaco.storage.replaced import Replaced
from tests.support.simulator.scenes import log_of, recover, world_with


def test_the_side_that_loses_a_partition_keeps_its_modules_as_one_history():
    with world_with("model.experts=[1,1]") as world:
        founder, *volunteers, apart = world.found(3)
        world.wait(3)
        world.partition([apart])
        world.wait(6)
        apart.speed = 0
        world.wait(2)
        heads = {module: log_of(apart, module).head.commit for module in world.modules}
        world.heal()
        apart.speed = 1
        recover(world)
        world.wait(20)
        (kept,) = (replaced := Replaced(apart.folder())).kept
        assert {module: point.commit for module, point in kept.heads.items()} == heads
        for module, commit in heads.items():
            assert (replaced.directory(kept) / commit).exists() and log_of(apart, module).commit_at(
                kept.heads[module].round
            ) != commit
        assert not any(Replaced(each.folder()).kept for each in (founder, *volunteers))
