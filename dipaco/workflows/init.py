"""`init`: from text to a signed run, or to one whose shards `prepare` has yet to write."""

import math
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from dipaco.averaging.state import State
from dipaco.data.plan import Plan
from dipaco.data.preparation import Preparation
from dipaco.data.sizing import sized_for_corpus, sized_for_tokens
from dipaco.data.sources import Sources
from dipaco.data.splits import HeldOut, Splits, choose_splits
from dipaco.data.survey import DocumentCounts, Survey, documents_within
from dipaco.data.tokenizer import OUR_END, Tokenizer, in_batches, refuse_if_lossy, refuse_if_unwritten
from dipaco.model.device import compute_repeatably
from dipaco.model.memory import training_bits
from dipaco.model.path import PathModel, parameter_shapes
from dipaco.model.warm_start import load_pretrained
from dipaco.routing.fitting import Corpus
from dipaco.routing.sharding import probe_files
from dipaco.run.base_model import BaseFiles
from dipaco.run.config import Config
from dipaco.run.errors import DipacoError, Invalid, plain
from dipaco.run.events import Progress
from dipaco.run.files import UNFINISHED, locked
from dipaco.run.folder import BASE, BLOBS, MANIFEST, RunFolder, require_room_for_run
from dipaco.run.keys import Key
from dipaco.run.local_base import obtain_base, pin_base
from dipaco.run.manifest import MAX_SHARD_FILES, Manifest, Shard, ShardIndex
from dipaco.run.model_config import FROM_A_FOLDER, LEAST_VOCABULARY
from dipaco.run.presets import TRAINED_TOKENIZERS, overridden
from dipaco.run.pretrained import has_own_head, is_folder, reading, weight_files
from dipaco.run.signed import sign
from dipaco.run.store import Store
from dipaco.run.tickets import TICKET_FILE, Ticket, save_ticket
from dipaco.run.topology import Topology, build_topology, topology_of
from dipaco.workflows.fitting import check_first_router, fit_router, train_seed, with_seed_losses
from dipaco.workflows.prepare import Preparer
from dipaco.workflows.sign_index import sign_index

STAGING = f"init{UNFINISHED}"
FILES_FILLED = 0.9  # of the limit; the rest is for partly filled ones, and for an estimate that is off
ENDLESS_TOKENS = 1e18  # of a corpus that never limits a run
CHARACTERS_PER_TOKEN = 4  # a guess, until there is a tokenizer


@dataclass(frozen=True)
class CreatedRun:
    folder: RunFolder
    tally: (
        DocumentCounts  # of every record if the run is prepared, and otherwise of those that were read for the sample
    )
    survey: Survey


def create_run(
    path: Path,
    config: Config,
    sources: Sources,
    key: Key,
    device: torch.device,
    progress: Progress,
    prepare: bool = True,
) -> CreatedRun:
    check_first_router(config)
    with _staged(path) as staging:
        config, tokenizer, survey, splits = _read(_fetch_pretrained(config, progress), sources, progress)
        tokens = _estimate_tokens(config, survey, tokenizer, splits.sample)
        asked = sized_for_tokens(config, ENDLESS_TOKENS).training.tokens_per_path
        config = sized_for_corpus(config, tokenizer, splits, tokens)
        compute_repeatably(config.model, device)
        manifest = _build(staging, config, tokenizer, splits, tokens, device, progress)
        ticket = Ticket.generate() if config.swarm.access == "ticket" else None
        manifest = manifest.model_copy(update={"ticket": ticket and ticket.key.id})
        folder, tally = RunFolder(staging / "run", sign(key, manifest)), survey.tally
        folder.save_manifest()
        plan = Plan.of(folder.id, sources, survey, splits, tokens)
        if config.training.tokens_per_path < asked:
            plan = plan.model_copy(update={"uncut_tokens": asked * config.described_paths})
        del splits
        preparation = Preparation(folder)
        preparation.save_plan(plan)
        if prepare:
            preparation.agree_on(1)
            record = Preparer(folder, plan, device, progress).prepare(sources.parts, 0, 1)
            preparation.clear_workplace(0)
            folder, tally = sign_index(folder, [record], key), record.tally
        if ticket:
            save_ticket(path / TICKET_FILE, ticket, private=False)
        kept = [BASE] if manifest.base and not manifest.base.hub else []
        for name in (BLOBS, *kept, preparation.path.name, MANIFEST):
            (folder.path / name).rename(path / name)
    obtain_base(folder := RunFolder(path, folder.signed))  # the cache's links may lead to the scratch folder
    return CreatedRun(folder, tally, survey)


