"""Which cluster gets which number. While a run has N paths, path P % N reads cluster P, so those should be alike."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dipaco.routing.features import Features
from dipaco.routing.router import Numbers, distances

GROUPING_STARTS = 8
GROUPING_STEPS = 10


class Ancestry(NamedTuple):
    """Where an earlier router sent each document of the sample, among so many `paths`."""

    routes: Numbers
    paths: int


def numbering(
    centroids: Features, counts: Sequence[int], routes: Numbers, tokens: Numbers, before: Ancestry | None
) -> Numbers:
    """The cluster for each number. `counts` is how many paths there are before each split and after the last."""
    if before is None:
        return _nested(centroids, counts)
    shared = np.zeros((len(centroids), before.paths))
    np.add.at(shared, (routes, before.routes), tokens)
    return _dealt(centroids, counts, _in_equal_groups(-shared))


def _nested(centroids: Features, counts: Sequence[int]) -> Numbers:
    groups = next((count for count in counts if 1 < count < len(centroids)), None)
    return _dealt(centroids, counts, _grouped(centroids, groups)) if groups else np.arange(len(centroids))


def _dealt(centroids: Features, counts: Sequence[int], groups: Numbers) -> Numbers:
    """Group G of N gets the numbers G, G + N and so on, in the order that suits the splits still to come."""
    later = [count // len(groups) for count in counts]
    return np.stack([group[_nested(centroids[group], later)] for group in groups], axis=1).ravel()


def _grouped(centroids: Features, count: int) -> Numbers:
    """K-means of the centroids themselves, with as many in every group."""
    random, tried = np.random.default_rng(0), []
    for _ in range(GROUPING_STARTS):
        middles = random.choice(centroids, count, replace=False)
        for _ in range(GROUPING_STEPS):
            groups = _in_equal_groups(distances(centroids, middles).astype(np.float64))
            middles = centroids[groups].mean(axis=1)
        tried.append(groups)
    return min(tried, key=lambda groups: float(centroids[groups].var(axis=1).sum()))


def _in_equal_groups(costs: np.ndarray) -> Numbers:
    """From the cost of each member in each group, to each group's members."""
    from scipy.optimize import linear_sum_assignment

    members, groups = costs.shape
    _, seated = linear_sum_assignment(costs.T.repeat(members // groups, axis=0))
    return np.asarray(seated, np.int64).reshape(groups, -1)
