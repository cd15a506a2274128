"""Fits and measures what `init` makes from its sample: the seed model, its held-out loss, and the router."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dipaco.averaging.rules import SMALL_SHARD_EPOCHS
from dipaco.data.batches import Batches, DataPosition
from dipaco.data.packing import Packer, files_by_path
from dipaco.data.token_files import held_out_rows
from dipaco.data.tokenizer import Tokenizer, Tokens
from dipaco.model.inner import InnerLoop
from dipaco.model.path import PathModel
from dipaco.model.schedule import learning_rate
from dipaco.routing.encoder import Encoder
from dipaco.routing.fitting import (
    Ancestry,
    Corpus,
    Sample,
    cluster,
    least_probed_share,
    least_tokens,
    numbering,
    product_centroids,
    to_one_path,
    with_a_floor,
    with_least_shares,
    with_shares,
)
from dipaco.routing.nested import nested_clusters
from dipaco.routing.predictor import fit_predictor, principal_components
from dipaco.routing.router import Featuriser, Numbers, Router, bag_featuriser, featuriser, seen_of
from dipaco.run.auto_shape import epochs_around_the_split
from dipaco.run.config import Config
from dipaco.run.errors import DipacoError
from dipaco.run.events import Progress
from dipaco.run.manifest import Manifest
from dipaco.run.presets import overridden
from dipaco.run.store import Store
from dipaco.run.token_layout import can_be_trained
from dipaco.run.topology import path_experts
from dipaco.training.trainer import MAX_LOSS
from dipaco.workflows.choose_shape import choose_shape

MOST_SEED_WARMUP = 0.2  # of its steps
LEAST_GAIN_OF_KINDS = 0.1  # nats a token, for a fixed shape. docs/design/choices.md has the trials
ROUTER_DOCUMENTS = 4096
ROUTER_DOCUMENTS_PER_PATH = 256


@dataclass(frozen=True)
class FittedRouter:
    """A fitted router, with how it divides the sample."""

    config: Config  # as the manifest has it
    router: Router
    featurise: Featuriser
    routes: Numbers  # of the sample's documents
    documents: list[int]  # of the sample, for each path
    tokens: list[int]

    def route(self, documents: Sequence[Tokens]) -> list[int]:
        return self.router.route(self.featurise(documents))

    def encode(self) -> bytes:
        return self.router.encode(self.config.router)


def train_seed(
    model: PathModel, scratch: Path, config: Config, tokenizer: Tokenizer, sample: Sequence[str], progress: Progress
) -> None:
    """Train the model on the sample, so that all paths start from it."""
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
        remedy = 'Lower data.least_bucket, or set data.packing="chunks".' if config.data.has_buckets else "Add data."
        raise DipacoError(f"Too little text: it gives no sequence of {config.least_trained:,} tokens. {remedy}")
    batches, position = Batches(store, files, config, 0, "seed"), DataPosition()
    inner = InnerLoop(model, config, tokens=tokens)
    warmup = min(config.training.warmup_steps, int(MOST_SEED_WARMUP * steps))  # the setting is for a far longer run
    config = config.model_copy(update={"training": config.training.model_copy(update={"warmup_steps": warmup})})
    for step in range(steps):
        batch, position = batches.take(position, step * config.training.tokens_per_path // steps)
        if not inner.step(batch, learning_rate(config, step * config.step_tokens, tokens)).isfinite():
            raise DipacoError(f"The seed model diverged at step {step + 1}. Lower training.learning_rate.")
        progress(stage, step + 1, steps)


def check_settings(config: Config) -> None:
    try:
        config.router.check_for(config.model.path_count)
    except ValueError as error:
        raise DipacoError(f"Impossible settings: {error}.") from None


def check_first_router(config: Config) -> Encoder | None:
    """Refuse what `fit_router` would, before the seed model has cost any time. Return the encoder, if any."""
    check_settings(config)
    if config.router.kind == "discriminative":
        raise DipacoError(
            'router.kind = "discriminative" learns which path is best for a document, so it needs trained paths. '
            "Make the run with another kind, train it for a while, and then run `dipaco-peer reshard`."
        )
    return Encoder.named(config.router.encoder) if config.router.encoder else None


def fit_router(
    model: PathModel, config: Config, tokenizer: Tokenizer, texts: Sequence[str], corpus: Corpus, progress: Progress
) -> FittedRouter:
    encoder = check_first_router(config)
    featurise = featuriser(config, tokenizer, encoder, lambda: model, model.device)
    sample = take_sample(config, tokenizer, featurise, texts, progress)
    if config.is_shape_pending:  # its clusters are large enough already, and aren't evened out
        return _measured(*choose_shape(config, sample, corpus), featurise, sample)
    return fit_to_shape(config, encoder, featurise, sample, corpus)


def fit_to_shape(
    config: Config,
    encoder: Encoder | None,
    featurise: Featuriser,
    sample: Sample,
    corpus: Corpus,
    before: Ancestry | None = None,
) -> FittedRouter:
    """Fit a router that needs no labels to a fixed number of paths.

    One kind of text has only topics. Their shards are unequal though each path gets the same work, and a document's
    first tokens often point to another path than the one that trained on its like. So it goes by those tokens alone.
    """
    if _wants_first_tokens(config, sample):
        first = overridden(config, ["router.features=tokens"])
        of_first = bag_featuriser(first)
        starts = Sample(sample.documents, seen_of(first.router, sample.documents), of_first(sample.documents))
        with suppress(DipacoError):  # too many documents start alike
            return finish_router(first, fit_clusters(first, starts, corpus, before), None, of_first, starts)
    return finish_router(config, fit_clusters(config, sample, corpus, before), encoder, featurise, sample)


def _wants_first_tokens(config: Config, sample: Sample) -> bool:
    router, paths = config.router, config.model.path_count
    if router.features != "auto" or not router.reads_all or paths == 1:
        return False
    if config.data.allow_local:  # the sample doesn't tell what kinds the volunteers have
        return False
    return nested_clusters(sample, paths, config.seed).gains[-1] < LEAST_GAIN_OF_KINDS


def take_sample(
    config: Config, tokenizer: Tokenizer, featurise: Featuriser, texts: Sequence[str], progress: Progress
) -> Sample:
    """Tokenize and featurise enough of the texts to fit a router on."""
    paths, stage = config.model.path_count, "Fitting the router"
    wanted = max(ROUTER_DOCUMENTS, ROUTER_DOCUMENTS_PER_PATH * paths)
    features, used = [], list[Tokens]()
    for documents in tokenizer.encode_in_batches(texts):
        progress(stage, len(used), min(wanted, len(texts)))
        kept = [each for each in documents if len(each) >= config.least_document]
        features.append(featurise(kept))
        used += kept
        if len(used) >= wanted:
            break
    if len(used) < paths:
        raise DipacoError(
            f"Too few documents: {len(used):,} have {config.least_document:,} tokens or more. Add data, lower "
            'data.least_bucket, or set data.packing="chunks".'
        )
    progress(stage, len(used), len(used))
    return Sample(used, seen_of(config.router, used), np.concatenate(features))


def fit_clusters(config: Config, sample: Sample, corpus: Corpus, before: Ancestry | None = None) -> Router:
    """Fit any kind of router that needs no labels. With `before`, each path gets the text most like what it had."""
    if config.model.path_count == 1:
        return to_one_path(sample)
    if not config.router.reads_all:
        return _clusters(config, sample, before)
    points = replace(sample, features=principal_components(sample.features)(sample.features))
    return predicting(config, _clusters(config, points, before), points, sample, corpus)


def predicting(config: Config, teacher: Router, points: Sample, sample: Sample, corpus: Corpus) -> Router:
    """Return a router that tells from a prefix where `teacher` sends the whole document. That one reads `points`."""
    least = 1 if config.router.balanced else _least_share(config, sample, corpus)
    labels = np.array(with_least_shares(with_a_floor(teacher, points, least), points).route(points.features))
    return with_a_floor(fit_predictor(sample, labels, len(teacher.biases), config.seed), sample, least)


def _least_share(config: Config, sample: Sample, corpus: Corpus) -> float:
    """Return the part of an even share that a shard needs, to have held-out text and not be learned by heart."""
    probed = min(1, config.model.path_count * float(least_probed_share(config, sample.tokens.mean(), corpus)))
    if config.data.allow_local:  # the corpus is only a sample
        return probed
    before, after = epochs_around_the_split(config, corpus.tokens * config.router.overlap)
    return max(probed, after / max(after, SMALL_SHARD_EPOCHS - before))


def _clusters(config: Config, sample: Sample, before: Ancestry | None) -> Router:
    paths, kind = config.model.path_count, config.router.kind
    if kind == "product":
        centroids = product_centroids(sample, config, before)
    elif kind == "random":
        centroids = np.eye(paths, dtype=np.float32)
    else:
        centroids = cluster(sample.features, sample.tokens, paths, config.seed)
    router = Router(centroids, np.zeros(paths, np.float32))
    if config.router.balanced:
        router = with_shares(centroids, sample, np.ones(paths))
    if kind == "product":  # its levels are numbered, and so its paths
        return router
    order = numbering(centroids, config.path_counts, np.array(router.route(sample.features)), sample.tokens, before)
    return Router(centroids[order], router.biases[order])


def finish_router(
    config: Config, router: Router, encoder: Encoder | None, featurise: Featuriser, sample: Sample
) -> FittedRouter:
    """Give every path its least share of the tokens, or raise if that is impossible."""
    fitted = _measured(config, replace(with_least_shares(router, sample), encoder=encoder), featurise, sample)
    tokens = fitted.tokens
    if tokens[poorest := int(np.argmin(tokens))] < (least := least_tokens(sample.tokens, len(tokens))):
        raise DipacoError(
            f"Too few documents for path {','.join(map(str, path_experts(config.shapes)[poorest]))}: it gets "
            f"{tokens[poorest]:,} of the sample's {sum(tokens):,} tokens, and needs {least:,.0f}. Add documents "
            f"that differ{config.router.where}, or lower model.experts."
        )
    return fitted


def _measured(config: Config, router: Router, featurise: Featuriser, sample: Sample) -> FittedRouter:
    paths, routes = config.model.path_count, np.array(router.route(sample.features))
    documents, tokens = np.bincount(routes, minlength=paths), np.bincount(routes, sample.tokens, paths).astype(int)
    published = config.model_copy(update={"router": config.router.published()})
    return FittedRouter(published, router, featurise, routes, documents.tolist(), tokens.tolist())


def with_seed_losses(manifest: Manifest, seed_model: PathModel, store: Store) -> Manifest:
    """Return the manifest with the seed model's held-out loss on each of the first paths."""
    config, paths, losses = manifest.config, manifest.config.path_counts[0], []
    for path in range(paths):
        probes = [shard.probe for shard in manifest.shards[path::paths]]
        rows = held_out_rows(store, probes, config)
        loss = None if rows is None else float(seed_model.losses(rows.astype(np.int64)).mean())
        losses.append(loss if loss is not None and 0 <= loss <= MAX_LOSS else None)
    return manifest.model_copy(update={"seed_losses": tuple(losses)})
