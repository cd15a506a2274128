"""Sets a router's biases, so that each path gets its share of the tokens and none starves."""

import numpy as np
from numpy.typing import NDArray

from dipaco.routing.features import Features
from dipaco.routing.router import Numbers, Router, distances
from dipaco.routing.sample import Sample

BALANCE_STEPS = 1000
LEAST_SHARE = 0.25  # of an even one
LIFT_TO = 1.1  # of the least share, so that two starved paths don't take one document from each other for ever
LIFTS_PER_PATH = 20


def with_shares(centroids: Features, sample: Sample, shares: NDArray[np.float64]) -> Router:
    """Sinkhorn's iteration, cooled from soft assignments to nearly hard ones. `shares` may have any sum.

    Starting soft lets tokens cross the gaps between topics, which small steps on hard assignments never do.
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


def least_tokens(tokens: Numbers, paths: int) -> float:
    """What each path is owed. A document of over an even share fills a path, and the others share the rest."""
    longest = np.sort(tokens)[::-1][: paths - 1]
    left = tokens.sum() - np.concatenate([[0], longest.cumsum()])
    return float(LEAST_SHARE * (left / (paths - np.arange(len(left)))).min())


def fed(router: Router, sample: Sample) -> Router:
    """Lowers the bias of each path that has too little, until it has enough. It gives up where that can't be done."""
    features, tokens = sample.distinct()
    paths, biases = len(router.biases), router.biases.copy()
    least, costs = least_tokens(sample.tokens, paths), router.costs(features).astype(np.float64)
    routes, best = costs.argmin(axis=1), costs.min(axis=1)
    for _ in range(LIFTS_PER_PATH * paths):
        loads = np.bincount(routes, tokens, paths)
        if loads[poorest := loads.argmin()] >= least:
            break
        spare = np.where(loads[routes] - tokens >= least, tokens, 0)  # the others would only move the hunger
        lift = _lift(costs[:, poorest] - best, spare, LIFT_TO * least - loads[poorest])
        biases[poorest] -= lift
        costs[:, poorest] -= lift
        routes, best = np.where(costs[:, poorest] < best, poorest, routes), np.minimum(costs[:, poorest], best)
    return Router(router.centroids, biases)


def _lift(margins: NDArray[np.float64], tokens: Numbers, wanted: float) -> float:
    """Halfway between the last document that it needs and the next, so that neither is left at a tie."""
    order = margins.argsort()
    last = margins[order[min(int(np.searchsorted(tokens[order].cumsum(), wanted)), len(order) - 1)]]
    further = margins[margins > last]
    return float(last + further.min()) / 2 if len(further) else 0.0
