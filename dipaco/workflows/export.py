"""`export`: writes one path and its model card to a folder. A format is one function: see `WriteModel`."""

import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers import GenerationConfig, PreTrainedModel, TokenizersBackend

from dipaco.averaging.log import Log
from dipaco.data.tokenizer import Tokenizer
from dipaco.model.adapters import merged
from dipaco.model.path import PathModel
from dipaco.run.errors import DipacoError
from dipaco.run.files import UNFINISHED, move_into_place, sync
from dipaco.run.folder import RunFolder
from dipaco.run.local_base import base_paths
from dipaco.run.markers import Markers
from dipaco.storage.divergence import HealthReader
from dipaco.storage.logs import load_logs
from dipaco.storage.switching import Logs
from dipaco.workflows import export_transformers
from dipaco.workflows.load_model import best_stop, load_path_at, open_tokenizer
from dipaco.workflows.model_card import model_card

WriteModel = Callable[[PreTrainedModel, TokenizersBackend, Path], None]
"""An export format. It writes a model and its tokenizer into an empty folder, which nobody else sees until it ends."""


def export_path(
    folder: RunFolder,
    path: int,
    out: Path,
    early_stop: bool = False,
    logs: Logs | None = None,
    write: WriteModel = export_transformers.write,
) -> None:
    """Export a path. `out` appears complete, or not at all."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise DipacoError(f"{out} exists and is not an empty folder. Choose another --out.")
    target = out.resolve()
    if target == Path.cwd() or target.is_mount():
        raise DipacoError(f"{out} is in use, so an export can't take its place. Give --out {out / 'model'}.")
    model, tokenizer, logs = load_alone(folder, logs or load_logs(folder), path, early_stop)
    card = model_card(folder, path, logs, diverged=not early_stop and HealthReader().read(logs).diverged)
    with _appearing_at_once(target) as scratch:
        write(model, tokenizer, scratch)
        (scratch / "README.md").write_text(card, encoding="utf-8")
        for file in filter(Path.is_file, scratch.rglob("*")):
            shutil.copymode(scratch / "README.md", file)  # safetensors would let only this user read the weights


@contextmanager
def _appearing_at_once(target: Path) -> Iterator[Path]:
    """Yield a scratch folder, and rename it to `target` if the block succeeds."""
    scratch = target.with_name(f"{target.name}.{secrets.token_hex(4)}{UNFINISHED}")
    scratch.mkdir(parents=True)
    try:
        yield scratch
        for each in scratch.rglob("*"):
            sync(each)
        move_into_place(scratch, target)  # fails if files have appeared there meanwhile
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def load_alone(
    folder: RunFolder, logs: Logs, path: int, early_stop: bool
) -> tuple[PreTrainedModel, TokenizersBackend, dict[str, Log]]:
    """Return one path as plain `transformers` objects, and the logs up to the rounds that it was loaded at."""
    model, logs = PathModel.of_run(folder, torch.device("cpu"), bits=16), dict(logs)
    if early_stop:
        stopped = zip(folder.topology.paths[path].modules, best_stop(folder, model, logs, path).rounds, strict=True)
        logs |= {module: logs[module].prefix(round) for module, round in stopped}
    load_path_at(folder, model, logs, path, None)
    tokenizer = open_tokenizer(folder)
    network = model.network
    if folder.manifest.base:
        network = merged(model.config, base_paths(folder.manifest.base), network)
    return _for_inference(network, tokenizer), _plain_tokenizer(tokenizer, model.config.positions), logs


def _for_inference(network: PreTrainedModel, tokenizer: Tokenizer) -> PreTrainedModel:
    roles, stops = _roles(tokenizer), tokenizer.stops
    starts = tokenizer.start_of_document, (tokenizer.markers or Markers()).bos_token_id, roles.get("bos_token")
    ids = {
        "bos_token_id": next((each for each in starts if each is not None), tokenizer.end_of_document),
        "eos_token_id": stops if len(stops) > 1 else stops[0],
    }
    network.config.update({"use_cache": True, **ids})
    network.generation_config = GenerationConfig.from_dict(
        {"use_cache": True, "pad_token_id": roles["pad_token"], **ids}
    )
    network.eval()
    return network


def _roles(tokenizer: Tokenizer) -> dict[str, int]:
    given = {str(role): token for role, token in (tokenizer.markers or Markers()).roles.items()}
    return {"eos_token": tokenizer.end_of_document, "pad_token": tokenizer.end_of_document} | given


def _plain_tokenizer(tokenizer: Tokenizer, positions: int) -> TokenizersBackend:
    """Return a `transformers` tokenizer that gives the same ids as in training."""
    inner, markers = tokenizer.for_export(), tokenizer.markers or Markers()
    templates = markers.chat_templates
    return TokenizersBackend(
        tokenizer_object=inner,
        **{role: inner.id_to_token(token) for role, token in _roles(tokenizer).items()},
        extra_special_tokens=[inner.id_to_token(token) for token in markers.others],
        chat_template=templates["default"] if templates.keys() == {"default"} else dict(templates) or None,
        model_max_length=positions,
        model_input_names=["input_ids", "attention_mask"],  # transformers 4 would add token types
        split_special_tokens=tokenizer.splits_special_tokens,
        clean_up_tokenization_spaces=False,
    )
