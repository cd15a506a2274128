"""Short runs for `train`, and comparisons of their weights."""

import numpy as np

from dipaco.data.batches import Batches, DataPosition
from dipaco.run.folder import RunFolder
from dipaco.storage.logs import load_logs
from dipaco.storage.states import States

TWO_ROUNDS = ("training.inner_steps=2", "training.tokens_per_path=2048")
ONE_PATH = (*TWO_ROUNDS, "model.experts=[1]", "outer.payload=float32", "training.optimizer=adamw")


def weights_of(path):
    folder = RunFolder.open(path)
    return {module: States(folder).at_head(log).weights for module, log in load_logs(folder).items()}


def assert_trained_alike(start, ours, theirs):
    """To within rounding, as a share of how far training moved them."""
    seeds, ours, theirs = map(weights_of, (start, ours, theirs))
    for module, seed in seeds.items():
        assert np.linalg.norm(ours[module] - theirs[module]) < 0.01 * np.linalg.norm(theirs[module] - seed)


def batches_of(folder, path=0):
    return Batches(folder.store, folder.index.paths[path], folder.config, path, "test")


def first_batches(folder, count):
    batches, place = batches_of(folder), DataPosition()
    for _ in range(count):
        batch, place = batches.take(place, 0)
        yield batch
