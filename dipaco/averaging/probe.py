"""Reads a loss probe. A sequence's *gain* is `loss(base - change/2) - loss(base + change/2)`."""

import math
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Verdict = Literal["helps", "unclear", "harms"]

FIRST_SAMPLE = 8  # sequences; most honest changes need no more
FULL_SAMPLE = 32
# In standard errors of the mean gain. Noise passes about one time in five.
HELPS_AT_ONCE_ABOVE = 1.5
HELPS_ABOVE = 1.0
HARMS_BELOW = -2.5


def helps_at_once(gains: NDArray[np.float64]) -> bool:
    return _score(gains) > HELPS_AT_ONCE_ABOVE


def verdict_of(gains: NDArray[np.float64]) -> Verdict:
    score = _score(gains)
    return "helps" if score > HELPS_ABOVE else "harms" if score < HARMS_BELOW else "unclear"


def _score(gains: NDArray[np.float64]) -> float:
    if not np.isfinite(gains).all():
        return -math.inf
    return float(gains.mean() * math.sqrt(len(gains)) / max(gains.std(ddof=1), 1e-12))
