"""Chooses the held-out documents and a sample to fit on, and finds near-copies of the held-out ones.

Documents are chosen by the hash of their content. So the choice doesn't depend on the order of the sources, and copies
of a document never straddle two splits.

A document's *shingles* are its runs of 32 characters, without case and spaces. Its *sketch* is the lowest of their
hashes, and so a random sample of them.
"""

import hashlib
import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, Field

from dipaco.data.conversation import Conversation
from dipaco.run.config import Config
from dipaco.run.errors import DipacoError
from dipaco.run.schema import Schema

Sketch = tuple[int, ...]

SKETCH_SIZE = 16
LEAST_SHARED = 4  # of a sketch: about a quarter of the held-out document
MOST_COPIES = 8  # a shingle in more of the sample's documents is boilerplate, which new text would have too
_DOUBLINGS = (1, 2, 4, 8, 16)
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_FILTER_SIZE = 1 << 22
HELD_OUT_SHARE = 0.05  # the most that each held-out split takes
MOST_NEAR_COPIES = 0.1  # of the sample; beyond that the held-out splits are made smaller
LEAST_DOCUMENTS_PER_PATH = 8
_ABOVE_ALL_RANKS = 1 << 128


class NearCopies:
    """An index of sketches. `document in index` tests for a near-copy of any sketched document."""

    def __init__(self, sketches: Sequence[Sketch]) -> None:
        self._owners = defaultdict[int, list[int]](list)
        for number, sketch in enumerate(sketches):
            for shingle in sketch:
                self._owners[shingle].append(number)
        self._filter = np.zeros(_FILTER_SIZE, bool)  # spares most shingles the look-up
        self._filter[[shingle % _FILTER_SIZE for shingle in self._owners]] = True

    def __contains__(self, document: str) -> bool:
        return self.are_enough(self.shingles_in(document))

    def shingles_in(self, document: str) -> list[int]:
        """Return a document's shingles that are in any sketch."""
        hashes = _shingle_hashes(document)
        return list(self._owners.keys() & hashes[self._filter[hashes & (_FILTER_SIZE - 1)]].tolist())

    def are_enough(self, shingles: Iterable[int]) -> bool:
        """Return whether enough of these shingles are in one sketch to make a near-copy."""
        shared = Counter(owner for shingle in shingles for owner in self._owners.get(shingle, ()))
        return max(shared.values(), default=0) >= LEAST_SHARED


def without_near_copies(sample: Sequence[str], held_out: Sequence[str]) -> tuple[list[str], tuple[Sketch, ...]]:
    """Return the sample without near-copies of held-out documents, and those documents' sketches less boilerplate."""
    sketches = [tuple(np.unique(_shingle_hashes(document))[:SKETCH_SIZE].tolist()) for document in held_out]
    shingles_in = NearCopies(sketches).shingles_in
    found = [shingles_in(document) for document in sample]
    copies = Counter(shingle for shingles in (*found, *sketches) for shingle in shingles)
    rare = tuple(tuple(shingle for shingle in sketch if copies[shingle] <= MOST_COPIES) for sketch in sketches)
    near = NearCopies(rare)
    return [document for document, shingles in zip(sample, found, strict=True) if not near.are_enough(shingles)], rare


def _shingle_hashes(document: str) -> NDArray[np.int64]:
    """Hash every shingle of a document. Plans store these, so a change here needs a new version of the plan."""
    hashes = np.frombuffer("".join(document.lower().split()).encode("utf-32-le"), "<u4").astype(np.uint64)
    for length in _DOUBLINGS:  # from the hashes of runs of that length to those of twice the length
        hashes = hashes[:-length] * _MULTIPLIER + hashes[length:]
        hashes ^= hashes >> np.uint64(29)
    return (hashes * _MULTIPLIER >> np.uint64(16)).view(np.int64)


class _StoredTurn(Schema):
    model_config = ConfigDict(extra="allow")  # a template may read other keys

    role: str
    content: str
    tool_calls: list[dict[str, Any]] = Field(default_factory=list, exclude_if=lambda calls: not calls)


