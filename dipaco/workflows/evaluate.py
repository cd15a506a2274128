"""Scores documents as a whole, by their labels, and beside the starting model."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from dipaco.data.conversation import Labelled
from dipaco.data.sources import LeftOut
from dipaco.routing.routed_model import RoutedModel
from dipaco.routing.scoring import Score, ScoredDocument, Totals
from dipaco.run.events import Progress, silent
from dipaco.workflows.baseline import Baseline, Pairs


@dataclass(frozen=True)
class ValueScore:
    """The score of the documents that have one value in a field."""

    value: str | None  # None for those that have none
    documents: int
    tokens: int
    perplexity: float
    perplexity_each_window: float | None
    bits_per_byte: float


@dataclass(frozen=True)
class Evaluation(Score):
    by: tuple[ValueScore, ...] | None = None
    baseline: Baseline | None = None


def evaluate(
    model: RoutedModel,
    texts: Iterable[str],
    progress: Progress = silent,
    reroute: int | None = None,
    *,
    by_label: bool = False,
    baseline: bool = False,
    held_out: bool = True,
    leave_out: Callable[[LeftOut], None] = lambda _: None,
) -> Evaluation:
    """Score as `RoutedModel.score` does, in one pass over the texts."""
    totals, pairs = defaultdict[str | None, Totals](lambda: Totals(model.path_names)), Pairs(model, progress)

    def on_scored(text: str, document: ScoredDocument, size_bytes: int) -> None:
        label = text.label if isinstance(text, Labelled) else None
        if by_label:
            totals[label].add(document, size_bytes)
        if baseline:
            pairs.add(document, label)

    def read() -> Iterator[str]:
        for text in texts:
            pairs.catch_up()  # between two groups of documents, so that only one group's losses are held
            yield text

    score = model.score(read(), progress, reroute, held_out, leave_out, on_scored)
    labels = sorted(totals, key=_order)
    return Evaluation(
        **vars(score),
        by=tuple(_value_score(label, totals[label].score()) for label in labels) if by_label else None,
        baseline=pairs.baseline(labels) if baseline else None,
    )


def _order(label: str | None) -> tuple[bool, int, str, str]:
    """Sort words by the alphabet and whole numbers by size, with the documents that have no value last."""
    text = label or ""
    return label is None, len(text) * text.isdecimal(), text.casefold(), text


def _value_score(label: str | None, score: Score) -> ValueScore:
    return ValueScore(
        label, score.documents, score.tokens, score.perplexity, score.perplexity_each_window, score.bits_per_byte
    )
