"""What is scored: every token after a document's 32nd, once, in windows of the context length."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from dipaco.data.tokenizer import Tokens
from dipaco.model.path import IGNORED, PathModel
from dipaco.run.model_config import ROUTING_TOKENS

Losses = NDArray[np.float32]
BATCH_TOKENS = 4096
LARGEST_LOSS = 700  # nats a token; beyond it, a float can't hold the perplexity


def perplexity_of(loss: float) -> float:
    """Always finite, so that a diverged model's figure sorts last and is valid JSON."""
    return math.exp(loss if loss < LARGEST_LOSS else LARGEST_LOSS)


@dataclass(frozen=True)
class PathScore:
    path: str  # its experts, as in "0,1"
    documents: int  # of which it scored any token
    tokens: int
    perplexity: float | None  # None if it scored nothing


@dataclass(frozen=True)
class Score:
    perplexity: float
    bits_per_byte: float
    tokens: int
    documents: int
    paths: tuple[PathScore, ...]  # by their numbers


class Totals:
    """Adds up a `Score`."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.tokens = 0
        self._nats = 0.0
        self._names = paths
        self._by_path = [(0.0, 0, 0)] * len(paths)

    def add(self, path: int, nats: float, tokens: int, documents: int) -> None:
        nats = nats if math.isfinite(nats) else LARGEST_LOSS * tokens
        self._nats += nats
        self.tokens += tokens
        before = self._by_path[path]
        self._by_path[path] = (before[0] + nats, before[1] + tokens, before[2] + documents)

    def score(self, documents: int, size_bytes: int) -> Score:
        paths = tuple(
            PathScore(name, count, tokens, perplexity_of(nats / tokens) if tokens else None)
            for name, (nats, tokens, count) in zip(self._names, self._by_path, strict=True)
        )
        bits_per_byte = self._nats / math.log(2) / max(1, size_bytes)
        return Score(perplexity_of(self._nats / self.tokens), bits_per_byte, self.tokens, documents, paths)


def summed_losses(model: PathModel, documents: Sequence[Tokens]) -> Iterator[tuple[float, int]]:
    """The loss and the number of the scored tokens, a batch at a time."""
    for inputs, targets in _batches(model, documents, ROUTING_TOKENS):
        with torch.inference_mode():
            loss = model.summed_loss(inputs, targets).item()
        yield loss, int((targets != IGNORED).sum())


@torch.inference_mode()
def token_losses(model: PathModel, documents: Sequence[Tokens]) -> list[Losses]:
    """For each document, the loss of each of its tokens. Nothing predicts the first, which gets 0."""
    found, at = np.empty(sum(len(document) - 1 for document in documents), np.float32), 0
    for inputs, targets in _batches(model, documents, 1):
        logits = model.network(input_ids=inputs).logits.float().flatten(0, 1)
        losses = torch.nn.functional.cross_entropy(logits, targets.flatten(), ignore_index=IGNORED, reduction="none")
        kept = losses[targets.flatten() != IGNORED].cpu().numpy()
        found[at : at + len(kept)] = kept
        at += len(kept)
    ends = np.cumsum([len(document) - 1 for document in documents])
    return [np.insert(each, 0, 0) for each in np.split(found, ends[:-1])]


def _batches(model: PathModel, documents: Sequence[Tokens], first: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    context = model.config.context
    windows = np.concatenate([_windows(document, context, first) for document in documents])
    for batch in model.tensor(windows).split(max(1, BATCH_TOKENS // context)):
        yield batch[:, 0], batch[:, 1]


def _windows(document: Tokens, context: int, first: int) -> Tokens:
    """Shaped (windows, 2, context): inputs and targets. Each token from `first` on is a target exactly once."""
    padding = (0, -(len(document) - 1) % context)
    targets = np.pad(document[1:], padding, constant_values=IGNORED)
    targets[: first - 1] = IGNORED
    return np.stack([np.pad(document[:-1], padding).reshape(-1, context), targets.reshape(-1, context)], axis=1)
