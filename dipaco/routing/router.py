"""The router, and the features that it sees of a document, or of the user's first words in a conversation.

Every kind of router picks the nearest centroid, with a bias for each. The kinds differ only in how they are fitted.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load, save

from dipaco.data.tokenizer import Tokenizer, Tokens
from dipaco.model.path import PathModel
from dipaco.routing.encoder import Encoder
from dipaco.run.config import Config, RouterConfig
from dipaco.run.errors import DipacoError, Invalid, plain
from dipaco.run.footprint import inferred_at_once
from dipaco.run.manifest import MAX_ROUTER_BYTES
from dipaco.run.model_config import ROUTING_TOKENS
from dipaco.run.token_marks import opening, readable

Features = NDArray[np.float32]
Featuriser = Callable[[Sequence[Tokens]], Features]
BAG_WIDTH = 1024
Numbers = NDArray[np.int64]
ROUNDING = 1e-4  # far more than float32 features differ by, between batches or devices
_ENCODER = "encoder."


def featuriser(
    config: Config,
    tokenizer: Tokenizer,
    encoder: Encoder | None,
    seed_model: Callable[[], PathModel],
    device: torch.device,
) -> Featuriser:
    """Return the function from documents to features. It calls `seed_model` at each use, if these features need it."""
    if encoder:
        embed = encoder.on(device)
        return lambda documents: embed([tokenizer.decode(opening(each).tolist()) for each in documents])
    if config.router.kind == "random":
        return partial(_hashed, config.seed, feature_width(config, encoder))
    if config.router.reads_model:
        return lambda documents: featurise(seed_model(), documents, embeddings=config.router.features == "embeddings")
    return bag_featuriser(config)


def bag_featuriser(config: Config) -> Featuriser:
    return lambda documents: bags(feature_width(config, None), seen_of(config.router, documents))


def seen_of(settings: RouterConfig, documents: Sequence[Tokens]) -> list[Tokens]:
    """Return the ids that such a router reads of each document."""
    return list(map(readable if settings.reads_all else opening, documents))


def feature_width(config: Config, encoder: Encoder | None) -> int:
    if encoder:
        return encoder.shape.hidden_size
    if config.router.kind == "random":
        return config.model.path_count
    return config.model.width if config.router.reads_model else min(config.model.vocabulary, BAG_WIDTH)


@torch.inference_mode()
def featurise(seed_model: PathModel, documents: Sequence[Tokens], embeddings: bool = False) -> Features:
    """Return the mean of the last hidden states, or of the input embeddings, over each document's first tokens."""
    states_of = seed_model.network.get_input_embeddings() if embeddings else seed_model.hidden_states
    features = np.empty((len(documents), seed_model.config.width), np.float32)
    at_once = inferred_at_once(seed_model.config) // ROUTING_TOKENS
    for start in range(0, len(documents), at_once):
        prefixes = list(map(opening, documents[start : start + at_once]))
        # Attention is causal, so padding on the right changes nothing before it.
        padded = np.stack([np.pad(prefix, (0, ROUTING_TOKENS - len(prefix))) for prefix in prefixes])
        states = states_of(seed_model.tensor(padded)).cpu().numpy()
        for row, prefix in enumerate(prefixes):
            features[start + row] = states[row, : len(prefix)].mean(axis=0)
    return features


def draws(purpose: str, tokens: Tokens, count: int) -> NDArray[np.float64]:
    """Return pseudo-random numbers from 0 to 1 that follow from the tokens, on any machine and in any version."""
    digest = hashlib.shake_128(f"{purpose}\0".encode() + tokens.astype("<u4").tobytes()).digest(4 * count)
    return np.frombuffer(digest, "<u4").astype(np.float64) / 2**32


def _hashed(seed: int, width: int, documents: Sequence[Tokens]) -> Features:
    """Return the random router's features: a draw for each path, of which the highest wins."""
    rows = [draws(f"route {seed}", opening(document), width) for document in documents]
    return np.array(rows, np.float32).reshape(-1, width)


def bags(width: int, texts: Sequence[Tokens]) -> Features:
    """Return bags of tokens. Square roots of the shares give each bag length 1, and damp a repeated token."""
    shares = [np.bincount(ids % width, minlength=width) / len(ids) for ids in texts]
    return np.sqrt(np.array(shares, np.float32).reshape(-1, width))


@dataclass(frozen=True, eq=False)
class Router:
    """A centroid and a bias for each path. A document goes to the path of least cost."""

    centroids: Features
    biases: Features
    encoder: Encoder | None = None

    def route(self, features: Features) -> list[int]:
        return [int(path) for path in self.costs(features).argmin(axis=1)]

    def rank(self, features: Features) -> Numbers:
        """Return all paths for each document, the best first."""
        return self.costs(features).argsort(axis=1, kind="stable")

    def costs(self, features: Features) -> Features:
        return distances(features, self.centroids) + self.biases

    def close_calls(self, features: Features, top: int = 1) -> list[int]:
        """Return the indices of the documents whose `top` best paths could be changed by rounding."""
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
        """Parse and check a router's file. `config` is the one after the last split."""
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
    """Return squared distances, less a term that is the same for every centroid."""
    squared: Features = (centroids**2).sum(axis=1) - 2 * features @ centroids.T
    return squared


def _format(settings: RouterConfig) -> str:
    """Return the format's name: the version, the kind, and the features unless they are the usual ones."""
    features = "documents" if settings.features == "auto" else settings.features
    return f"dipaco/1 {settings.kind}" + ("" if features == "hidden" else f" on {features}")
