"""Opens a run's folder as a model."""

from typing import Literal

import torch

from dipaco.averaging.state import State
from dipaco.data.splits import HeldOut
from dipaco.data.tokenizer import Tokenizer
from dipaco.model.device import compute_repeatably
from dipaco.model.path import PathModel
from dipaco.peer.logbook import load_logs
from dipaco.peer.states import States
from dipaco.routing.kmeans import Router
from dipaco.routing.routed import RoutedModel
from dipaco.run.folder import RunFolder

Split = Literal["validation", "test"]


def open_model(folder: RunFolder, device: torch.device, seed_only: bool = False) -> RoutedModel:
    """With `seed_only`, the model as it was before any round."""
    manifest, config = folder.manifest, folder.config.model
    compute_repeatably(config, device)
    tokenizer = Tokenizer(folder.store.get(manifest.tokenizer))
    router = Router.decode(folder.store.get(manifest.router), config)
    model = PathModel(config, folder.topology, device)
    logs, states = load_logs(folder), States(folder)

    def load_path(path: int | None) -> None:
        for index, slot in enumerate(folder.topology.slots):
            if path is None or seed_only:
                state = State.decode(folder.store.get(manifest.seeds[index]), slot.size)
            else:
                state = states.at_head(logs[folder.topology.paths[path].modules[index]])
            model.write(index, state.weights)

    return RoutedModel(model, tokenizer, router, load_path)


def held_out(folder: RunFolder, split: Split) -> tuple[str, ...]:
    blob = folder.manifest.validation if split == "validation" else folder.manifest.test
    return HeldOut.parse(folder.store.get(blob)).documents
