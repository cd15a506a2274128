"""What the router sees of a document. Every kind of feature reads its first tokens, and nothing else."""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from dipaco.data.tokenizer import Tokenizer, Tokens
from dipaco.model.path import PathModel
from dipaco.routing.encoder import Encoder
from dipaco.run.config import Config
from dipaco.run.model_config import ROUTING_TOKENS

Features = NDArray[np.float32]
Featuriser = Callable[[Sequence[Tokens]], Features]
BATCH_DOCUMENTS = 128
BAG_WIDTH = 1024


def featuriser(
    config: Config,
    tokenizer: Tokenizer,
    encoder: Encoder | None,
    seed_model: Callable[[], PathModel],
    device: torch.device,
) -> Featuriser:
    """It asks for the seed model at each use, and only if these features need it."""
    width = feature_width(config, encoder)
    if encoder:
        embed = encoder.on(device)
        return lambda documents: embed([tokenizer.decode(each[:ROUTING_TOKENS].tolist()) for each in documents])
    if config.router.kind == "random":
        return partial(_hashed, config.seed, width)
    if config.router.features == "tokens":
        return partial(_bags, width)
    return lambda documents: featurise(seed_model(), documents, embeddings=config.router.features == "embeddings")


def feature_width(config: Config, encoder: Encoder | None) -> int:
    if encoder:
        return encoder.shape.hidden_size
    if config.router.kind == "random":
        return config.model.path_count
    return min(config.model.vocabulary, BAG_WIDTH) if config.router.features == "tokens" else config.model.width


@torch.inference_mode()
def featurise(seed_model: PathModel, documents: Sequence[Tokens], embeddings: bool = False) -> Features:
    """The mean of the last hidden states, or of the input embeddings."""
    states_of = seed_model.network.get_input_embeddings() if embeddings else seed_model.hidden_states
    features = np.empty((len(documents), seed_model.config.width), np.float32)
    for start in range(0, len(documents), BATCH_DOCUMENTS):
        prefixes = [document[:ROUTING_TOKENS] for document in documents[start : start + BATCH_DOCUMENTS]]
        # Attention is causal, so padding on the right changes nothing before it.
        padded = np.stack([np.pad(prefix, (0, ROUTING_TOKENS - len(prefix))) for prefix in prefixes])
        states = states_of(seed_model.tensor(padded)).cpu().numpy()
        for row, prefix in enumerate(prefixes):
            features[start + row] = states[row, : len(prefix)].mean(axis=0)
    return features


def draws(purpose: str, tokens: Tokens, count: int) -> NDArray[np.float64]:
    """Numbers from 0 to 1 that follow from the tokens, on any machine and in any version."""
    digest = hashlib.shake_128(f"{purpose}\0".encode() + tokens.astype("<u4").tobytes()).digest(4 * count)
    return np.frombuffer(digest, "<u4").astype(np.float64) / 2**32


def _hashed(seed: int, width: int, documents: Sequence[Tokens]) -> Features:
    """A draw for each path, of which the highest wins."""
    rows = [draws(f"route {seed}", document[:ROUTING_TOKENS], width) for document in documents]
    return np.array(rows, np.float32).reshape(-1, width)


def _bags(width: int, documents: Sequence[Tokens]) -> Features:
    """The root of each token's share: every bag is as long, and one repeated token doesn't drown the rest."""
    prefixes = [document[:ROUTING_TOKENS] for document in documents]
    shares = [np.bincount(prefix % width, minlength=width) / len(prefix) for prefix in prefixes]
    return np.sqrt(np.array(shares, np.float32).reshape(-1, width))