@contextmanager
def _staged(path: Path) -> Iterator[Path]:
    """Yield a scratch folder inside `path`. On any failure, `path` is left as it was found."""
    require_room_for_run(path, ignoring=STAGING)
    created = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    with locked(path, "Wait for it, or choose another folder."):
        require_room_for_run(path, ignoring=STAGING)
        shutil.rmtree(path / STAGING, ignore_errors=True)  # left by an `init` that was killed
        try:
            yield path / STAGING
        finally:
            shutil.rmtree(path / STAGING, ignore_errors=True)
            for folder in created:
                with suppress(OSError):  # it isn't empty if the run was made
                    folder.rmdir()


def _fetch_pretrained(config: Config, progress: Progress) -> Config:
    """Fetch a warm start's weights before the corpus costs any time. Untie a head that its config wrongly ties."""
    if not (source := config.model.init_from):
        return config
    progress("Fetching the pretrained model", 0, 1)
    weight_files(source)
    untied = not config.model.base and has_own_head(source)
    progress("Fetching the pretrained model", 1, 1)
    return overridden(config, ["model.tie_embeddings=false"]) if untied else config


def _read(config: Config, sources: Sources, progress: Progress) -> tuple[Config, Tokenizer, Survey, Splits]:
    data, more = config.data, len(sources.parts) - 1
    origin = plain(sources.parts[0].name, 1000) + (f" and {more:,} more" if more else "")
    origin += ", up to the cap," if data.max_documents or data.max_tokens else ""
    most = data.max_documents or math.inf
    surveying = partial(Survey, sources.parts, progress, scan_bytes=data.scan_mb * 1e6)
    pretrained, tokenizer = bool(config.model.init_from), None
    if pretrained or data.tokenizer not in TRAINED_TOKENIZERS:
        tokenizer = Tokenizer.named(data.tokenizer, pretrained)
        config = _with_tokenizer(config, tokenizer)
    sources.also_end_at(tokenizer.end_marker if tokenizer else OUR_END)
    if data.max_tokens:
        start = surveying(most, CHARACTERS_PER_TOKEN * data.max_tokens)
        tokenizer = tokenizer or _train_tokenizer(config, choose_splits(start, config, origin), progress)
        most = min(most, documents_within(data.max_tokens, surveying(most, scan_bytes=math.inf), tokenizer))
    survey = surveying(most)
    splits = choose_splits(survey, config, origin)
    if tokenizer and tokenizer.markers:
        remedy = "Give model.init_from a model" if pretrained else "Set data.tokenizer=bpe, or give one"
        refuse_if_lossy(tokenizer, splits.sample, f"{remedy} that was made for such text.")
    config = _with_conversations(config) if survey.conversations else config
    tokenizer = (tokenizer or _train_tokenizer(config, splits, progress)).for_corpus(splits.sample, config.is_chat)
    refuse_if_unwritten(tokenizer, splits.sample)
    return config, tokenizer, survey, splits


def _with_conversations(config: Config) -> Config:
    if config.data.packing in ("buckets", "chunks"):
        raise DipacoError(
            f'The sources have conversations, which data.packing = "{config.data.packing}" would cut or join. '
            "Leave out data.packing, and any settings of buckets or of the curriculum."
        )
    return config.packed_as("conversations")


