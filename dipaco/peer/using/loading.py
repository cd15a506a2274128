"""Opens a run's folder as a model."""

from functools import cache, partial
from typing import Literal

import torch

from dipaco.averaging.state import State
from dipaco.data.splits import HeldOut
from dipaco.data.tokenizer import Tokenizer
from dipaco.model.device import compute_repeatably
from dipaco.model.path import PathModel
from dipaco.peer.storage.logbook import load_logs
from dipaco.peer.storage.switching import Logs
from dipaco.peer.using.early_stopping import best_stop, load_path_at
from dipaco.routing.features import Featuriser, featuriser
from dipaco.routing.routed import RoutedModel
from dipaco.routing.router import Router
from dipaco.routing.sharding import Dispatcher
from dipaco.run.folder import RunFolder

Split = Literal["validation", "test"]


def open_model(
    folder: RunFolder, device: torch.device, seed_only: bool = False, early_stop: bool = False, logs: Logs | None = None
) -> RoutedModel:
    """With `seed_only`, the model as it was before any round. With `early_stop`, each path at its best milestone."""
    compute_repeatably(folder.config.model, device)
    tokenizer, router = open_tokenizer(folder), open_router(folder)
    model = PathModel(folder.config.model, folder.topology, device)
    logs = logs or load_logs(folder)
    stop_of = cache(partial(best_stop, folder, model, logs))

    def load_path(path: int | None) -> None:
        if path is None or seed_only:
            _load_seed(folder, model)
        else:
            load_path_at(folder, model, logs, path, stop_of(path) if early_stop else None)

    def seed_model() -> PathModel:
        load_path(None)
        return model

    featurise = featuriser(folder.manifest.config, tokenizer, router.encoder, seed_model, device)
    names = tuple(path.name for path in folder.topology.paths)
    return RoutedModel(model, tokenizer, router, featurise, load_path, names)


def open_dispatcher(folder: RunFolder, device: torch.device) -> Dispatcher:
    """For the paths that there are after the last split."""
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
    model = PathModel(folder.config.model, folder.topology, device)
    _load_seed(folder, model)
    return model


def held_out(folder: RunFolder, split: Split) -> tuple[str, ...]:
    blob = folder.manifest.validation if split == "validation" else folder.manifest.test
    return HeldOut.parse(folder.store.get(blob)).documents


def _load_seed(folder: RunFolder, model: PathModel) -> None:
    for number, (seed, slot) in enumerate(zip(folder.manifest.seeds, folder.topology.slots, strict=True)):
        model.write(number, State.decode(folder.store.get(seed), slot.size).weights)
