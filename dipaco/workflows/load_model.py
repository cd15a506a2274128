"""Opens a run's folder as a model, with each path at its head, at a milestone or at its own best point."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Literal

import numpy as np
import torch

from dipaco.averaging.log import Log
from dipaco.averaging.state import State
from dipaco.data.splits import HeldOut
from dipaco.data.token_files import decode_probe
from dipaco.data.tokenizer import Tokenizer
from dipaco.model.device import compute_repeatably
from dipaco.model.memory import require_room_to_infer
from dipaco.model.path import PathModel
from dipaco.routing.routed_model import RoutedModel
from dipaco.routing.router import Featuriser, Router, featuriser
from dipaco.routing.sharding import Dispatcher
from dipaco.run.errors import DipacoError
from dipaco.run.folder import RunFolder
from dipaco.run.manifest import MAX_PROBE_SEQUENCES
from dipaco.storage.divergence import HealthReader
from dipaco.storage.logs import load_logs
from dipaco.storage.progress import stored_milestones
from dipaco.storage.states import States
from dipaco.storage.switching import Logs

logger = logging.getLogger(__name__)
SplitName = Literal["validation", "test"]


@dataclass(frozen=True)
class Stop:
    """A point in a path's training at which early stopping may take it."""

    milestone: int | None  # None is the present state
    rounds: tuple[int, ...]  # of the path's modules


def load_path_at(folder: RunFolder, model: PathModel, logs: Mapping[str, Log], path: int, stop: Stop | None) -> None:
    """Write a path's weights into `model`, as of `stop` or else of the heads of its logs."""
    for slot, module in enumerate(folder.topology.paths[path].modules):
        # A new `States` each time, as one keeps what it has loaded, which would come to the whole model.
        model.write(slot, States(folder).at(logs[module], stop.rounds[slot] if stop else logs[module].round).weights)


def best_stop(folder: RunFolder, model: PathModel, logs: Mapping[str, Log], path: int) -> Stop:
    """Return the point at which a path has its lowest loss. It overwrites `model`.

    The loss is on the path's probe documents, which neither training nor `eval` sees.
    """
    ours = [logs[module] for module in folder.topology.paths[path].modules]
    present = Stop(None, tuple(log.round for log in ours))
    earlier = {rounds: number for number, rounds in stored_milestones(folder.store, ours).items()}
    earlier.pop(present.rounds, None)
    if not earlier and not HealthReader().read(logs).warning:
        raise DipacoError(
            f"Early stopping chooses among milestones, and {folder.path} has no earlier one of path "
            f"{folder.topology.paths[path].name}. Fetch them with `dipaco-peer pull --with-milestones`, or train on."
        )
    earlier[(0,) * len(ours)] = 0  # the seed model
    probes = [decode_probe(folder.store.get(file), folder.config) for file in folder.phase.probes_of(path)]
    if not any(map(len, probes)):  # others' text still shows whether it has diverged
        probes = [decode_probe(folder.store.get(shard.probe), folder.config) for shard in folder.manifest.shards]
    rows = np.concatenate([each[: -(-MAX_PROBE_SEQUENCES // len(probes))] for each in probes], dtype=np.int64)

    def loss_at(stop: Stop) -> float:
        load_path_at(folder, model, logs, path, stop)
        loss = float(model.losses(rows).mean()) if len(rows) else 0
        return math.inf if math.isnan(loss) else loss

    best = min([present, *(Stop(number, rounds) for rounds, number in earlier.items())], key=loss_at)
    where = "its latest round" if best is present else f"milestone {best.milestone}"
    logger.info("Path %s is best at %s.", folder.topology.paths[path].name, where)
    return best


def open_model(
    folder: RunFolder, device: torch.device, early_stop: bool = False, logs: Logs | None = None
) -> RoutedModel:
    """Open a run for inference: with `early_stop`, at each path's best."""
    compute_repeatably(folder.config.model, device)
    require_room_to_infer(folder.config.model, device)
    tokenizer, model = open_tokenizer(folder), PathModel.of_run(folder, device)
    logs = logs or load_logs(folder)
    stop_of = cache(partial(best_stop, folder, model, logs))

    def load_path(path: int | None) -> None:
        if path is None:
            _load_seed(folder, model)
        else:
            load_path_at(folder, model, logs, path, stop_of(path) if early_stop else None)

    return routed_model(folder, model, tokenizer, load_path)


def routed_model(
    folder: RunFolder, model: PathModel, tokenizer: Tokenizer, load_path: Callable[[int | None], None]
) -> RoutedModel:
    """Put the run's router in front of a model, into which `load_path` writes a path."""

    def seed_model() -> PathModel:
        load_path(None)
        return model

    router = open_router(folder)
    featurise = featuriser(folder.manifest.config, tokenizer, router.encoder, seed_model, model.device)
    names = tuple(path.name for path in folder.topology.paths)
    path_of_shard = paths_of_shards(folder)
    return RoutedModel(
        model, tokenizer, router, featurise, load_path, names, path_of_shard, folder.config.router.reads_all
    )


def paths_of_shards(folder: RunFolder) -> list[int]:
    """Return the present path for each of the router's choices."""
    phase = folder.phase
    return [phase.ancestor(shard, phase.paths) for shard in range(len(phase.manifest.shards))]


def open_dispatcher(folder: RunFolder, device: torch.device) -> Dispatcher:
    """Return a dispatcher to the paths that there are after the last split."""
    config, tokenizer, router = folder.manifest.config, open_tokenizer(folder), open_router(folder)

    def featuriser_on(device: torch.device) -> Featuriser:
        seed_model = cache(partial(open_seed_model, folder, device))
        featurise = featuriser(config, tokenizer, router.encoder, seed_model, device)
        featurise([])  # loads what it needs now, before threads share it
        return featurise

    return Dispatcher(config, router, featuriser_on, device)


def open_tokenizer(folder: RunFolder) -> Tokenizer:
    manifest = folder.manifest
    return Tokenizer(folder.store.get(manifest.tokenizer), manifest.end_of_document, manifest.markers)


def open_router(folder: RunFolder) -> Router:
    return Router.decode(folder.store.get(folder.manifest.router), folder.manifest.config)


def open_seed_model(folder: RunFolder, device: torch.device) -> PathModel:
    model = PathModel.of_run(folder, device)
    _load_seed(folder, model)
    return model


def held_out(folder: RunFolder, split: SplitName) -> tuple[str, ...]:
    """Return the documents of a held-out split."""
    blob = folder.manifest.validation if split == "validation" else folder.manifest.test
    return HeldOut.parse(folder.store.get(blob)).read()


def added_held_out(folder: RunFolder, split: SplitName) -> tuple[str, ...]:
    """Return the documents that are held out of the text that was added to a run."""
    if (added := folder.manifest.added) is None:
        return ()
    return HeldOut.parse(folder.store.get(added.validation if split == "validation" else added.test)).read()


def _load_seed(folder: RunFolder, model: PathModel) -> None:
    for number, (seed, slot) in enumerate(zip(folder.manifest.seeds, folder.topology.slots, strict=True)):
        model.write(number, State.decode(folder.store.get(seed), slot.size).weights)
