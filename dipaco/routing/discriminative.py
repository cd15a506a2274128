"""The paper's router: a linear classifier that predicts which path scores a document best."""

import warnings
from collections.abc import Sequence

import numpy as np

from dipaco.data.tokenizer import Tokens
from dipaco.routing.features import Features, Featuriser
from dipaco.routing.numbering import Ancestry
from dipaco.routing.router import Numbers
from dipaco.routing.sample import Sample
from dipaco.run.model_config import ROUTING_TOKENS

EXCERPTS = 8  # of each document, as held-out ones are few
INVERSE_PENALTY = 3.0


def classifier_centroids(
    documents: Sequence[Tokens], labels: Numbers, featurise: Featuriser, sample: Sample, before: Ancestry
) -> Features:
    """Its weights as centroids. Biases for the wanted shares take the place of its intercepts.

    The sample takes part under its old routes, with the weight of one document for each path. So a path that wins
    no label still knows which text is most like its own.
    """
    from sklearn.linear_model import LogisticRegression

    excerpts = [_excerpts(document) for document in documents]
    counts = np.array([len(each) for each in excerpts])
    features = np.concatenate([featurise([excerpt for each in excerpts for excerpt in each]), sample.features])
    targets = np.concatenate([labels.repeat(counts), before.routes])
    weights = np.concatenate(
        [(1 / counts).repeat(counts), np.full(len(before.routes), before.count / len(before.routes))]
    )
    centred = features - sample.features.mean(axis=0)
    centroids = np.zeros((before.count, features.shape[1]))
    if len(np.unique(targets)) > 1:
        scaled = centred / (np.linalg.norm(centred, axis=1).mean() or 1)
        with warnings.catch_warnings(action="ignore"):  # one that hasn't quite converged will do
            fitted = LogisticRegression(C=INVERSE_PENALTY, max_iter=300).fit(scaled, targets, sample_weight=weights)
        two_sided = np.concatenate([-fitted.coef_, fitted.coef_]) if len(fitted.classes_) == 2 else fitted.coef_
        centroids[fitted.classes_] = two_sided
        # Any scale gives the same routes. That of the features keeps the distances precise.
        centroids *= np.linalg.norm(centred, axis=1).mean() / (np.linalg.norm(centroids, axis=1).max() or 1)
    return (centroids + sample.features.mean(axis=0)).astype(np.float32)


def _excerpts(document: Tokens) -> list[Tokens]:
    """Its start, and others like it from further on."""
    count = min(EXCERPTS, len(document) // ROUTING_TOKENS)
    starts = np.linspace(0, len(document) - ROUTING_TOKENS, count, dtype=int)
    return [document[start : start + ROUTING_TOKENS] for start in starts]
