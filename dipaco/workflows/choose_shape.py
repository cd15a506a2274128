"""For `model.experts = "auto"`: finds the shards that a run may split into, and fits their router."""

import numpy as np

from dipaco.averaging.rules import SMALL_SHARD_EPOCHS
from dipaco.routing.fitting import LEAST_PROBE_DOCUMENTS, Corpus, Sample
from dipaco.routing.nested import nested_clusters
from dipaco.routing.predictor import fit_predictor
from dipaco.routing.router import Numbers, Router
from dipaco.run.auto_shape import earliest_share, obstacle, useful_crowd, with_tree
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
    needs, shares = {1: [1]}, [1]
    for size in (size for size, gain in enumerate(nested.gains, 1) if gain >= LEAST_TOTAL_GAIN):
        labels = _labels_among(deepest, nested.labels, size)
        if np.bincount(labels).min() * corpus.probe_documents < LEAST_PROBE_DOCUMENTS * len(labels):
            break
        tokens = [int(each) for each in np.bincount(labels, sample.tokens)]
        divisions = (apportion(tokens, volunteers) for volunteers in range(size, crowd + 1))
        fits = [each for each in divisions if _is_fair(tokens, each) and not _overfits(config, tokens, each, corpus)]
        if fits:
            needs[size], shares = fits[0], fits[-1]
    if (size := max(needs)) == 1:
        return _one_path(config, sample, "alike" if nested.gains[-1] < LEAST_TOTAL_GAIN else "uneven")
    tree = Tree(
        finding="splits",
        parents=tuple(nested.parents[:size]),
        sizes=tuple(needs),
        needs=tuple(map(tuple, needs.values())),
        shares=tuple(shares),
    )
    labels = _labels_among(deepest, nested.labels, size)
    return with_tree(config, tree), fit_predictor(sample, labels, size, config.seed)


def _one_path(config: Config, sample: Sample, finding: Finding) -> tuple[Config, Router]:
    router = Router(np.zeros((1, sample.features.shape[1]), np.float32), np.zeros(1, np.float32))
    return with_tree(config, Tree(finding=finding)), router


def _labels_among(tree: Tree, labels: Numbers, paths: int) -> Numbers:
    return np.array([tree.ancestor(shard, paths) for shard in range(len(tree.parents))], np.int64)[labels]


def _is_fair(tokens: list[int], shares: list[int]) -> bool:
    return all(share / sum(shares) >= FAIR_SHARE * own / sum(tokens) for share, own in zip(shares, tokens, strict=True))


def _overfits(config: Config, tokens: list[int], shares: list[int], corpus: Corpus) -> bool:
    """Return whether some path would read its shard too often, before the split and after it together."""
    epochs, at = config.whole_tokens / corpus.tokens, earliest_share(config)
    most = max(share / sum(shares) * sum(tokens) / own for share, own in zip(shares, tokens, strict=True))
    return epochs * (at + (1 - at) * most) > SMALL_SHARD_EPOCHS
