"""A path with little data overfits before the run ends, so each may be used as it stood at its own best milestone."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from dipaco.averaging.log import Log
from dipaco.data.token_files import decode_probe
from dipaco.model.path import PathModel
from dipaco.peer.storage.divergence import Gauge
from dipaco.peer.storage.milestones import stored_milestones
from dipaco.peer.storage.states import States
from dipaco.run.errors import DipacoError
from dipaco.run.folder import RunFolder
from dipaco.run.manifest import MAX_PROBE_SEQUENCES

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stop:
    milestone: int | None  # None is the present state
    rounds: tuple[int, ...]  # of the path's modules


def load_path_at(folder: RunFolder, model: PathModel, logs: Mapping[str, Log], path: int, stop: Stop | None) -> None:
    for slot, module in enumerate(folder.topology.paths[path].modules):
        # A new `States` each time, as one keeps what it has loaded, which would come to the whole model.
        model.write(slot, States(folder).at(logs[module], stop.rounds[slot] if stop else logs[module].round).weights)


def best_stop(folder: RunFolder, model: PathModel, logs: Mapping[str, Log], path: int) -> Stop:
    """By the loss on the path's probe documents, which neither training nor `eval` sees. It overwrites `model`."""
    ours = [logs[module] for module in folder.topology.paths[path].modules]
    present = Stop(None, tuple(log.round for log in ours))
    earlier = {rounds: number for number, rounds in stored_milestones(folder.store, ours).items()}
    earlier.pop(present.rounds, None)
    if not earlier and not Gauge().read(logs).diverged:
        raise DipacoError(
            f"Early stopping chooses among milestones, and {folder.path} has no earlier one of path "
            f"{folder.topology.paths[path].name}. Fetch them with `dipaco-peer pull --with-milestones`, or train on."
        )
    earlier[(0,) * len(ours)] = 0  # the seed model
    probes = [decode_probe(folder.store.get(file), folder.config) for file in folder.phase.probes_of(path)]
    rows = np.concatenate([each[: -(-MAX_PROBE_SEQUENCES // len(probes))] for each in probes], dtype=np.int64)

    def loss_at(stop: Stop) -> float:
        load_path_at(folder, model, logs, path, stop)
        loss = float(model.losses(rows).mean()) if len(rows) else 0
        return math.inf if math.isnan(loss) else loss

    best = min([present, *(Stop(number, rounds) for rounds, number in earlier.items())], key=loss_at)
    where = "its latest round" if best is present else f"milestone {best.milestone}"
    logger.info("Path %s is best at %s.", folder.topology.paths[path].name, where)
    return best
