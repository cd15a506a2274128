"""Fits a new router for a run that has one, and measures the two."""

from collections.abc import Sequence

import numpy as np

from dipaco.data.splits import Splits
from dipaco.data.tokenizer import Tokens
from dipaco.peer.organising.fitting import Fitted, finish, fit_clusters, take_sample
from dipaco.peer.using.loading import held_out
from dipaco.routing.discriminative import classifier_centroids
from dipaco.routing.encoder import Encoder
from dipaco.routing.features import Featuriser, featuriser
from dipaco.routing.numbering import Ancestry
from dipaco.routing.routed import RoutedModel
from dipaco.routing.router import Router
from dipaco.routing.sample import Sample
from dipaco.routing.scoring import first_scored, openings, perplexity_of
from dipaco.routing.shares import with_shares
from dipaco.run.config import Config
from dipaco.run.errors import DipacoError
from dipaco.run.folder import RunFolder
from dipaco.run.progress import Progress
from dipaco.run.schema import Count, Schema


class Perplexities(Schema):
    """On the validation split, which the router never saw, and with the paths as they are trained so far."""

    old_router: float
    new_router: float
    best_path: float  # for each document, which no router could beat


class Comparison(Schema):
    moved: float  # the share of the sample's documents whose path is neither their old one nor split from it
    labelled: Count  # how many held-out documents a discriminative router learned from
    perplexities: Perplexities | None  # None if no validation document is long enough to score


def new_encoder(folder: RunFolder, config: Config, model: RoutedModel) -> Encoder | None:
    if config.router.encoder == folder.manifest.config.router.encoder:
        return model.router.encoder
    return Encoder.named(config.router.encoder) if config.router.encoder else None


def refit(
    folder: RunFolder, config: Config, model: RoutedModel, encoder: Encoder | None, splits: Splits, progress: Progress
) -> tuple[Fitted, Comparison]:
    featurise = featuriser(config, model.tokenizer, encoder, model.seed_model, model.model.device)
    sample = take_sample(config, model.tokenizer, featurise, splits.sample, progress)
    before = Ancestry(np.array(model.router.route(model.featurise(sample.starts))), len(model.router.biases))
    if config.router.kind == "discriminative":
        labelled = _long_enough(model, splits.probe)
        router = _discriminate(config, model, labelled, featurise, sample, before, progress)
    else:
        labelled, router = [], fit_clusters(config, sample, before)
    fitted = finish(config, router, encoder, featurise, sample)
    moved = float(np.mean(np.array(fitted.router.route(sample.features)) % before.paths != before.routes))
    perplexities = _perplexities(model, fitted, _long_enough(model, held_out(folder, "validation")), progress)
    return fitted, Comparison(moved=moved, labelled=len(labelled), perplexities=perplexities)


def _discriminate(
    config: Config,
    model: RoutedModel,
    documents: Sequence[Tokens],
    featurise: Featuriser,
    sample: Sample,
    before: Ancestry,
    progress: Progress,
) -> Router:
    if len(documents) < before.paths:
        raise DipacoError(
            f"Only {len(documents):,} held-out documents can be scored, too few to tell "
            f"{before.paths:,} paths apart. Choose another router.kind, or a higher data.held_out_documents in "
            "a new run."
        )
    labels = model.losses_by_path(documents, progress).argmin(axis=1)
    centroids = classifier_centroids(featurise(openings(documents)), labels, sample, before)
    # The paper's bias correction: left alone, a classifier gives the rarer paths even less than they win.
    won = np.bincount(labels, [len(each) for each in documents], before.paths).astype(np.float64)
    return with_shares(centroids, sample, np.ones(before.paths) if config.router.balanced else won)


def _perplexities(
    model: RoutedModel, fitted: Fitted, documents: Sequence[Tokens], progress: Progress
) -> Perplexities | None:
    if not documents:
        return None
    losses = model.losses_by_path(documents, lambda _, *counts: progress("Comparing the routers", *counts))
    tokens = sum(len(each) - first_scored(len(each)) for each in documents)
    seen = openings(documents)
    choices = model.route(seen), np.array(fitted.route(seen)) % losses.shape[1], losses.argmin(axis=1)
    old, new, best = (perplexity_of(losses[np.arange(len(documents)), paths].sum() / tokens) for paths in choices)
    return Perplexities(old_router=old, new_router=new, best_path=best)


def _long_enough(model: RoutedModel, texts: Sequence[str]) -> list[Tokens]:
    return [each for batch in model.tokenizer.encode_in_batches(texts) for each in batch if first_scored(len(each))]
