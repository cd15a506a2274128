"""Finds the nested clusters of a run that chooses its shape, and keeps only the splits that would pay.

Many small clusters are merged, the most alike first. A split's *gain* is how much better each side's token
frequencies predict its text than those of both sides do, in nats, on documents that they weren't counted on.
"""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from dipaco.routing.fitting import Sample, cluster
from dipaco.routing.router import BAG_WIDTH, Numbers, distances
from dipaco.run.token_marks import ids_of

FINE_CLUSTERS = 48
DOCUMENTS_PER_CLUSTER = 16
LEAST_SHARE = 0.02  # of the tokens, or a shard would have too little held-out text
LEAST_GAIN = 0.024  # for each token that the split divides
LEAST_GAIN_OVERALL = 0.004  # for each token of the corpus, or the new path isn't worth a volunteer
PRIOR_TOKENS = 1000  # of the parent's frequencies, in each side's

Counts = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class _Node:
    members: tuple[int, ...]  # fine clusters
    counts: Counts  # of each token, in two halves of its documents
    children: tuple["_Node", ...] = ()

    @property
    def tokens(self) -> float:
        return float(self.counts.sum())


@dataclass(frozen=True)
class Nested:
    labels: Numbers  # each document's shard
    parents: list[int]
    gains: list[float]  # for each token of the corpus, with 1, 2 and more paths


def nested_clusters(points: Sample, most: int, seed: int) -> Nested:
    """Split the sample into at most so many shards, in the order of their gains."""
    count = max(1, min(FINE_CLUSTERS, len(points.documents) // DOCUMENTS_PER_CLUSTER))
    fine = distances(points.features, cluster(points.features, points.tokens, count, seed)).argmin(axis=1)
    counts = np.zeros((count, 2, BAG_WIDTH))
    for number, document in enumerate(points.documents):
        counts[fine[number], number % 2] += np.bincount(ids_of(document) % BAG_WIDTH, minlength=BAG_WIDTH)
    root = _merged([_Node((int(each),), counts[each]) for each in np.unique(fine)])
    shards, parents, gains = [root], [0], [0.0]
    while len(shards) < most:
        offers = [(_gain(node), number) for number, node in enumerate(shards) if node.children]
        worthwhile = (
            (gain, number)
            for gain, number in offers
            if gain >= max(LEAST_GAIN * shards[number].tokens, LEAST_GAIN_OVERALL * root.tokens)
        )
        if not (best := max(worthwhile, default=None)):
            break
        gain, number = best
        smaller, shards[number] = sorted(shards[number].children, key=lambda node: node.tokens)
        shards.append(smaller)
        parents.append(number)
        gains.append(gains[-1] + gain / root.tokens)
    shard_of = np.zeros(count, np.int64)
    for number, node in enumerate(shards):
        shard_of[list(node.members)] = number
    return Nested(shard_of[fine], parents, gains)


def _merged(nodes: list[_Node]) -> _Node:
    """Merge the pair that loses the least likelihood, until one is left. Small clusters go first, and for good."""
    least, costs = LEAST_SHARE * sum(node.tokens for node in nodes), dict[tuple[_Node, _Node], float]()
    while len(nodes) > 1:
        small = {node for node in nodes if node.tokens < least}
        pairs = [pair for pair in combinations(nodes, 2) if not small or not small.isdisjoint(pair)]
        costs |= {pair: _cost_of_merging(*pair) for pair in pairs if pair not in costs}
        one, other = min(pairs, key=costs.__getitem__)
        both = _Node(one.members + other.members, one.counts + other.counts, () if small else (one, other))
        nodes = [*(node for node in nodes if node not in (one, other)), both]
    return nodes[0]


def _cost_of_merging(one: _Node, other: _Node) -> float:
    return _nats(one.counts + other.counts) - _nats(one.counts) - _nats(other.counts)


def _nats(counts: Counts) -> float:
    seen = counts.sum(axis=0)[counts.any(axis=0)]
    return float(-(seen * np.log(seen / seen.sum())).sum())


def _gain(node: _Node) -> float:
    """Return the nats that splitting saves. Each half of the documents is scored by the other's frequencies."""
    both = (node.counts + 0.5) / (node.counts + 0.5).sum(axis=1, keepdims=True)
    gain = 0.0
    for child in node.children:
        own = child.counts + PRIOR_TOKENS * both
        gain += float((child.counts[::-1] * np.log(own / own.sum(axis=1, keepdims=True) / both)).sum())
    return gain
