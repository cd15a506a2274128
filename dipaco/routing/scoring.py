"""Computes losses and perplexity. Every token that the router hasn't seen is scored once, in windows of the context."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from dipaco.data.tokenizer import Tokens
from dipaco.model.micro_batches import IGNORED
from dipaco.model.path import PathModel
from dipaco.run.footprint import inferred_at_once
from dipaco.run.model_config import ROUTING_TOKENS
from dipaco.run.token_marks import ROUTED, are_targets, ids_of, is_conversation

Losses = NDArray[np.float32]
LARGEST_LOSS = 700  # nats a token; beyond it, a float can't hold the perplexity


def first_scored(document: Tokens) -> int:
    """Return the index of a document's first scored token. The router sees those before it.

    A short document is halved. One of a single token can't be scored, and gives 0. A conversation is scored from just
    after those of the user's words that the router reads.
    """
    if len(routed := np.flatnonzero(document & ROUTED)) and routed[-1] + 1 < len(document):
        return int(routed[-1]) + 1
    return ROUTING_TOKENS if len(document) > ROUTING_TOKENS else len(document) // 2


def openings(documents: Sequence[Tokens]) -> list[Tokens]:
    """Return the part of each document that the router may see when it is scored."""
    return [document[: first_scored(document)] for document in documents]


def perplexity_of(loss: float) -> float:
    """Return a perplexity that is always finite, so that a diverged model's sorts last and is valid JSON."""
    return math.exp(loss if loss < LARGEST_LOSS else LARGEST_LOSS)


@dataclass(frozen=True)
class PathScore:
    path: str  # its experts, as in "0,1"
    documents: int  # of which it scored any token
    tokens: int
    perplexity: float | None  # None if it scored nothing


@dataclass(frozen=True)
class AssistantScore:
    """The score of the assistant's turns alone, each with the marker that ends it."""

    perplexity: float
    tokens: int
    conversations: int


@dataclass(frozen=True)
class Score:
    perplexity: float
    bits_per_byte: float
    tokens: int
    documents: int
    paths: tuple[PathScore, ...]  # by their numbers
    assistant: AssistantScore | None = None  # None if there was no conversation


class Totals:
    """Adds up a `Score`."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.tokens = 0
        self._nats = 0.0
        self._names = paths
        self._by_path = [(0.0, 0, 0)] * len(paths)
        self._answers = (0.0, 0, 0)  # nats, tokens and conversations

    def add(self, path: int, nats: float, tokens: int, documents: int) -> None:
        nats = nats if math.isfinite(nats) else LARGEST_LOSS * tokens
        self._nats += nats
        self.tokens += tokens
        before = self._by_path[path]
        self._by_path[path] = (before[0] + nats, before[1] + tokens, before[2] + documents)

    def add_answers(self, document: Tokens, losses: Losses) -> None:
        """Count the assistant's turns, if the document has any. `losses` are those of its scored tokens."""
        if is_conversation(document):
            answers, (nats, tokens, count) = losses[are_targets(document[-len(losses) :])], self._answers
            self._answers = (nats + float(answers.sum(dtype=float)), tokens + len(answers), count + 1)

    def score(self, documents: int, size_bytes: int) -> Score:
        paths = tuple(
            PathScore(name, count, tokens, perplexity_of(nats / tokens) if tokens else None)
            for name, (nats, tokens, count) in zip(self._names, self._by_path, strict=True)
        )
        bits_per_byte = self._nats / math.log(2) / max(1, size_bytes)
        nats, tokens, count = self._answers
        assistant = AssistantScore(perplexity_of(nats / tokens), tokens, count) if tokens else None
        return Score(perplexity_of(self._nats / self.tokens), bits_per_byte, self.tokens, documents, paths, assistant)


def summed_losses(model: PathModel, documents: Sequence[Tokens]) -> Iterator[tuple[float, int]]:
    """Yield the summed loss and the number of scored tokens, a batch at a time."""
    for inputs, targets in _batches(model, documents, first_scored):
        yield model.token_losses(inputs, targets).sum().item(), int((targets != IGNORED).sum())


def token_losses(model: PathModel, documents: Sequence[Tokens]) -> list[Losses]:
    """Return the loss of each token of each document. Nothing predicts the first, which gets 0."""
    found, at = np.empty(sum(len(document) - 1 for document in documents), np.float32), 0
    for inputs, targets in _batches(model, documents, lambda _: 1):
        kept = model.token_losses(inputs, targets)[targets != IGNORED].cpu().numpy()
        found[at : at + len(kept)] = kept
        at += len(kept)
    ends = np.cumsum([len(document) - 1 for document in documents])
    return [np.insert(each, 0, 0) for each in np.split(found, ends[:-1])]


def _batches(
    model: PathModel, documents: Sequence[Tokens], first: Callable[[Tokens], int]
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield inputs and targets, in the documents' order. A batch is only as wide as its longest window."""
    windows: list[Tokens] = []
    width = 0
    for document in documents:
        for window in _windows(ids_of(document), model.config.context, first(document)):
            if windows and (len(windows) + 1) * max(width, window.shape[1]) > inferred_at_once(model.config):
                yield _padded(model, windows, width)
                windows, width = [], 0
            windows.append(window)
            width = max(width, window.shape[1])
    if windows:
        yield _padded(model, windows, width)


def _windows(document: Tokens, context: int, first: int) -> list[Tokens]:
    """Cut a document into inputs and targets, shaped (2, up to `context`). Each token from `first` is a target once."""
    both = np.stack([document[:-1], document[1:]])
    both[1, : first - 1] = IGNORED
    return np.split(both, range(context, both.shape[1], context), axis=1)


def _padded(model: PathModel, windows: Sequence[Tokens], width: int) -> tuple[torch.Tensor, torch.Tensor]:
    batch = np.zeros((2, len(windows), width), np.int64)
    batch[1] = IGNORED
    for row, window in enumerate(windows):
        batch[:, row, : window.shape[1]] = window
    inputs, targets = model.tensor(batch)
    return inputs, targets
