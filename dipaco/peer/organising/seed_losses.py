"""The seed model's held-out loss, as trainers will measure theirs: the level that a run must not fall behind."""

import numpy as np

from dipaco.model.path import PathModel
from dipaco.peer.storage.held_out_rows import held_out_rows
from dipaco.peer.training.trainer import MAX_LOSS
from dipaco.run.manifest import Manifest
from dipaco.run.store import Store


def with_seed_losses(manifest: Manifest, seed_model: PathModel, store: Store) -> Manifest:
    config, paths, losses = manifest.config, manifest.config.path_counts[0], []
    for path in range(paths):
        probes = [shard.probe for shard in manifest.shards[path::paths]]
        rows = held_out_rows(store, probes, config)
        loss = None if rows is None else float(seed_model.losses(rows.astype(np.int64)).mean())
        losses.append(loss if loss is not None and 0 <= loss <= MAX_LOSS else None)
    return manifest.model_copy(update={"seed_losses": tuple(losses)})
