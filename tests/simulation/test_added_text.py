"""Text that is added to a live run, in the simulator."""

import numpy as np
import pytest

from dipaco.data.packing import Packer
from dipaco.data.token_files import encode_probe
from dipaco.run.events import Topic
from dipaco.run.manifest import Shard, ShardIndex
from tests.support.protocol_world import with_added_text
from tests.support.simulator import toy
from tests.support.simulator.scenes import log_of, wait_for_merges, world_with


@pytest.fixture
def opposed_text(monkeypatch):
    """Rows that start with one token three times pull the toy model the other way, so other work harms on them."""
    step, losses = toy._Model.step, toy._Model.losses

    def mirrored(model, work):
        for each in (*model.weights, *model.unsent):
            each *= -1
        result = work()
        for each in (*model.weights, *model.unsent):
            each *= -1
        return result

    def are_new(rows):
        return (rows[:, :3] == rows[:, :1]).all(axis=1)

    def new_step(model, batch, rate):
        return mirrored(model, lambda: step(model, batch, rate)) if are_new(batch)[0] else step(model, batch, rate)

    def new_losses(model, rows):
        return np.where(are_new(rows), mirrored(model, lambda: losses(model, rows)), losses(model, rows))

    monkeypatch.setattr(toy._Model, "step", new_step)
    monkeypatch.setattr(toy._Model, "losses", new_losses)


def add_text(world, founder):
    """Add twenty times the run's text, on the founder's disk."""
    config, folder = world.config, founder.node.context.folder
    store, numbers = folder.store, np.random.default_rng(1)
    packer = Packer(store, folder.path / "spool", config, 0)
    packer.add([numbers.integers(1, 257, 600).repeat(100)], [0])
    (stream,), context = packer.finish(), config.model.context
    index = ShardIndex(paths=({context: (*folder.index.files(), *stream.files)},))
    probe = store.put(encode_probe(numbers.integers(1, 257, (40, 1)).repeat(context + 1, axis=1), config))
    shards = (Shard(documents=2, tokens=64_000, probe=probe),)
    world.checkers._run_files -= {folder.manifest.index.id, folder.manifest.shards[0].probe.id}  # they are replaced
    world.revise(founder, sharding=with_added_text(folder.manifest, index=store.put(index.encode()), shards=shards))
    return stream.files


@pytest.mark.parametrize(("rounds", "proven"), [(1.3, False), (6.5, True)])
def test_volunteers_move_on_to_opposed_text_without_blame_and_proven_ones_lose_no_work(opposed_text, rounds, proven):
    with world_with("model.experts=[1]", "training.batch_size=8", "training.inner_steps=6") as world:
        founder, *volunteers = world.found(4)
        world.wait(rounds)
        had = {each: list(filter(each.node.context.folder.store.has, world.run.index.files())) for each in volunteers}
        files = add_text(world, founder)
        world.wait_until(lambda: all(each.said("Text is added.") and each.node for each in volunteers), 3, "the text")
        for _ in range(20):
            world.wait(0.25)
            assert not any(each.node.reputation.doubts() for each in volunteers)
            assert not proven or not any(each.node.context.notices.tokens_lost for each in volunteers)
            assert all(old and all(map(each.node.context.folder.store.has, old)) for each, old in had.items())
        wait_for_merges(world, late := world.add().start(founder))
        assert all(any(map(each.node.context.folder.store.has, files)) for each in (*volunteers, late))
        assert log_of(founder).entries[-1].body.revision == 1
        assert not any(each.count(Topic.BANNED_A_PEER) for each in world.machines)
