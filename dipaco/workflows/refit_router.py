"""Fits a new router for a run that has one, on documents read again from its sources, and compares the two."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dipaco.data.additions import Addition, with_added_text
from dipaco.data.plan import Plan
from dipaco.data.preparation import Preparation
from dipaco.data.sources import Sources
from dipaco.data.splits import Splits, choose_splits, content_hash
from dipaco.data.survey import Survey, documents_within
from dipaco.data.tokenizer import Tokens
from dipaco.routing.encoder import Encoder
from dipaco.routing.fitting import Ancestry, Corpus, Sample, classifier_centroids, with_shares
from dipaco.routing.routed_model import RoutedModel
from dipaco.routing.router import Featuriser, Router, featuriser
from dipaco.routing.scoring import first_scored, openings, perplexity_of
from dipaco.routing.sharding import probe_files
from dipaco.run.config import Config
from dipaco.run.errors import DipacoError
from dipaco.run.events import Progress
from dipaco.run.folder import RunFolder
from dipaco.run.schema import Count, Schema
from dipaco.run.store import Blob
from dipaco.workflows.fitting import FittedRouter, finish_router, fit_to_shape, predicting, take_sample
from dipaco.workflows.load_model import held_out

_PULL_THERE = "work in the folder that `init` made"


@dataclass(frozen=True)
class Reread:
    splits: Splits
    plan: Plan


def reread(
    folder: RunFolder,
    preparation: Preparation,
    additions: Sequence[Addition],
    config: Config,
    names: Sequence[str] | None,
    model: RoutedModel,
    progress: Progress,
) -> Reread:
    """Read the sources as `init` did, and the added text. Refuse sources that give other held-out documents."""
    validation, test, data = held_out(folder, "validation"), held_out(folder, "test"), config.data
    plan = preparation.plan_holding_out([content_hash(each) for each in (*validation, *test)])
    for addition in additions:
        addition.check_text()
    if plan:
        sources = plan.with_additions(additions).open_sources(data, names, range(1), 1)
        del sources.parts[len(plan.parts) :]
    elif additions:  # its probes have added text, so they don't show which sources are the run's
        raise DipacoError(
            f"{preparation.path} has no usable plan.json, which a run with added text needs. Copy `preparation` from "
            "the folder that `init` made."
        )
    elif names:
        sources = Sources(names, data)
        sources.also_end_at(model.tokenizer.end_marker)
    else:
        raise DipacoError(
            f"{preparation.path.parent} doesn't say where the run's sources are: it has no usable "
            f"preparation/plan.json. Give them as --data, as `init` had them, or {_PULL_THERE}."
        )
    most = data.max_documents or math.inf
    if data.max_tokens:
        most = min(most, documents_within(data.max_tokens, Survey(sources.parts, progress, most), model.tokenizer))
    survey = Survey(sources.parts, progress, most, scan_bytes=data.scan_mb * 1e6)
    splits = choose_splits(survey, config, "the sources", len(validation))
    hashes = splits.held_out_hashes()
    if not (hashes == plan.held_out if plan else _are_the_runs(splits, folder, model)):
        raise DipacoError(
            "These sources don't give the run's held-out documents, so those couldn't be kept out of training. "
            f"Give --data exactly the sources that `init` had, in their order, or {_PULL_THERE}."
        )
    tokens, first = folder.manifest.corpus_tokens, folder.signed.body
    plan = plan or Plan.of(folder.id, sources, survey, splits, tokens)
    if not additions:
        return Reread(splits, plan)
    documents = sum(shard.documents for shard in first.shards) // first.config.router.overlap
    plan = plan.with_additions(additions).model_copy(update={"estimated_tokens": tokens})
    return Reread(with_added_text(splits, documents, additions, config), plan)


def _are_the_runs(splits: Splits, folder: RunFolder, model: RoutedModel) -> bool:
    """Return whether these are the run's own splits. The probe split isn't stored, so its files are compared."""
    if (tuple(splits.validation), tuple(splits.test)) != (held_out(folder, "validation"), held_out(folder, "test")):
        return False
    manifest = folder.manifest
    probes = probe_files(
        manifest.config, splits.probe, model.tokenizer, lambda documents: model.router.route(model.featurise(documents))
    )
    return [Blob.of(probe) for probe in probes] == [shard.probe for shard in manifest.shards]


class Perplexities(Schema):
    """Perplexities on the validation split, which the router never saw, with the paths as trained so far."""

    old_router: float
    new_router: float
    best_path: float  # for each document, which no router could beat


class Comparison(Schema):
    """How a new router differs from the old one."""

    moved: float  # the share of the sample's documents whose path is neither their old one nor split from it
    labelled: Count  # how many held-out documents a discriminative router learned from
    perplexities: Perplexities | None  # None if no validation document is long enough to score


def new_encoder(folder: RunFolder, config: Config, model: RoutedModel) -> Encoder | None:
    """Return the encoder for the new settings, reusing the run's own if that setting is unchanged."""
    if config.router.encoder == folder.manifest.config.router.encoder:
        return model.router.encoder
    return Encoder.named(config.router.encoder) if config.router.encoder else None


