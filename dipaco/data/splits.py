"""Chooses the held-out documents and a sample to fit on, by each document's hash.

So the choice doesn't depend on the order of the sources, and copies of a document never straddle two splits.
"""

import hashlib
import heapq
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from dipaco.data.near_copies import Sketch, without_near_copies
from dipaco.run.config import Config
from dipaco.run.errors import DipacoError
from dipaco.run.schema import Schema

HELD_OUT_SHARE = 0.05  # the most that each held-out split takes
MOST_NEAR_COPIES = 0.1  # of the sample; beyond that the held-out splits are made smaller
LEAST_DOCUMENTS_PER_PATH = 8
_ABOVE_ALL_RANKS = 1 << 128


class HeldOut(Schema):
    version: Literal[1] = 1
    documents: tuple[str, ...]


@dataclass(frozen=True)
class Splits:
    validation: list[str]
    test: list[str]
    probe: list[str]
    sample: list[str]  # of the training documents, without copies, in no meaningful order
    sketches: tuple[Sketch, ...]  # of the held-out documents
    characters_held_out: int  # with their near-copies in the sample

    def held_out_hashes(self) -> tuple[str, ...]:
        return tuple(map(content_hash, (*self.validation, *self.test, *self.probe)))


def choose_splits(documents: Iterable[str], config: Config, origin: str, size: int | None = None) -> Splits:
    """With the `size` that each held-out split had, it finds those of an existing run again."""
    least = LEAST_DOCUMENTS_PER_PATH * config.model.path_count + 3
    most_each = size or config.data.held_out_documents
    lowest, read, whole = _lowest_ranked(documents, config, least + 3 * most_each)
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


def _lowest_ranked(documents: Iterable[str], config: Config, reserved: int) -> tuple[list[str], int, bool]:
    """The `reserved` documents of lowest rank, and as many of the next as `data.sample_mb` allows.

    Also how many were read, and whether all fitted.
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
