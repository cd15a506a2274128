"""The router: the nearest centroid, with a bias for each so that every path gets as many tokens."""

import warnings
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load, save

from dipaco.routing.features import Features
from dipaco.run.errors import Invalid
from dipaco.run.model_config import ModelConfig

BALANCE_STEPS = 1000
ROUNDING = 1e-4  # far more than float32 features differ by, between batches or devices
_FORMAT = "dipaco/1 kmeans"


@dataclass(frozen=True, eq=False)
class Router:
    centroids: Features
    biases: Features

    def route(self, features: Features) -> list[int]:
        return [int(path) for path in (_distances(features, self.centroids) + self.biases).argmin(axis=1)]

    def close_calls(self, features: Features) -> list[int]:
        """Those that rounding could send another way."""
        if len(self.centroids) == 1:
            return []
        best = np.partition(_distances(features, self.centroids) + self.biases, 1, axis=1)
        scale = np.linalg.norm(features, axis=1) * np.linalg.norm(self.centroids, axis=1).max()
        return [int(each) for each in np.flatnonzero(best[:, 1] - best[:, 0] <= ROUNDING * scale)]

    def encode(self) -> bytes:
        return save({"centroids": self.centroids, "biases": self.biases}, {"format": _FORMAT})

    @classmethod
    def decode(cls, content: bytes, model: ModelConfig) -> "Router":
        try:
            arrays = load(content)
        except SafetensorError:
            arrays = {}
        expected = {"centroids": (model.path_count, model.width), "biases": (model.path_count,)}
        if {name: array.shape for name, array in arrays.items()} != expected:
            raise Invalid("The run's router doesn't fit its model. Upgrade dipaco-peer.")
        return cls(**arrays)


def fit_router(features: Features, tokens: NDArray[np.int64], paths: int, balance: bool, seed: int) -> Router:
    from sklearn.cluster import KMeans  # a second to import, and only `init` needs it
    from threadpoolctl import threadpool_limits

    # Threads would add their partial sums in any order. Too few distinct points show up later, as an empty shard.
    with threadpool_limits(1, "openmp"), warnings.catch_warnings(action="ignore"):
        fitted = KMeans(paths, n_init=4, random_state=seed).fit(features, sample_weight=tokens)
    centroids = np.ascontiguousarray(fitted.cluster_centers_, np.float32)
    if balance and paths > 1:
        return Router(centroids, _balancing_biases(_distances(features, centroids), tokens))
    return Router(centroids, np.zeros(paths, np.float32))


def _distances(features: Features, centroids: Features) -> Features:
    """Squared distances, less a term that is the same for every centroid."""
    distances: Features = (centroids**2).sum(axis=1) - 2 * features @ centroids.T
    return distances


def _balancing_biases(distances: Features, tokens: NDArray[np.int64]) -> Features:
    """Sinkhorn's iteration, cooled from soft assignments to nearly hard ones.

    Starting soft lets tokens cross the gaps between topics, which small steps on hard assignments never do.
    """
    paths = distances.shape[1]
    shares = (tokens * paths / tokens.sum()).astype(np.float32)
    biases = np.zeros(paths, np.float32)
    spread = float(distances.std(axis=1).mean()) or 1.0
    for temperature in np.geomspace(spread, spread / 2000, BALANCE_STEPS, dtype=np.float32):
        costs = distances + biases
        odds = np.exp(np.maximum((costs.min(axis=1, keepdims=True) - costs) / temperature, -30))
        biases += temperature * np.log((shares / odds.sum(axis=1)) @ odds)
    return biases
