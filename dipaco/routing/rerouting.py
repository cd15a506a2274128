"""Chooses a document's path again every few tokens: the one that has predicted the tokens before them best."""

import numpy as np
from numpy.typing import NDArray

from dipaco.routing.scoring import Losses, first_scored

CANDIDATES = 8  # the router's best for a document; each costs a pass over it
HALF_LIFE_TOKENS = 128  # of what a token's loss counts for


class Contest:
    """For one document. Paths enter one at a time, and it keeps only the best so far for each stretch."""

    def __init__(self, length: int, every: int, routed: int) -> None:
        self._first = first_scored(length)
        self._starts = np.arange(self._first, length, min(every, length))
        self._lengths = np.diff(self._starts, append=length)
        self._routed = routed
        self._records = np.full(len(self._starts), np.inf)
        self.paths = np.full(length - self._first, routed)  # of each scored token
        self.losses = np.full(length - self._first, np.nan, np.float32)

    def enter(self, path: int, losses: Losses) -> None:
        records = record_before(losses, self._starts)
        records[0] = -np.inf if path == self._routed else np.inf  # the first stretch is the router's
        won = (records < self._records).repeat(self._lengths)
        self._records = np.fmin(records, self._records)
        self.paths[won], self.losses[won] = path, losses[self._first :][won]


def record_before(losses: Losses, starts: NDArray[np.int64]) -> NDArray[np.float64]:
    """At each start, the fading sum of the losses of the tokens before it."""
    fading, record, records = 0.5 ** (1 / HALF_LIFE_TOKENS), 0.0, []
    for loss in losses.tolist():
        records.append(record)
        record = fading * record + loss
    return np.array(records)[starts]
