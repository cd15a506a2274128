"""Chooses the held-out documents and a sample to fit on, by each document's hash.

So the choice doesn't depend on the order of the sources, and copies of a document never straddle two splits.
"""

import hashlib
import heapq
from dataclasses import dataclass
from typing import Literal

from dipaco.data.sources import Sources
from dipaco.run.config import Config
from dipaco.run.errors import DipacoError
from dipaco.run.progress import Progress
from dipaco.run.schema import Schema

HELD_OUT_SHARE = 0.05  # the most that each held-out split takes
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
    documents_read: int
    last_held_out: int

    def is_for_training(self, document: str) -> bool:
        return _rank(document) > self.last_held_out


def choose_splits(sources: Sources, config: Config, progress: Progress) -> Splits:
    least = LEAST_DOCUMENTS_PER_PATH * config.model.path_count + 3
    lowest, read, whole = _lowest_ranked(sources, config, least + 3 * config.data.held_out_documents, progress)
    if len(lowest) < least:
        raise DipacoError(
            f"Too few documents: {_names(sources)} gave {len(lowest):,} different ones, and "
            f"{config.model.path_count} paths need at least {least:,}. Add data, or lower model.experts."
        )
    distinct = len(lowest) if whole else read
    size = max(1, min(config.data.held_out_documents, int(distinct * HELD_OUT_SHARE)))
    validation, test, probe = (lowest[part * size : (part + 1) * size] for part in range(3))
    return Splits(validation, test, probe, lowest[3 * size :], read, _rank(probe[-1]))


def _lowest_ranked(sources: Sources, config: Config, least: int, progress: Progress) -> tuple[list[str], int, bool]:
    """As many of the lowest-ranked documents as `data.sample_mb` allows, but never fewer than `least`.

    Also how many were read, and whether all fitted.
    """
    kept: dict[int, str] = {}
    highest_first: list[int] = []
    ceiling, size, read = _ABOVE_ALL_RANKS, 0, 0
    for read, document in enumerate(sources, 1):
        progress("Reading documents", read, None)
        rank = _rank(document)
        if rank >= ceiling or rank in kept:
            continue
        kept[rank] = document
        heapq.heappush(highest_first, -rank)
        size += len(document)
        while size > config.data.sample_mb * 1_000_000 and len(kept) > least:
            ceiling = -heapq.heappop(highest_first)
            size -= len(kept.pop(ceiling))
    progress("Reading documents", read, read)
    return [kept[rank] for rank in sorted(kept)], read, ceiling == _ABOVE_ALL_RANKS


def _rank(document: str) -> int:
    return int.from_bytes(hashlib.sha256(document.encode()).digest()[:16])


def _names(sources: Sources) -> str:
    more = len(sources.files) - 1
    return f"{sources.files[0]} and {more:,} more" if more else str(sources.files[0])
