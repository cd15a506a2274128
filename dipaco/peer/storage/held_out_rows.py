"""The held-out sequences on which loss is measured during a run. All trainers of a path use the same ones."""

from collections.abc import Sequence

import numpy as np

from dipaco.data.token_files import Stored, decode_probe
from dipaco.run.config import Config
from dipaco.run.store import Blob, Store

POINTS_IN_A_RUN = 100
HELD_OUT_WITHIN_ROUNDS = 16  # a trainer measures it at least so often
LEAST_SEQUENCES, MOST_SEQUENCES = 8, 32
SHARE_OF_A_ROUND = 0.01  # of its sequences
MOST_FILES = 4


def sequences_measured(config: Config) -> int:
    share = int(SHARE_OF_A_ROUND * config.training.inner_steps * config.training.batch_size)
    return min(max(share, LEAST_SEQUENCES), MOST_SEQUENCES)


def held_out_rows(store: Store, probes: Sequence[Blob], config: Config) -> Stored | None:
    """From the probe files of a path's shards. None if they are empty."""
    files = [decode_probe(store.get(file), config) for file in probes[:MOST_FILES]]
    each = sequences_measured(config) // len(files)
    rows = np.concatenate([rows[:: max(1, len(rows) // each)][:each] for rows in files])
    return rows if len(rows) else None
