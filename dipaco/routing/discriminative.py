"""The paper's router: a linear classifier that predicts which path scores a document best."""

import warnings

import numpy as np

from dipaco.routing.features import Features
from dipaco.routing.numbering import Ancestry
from dipaco.routing.router import Numbers
from dipaco.routing.sample import Sample

INVERSE_PENALTY = 3.0


def classifier_centroids(held_out: Features, labels: Numbers, sample: Sample, before: Ancestry) -> Features:
    """Its weights as centroids. Biases for the wanted shares take the place of its intercepts.

    The sample takes part under its old routes, with the weight of one document for each path. So a path that wins
    no label still knows which text is most like its own.
    """
    from sklearn.linear_model import LogisticRegression

    features, targets = np.concatenate([held_out, sample.features]), np.concatenate([labels, before.routes])
    weights = np.concatenate([np.ones(len(labels)), np.full(len(before.routes), before.paths / len(before.routes))])
    centred = features - sample.features.mean(axis=0)
    centroids = np.zeros((before.paths, features.shape[1]))
    if len(np.unique(targets)) > 1:
        scaled = centred / (np.linalg.norm(centred, axis=1).mean() or 1)
        with warnings.catch_warnings(action="ignore"):  # one that hasn't quite converged will do
            fitted = LogisticRegression(C=INVERSE_PENALTY, max_iter=300).fit(scaled, targets, sample_weight=weights)
        two_sided = np.concatenate([-fitted.coef_, fitted.coef_]) if len(fitted.classes_) == 2 else fitted.coef_
        centroids[fitted.classes_] = two_sided
        # Any scale gives the same routes. That of the features keeps the distances precise.
        centroids *= np.linalg.norm(centred, axis=1).mean() / (np.linalg.norm(centroids, axis=1).max() or 1)
    return np.asarray(centroids + sample.features.mean(axis=0), np.float32)
