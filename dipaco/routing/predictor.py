"""Fits the default router: whole documents are clustered, and a classifier learns to tell the cluster from a prefix."""

from collections.abc import Callable

import numpy as np

from dipaco.routing.fitting import Sample, fit_classifier
from dipaco.routing.router import Features, Numbers, Router, bags

COMPONENTS = 32
INVERSE_PENALTY = 5.0
ITERATIONS = 100
DOCUMENTS, DOCUMENTS_PER_PATH = 4096, 32  # that the classifier learns from, whichever is more
PREFIXES = ((16, 48), (24, 48), (48, 1024))  # the least and most tokens of each that is drawn from a document
STRETCHES = ((16, 48),) * 4  # from anywhere in it, since its start alone has too few examples of its words
LEAN_TO_LARGE = 0.5  # a doubtful text goes to a large shard, whose path has seen the most kinds


def principal_components(features: Features) -> Callable[[Features], Features]:
    """Return the projection on them. Most of a bag's numbers are noise, which clustering is better without."""
    from sklearn.utils.extmath import randomized_svd

    mean = features.mean(axis=0)
    _, _, axes = randomized_svd(features - mean, min(COMPONENTS, *features.shape), random_state=0)
    return lambda some: np.asarray((some - mean) @ axes.T, np.float32)


def fit_predictor(sample: Sample, labels: Numbers, paths: int, seed: int) -> Router:
    """Fit a logistic regression to each document's label, from all of it and from pieces."""
    from scipy.sparse import csr_array, vstack

    # At least one document of each path, or a small one would have no weights.
    used = np.union1d(np.unique(labels, return_index=True)[1], np.arange(max(DOCUMENTS, DOCUMENTS_PER_PATH * paths)))
    used, width, random = used[used < len(labels)], sample.features.shape[1], np.random.default_rng(seed)
    parts = [csr_array(sample.features[used])]
    texts = [sample.seen[each] for each in used]
    for number, (least, most) in enumerate(PREFIXES + STRETCHES):
        lengths = np.exp(random.uniform(np.log(least), np.log(most), len(used))).astype(int)
        room = np.maximum([len(each) for each in texts] - lengths, 0) * (number >= len(PREFIXES))
        pieces = zip(texts, random.integers(0, room + 1), lengths, strict=True)
        parts.append(csr_array(bags(width, [text[start : start + length] for text, start, length in pieces])))
    router = fit_classifier(
        vstack(parts), np.tile(labels[used], len(parts)), paths, C=INVERSE_PENALTY, max_iter=ITERATIONS
    )
    lean = LEAN_TO_LARGE * np.log1p(np.bincount(labels, sample.tokens, paths))
    return Router(router.centroids, (router.biases - lean).astype(np.float32))