def _estimate_tokens(config: Config, survey: Survey, tokenizer: Tokenizer, sample: Sequence[str]) -> int:
    """Estimate the corpus's tokens. Refuse one that needs too many files, before the seed model costs any time."""
    some = next(in_batches(sample))
    tokens = int(survey.estimated_characters * sum(map(len, tokenizer.encode(some))) / sum(map(len, some)))
    stored = tokens * config.router.overlap
    if (files := stored // config.data.file_tokens) > FILES_FILLED * MAX_SHARD_FILES:
        raise DipacoError(
            f"About {tokens:,} tokens would take {files:,} token files, and a run may have {MAX_SHARD_FILES:,} in all. "
            f"Give --set data.file_tokens={2 * stored // MAX_SHARD_FILES} or more, or fewer sources."
        )
    return tokens


def _train_tokenizer(config: Config, splits: Splits, progress: Progress) -> Tokenizer:
    progress("Training the tokenizer", 0, 1)
    tokenizer = Tokenizer.train(splits.sample, config.model.vocabulary, config.data.tokenizer)
    progress("Training the tokenizer", 1, 1)
    return tokenizer


def _with_tokenizer(config: Config, tokenizer: Tokenizer) -> Config:
    """Fit the settings to a given tokenizer. The manifest is public, so it doesn't say where the file was."""
    model = config.model
    if not model.init_from:
        model = model.model_copy(update={"vocabulary": max(LEAST_VOCABULARY, tokenizer.size)})
    elif tokenizer.size > model.vocabulary:
        raise DipacoError(
            f"The tokenizer of {plain(model.init_from, 1000)} has {tokenizer.size:,} tokens, with the one that ends a "
            f"document, but the model has only {model.vocabulary:,}. Give it the tokenizer that it was trained with."
        )
    data = config.data.model_copy(update={"tokenizer": "given"})
    try:
        return Config.parse(config.model_copy(update={"model": model, "data": data}).encode())
    except Invalid as error:
        raise DipacoError(f"A tokenizer of {tokenizer.size:,} tokens gives a {error}. Choose a smaller one.") from None


def _start_from(
    source: str, model: PathModel, config: Config, path: Path, progress: Progress
) -> tuple[Config, BaseFiles | None]:
    """Load the pretrained weights. The manifest's settings, which it returns, may name a hub model but no folder."""
    progress("Loading the pretrained model", 0, 1)
    base = None
    if model.adapted:
        base = pin_base(weight_files(source), path)
        with reading(source):
            model.load_base(base, plain(source, 1000))
            model.adapted.check_causal(model.config.vocabulary)
    else:
        load_pretrained(model.network, source)
    progress("Loading the pretrained model", 1, 1)
    public = config.model.model_copy(update={"init_from": FROM_A_FOLDER if is_folder(source) else source})
    return config.model_copy(update={"model": public}), base


def _seed_model(config: Config, topology: Topology, device: torch.device) -> PathModel:
    """A base that is only checked stays on the CPU, where files in 16 bits are mapped and take no memory."""
    base, bits = config.model.base, None
    if config.seed_model.steps:
        bits = training_bits(config, device)
    elif base and config.model.init_from and not config.router.reads_model:
        stored = sum(file.stat().st_size for file in weight_files(config.model.init_from))
        device, bits = torch.device("cpu"), 16 if stored < 3 * base.parameters else None
    return PathModel(config.model, topology, device, config.seed, bits)


def _build(
    staging: Path,
    config: Config,
    tokenizer: Tokenizer,
    splits: Splits,
    corpus_tokens: int,
    device: torch.device,
    progress: Progress,
) -> Manifest:
    store = Store(staging / "run" / BLOBS)
    topology = build_topology(config, parameter_shapes(config.model))
    model = _seed_model(config, topology, device)
    base = None
    if config.model.init_from:
        config, base = _start_from(config.model.init_from, model, config, staging / "run", progress)
    if config.seed_model.steps:
        train_seed(model, staging / "sample", config, tokenizer, splits.sample, progress)
    fitted = fit_router(model, config, tokenizer, splits.sample, Corpus(corpus_tokens, len(splits.probe)), progress)
    topology = topology_of(topology.slots, fitted.config.shapes)
    probes = map(store.put, probe_files(fitted.config, splits.probe, tokenizer, fitted.route))
    manifest = Manifest(
        created_ms=time.time_ns() // 1_000_000,
        config=fitted.config,
        topology=topology,
        seeds=tuple(store.put(State(model.read(slot)).encode()) for slot in range(len(topology.slots))),
        frozen=store.put(model.encode_frozen()) if model.frozen else None,
        base=base,
        tokenizer=store.put(tokenizer.content),
        end_of_document=tokenizer.end_of_document,
        markers=tokenizer.markers,
        router=store.put(fitted.encode()),
        validation=store.put(HeldOut.of(splits.validation).encode()),
        test=store.put(HeldOut.of(splits.test).encode()),
        index=store.put(ShardIndex(paths=tuple({} for _ in topology.paths)).encode()),
        shards=tuple(
            Shard(documents=documents, tokens=tokens, probe=probe)
            for documents, tokens, probe in zip(fitted.documents, fitted.tokens, probes, strict=True)
        ),
        prepared=False,
    )
    return manifest if base else with_seed_losses(manifest, model, store)  # a base's loss depends on who holds it
