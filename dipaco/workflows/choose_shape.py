"""For `model.experts = "auto"`: finds the shards that a run may split into, and fits their router."""

import numpy as np

from dipaco.averaging.rules import SMALL_SHARD_EPOCHS
from dipaco.routing.fitting import Corpus, Sample, least_probed_share, to_one_path
from dipaco.routing.nested import nested_clusters
from dipaco.routing.predictor import fit_predictor
from dipaco.routing.router import Numbers, Router
from dipaco.run.auto_shape import most_epochs, obstacle, useful_crowd, with_tree
from dipaco.run.config import Config
from dipaco.run.tree import MAX_TREE_PATHS, Finding, Tree, apportion

FAIR_SHARE = 0.6  # of a path's part of the text. With less of the work, its text would pay for the others' gains
LARGEST_CROWD = 128  # whose shares are fine enough for any
LEAST_TOTAL_GAIN = 0.05  # nats a token. With less, paths only draw level with one that everyone trains


def choose_shape(config: Config, sample: Sample, corpus: Corpus) -> tuple[Config, Router]:
    if finding := obstacle(config):
        return _one_path(config, sample, finding)
    crowd = min(LARGEST_CROWD, useful_crowd(config))
    nested = nested_clusters(sample, min(MAX_TREE_PATHS, crowd), config.seed)
    deepest = Tree.model_construct(parents=tuple(nested.parents))
    fitting = {1: [[1]]}  # for each number of paths, the divisions of the work that suit it
    for size in (size for size, gain in enumerate(nested.gains, 1) if gain >= LEAST_TOTAL_GAIN):
        labels = _labels_among(deepest, nested.labels, size)
        tokens = [int(each) for each in np.bincount(labels, sample.tokens)]
        divisions = (apportion(tokens, volunteers) for volunteers in range(size, crowd + 1))
        if fits := [
            each for each in divisions if _is_fair(tokens, each) and _suffice(config, sample, labels, each, corpus)
        ]:
            fitting[size] = fits
    while (size := max(fitting)) > 1:
        router = fit_predictor(sample, _labels_among(deepest, nested.labels, size), size, config.seed)
        if _suffice(config, sample, np.array(router.route(sample.features)), fitting[size][-1], corpus):
            needs, shares = tuple(tuple(each[0]) for each in fitting.values()), tuple(fitting[size][-1])
            parents = deepest.parents[:size]
            tree = Tree(finding="splits", parents=parents, sizes=tuple(fitting), needs=needs, shares=shares)
            return with_tree(config, tree), router
        del fitting[size]  # the router gives a small shard less than its cluster had
    return _one_path(config, sample, "alike" if nested.gains[-1] < LEAST_TOTAL_GAIN else "uneven")


def _one_path(config: Config, sample: Sample, finding: Finding) -> tuple[Config, Router]:
    return with_tree(config, Tree(finding=finding)), to_one_path(sample)


def _labels_among(tree: Tree, labels: Numbers, paths: int) -> Numbers:
    return np.array([tree.ancestor(shard, paths) for shard in range(len(tree.parents))], np.int64)[labels]


def _is_fair(tokens: list[int], shares: list[int]) -> bool:
    return all(share / sum(shares) >= FAIR_SHARE * own / sum(tokens) for share, own in zip(shares, tokens, strict=True))


def _suffice(config: Config, sample: Sample, labels: Numbers, shares: list[int], corpus: Corpus) -> bool:
    """Return whether each shard has held-out text, and enough to train on for its share of the work."""
    documents, tokens = (np.bincount(labels, weights, len(shares)) for weights in (None, sample.tokens))
    if (documents / len(labels) < least_probed_share(config, tokens / np.maximum(documents, 1), corpus)).any():
        return False
    return most_epochs(config, list(tokens * corpus.tokens / tokens.sum()), shares) <= SMALL_SHARD_EPOCHS
