"""Finds documents that repeat much of a held-out one. Training on them would make `eval` look better than it is.

A document's *shingles* are its runs of 32 characters, without case and spaces. Its *sketch* is the lowest of their
hashes, and so a random sample of them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

Sketch = tuple[int, ...]

SKETCH_SIZE = 16
LEAST_SHARED = 4  # of a sketch: about a quarter of the held-out document
MOST_COPIES = 8  # a shingle in more of the sample's documents is boilerplate, which new text would have too
_DOUBLINGS = (1, 2, 4, 8, 16)
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_FILTER_SIZE = 1 << 22


class NearCopies:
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
        """Those that are in any sketch."""
        hashes = _shingle_hashes(document)
        return list(self._owners.keys() & hashes[self._filter[hashes & (_FILTER_SIZE - 1)]].tolist())

    def are_enough(self, shingles: Iterable[int]) -> bool:
        shared = Counter(owner for shingle in shingles for owner in self._owners.get(shingle, ()))
        return max(shared.values(), default=0) >= LEAST_SHARED


def without_near_copies(sample: Sequence[str], held_out: Sequence[str]) -> tuple[list[str], tuple[Sketch, ...]]:
    """Also returns the held-out documents' sketches, less their boilerplate, to find copies in the other sources."""
    sketches = [tuple(np.unique(_shingle_hashes(document))[:SKETCH_SIZE].tolist()) for document in held_out]
    shingles_in = NearCopies(sketches).shingles_in
    found = [shingles_in(document) for document in sample]
    copies = Counter(shingle for shingles in (*found, *sketches) for shingle in shingles)
    rare = tuple(tuple(shingle for shingle in sketch if copies[shingle] <= MOST_COPIES) for sketch in sketches)
    near = NearCopies(rare)
    return [document for document, shingles in zip(sample, found, strict=True) if not near.are_enough(shingles)], rare


def _shingle_hashes(document: str) -> NDArray[np.int64]:
    """Plans store these, so a change here needs a new version of the plan."""
    hashes = np.frombuffer("".join(document.lower().split()).encode("utf-32-le"), "<u4").astype(np.uint64)
    for length in _DOUBLINGS:  # from the hashes of runs of that length to those of twice the length
        hashes = hashes[:-length] * _MULTIPLIER + hashes[length:]
        hashes ^= hashes >> np.uint64(29)
    return (hashes * _MULTIPLIER >> np.uint64(16)).view(np.int64)
