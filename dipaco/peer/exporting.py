"""Writes one path as a folder that `transformers` loads without any code of ours."""

import secrets
import shutil
from pathlib import Path

import torch
from transformers import GenerationConfig, TokenizersBackend
from transformers.utils.logging import disable_progress_bar

from dipaco.data.tokenizer import Tokenizer
from dipaco.model.path import PathModel
from dipaco.peer.logbook import load_logs
from dipaco.peer.model_card import model_card
from dipaco.peer.using import open_model
from dipaco.run.errors import DipacoError
from dipaco.run.files import UNFINISHED, move_into_place, sync
from dipaco.run.folder import RunFolder


def export_path(folder: RunFolder, path: int, out: Path) -> None:
    """`out` shows all of it or none."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise DipacoError(f"{out} exists and is not an empty folder. Choose another --out.")
    target = out.resolve()
    if target == Path.cwd() or target.is_mount():
        raise DipacoError(f"{out} is in use, so an export can't take its place. Give --out {out / 'model'}.")
    routed = open_model(folder, torch.device("cpu"))
    routed.load_path(path)
    card = model_card(folder, path, load_logs(folder))
    scratch = target.with_name(f"{target.name}.{secrets.token_hex(4)}{UNFINISHED}")
    scratch.mkdir(parents=True)
    try:
        _save_model(routed.model, routed.tokenizer.end_of_document, scratch)
        _save_tokenizer(routed.tokenizer, routed.model.config.positions, scratch)
        (scratch / "README.md").write_text(card, encoding="utf-8")
        for file in scratch.iterdir():
            shutil.copymode(scratch / "README.md", file)  # safetensors would let only this user read the weights
            sync(file)
        move_into_place(scratch, target)  # fails if files have appeared there meanwhile
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _save_model(model: PathModel, end: int, place: Path) -> None:
    disable_progress_bar()
    network = model.network
    network.config.update({"use_cache": True, "bos_token_id": end, "eos_token_id": end})
    network.generation_config = GenerationConfig(bos_token_id=end, eos_token_id=end, pad_token_id=end, use_cache=True)
    network.save_pretrained(place)


def _save_tokenizer(tokenizer: Tokenizer, positions: int, place: Path) -> None:
    """As in training, nothing is put around a text, and a text that spells out a marker doesn't get its token."""
    inner = tokenizer.bare()
    end = inner.id_to_token(tokenizer.end_of_document)
    TokenizersBackend(
        tokenizer_object=inner,
        eos_token=end,
        pad_token=end,
        model_max_length=positions,
        split_special_tokens=True,
        clean_up_tokenization_spaces=False,
    ).save_pretrained(place)
