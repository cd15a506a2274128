"""A volunteer trains on whatever `BatchSource` it is given."""

import numpy as np

from dipaco.data.batches import BatchSource, DataPosition
from dipaco.peer import path_worker
from tests.support.simulator.scenes import world_with


class OwnText(BatchSource):
    def __init__(self, config):
        self.steps = []
        self._length = config.buckets[-1]
        self._rows = config.step_tokens // self._length

    def take(self, position, tokens_done):
        self.steps.append(position.steps)
        return np.full((self._rows, self._length + 1), 1 + position.steps % 200), DataPosition(steps=position.steps + 1)


def test_a_volunteer_with_its_own_text_gets_merged_and_fetches_no_token_file(monkeypatch):
    with world_with("model.experts=[1]") as world:
        source = OwnText(world.config)
        monkeypatch.setattr(path_worker, "open_batches", lambda *_: source)
        _, volunteer = world.found(1, keep_bytes=0)
        world.wait(6)
        assert source.steps == list(range(len(source.steps)))
        (replica,) = volunteer.node.replicas.values()
        assert 0 < replica.log.tokens_by_path[0] <= len(source.steps) * world.config.step_tokens
        assert volunteer.process.asked_for.isdisjoint(blob.id for blob in world.run.index.files())
