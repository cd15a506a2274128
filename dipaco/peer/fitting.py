"""What `init` fits on its sample: the seed model, and the router on that model's features."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dipaco.data.batches import Batches, Place
from dipaco.data.packing import Packer, files_by_path
from dipaco.data.tokenizer import Tokenizer
from dipaco.model.inner import InnerLoop
from dipaco.model.path import PathModel
from dipaco.model.schedule import learning_rate
from dipaco.routing.features import featurise
from dipaco.routing.kmeans import Router, fit_router
from dipaco.run.config import Config
from dipaco.run.errors import DipacoError
from dipaco.run.progress import Progress
from dipaco.run.store import Store
from dipaco.run.token_layout import can_be_trained

ROUTER_DOCUMENTS = 4096
ROUTER_DOCUMENTS_PER_PATH = 256


@dataclass(frozen=True)
class Fitted:
    router: Router
    documents: list[int]  # of the sample, for each path
    tokens: list[int]


def train_seed(
    model: PathModel, scratch: Path, config: Config, tokenizer: Tokenizer, sample: Sequence[str], progress: Progress
) -> None:
    steps, stage = config.seed_model.steps, "Training the seed model"
    tokens, packed = steps * config.step_tokens, 0
    progress(stage, 0, steps)
    store = Store(scratch / "blobs")
    packer = Packer(store, scratch / "spool", config, tokenizer.end_of_document)
    for documents in tokenizer.encode_in_batches(sample):
        packed += sum(packer.add(documents, [0] * len(documents)))
        if packed >= tokens:
            break
    (files,) = files_by_path(packer.finish(), 1)
    if not can_be_trained(config, files):
        remedy = (
            "Add data." if config.data.packing == "chunks" else 'Lower data.least_bucket, or set data.packing="chunks".'
        )
        raise DipacoError(f"Too little text: it gives no sequence of {config.least_trained:,} tokens. {remedy}")
    batches, place = Batches(store, files, config, 0, "seed"), Place()
    inner = InnerLoop(model, config.training)
    for step in range(steps):
        batch, place = batches.take(place, step * config.training.tokens_per_path // steps)
        if not inner.step(batch, learning_rate(config, step * config.step_tokens, tokens)).isfinite():
            raise DipacoError(f"The seed model diverged at step {step + 1}. Lower training.learning_rate.")
        progress(stage, step + 1, steps)


def fit(model: PathModel, config: Config, tokenizer: Tokenizer, sample: Sequence[str], progress: Progress) -> Fitted:
    paths, stage = config.model.path_count, "Fitting the router"
    wanted = max(ROUTER_DOCUMENTS, ROUTER_DOCUMENTS_PER_PATH * paths)
    features, lengths = [], list[int]()
    for documents in tokenizer.encode_in_batches(sample):
        progress(stage, len(lengths), min(wanted, len(sample)))
        kept = [each for each in documents if len(each) >= config.least_document]
        features.append(featurise(model, kept))
        lengths += map(len, kept)
        if len(lengths) >= wanted:
            break
    if len(lengths) < paths:
        raise DipacoError(
            f"Too few documents: {len(lengths):,} have {config.least_document:,} tokens or more. Add data, lower "
            'data.least_bucket, or set data.packing="chunks".'
        )
    every, tokens = np.concatenate(features), np.array(lengths)
    router = fit_router(every, tokens, paths, config.router.balance, config.seed)
    routes = router.route(every)
    progress(stage, len(lengths), len(lengths))
    return Fitted(
        router,
        np.bincount(routes, minlength=paths).tolist(),
        np.bincount(routes, tokens, paths).astype(int).tolist(),
    )