def refit(
    folder: RunFolder, config: Config, model: RoutedModel, encoder: Encoder | None, splits: Splits, progress: Progress
) -> tuple[FittedRouter, Comparison]:
    """Fit a router under the new settings, and compare it with the run's present one."""
    featurise = featuriser(config, model.tokenizer, encoder, model.seed_model, model.model.device)
    sample = take_sample(config, model.tokenizer, featurise, splits.sample, progress)
    before = Ancestry(np.array(model.router.route(model.featurise(sample.documents))), len(model.router.biases))
    corpus = Corpus(folder.manifest.corpus_tokens, len(splits.probe))
    if config.router.kind == "discriminative":
        labelled = _long_enough(model, splits.probe)
        router = _discriminate(config, model, labelled, featurise, sample, before, progress)
        if config.router.reads_all:
            router = predicting(config, router, sample, sample, corpus)
        fitted = finish_router(config, router, encoder, featurise, sample)
    else:
        labelled, fitted = [], fit_to_shape(config, encoder, featurise, sample, corpus, before)
    moved = float(np.mean(fitted.routes % before.paths != before.routes))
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
    """Fit a discriminative router, with each document labelled by the path that scores it best."""
    if len(documents) < before.paths:
        raise DipacoError(
            f"Only {len(documents):,} held-out documents can be scored, too few to tell "
            f"{before.paths:,} paths apart. Choose another router.kind, or a higher data.held_out_documents in "
            "a new run."
        )
    labels = model.losses_by_path(documents, progress).argmin(axis=1)
    centroids = classifier_centroids(
        featurise(documents if config.router.reads_all else openings(documents)), labels, sample, before
    )
    # The paper's bias correction: left alone, a classifier gives the rarer paths even less than they win.
    won = np.bincount(labels, [len(each) for each in documents], before.paths).astype(np.float64)
    return with_shares(centroids, sample, np.ones(before.paths) if config.router.balanced else won)


def _perplexities(
    model: RoutedModel, fitted: FittedRouter, documents: Sequence[Tokens], progress: Progress
) -> Perplexities | None:
    if not documents:
        return None
    losses = model.losses_by_path(documents, lambda _, *counts: progress("Comparing the routers", *counts))
    tokens = sum(len(each) - first_scored(each) for each in documents)
    seen = openings(documents)
    choices = model.route(seen), _present_paths(model, fitted.route(seen)), losses.argmin(axis=1)
    old, new, best = (perplexity_of(losses[np.arange(len(documents)), paths].sum() / tokens) for paths in choices)
    return Perplexities(old_router=old, new_router=new, best_path=best)


def _present_paths(model: RoutedModel, routes: Sequence[int]) -> list[int]:
    """Return the paths that these new shards lie in now. Any that `grow` adds are split from the old ones in turn."""
    return [model.path_of_shard[each % len(model.path_of_shard)] for each in routes]


def _long_enough(model: RoutedModel, texts: Sequence[str]) -> list[Tokens]:
    """Tokenize texts, and keep those that can be scored."""
    return [each for batch in model.tokenizer.encode_in_batches(texts) for each in batch if first_scored(each)]
