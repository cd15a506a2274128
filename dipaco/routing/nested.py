"""Finds the nested clusters of a run that chooses its shape, and keeps only the splits that would pay.

Many small clusters are merged, the most alike first. A split's *gain* is how much better each side's token
frequencies predict its text than those of both sides do, in nats. As for a router, that is the later half of a document
that its first half has sent there, and that the frequencies weren't counted on.
"""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from dipaco.routing.fitting import Sample, cluster
from dipaco.routing.predictor import principal_components
from dipaco.routing.router import BAG_WIDTH, Numbers, bags, distances
from dipaco.run.token_marks import ids_of

FINE_CLUSTERS = 48
DOCUMENTS_PER_CLUSTER = 16
LEAST_SHARE = 0.02  # of the tokens, or a shard would have too little held-out text
LEAST_GAIN = 0.02  # for each token that the split divides. Topics within one kind of text give about 0.01
LEAST_GAIN_OVERALL = 0.004  # for each token of the corpus, or the new path isn't worth a volunteer
PRIOR_TOKENS = 1000  # of the parent's frequencies, in each side's

Counts = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class _Node:
    members: tuple[int, ...]  # fine clusters
    counts: Counts  # of each token in its documents
    later: Counts  # in the later halves of those that start like them, in two folds
    children: tuple["_Node", ...] = ()

    @property
    def tokens(self) -> float:
        return float(self.counts.sum())


@dataclass(frozen=True)
class Nested:
    labels: Numbers  # each document's shard
    parents: list[int]
    gains: list[float]  # for each token of the corpus, with 1, 2 and more paths


def nested_clusters(sample: Sample, most: int, seed: int) -> Nested:
    """Split the sample into at most so many shards, in the order of their gains."""
    count, project = (
        min(FINE_CLUSTERS, len(sample.seen) // DOCUMENTS_PER_CLUSTER or 1),
        principal_components(sample.features),
    )
    centroids = cluster(project(sample.features), sample.tokens, count, seed)
    starts = bags(sample.features.shape[1], [each[: len(each) // 2 + 1] for each in sample.seen])
    fine, guessed = (distances(project(each), centroids).argmin(axis=1) for each in (sample.features, starts))
    counts, later = np.zeros((count, BAG_WIDTH)), np.zeros((count, 2, BAG_WIDTH))
    for number, ids in enumerate(ids_of(each) % BAG_WIDTH for each in sample.documents):
        counts[fine[number]] += np.bincount(ids, minlength=BAG_WIDTH)
        later[guessed[number], number % 2] += np.bincount(ids[len(ids) // 2 + 1 :], minlength=BAG_WIDTH)
    root = _merged([_Node((int(each),), counts[each], later[each]) for each in np.unique(fine)])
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
        children = () if small else (one, other)
        both = _Node(one.members + other.members, one.counts + other.counts, one.later + other.later, children)
        nodes = [*(node for node in nodes if node not in (one, other)), both]
    return nodes[0]


def _cost_of_merging(one: _Node, other: _Node) -> float:
    return _nats(one.counts + other.counts) - _nats(one.counts) - _nats(other.counts)


def _nats(counts: Counts) -> float:
    seen = counts[counts > 0]
    return float(-(seen * np.log(seen / seen.sum())).sum())


def _gain(node: _Node) -> float:
    """Return the nats that splitting saves on all its tokens. Each fold is scored by the other's frequencies."""
    prior = PRIOR_TOKENS * (node.later + 0.5) / (node.later + 0.5).sum(axis=1, keepdims=True)

    def nats(counts: Counts) -> float:
        return float(-(counts[::-1] * np.log((counts + prior) / (counts + prior).sum(axis=1, keepdims=True))).sum())

    saved = nats(node.later) - sum(nats(child.later) for child in node.children)
    return saved * node.tokens / max(1, float(node.later.sum()))
