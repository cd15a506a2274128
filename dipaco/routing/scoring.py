"""Computes losses and perplexity. Every token that the router hasn't seen is scored once, in windows of the context."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from dipaco.data.tokenizer import Tokens
from dipaco.model.micro_batches import IGNORED
from dipaco.model.path import PathModel
from dipaco.run.footprint import inferred_at_once
from dipaco.run.model_config import ROUTING_TOKENS
from dipaco.run.token_marks import ROUTED, are_targets, has_marks, ids_of, is_conversation

Losses = NDArray[np.float32]
REMEMBERED_TOKENS = 8192  # the router chooses a window's path from the last so many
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
    perplexity_each_window: float | None = None  # with the path chosen anew for each window. None with `reroute`


@dataclass(frozen=True, eq=False)
class ScoredDocument:
    """The losses of a document's scored tokens, and the path that gave each."""

    tokens: Tokens
    losses: Losses
    paths: NDArray[np.int64]
    each_window: Losses | None = None


def nats_in(losses: Losses) -> float:
    """Return their sum, which is finite even for a model that has diverged."""
    nats = float(losses.sum(dtype=float))
    return nats if math.isfinite(nats) else LARGEST_LOSS * len(losses)


class Totals:
    """Adds up a `Score`."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.documents = 0
        self._size_bytes = 0
        self._names = paths
        self._by_path = np.zeros((len(paths), 3))  # nats, tokens and documents
        self._answers = np.zeros(3)
        self._each_window: list[float] = []

    def add(self, document: ScoredDocument, size_bytes: int) -> None:
        self.documents += 1
        self._size_bytes += size_bytes
        for path in np.unique(document.paths):
            losses = document.losses[document.paths == path]
            self._by_path[path] += nats_in(losses), len(losses), 1
        if is_conversation(document.tokens):
            answers = document.losses[are_targets(document.tokens[-len(document.losses) :])]
            self._answers += nats_in(answers), len(answers), 1
        if document.each_window is not None:
            self._each_window.append(nats_in(document.each_window))

    def score(self) -> Score:
        paths = tuple(
            PathScore(name, int(count), int(tokens), perplexity_of(nats / tokens) if tokens else None)
            for name, (nats, tokens, count) in zip(self._names, self._by_path.tolist(), strict=True)
        )
        nats, tokens, count = self._answers.tolist()
        assistant = AssistantScore(perplexity_of(nats / tokens), int(tokens), int(count)) if tokens else None
        nats, tokens, _ = self._by_path.sum(axis=0).tolist()
        bits_per_byte = nats / math.log(2) / max(1, self._size_bytes)
        each_window = perplexity_of(math.fsum(self._each_window) / tokens) if self._each_window else None
        return Score(
            perplexity_of(nats / tokens), bits_per_byte, int(tokens), self.documents, paths, assistant, each_window
        )


@dataclass(frozen=True, eq=False)
class Window:
    """A stretch of a document that one pass scores. Each token is a target in one window, but the first in none."""

    document: int
    start: int
    ids: Tokens  # from `start`; one more than its inputs

    @property
    def targets(self) -> slice:
        return slice(self.start + 1, self.start + len(self.ids))


def windows_of(documents: Sequence[Tokens], context: int) -> list[Window]:
    return [
        Window(number, start, ids[start : start + context + 1])
        for number, ids in enumerate(map(ids_of, documents))
        for start in range(0, len(ids) - 1, context)
    ]


def known_at_each_window(document: Tokens, context: int) -> list[Tokens]:
    """Return what the router may see to choose each window's path, which is nothing that the window scores."""
    first, starts = first_scored(document), range(0, len(document) - 1, context)
    if has_marks(document):  # a conversation keeps the path of the user's first words
        return [document[:first]] * len(starts)
    return [document[max(0, start + 1 - REMEMBERED_TOKENS) : max(start + 1, first)] for start in starts]


def window_losses(model: PathModel, windows: Iterable[Window]) -> Iterator[tuple[Window, Losses]]:
    """Yield each window with its targets' losses. The longest go first, so that a batch has little padding."""
    ordered, done = sorted(windows, key=lambda each: -len(each.ids)), 0
    while done < len(ordered):
        width = len(ordered[done].ids) - 1
        batch = ordered[done : done + max(1, inferred_at_once(model.config) // width)]
        for window, losses in zip(batch, model.token_losses(*_padded(model, batch, width)).cpu().numpy(), strict=True):
            yield window, losses[: len(window.ids) - 1]
        done += len(batch)


def token_losses(model: PathModel, documents: Sequence[Tokens]) -> list[Losses]:
    """Return the loss of each token of each document. Nothing predicts the first, which gets 0."""
    found = [np.zeros(len(each), np.float32) for each in documents]
    for window, losses in window_losses(model, windows_of(documents, model.config.context)):
        found[window.document][window.targets] = losses
    return found


def _padded(model: PathModel, windows: Sequence[Window], width: int) -> tuple[torch.Tensor, torch.Tensor]:
    batch = np.zeros((2, len(windows), width), np.int64)
    batch[1] = IGNORED
    for row, window in enumerate(windows):
        batch[:, row, : len(window.ids) - 1] = window.ids[:-1], window.ids[1:]
    inputs, targets = model.tensor(batch)
    return inputs, targets
