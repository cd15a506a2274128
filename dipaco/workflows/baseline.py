"""Compares a run's model with the one that it started from, on the same tokens of the same documents."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from dipaco.routing.routed_model import RoutedModel
from dipaco.routing.scoring import Losses, ScoredDocument, nats_in, perplexity_of, window_losses, windows_of
from dipaco.run.events import Progress
from dipaco.run.token_marks import are_targets, is_conversation
from dipaco.workflows.figures import Interval, percent

CONFIDENCE = 0.95
_ROUNDING = 0.0005  # a smaller change shows as 0.0%, and batching alone can make one
Sums = tuple[int, float, float]  # of one document: its tokens, and their nats before and after


@dataclass(frozen=True)
class Comparison:
    """The perplexity of the starting model and of the result, each with its 95% confidence interval."""

    documents: int
    tokens: int
    before: float
    before_interval: Interval
    after: float
    after_interval: Interval
    change: float  # after / before - 1
    change_interval: Interval  # paired by document, so mostly far narrower than the other two suggest


@dataclass(frozen=True)
class Baseline(Comparison):
    """The comparison on all the text, and on parts of it."""

    each_window: Comparison | None
    assistant: Comparison | None
    paths: tuple[Comparison | None, ...]  # in the order of the score's `paths`; None for one that scored nothing
    by: tuple[Comparison, ...]  # in the order of the score's `by`


def compare(sums: Sequence[Sums]) -> Comparison:
    tokens, before, after = np.array(sums, float).T
    ratio, ratios = _perplexity(after - before, tokens)
    changes = (ratios[0] - 1, ratios[1] - 1) if ratios else None
    return Comparison(
        len(sums), int(tokens.sum()), *_perplexity(before, tokens), *_perplexity(after, tokens), ratio - 1, changes
    )


def _perplexity(nats: NDArray[np.float64], tokens: NDArray[np.float64]) -> tuple[float, Interval]:
    """Return a perplexity with its interval.

    A document's tokens aren't independent, so documents are the samples. The jackknife allows for a few long ones.
    """
    count, loss = len(nats), float(nats.sum() / tokens.sum())
    if count < 2:
        return perplexity_of(loss), None
    without_each = (nats.sum() - nats) / (tokens.sum() - tokens)
    error = math.sqrt((count - 1) * without_each.var())
    margin = float(stdtrit(count - 1, (1 + CONFIDENCE) / 2) * error)
    return perplexity_of(loss), (perplexity_of(loss - margin), perplexity_of(loss + margin))


class Pairs:
    """Takes the documents that the result has scored, scores them with the starting model, and adds up a `Baseline`."""

    def __init__(self, model: RoutedModel, progress: Progress) -> None:
        self._model, self._progress = model, progress
        self._waiting: list[tuple[ScoredDocument, str | None]] = []
        self._each_window: list[Sums] = []
        self._answers: list[Sums] = []
        self._all: list[Sums] = []
        self._by_path = defaultdict[int, list[Sums]](list)
        self._by_label = defaultdict[str | None, list[Sums]](list)

    def add(self, document: ScoredDocument, label: str | None) -> None:
        self._waiting.append((document, label))

    def catch_up(self) -> None:
        """Score the documents that wait. It overwrites the model's weights."""
        waiting, self._waiting = self._waiting, []
        if not waiting:
            return
        seed, documents = self._model.seed_model(), [document.tokens for document, _ in waiting]
        losses = [np.zeros(len(each), np.float32) for each in documents]
        done, total = 0, sum(len(each) - 1 for each in documents)
        for window, found in window_losses(seed, windows_of(documents, seed.config.context)):
            losses[window.document][window.targets] = found
            self._progress("Scoring with the starting model", done := done + len(found), total)
        for (document, label), before in zip(waiting, losses, strict=True):
            self._pair(document, label, before[-len(document.losses) :])

    def _pair(self, document: ScoredDocument, label: str | None, before: Losses) -> None:
        after = document.losses
        self._all.append(whole := _sums(before, after))
        self._by_label[label].append(whole)
        for path in np.unique(document.paths).tolist():
            own = document.paths == path
            self._by_path[path].append(_sums(before[own], after[own]))
        if document.each_window is not None:
            self._each_window.append(_sums(before, document.each_window))
        if is_conversation(document.tokens) and (answers := are_targets(document.tokens[-len(after) :])).any():
            self._answers.append(_sums(before[answers], after[answers]))

    def baseline(self, labels: Sequence[str | None]) -> Baseline:
        self.catch_up()
        paths = (self._by_path[path] for path in range(len(self._model.path_names)))
        return Baseline(
            **vars(compare(self._all)),
            each_window=compare(self._each_window) if self._each_window else None,
            assistant=compare(self._answers) if self._answers else None,
            paths=tuple(compare(sums) if sums else None for sums in paths),
            by=tuple(compare(self._by_label[label]) for label in labels),
        )


def _sums(before: Losses, after: Losses) -> Sums:
    return len(before), nats_in(before), nats_in(after)


def verdict(comparison: Comparison) -> str:
    """Say in a sentence whether training helped. It claims only what the interval shows."""
    if comparison.change_interval is None:
        return "One document can't show whether training helped."
    low, high = comparison.change_interval
    if high < -_ROUNDING:
        return f"Training helped: perplexity is {percent(-comparison.change, '')} lower than at the start."
    if low > _ROUNDING:
        return f"Training did harm: perplexity is {percent(comparison.change, '')} higher than at the start."
    return "There is no clear difference from the starting model."
