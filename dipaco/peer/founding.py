"""`init`: from text to a signed run."""

import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import torch

from dipaco.averaging.state import State
from dipaco.data.batches import Batches
from dipaco.data.shards import ShardWriter
from dipaco.data.sources import Sources
from dipaco.data.splits import HeldOut, Splits, choose_splits
from dipaco.data.tokenizer import Tokenizer, Tokens
from dipaco.model.device import compute_repeatably
from dipaco.model.inner import InnerLoop
from dipaco.model.path import PathModel, parameter_shapes
from dipaco.model.schedule import learning_rate
from dipaco.routing.features import featurise
from dipaco.routing.kmeans import Router, fit_router
from dipaco.routing.sharding import write_probes, write_shards
from dipaco.run.config import ROUTING_TOKENS, Config
from dipaco.run.errors import DipacoError
from dipaco.run.files import UNFINISHED, locked
from dipaco.run.folder import BLOBS, RunFolder, require_room_for_run
from dipaco.run.keys import Key
from dipaco.run.manifest import MAX_SHARD_FILES, Manifest, Shard, ShardIndex
from dipaco.run.progress import Progress
from dipaco.run.signed import sign
from dipaco.run.store import Store
from dipaco.run.topology import Topology, build_topology

STAGING = f"init{UNFINISHED}"
ROUTER_DOCUMENTS = 4096
ROUTER_DOCUMENTS_PER_PATH = 256


@dataclass(frozen=True)
class Founded:
    folder: RunFolder
    documents_read: int


def found_run(
    path: Path, config: Config, sources: Sources, key: Key, device: torch.device, progress: Progress
) -> Founded:
    compute_repeatably(config.model, device)
    with _staged(path) as staging:
        splits = choose_splits(sources, config, progress)
        store = Store(staging / BLOBS)
        manifest = _build(store, staging, config, sources, splits, device, progress)
        folder = RunFolder(path, sign(key, manifest))
        store.folder.rename(folder.store.folder)
        folder.save_manifest()
    return Founded(folder, splits.documents_read)


@contextmanager
def _staged(path: Path) -> Iterator[Path]:
    """A scratch folder inside `path`. On any failure, `path` is left as it was found."""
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


def _build(
    store: Store,
    staging: Path,
    config: Config,
    sources: Sources,
    splits: Splits,
    device: torch.device,
    progress: Progress,
) -> Manifest:
    progress("Training the tokenizer", 0, 1)
    tokenizer = Tokenizer.train(splits.sample, config.model.vocabulary)
    progress("Training the tokenizer", 1, 1)
    topology = build_topology(config.model, parameter_shapes(config.model))
    model = PathModel(config.model, topology, device, config.seed)
    _train_seed(model, Store(staging / "sample"), config, tokenizer, splits.sample, progress)
    router = _fit(model, config, tokenizer, splits.sample, progress)

    def route(documents: Sequence[Tokens]) -> list[int]:
        return router.route(featurise(model, documents))

    stage, expected = "Writing the shards", splits.documents_read - 3 * len(splits.probe)
    batches = tokenizer.encode_in_batches(filter(splits.is_for_training, sources))
    writers = write_shards(store, config, batches, route, lambda done: progress(stage, done, expected))
    progress(stage, expected, expected)
    _check_shards(writers, topology)
    probes = write_probes(store, config, splits.probe, tokenizer, route)
    return Manifest(
        created_ms=time.time_ns() // 1_000_000,
        config=config,
        topology=topology,
        seeds=tuple(store.put(State(model.read(slot)).encode()) for slot in range(len(topology.slots))),
        tokenizer=store.put(tokenizer.content),
        router=store.put(router.encode()),
        validation=store.put(HeldOut(documents=tuple(splits.validation)).encode()),
        test=store.put(HeldOut(documents=tuple(splits.test)).encode()),
        index=store.put(ShardIndex(paths=tuple(tuple(writer.files) for writer in writers)).encode()),
        shards=tuple(
            Shard(documents=writer.documents, tokens=writer.tokens, probe=probe)
            for writer, probe in zip(writers, probes, strict=True)
        ),
    )


def _train_seed(
    model: PathModel, scratch: Store, config: Config, tokenizer: Tokenizer, sample: list[str], progress: Progress
) -> None:
    steps = config.seed_model.steps
    tokens = steps * config.step_tokens
    progress("Training the seed model", 0, steps)
    writer = ShardWriter(scratch, config)
    for document in chain.from_iterable(tokenizer.encode_in_batches(sample)):
        writer.add(document)
        if writer.tokens >= tokens:
            break
    writer.finish()
    if not writer.files:
        raise DipacoError(f"Too little text: it doesn't fill one sequence of {config.model.context} tokens. Add data.")
    batches = Batches(scratch, writer.files, config, 0, "seed")
    inner = InnerLoop(model, config.training)
    for step in range(steps):
        loss = inner.step(batches.batch(step), learning_rate(config, step * config.step_tokens, tokens))
        if not loss.isfinite():
            raise DipacoError(f"The seed model diverged at step {step + 1}. Lower training.learning_rate.")
        progress("Training the seed model", step + 1, steps)


def _fit(model: PathModel, config: Config, tokenizer: Tokenizer, sample: list[str], progress: Progress) -> Router:
    paths = config.model.path_count
    sample = sample[: max(ROUTER_DOCUMENTS, ROUTER_DOCUMENTS_PER_PATH * paths)]
    features, tokens = [], list[int]()
    for documents in tokenizer.encode_in_batches(sample):
        progress("Fitting the router", len(tokens), len(sample))
        features.append(featurise(model, documents))
        tokens += [len(document) + 1 for document in documents]
    router = fit_router(np.concatenate(features), np.array(tokens), paths, config.router.balance, config.seed)
    progress("Fitting the router", len(sample), len(sample))
    return router


def _check_shards(writers: list[ShardWriter], topology: Topology) -> None:
    for writer, path in zip(writers, topology.paths, strict=True):
        if not writer.files:
            raise DipacoError(
                f"Too few documents for path {path.name}: it got {writer.documents}, less than one sequence. "
                f"Add documents that differ in their first {ROUTING_TOKENS} tokens, or lower model.experts."
            )
    if (files := sum(len(writer.files) for writer in writers)) > MAX_SHARD_FILES:
        raise DipacoError(f"The shards take {files:,} files; the limit is {MAX_SHARD_FILES:,}. Raise data.file_tokens.")
