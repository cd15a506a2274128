"""`export`: chooses the weights to export, has a format in `dipaco/export/` write them, and adds the model card."""

import gc
import logging
import secrets
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import iadd
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import get_args

import platformdirs
import torch
from transformers import PreTrainedModel, TokenizersBackend

from dipaco.averaging.codec import Vector
from dipaco.averaging.log import Log
from dipaco.data.tokenizer import Tokenizer
from dipaco.export import gguf, peft, plain, routed
from dipaco.export.checkpoint import Checkpoint, plain_tokenizer
from dipaco.export.hub import Repository
from dipaco.model.path import PathModel
from dipaco.run.base_model import Bits
from dipaco.run.errors import DipacoError
from dipaco.run.events import Progress, silent
from dipaco.run.files import UNFINISHED, move_into_place, sync
from dipaco.run.folder import RunFolder
from dipaco.storage.divergence import HealthReader
from dipaco.storage.states import States
from dipaco.storage.switching import Logs
from dipaco.workflows.load_model import best_stop, held_out, open_model, open_router, open_tokenizer, paths_of_shards
from dipaco.workflows.model_card import Contents, Figures, Format, base_on_hub, model_card

logger = logging.getLogger(__name__)
MUCH_WORSE = 1.05  # a ratio of perplexities
Heads = Sequence[Sequence[Log]]
"""For each exported path, its modules' logs up to the rounds that it is exported at."""


@dataclass(frozen=True)
class Request:
    out: Path | None = None
    path: int | None = None  # None is all of them
    early_stop: bool = False
    merged: bool = False
    format: Format = "transformers"
    bits: Bits | None = None  # of a GGUF file
    push: str | None = None  # OWNER/NAME on the hub
    public: bool = False
    evaluate: bool = True  # a model that is merged or pushed

    def __post_init__(self) -> None:
        if self.out is None and self.push is None:
            raise DipacoError("The export has nowhere to go. Give --out FOLDER, --push OWNER/NAME or both.")
        if self.public and self.push is None:
            raise DipacoError("--public is for a repository on the hub. Add --push OWNER/NAME, or leave it out.")
        if self.merged and self.path is not None:
            raise DipacoError("--merged averages all the paths, and --path takes one. Give one or the other.")
        if self.format not in get_args(Format) or self.bits not in (None, *get_args(Bits)):
            raise DipacoError(f"The formats are {', '.join(get_args(Format))}, and gguf takes 16, 8 or 4 bits.")
        if self.bits and self.format != "gguf":
            raise DipacoError("--bits is for a GGUF file. Add --format gguf, or leave it out.")
        if not (self.evaluate or self.merged or self.push):
            raise DipacoError("--no-eval skips the scoring that --merged and --push do. Leave it out.")


def export(
    folder: RunFolder, logs: Logs, request: Request, device: torch.device, progress: Progress = silent
) -> Contents:
    """Export a run. `request.out` appears complete, or not at all."""
    paths = range(len(folder.topology.paths)) if request.path is None else [request.path]
    only = paths[0] if len(paths) == 1 else None
    contents = Contents(only, request.merged and only is None, request.format, request.bits or 16)
    target, tokenizer = request.out and _free_folder(request.out), open_tokenizer(folder)
    _require_exportable(folder, tokenizer, contents)
    repository = None if request.push is None else Repository(request.push, request.public, folder.id)
    if repository:
        contents = replace(contents, licence=repository.licence_for(base_on_hub(folder)))
    heads = _heads(folder, logs, paths, request.early_stop, device)
    if request.evaluate and (request.merged or repository):
        contents = replace(contents, figures=_figures(folder, logs, heads, request, device, progress))
        gc.collect()  # the model that was scored
    latest = {log.rules.module: log for log in sorted((log for own in heads for log in own), key=lambda log: log.round)}
    diverged = not request.early_stop and HealthReader().read(logs).diverged
    with ExitStack() as stack:
        if target is None:  # not in /tmp, which may be memory
            cache = platformdirs.user_cache_path("dipaco", ensure_exists=True)
            target = Path(stack.enter_context(TemporaryDirectory(prefix="export-", dir=cache))) / "model"
        with _appearing_at_once(target) as scratch:
            progress("Writing the export", 0, 1)
            _write(folder, logs, heads, tokenizer, contents, scratch)
            card = model_card(folder, contents, dict(logs) | latest, diverged)
            (scratch / "README.md").write_text(card, encoding="utf-8")
            for file in scratch.iterdir():
                shutil.copymode(scratch / "README.md", file)  # safetensors would let only this user read the weights
            progress("Writing the export", 1, 1)
        if repository:
            repository.upload(target, is_kept=bool(request.out), progress=progress)
    return contents


def load_alone(
    folder: RunFolder, logs: Logs, path: int, early_stop: bool, device: torch.device
) -> tuple[PreTrainedModel, TokenizersBackend]:
    """Return one path as plain `transformers` objects, on the CPU."""
    heads, tokenizer = _heads(folder, logs, [path], early_stop, device), open_tokenizer(folder)
    network = Checkpoint(folder, tokenizer, _averaged(folder, heads)).in_memory()
    return network, plain_tokenizer(tokenizer, folder.config.model.positions)


