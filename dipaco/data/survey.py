"""Reads the sources once, for `init` and `eval`: all of them, up to a cap, or some files from across them."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Annotated

from pydantic import Field

from dipaco.data.conversation import Conversation
from dipaco.data.sources import LeftOut, Part
from dipaco.data.tokenizer import Tokenizer
from dipaco.run.events import Progress

LEAST_SCANNED_PARTS = 8


@dataclass
class DocumentCounts:
    """How many documents were kept, and how many were left out for each reason."""

    kept: int = 0
    left_out: dict[str, int] = field(default_factory=dict)  # by reason
    examples: dict[str, str] = field(default_factory=dict)  # where each reason first applied
    tokens_cut: int = 0  # from kept documents, as less than the least bucket
    conversations_cut: Annotated[int, Field(exclude_if=lambda count: not count)] = 0  # as longer than the context

    @property
    def read(self) -> int:
        return self.kept + sum(self.left_out.values())

    def leave_out(self, record: LeftOut) -> None:
        self.left_out[record.reason] = self.left_out.get(record.reason, 0) + 1
        if record.where:
            self.examples.setdefault(record.reason, record.where)

    def __add__(self, other: "DocumentCounts") -> "DocumentCounts":
        left_out = dict(Counter(self.left_out) + Counter(other.left_out))
        cut = self.tokens_cut + other.tokens_cut, self.conversations_cut + other.conversations_cut
        return DocumentCounts(self.kept + other.kept, left_out, other.examples | self.examples, *cut)


@dataclass
class Extent:
    """How much of one part was read."""

    rows: int = 0
    characters: int = 0


class Survey:
    """One pass over the sources. Iterating it yields the documents, and counts them."""

    def __init__(
        self,
        parts: Sequence[Part],
        progress: Progress,
        max_documents: float = math.inf,
        max_characters: float = math.inf,
        scan_bytes: float = math.inf,
    ) -> None:
        self.tally = DocumentCounts()
        self.extents: dict[int, Extent] = {}  # of the parts that were read, up to the cap
        self.capped = False
        self.conversations = 0  # among the documents
        self._parts = parts
        self._progress = progress
        self._caps = (max_documents, max_characters)
        has_cap = min(self._caps) < math.inf  # it can be found only by reading up to it
        self._chosen = _spread([part.size for part in parts], math.inf if has_cap else scan_bytes)

    @property
    def estimated_characters(self) -> float:
        """The estimated size of all the text that a run will use. It is known once the pass has ended."""
        scanned = sum(self._parts[number].size for number in self.extents)
        scale = 1 if self.capped else sum(part.size for part in self._parts) / max(1, scanned)
        return scale * sum(extent.characters for extent in self.extents.values())

    def __iter__(self) -> Iterator[str]:
        characters, stage = 0, "Reading documents"
        for number, share in self._chosen.items():
            extent = self.extents[number] = Extent()
            for row in self._parts[number].rows():
                if self.tally.kept >= self._caps[0] or characters >= self._caps[1]:
                    self.capped = True
                    break
                extent.rows += 1
                if isinstance(row, LeftOut):
                    self.tally.leave_out(row)
                    continue
                self.tally.kept += 1
                self.conversations += isinstance(row, Conversation)
                extent.characters += len(row)
                characters += len(row)
                self._progress(stage, self.tally.kept, None)
                if int(extent.rows * share) > int((extent.rows - 1) * share):
                    yield row
            if self.capped:
                break
        self._progress(stage, self.tally.kept, self.tally.kept)


def documents_within(max_tokens: int, survey: Survey, tokenizer: Tokenizer) -> float:
    """Return how many whole documents fit in `max_tokens`, or infinity if all do."""
    count = 0
    for batch in tokenizer.encode_in_batches(survey):
        for document in batch:
            max_tokens -= len(document)
            if max_tokens < 0:
                return count
            count += 1
    return math.inf


def _spread(sizes: Sequence[int], budget: float) -> dict[int, float]:
    """Choose parts at evenly spaced bytes, each with the share of its rows that keeps the sample in proportion.

    They are read whole: a compressed file can't be entered in the middle, and its start may be one topic.
    """
    ends = list(accumulate(sizes))
    if ends[-1] <= budget:
        return dict.fromkeys(range(len(sizes)), 1.0)
    points = max(LEAST_SCANNED_PARTS, math.ceil(len(sizes) * budget / ends[-1]))
    hits = Counter(bisect_right(ends, (2 * point + 1) * ends[-1] // (2 * points)) for point in range(points))
    each = max(budget / points, min(sizes[number] / count for number, count in hits.items()))
    return {number: min(1, count * each / sizes[number]) for number, count in hits.items()}
