"""Fits a router on a sample of documents: by k-means or as a classifier, with biases that give each path its share."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dipaco.data.tokenizer import Tokens
from dipaco.routing.router import Features, Numbers, Router, distances
from dipaco.run.config import Config
from dipaco.run.errors import DipacoError
from dipaco.run.topology import path_experts

BALANCE_STEPS = 1000
LEAST_SHARE = 0.25  # of an even one
LEAST_PROBED = 4  # documents, and sequences, that a shard can expect. Without any, its changes couldn't be screened
LIFT_TO = 1.1  # of the least share, so that two starved paths don't take one document from each other for ever
LIFTS_PER_PATH = 20
GROUPING_STARTS = 8
GROUPING_STEPS = 10
INVERSE_PENALTY = 3.0
ITERATIONS = 300


class Corpus(NamedTuple):
    """How much text there is, which limits how small a shard may be."""

    tokens: int
    probe_documents: int


@dataclass(frozen=True, eq=False)
class Sample:
    """The documents that a router is fitted on."""

    documents: list[Tokens]
    seen: list[Tokens]  # what the router reads of each
    features: Features

    @cached_property
    def tokens(self) -> Numbers:
        return np.array([len(each) for each in self.documents])

    def distinct(self) -> tuple[Features, Numbers]:
        """Return features and token counts, merging documents that look alike, since no router can part them."""
        firsts: dict[bytes, int] = {}
        first = [firsts.setdefault(seen.tobytes(), number) for number, seen in enumerate(self.seen)]
        kept = list(firsts.values())
        return self.features[kept], np.bincount(first, self.tokens)[kept].astype(np.int64)


def with_shares(centroids: Features, sample: Sample, shares: NDArray[np.float64]) -> Router:
    """Return a router whose biases give each path its share of the tokens. `shares` may have any sum.

    It runs Sinkhorn's iteration, cooled from soft assignments to nearly hard ones. Starting soft lets tokens cross the
    gaps between topics, which small steps on hard assignments never do.
    """
    paths, unbiased = len(centroids), distances(sample.features, centroids)
    masses = (sample.tokens * paths / sample.tokens.sum()).astype(np.float32)
    wanted = np.maximum(shares / shares.mean(), LEAST_SHARE)
    wanted = (wanted / wanted.mean()).astype(np.float32)
    biases = np.zeros(paths, np.float32)
    spread = float(unbiased.std(axis=1).mean()) or 1.0
    for temperature in np.geomspace(spread, spread / 2000, BALANCE_STEPS if paths > 1 else 0, dtype=np.float32):
        costs = unbiased + biases
        odds = np.exp(np.maximum((costs.min(axis=1, keepdims=True) - costs) / temperature, -30))
        biases += temperature * np.log((masses / odds.sum(axis=1)) @ odds / wanted)
    return Router(centroids, biases)


def with_a_floor(router: Router, sample: Sample, least: float) -> Router:
    """Return a router that gives each path `least` of an even share or more. The others give up the same part each."""
    paths = len(router.biases)
    shares = np.bincount(router.route(sample.features), sample.tokens, paths) * paths / sample.tokens.sum()
    if shares.min() >= least:
        return router
    spare = np.maximum(shares - least, 0)
    return with_shares(router.centroids, sample, least + spare * paths * (1 - least) / (spare.sum() or 1))


def least_probed_share(config: Config, mean_tokens: NDArray[np.float64], corpus: Corpus) -> NDArray[np.float64]:
    """Return the share of the documents that a shard needs for its probe, given their mean length."""
    to_a_sequence = np.maximum(1, (not config.is_chat) * (config.model.context + 1) / np.maximum(mean_tokens, 1))
    return np.asarray(LEAST_PROBED * to_a_sequence / max(1, corpus.probe_documents))


def least_tokens(tokens: Numbers, paths: int) -> float:
    """Return the fewest tokens that a path should get. A document of over an even share fills a path by itself."""
    longest = np.sort(tokens)[::-1][: paths - 1]
    left = tokens.sum() - np.concatenate([[0], longest.cumsum()])
    return float(LEAST_SHARE * (left / (paths - np.arange(len(left)))).min())


def with_least_shares(router: Router, sample: Sample) -> Router:
    """Lower the bias of each path that has too few tokens, until it has enough or that proves impossible."""
    features, tokens = sample.distinct()
    paths, biases = len(router.biases), router.biases.copy()
    least, costs = least_tokens(sample.tokens, paths), router.costs(features).astype(np.float64)
    routes, best = costs.argmin(axis=1), costs.min(axis=1)
    for _ in range(LIFTS_PER_PATH * paths):
        loads = np.bincount(routes, tokens, paths)
        if loads[poorest := loads.argmin()] >= least:
            break
        spare = np.where(loads[routes] - tokens >= least, tokens, 0)  # moving any other would starve its path
        lift = _lift(costs[:, poorest] - best, spare, LIFT_TO * least - loads[poorest])
        biases[poorest] -= lift
        costs[:, poorest] -= lift
        routes, best = np.where(costs[:, poorest] < best, poorest, routes), np.minimum(costs[:, poorest], best)
    return Router(router.centroids, biases)


def _lift(margins: NDArray[np.float64], tokens: Numbers, wanted: float) -> float:
    """Return the cut in bias that wins `wanted` tokens. It ends halfway between two documents, to leave no tie."""
    order = margins.argsort()
    last = margins[order[min(int(np.searchsorted(tokens[order].cumsum(), wanted)), len(order) - 1)]]
    further = margins[margins > last]
    return float(last + further.min()) / 2 if len(further) else 0.0


class Ancestry(NamedTuple):
    """Where an earlier router, with that many `paths`, sent each document of the sample."""

    routes: Numbers
    paths: int


def numbering(
    centroids: Features, counts: Sequence[int], routes: Numbers, tokens: Numbers, before: Ancestry | None
) -> Numbers:
    """Return the cluster for each path number, so that the paths that split from one get similar clusters.

    `counts` is how many paths there are before each split and after the last.
    """
    if before is None:
        return _nested(centroids, counts)
    shared = np.zeros((len(centroids), before.paths))
    np.add.at(shared, (routes, before.routes), tokens)
    return _dealt(centroids, counts, _in_equal_groups(-shared))


def _nested(centroids: Features, counts: Sequence[int]) -> Numbers:
    """Order clusters by grouping them again for each split."""
    groups = next((count for count in counts if 1 < count < len(centroids)), None)
    return _dealt(centroids, counts, _grouped(centroids, groups)) if groups else np.arange(len(centroids))


def _dealt(centroids: Features, counts: Sequence[int], groups: Numbers) -> Numbers:
    """Give group G of N the numbers G, G + N and so on, in the order that suits the splits still to come."""
    later = [count // len(groups) for count in counts]
    return np.stack([group[_nested(centroids[group], later)] for group in groups], axis=1).ravel()


def _grouped(centroids: Features, count: int) -> Numbers:
    """Cluster the centroids themselves into groups of equal size."""
    random, tried = np.random.default_rng(0), []
    for _ in range(GROUPING_STARTS):
        middles = random.choice(centroids, count, replace=False)
        for _ in range(GROUPING_STEPS):
            groups = _in_equal_groups(distances(centroids, middles).astype(np.float64))
            middles = centroids[groups].mean(axis=1)
        tried.append(groups)
    return min(tried, key=lambda groups: float(centroids[groups].var(axis=1).sum()))


def _in_equal_groups(costs: np.ndarray) -> Numbers:
    """Assign members to groups of equal size at the least total cost, and return each group's members."""
    from scipy.optimize import linear_sum_assignment

    members, groups = costs.shape
    _, members = linear_sum_assignment(costs.T.repeat(members // groups, axis=0))
    return np.asarray(members, np.int64).reshape(groups, -1)


def cluster(features: Features, tokens: Numbers, count: int, seed: int) -> Features:
    """Return the centroids of k-means, with each document weighted by its tokens."""
    from sklearn.cluster import KMeans  # a second to import, and only fitting needs it
    from threadpoolctl import threadpool_limits

    # Threads would add their partial sums in any order. Too few distinct points show up later, as a starved path.
    with threadpool_limits(1, "openmp"), warnings.catch_warnings(action="ignore"):
        fitted = KMeans(count, n_init=4, random_state=seed).fit(features, sample_weight=tokens)
    return np.ascontiguousarray(fitted.cluster_centers_, np.float32)


def product_centroids(sample: Sample, config: Config, before: Ancestry | None) -> Features:
    """Fit product k-means: each level clusters its own columns of the features.

    A path's centroid is its experts' side by side, so the nearest path has the nearest expert of every level.
    """
    experts, width = np.array(path_experts(config.shapes)), sample.features.shape[1]
    levels = [level for level, count in enumerate(config.model.experts) if count > 1]
    if len(levels) > width:
        raise DipacoError(f'{width} features don\'t divide among {len(levels)} levels. Set router.kind="kmeans".')
    centroids = np.zeros((len(experts), width), np.float32)
    for offset, level in enumerate(levels):
        columns = slice(offset, None, len(levels))  # not in halves, as a bag has its frequent tokens first
        part, counts = sample.features[:, columns], [shape[level] for shape in config.shapes]
        found, earlier = cluster(part, sample.tokens, counts[-1], config.seed), None
        if before:  # a split keeps the numbers of the paths that there were, and so their experts
            had = experts[: before.paths, level]
            earlier = Ancestry(had[before.routes], int(had.max()) + 1)
        order = numbering(found, counts, distances(part, found).argmin(axis=1), sample.tokens, earlier)
        centroids[:, columns] = found[order][experts[:, level]]
    return centroids


def fit_classifier(features: Any, labels: Numbers, paths: int, weights: Any = None, **settings: float) -> Router:
    """Fit a logistic regression with scikit-learn's `settings`. In the router, a path's cost is minus its logit."""
    from sklearn.linear_model import LogisticRegression

    slopes, intercepts = np.zeros((paths, features.shape[1])), np.zeros(paths)
    if len(found := np.unique(labels)) > 1:
        with warnings.catch_warnings(action="ignore"):  # one that hasn't quite converged will do
            fitted = LogisticRegression(**settings).fit(features, labels, weights)
        shares = np.array([[-0.5], [0.5]]) if len(found) == 2 else np.eye(len(found))  # of two, it has the difference
        slopes[found], intercepts[found] = shares @ fitted.coef_, shares @ fitted.intercept_
    centroids = slopes / 2
    return Router(centroids.astype(np.float32), (-intercepts - (centroids**2).sum(axis=1)).astype(np.float32))


def classifier_centroids(held_out: Features, labels: Numbers, sample: Sample, before: Ancestry) -> Features:
    """Return the centroids of a classifier of the labels. The router's biases replace its intercepts.

    The sample takes part under its old routes, with the weight of one document for each path. So a path that wins
    no label still knows which text is most like its own.
    """
    features, targets = np.concatenate([held_out, sample.features]), np.concatenate([labels, before.routes])
    weights = np.concatenate([np.ones(len(labels)), np.full(len(before.routes), before.paths / len(before.routes))])
    centred = features - (mean := sample.features.mean(axis=0))
    scale = np.linalg.norm(centred, axis=1).mean() or 1
    found = fit_classifier(centred / scale, targets, before.paths, weights, C=INVERSE_PENALTY, max_iter=ITERATIONS)
    # Any scale gives the same routes. That of the features keeps the distances precise.
    return np.asarray(mean + found.centroids * scale / (np.linalg.norm(found.centroids, axis=1).max() or 1), np.float32)


def to_one_path(sample: Sample) -> Router:
    return Router(np.zeros((1, sample.features.shape[1]), np.float32), np.zeros(1, np.float32))