def _require_exportable(folder: RunFolder, tokenizer: Tokenizer, contents: Contents) -> None:
    if contents.format == "peft":
        peft.require_exportable(folder)
    elif contents.format == "gguf":
        gguf.require_exportable(folder, tokenizer)
    elif contents.is_routed:
        routed.require_exportable(folder)
    if contents.is_routed and contents.format != "transformers":
        raise DipacoError(
            f"--format {contents.format} has no router, and the run has {len(folder.topology.paths):,} paths. "
            f"Add --merged for their average, or name one, as in --path {folder.topology.paths[0].name}."
        )


def _write(folder: RunFolder, logs: Logs, heads: Heads, tokenizer: Tokenizer, contents: Contents, out: Path) -> None:
    weights = _averaged(folder, heads)
    if contents.is_routed:
        experts = _experts(folder, logs, heads)
        routed.write(folder, tokenizer, open_router(folder), paths_of_shards(folder), experts, out)
    elif contents.format == "peft":
        peft.write(folder, tokenizer, weights, out)
    elif contents.format == "gguf":
        gguf.write(folder, tokenizer, Checkpoint(folder, tokenizer, weights), contents.bits, out)
    else:
        plain.write(folder, tokenizer, Checkpoint(folder, tokenizer, weights), out)


def _heads(folder: RunFolder, logs: Logs, paths: Sequence[int], early_stop: bool, device: torch.device) -> Heads:
    heads = [[logs[module] for module in folder.topology.paths[path].modules] for path in paths]
    if not early_stop:
        return heads
    model = PathModel.of_run(folder, device)
    return [
        [log.prefix(round) for log, round in zip(own, best_stop(folder, model, logs, path).rounds, strict=True)]
        for path, own in zip(paths, heads, strict=True)
    ]


def _read(folder: RunFolder, log: Log) -> Vector:
    return States(folder).at(log, log.round).weights  # a new `States` each time, as one keeps what it has loaded


def _averaged(folder: RunFolder, heads: Heads) -> Iterator[Vector]:
    """Yield each slot's mean over the paths. Of adapters that is the mean of each factor, which keeps their rank."""
    for logs in zip(*heads, strict=True):
        distinct = {(log.rules.module, log.round): log for log in logs}
        counts = Counter((log.rules.module, log.round) for log in logs)
        terms = (_read(folder, distinct[key]) * (count / len(logs)) for key, count in counts.items())
        yield reduce(iadd, terms)


def _figures(
    folder: RunFolder, logs: Logs, heads: Heads, request: Request, device: torch.device, progress: Progress
) -> Figures:
    """Score what is exported, and the routed model, on the same tokens as `eval`."""
    model, texts = open_model(folder, device, early_stop=request.early_stop, logs=logs), held_out(folder, "validation")

    def load_exported(_: int | None) -> None:
        for slot, weights in enumerate(_averaged(folder, heads)):
            model.model.write(slot, weights)

    def perplexity_with(load: Callable[[int | None], None], stage: str) -> float:
        alone = replace(model, load_path=load, path_of_shard=[0] * len(model.path_of_shard))
        return alone.score(texts, lambda _, *counts: progress(stage, *counts)).perplexity

    score = model.score(texts, progress)
    perplexity = whole = score.perplexity_each_window or score.perplexity
    if len(model.path_names) > 1 and (len(heads) == 1 or request.merged):
        perplexity = perplexity_with(load_exported, "Scoring the export")
    start = perplexity_with(lambda _: model.load_path(None), "Scoring the starting model") if request.push else None
    figures = Figures(perplexity, whole, score.tokens, start)
    if request.merged and figures.perplexity > MUCH_WORSE * figures.routed:
        logger.warning(
            "Averaging loses much here: the perplexity is %s higher than the routed model's. The paths have grown "
            "apart, as after an early split. To keep what they learned, export without --merged.",
            f"{figures.perplexity / figures.routed - 1:,.0%}",
        )
    return figures


def _experts(folder: RunFolder, logs: Logs, heads: Heads) -> routed.Experts:
    """Name each state once. Paths that stop early may take a module that they share at different rounds."""
    read: dict[str, Callable[[], Vector]] = {}

    def named(log: Log) -> str:
        name = f"{log.rules.module}-round{log.round}"
        read[name] = partial(_read, folder, log)
        return name

    seed = [named(logs[module].prefix(0)) for module in folder.topology.paths[0].modules]
    return routed.Experts([list(map(named, own)) for own in heads], seed, read)


def _free_folder(out: Path) -> Path:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise DipacoError(f"{out} exists and is not an empty folder. Choose another --out.")
    target = out.resolve()
    if target == Path.cwd() or target.is_mount():
        raise DipacoError(f"{out} is in use, so an export can't take its place. Give --out {out / 'model'}.")
    return target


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
