"""The router: the nearest centroid, with a bias for each. The kinds differ only in how they are fitted."""

import json
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load, save

from dipaco.routing.encoder import Encoder
from dipaco.routing.features import Features, feature_width
from dipaco.run.config import Config, RouterConfig
from dipaco.run.errors import DipacoError, Invalid, plain
from dipaco.run.manifest import MAX_ROUTER_BYTES

Numbers = NDArray[np.int64]
ROUNDING = 1e-4  # far more than float32 features differ by, between batches or devices
_ENCODER = "encoder."


@dataclass(frozen=True, eq=False)
class Router:
    centroids: Features
    biases: Features
    encoder: Encoder | None = None

    def route(self, features: Features) -> list[int]:
        return [int(path) for path in self.costs(features).argmin(axis=1)]

    def rank(self, features: Features) -> Numbers:
        """For each document, all paths, the best first."""
        return self.costs(features).argsort(axis=1, kind="stable")

    def costs(self, features: Features) -> Features:
        return distances(features, self.centroids) + self.biases

    def close_calls(self, features: Features, top: int = 1) -> list[int]:
        """Those whose `top` best paths rounding could change."""
        gaps = np.diff(np.sort(self.costs(features), axis=1)[:, : top + 1], axis=1)
        scale = np.linalg.norm(features, axis=1) * np.linalg.norm(self.centroids, axis=1).max()
        return [int(each) for each in np.flatnonzero((gaps <= ROUNDING * scale[:, None]).any(axis=1))]

    def encode(self, settings: RouterConfig) -> bytes:
        carried = {_ENCODER + name: each for name, each in self.encoder.arrays().items()} if self.encoder else {}
        content = save({"centroids": self.centroids, "biases": self.biases, **carried}, {"format": _format(settings)})
        if len(content) > MAX_ROUTER_BYTES:
            raise DipacoError(
                f"The router would take {len(content):,} bytes; the limit is {MAX_ROUTER_BYTES:,}. "
                "Choose a smaller router.encoder, or other router.features."
            )
        return content

    @classmethod
    def decode(cls, content: bytes, config: Config) -> "Router":
        """`config` is the one of the final topology."""
        try:
            return cls._checked(content, config)
        except Invalid as error:
            raise Invalid(f"The run's router can't be used: {error}. Upgrade dipaco-peer.") from None

    @classmethod
    def _checked(cls, content: bytes, config: Config) -> "Router":
        try:
            arrays = load(content)
            found = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]["format"]
        except (SafetensorError, LookupError, TypeError, ValueError):
            raise Invalid("it is not a router's file") from None
        if found != _format(config.router):
            raise Invalid(f"it is {plain(found, 60)!r}, where the settings need {_format(config.router)!r}")
        encoder = None
        if config.router.features == "encoder":
            carried = [name for name in arrays if name.startswith(_ENCODER)]
            encoder = Encoder.from_arrays({name.removeprefix(_ENCODER): arrays.pop(name) for name in carried})
        paths = config.model.path_count
        expected = {"centroids": (paths, feature_width(config, encoder)), "biases": (paths,)}
        if {name: array.shape for name, array in arrays.items()} != expected:
            raise Invalid("it doesn't fit the model")
        if not all(array.dtype == np.float32 and np.isfinite(array).all() for array in arrays.values()):
            raise Invalid("its numbers are not finite float32")
        return cls(arrays["centroids"], arrays["biases"], encoder)


def distances(features: Features, centroids: Features) -> Features:
    """Squared distances, less a term that is the same for every centroid."""
    squared: Features = (centroids**2).sum(axis=1) - 2 * features @ centroids.T
    return squared


def _format(settings: RouterConfig) -> str:
    """The version, the kind, and the features unless they are the usual ones."""
    return f"dipaco/1 {settings.kind}" + ("" if settings.features == "hidden" else f" on {settings.features}")
