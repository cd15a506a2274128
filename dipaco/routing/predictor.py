"""Fits the default router: whole documents are clustered, and a classifier learns to tell the cluster from a prefix."""

import warnings
from collections.abc import Callable

import numpy as np

from dipaco.routing.fitting import Sample
from dipaco.routing.router import Features, Numbers, Router, bags

COMPONENTS = 32
INVERSE_PENALTY = 30.0
ITERATIONS = 100
DOCUMENTS, DOCUMENTS_PER_PATH = 4096, 32  # that the classifier learns from, whichever is more
SHORT_PREFIX, LONG_PREFIX = (8, 48), (48, 1024)  # tokens


def principal_components(features: Features) -> Callable[[Features], Features]:
    """Return the projection on them. Most of a bag's numbers are noise, which clustering is better without."""
    from sklearn.utils.extmath import randomized_svd

    mean = features.mean(axis=0)
    _, _, axes = randomized_svd(features - mean, min(COMPONENTS, *features.shape), random_state=0)
    return lambda some: np.asarray((some - mean) @ axes.T, np.float32)


def fit_predictor(sample: Sample, labels: Numbers, paths: int, seed: int) -> Router:
    """Fit a logistic regression to each document's label, from a short prefix, a longer one and all of it."""
    from scipy.sparse import csr_array, vstack
    from sklearn.linear_model import LogisticRegression

    # At least one document of each path, or a small one would have no weights.
    used = np.union1d(np.unique(labels, return_index=True)[1], np.arange(max(DOCUMENTS, DOCUMENTS_PER_PATH * paths)))
    used, width, random = used[used < len(labels)], sample.features.shape[1], np.random.default_rng(seed)
    parts = [csr_array(sample.features[used])]
    for least, most in SHORT_PREFIX, LONG_PREFIX:
        lengths = np.exp(random.uniform(np.log(least), np.log(most), len(used))).astype(int)
        parts.append(csr_array(bags(width, [sample.seen[each][:n] for each, n in zip(used, lengths, strict=True)])))
    weights, intercepts = np.zeros((paths, width)), np.zeros(paths)
    if len(found := np.unique(labels)) > 1:
        with warnings.catch_warnings(action="ignore"):  # one that hasn't quite converged will do
            fitted = LogisticRegression(C=INVERSE_PENALTY, max_iter=ITERATIONS)
            fitted.fit(vstack(parts), np.tile(labels[used], len(parts)))
        known = found[-len(fitted.coef_) :]  # of two classes, it has only the second's weights
        weights[known], intercepts[known] = fitted.coef_, fitted.intercept_
    centroids = weights / 2  # so that a path's cost is minus its logit
    return Router(centroids.astype(np.float32), (-intercepts - (centroids**2).sum(axis=1)).astype(np.float32))
