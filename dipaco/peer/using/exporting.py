"""Writes one path as a folder that `transformers` loads without any code of ours."""

import secrets
import shutil
from pathlib import Path

import torch
from transformers import GenerationConfig, PreTrainedModel, TokenizersBackend
from transformers.utils.logging import disable_progress_bar

from dipaco.averaging.log import Log
from dipaco.data.tokenizer import Tokenizer
from dipaco.model.path import PathModel
from dipaco.peer.storage.divergence import Gauge
from dipaco.peer.storage.logbook import load_logs
from dipaco.peer.storage.switching import Logs
from dipaco.peer.using.early_stopping import best_stop, load_path_at
from dipaco.peer.using.loading import open_tokenizer
from dipaco.peer.using.model_card import model_card
from dipaco.run.errors import DipacoError
from dipaco.run.files import UNFINISHED, move_into_place, sync
from dipaco.run.folder import RunFolder


def export_path(folder: RunFolder, path: int, out: Path, early_stop: bool = False, logs: Logs | None = None) -> None:
    """`out` shows all of it or none."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise DipacoError(f"{out} exists and is not an empty folder. Choose another --out.")
    target = out.resolve()
    if target == Path.cwd() or target.is_mount():
        raise DipacoError(f"{out} is in use, so an export can't take its place. Give --out {out / 'model'}.")
    model, tokenizer, logs = load_alone(folder, logs or load_logs(folder), path, early_stop)
    card = model_card(folder, path, logs, diverged=not early_stop and Gauge().read(logs).diverged)
    scratch = target.with_name(f"{target.name}.{secrets.token_hex(4)}{UNFINISHED}")
    scratch.mkdir(parents=True)
    try:
        disable_progress_bar()
        model.save_pretrained(scratch)
        tokenizer.save_pretrained(scratch)
        (scratch / "README.md").write_text(card, encoding="utf-8")
        for file in scratch.iterdir():
            shutil.copymode(scratch / "README.md", file)  # safetensors would let only this user read the weights
            sync(file)
        move_into_place(scratch, target)  # fails if files have appeared there meanwhile
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def load_alone(
    folder: RunFolder, logs: Logs, path: int, early_stop: bool
) -> tuple[PreTrainedModel, TokenizersBackend, dict[str, Log]]:
    """One path as plain `transformers` objects, and the logs as far as it has them."""
    model, logs = PathModel(folder.config.model, folder.topology, torch.device("cpu")), dict(logs)
    if early_stop:
        stopped = zip(folder.topology.paths[path].modules, best_stop(folder, model, logs, path).rounds, strict=True)
        logs |= {module: logs[module].prefix(round) for module, round in stopped}
    load_path_at(folder, model, logs, path, None)
    tokenizer = open_tokenizer(folder)
    return _for_use(model, tokenizer.end_of_document), _plain_tokenizer(tokenizer, model.config.positions), logs


def _for_use(model: PathModel, end: int) -> PreTrainedModel:
    network = model.network
    network.config.update({"use_cache": True, "bos_token_id": end, "eos_token_id": end})
    network.generation_config = GenerationConfig(bos_token_id=end, eos_token_id=end, pad_token_id=end, use_cache=True)
    network.eval()
    return network


def _plain_tokenizer(tokenizer: Tokenizer, positions: int) -> TokenizersBackend:
    """As in training, nothing is put around a text, and a text that spells out a marker doesn't get its token."""
    inner = tokenizer.bare()
    end = inner.id_to_token(tokenizer.end_of_document)
    return TokenizersBackend(
        tokenizer_object=inner,
        eos_token=end,
        pad_token=end,
        model_max_length=positions,
        split_special_tokens=True,
        clean_up_tokenization_spaces=False,
    )