class _StoredConversation(Schema):
    turns: tuple[_StoredTurn, ...] = Field(min_length=1)
    tools: tuple[Any, ...] = ()


class HeldOut(Schema):
    """The stored form of a validation or test split."""

    version: Literal[1, 2] = 1  # 2 has conversations
    documents: tuple[str | _StoredConversation, ...]

    @classmethod
    def of(cls, documents: Sequence[str]) -> Self:
        stored = tuple(map(_stored, documents))
        return cls(version=1 if all(isinstance(each, str) for each in stored) else 2, documents=stored)

    def read(self) -> tuple[str, ...]:
        return tuple(
            each if isinstance(each, str) else Conversation([turn.model_dump() for turn in each.turns], each.tools)
            for each in self.documents
        )


def _stored(document: str) -> str | _StoredConversation:
    if not isinstance(document, Conversation):
        return document
    return _StoredConversation(turns=tuple(_StoredTurn(**turn) for turn in document.turns), tools=tuple(document.tools))


@dataclass(frozen=True)
class Splits:
    """The three held-out splits, and the sample on which `init` fits."""

    validation: list[str]
    test: list[str]
    probe: list[str]
    sample: list[str]  # of the training documents, without copies, in no meaningful order
    sketches: tuple[Sketch, ...]  # of the held-out documents
    characters_held_out: int  # with their near-copies in the sample

    def held_out_hashes(self) -> tuple[str, ...]:
        return tuple(map(content_hash, (*self.validation, *self.test, *self.probe)))


def choose_splits(documents: Iterable[str], config: Config, origin: str, size: int | None = None) -> Splits:
    """Choose the splits in one pass. Given the `size` that each held-out split had, it finds a run's own again."""
    least = LEAST_DOCUMENTS_PER_PATH * config.model.path_count + 3
    most_each = size or config.data.held_out_documents
    lowest, read, whole = lowest_ranked(documents, config, least + 3 * most_each)
    if len(lowest) < least:
        raise DipacoError(
            f"Too few documents: {origin} gave {len(lowest):,} different ones, and "
            f"{config.model.path_count} paths need at least {least:,}. Add data, or lower model.experts."
        )
    each = size or max(1, min(most_each, int((len(lowest) if whole else read) * HELD_OUT_SHARE)))
    while True:
        sample, sketches = without_near_copies(others := lowest[3 * each :], lowest[: 3 * each])
        if size or each == 1 or len(sample) >= (1 - MOST_NEAR_COPIES) * len(others):
            break
        each //= 2
    if not sample:
        raise DipacoError(f"Too few documents: those that {origin} gave are near-copies of three. Add other text.")
    validation, test, probe = (lowest[part * each : (part + 1) * each] for part in range(3))
    return Splits(validation, test, probe, sample, sketches, sum(map(len, lowest)) - sum(map(len, sample)))


def content_hash(document: str) -> str:
    return hashlib.sha256(document.strip().encode()).hexdigest()[:32]


def lowest_ranked(documents: Iterable[str], config: Config, reserved: int) -> tuple[list[str], int, bool]:
    """Return the `reserved` documents of lowest hash, and as many of the next as `data.sample_mb` allows.

    It also returns how many were read, and whether all fitted.
    """
    kept: dict[int, str] = {}
    lowest: list[int] = []  # both heaps have negated ranks, so their highest comes first
    others: list[int] = []
    ceiling, size, read = _ABOVE_ALL_RANKS, 0, 0
    for document in documents:
        read += 1
        rank = int(content_hash(document), 16)
        if rank >= ceiling or rank in kept:
            continue
        kept[rank] = document
        heapq.heappush(lowest, -rank)
        if len(lowest) > reserved:
            heapq.heappush(others, displaced := heapq.heappop(lowest))
            size += len(kept[-displaced])
        while size > config.data.sample_mb * 1_000_000:
            ceiling = -heapq.heappop(others)
            size -= len(kept.pop(ceiling))
    return [kept[rank] for rank in sorted(kept)], read, ceiling == _ABOVE_ALL_RANKS
