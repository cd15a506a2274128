"""Reads a loss probe. A sequence's *gain* is `loss(base - change/2) - loss(base + change/2)`.

A random direction gains or loses a little, and often by more than the sample's error. So a change must also gain about
as much for its length as honest ones do. That *slope* hardly moves over a run, whatever the learning rate.
"""

import math
from collections import OrderedDict, deque
from dataclasses import dataclass
from statistics import median
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

Verdict = Literal["helps", "unclear", "harms"]

SAMPLES = (8, 16, 32)  # sequences so far; most honest changes need only the first
LEAST_SHARE_OF_USUAL_SLOPE = 0.25
LEAST_SHARE_OF_OWN_SLOPE = 1 / 3
OWN_SLOPES, OTHER_KEYS = 2, 8
# In standard errors of the mean gain.
HELPS_ABOVE, HELPS_EARLY_ABOVE = 1.0, 1.5
HARMS_BELOW, HARMS_EARLY_BELOW = -2.5, -5.0
CERTAIN_ABOVE = 4.0
FLAT_EARLY_BY = 2.5  # under half of the usual slope
NO_BLAME_WITHIN, FULL_BLAME_BEYOND = 1.0, 3.0  # of the gap to the control


@dataclass(frozen=True)
class ProbeResult:
    """The mean gain of a change for its length, and the standard error of that."""

    slope: float
    error: float

    @classmethod
    def of(cls, gains: NDArray[np.float64], norm: float) -> Self:
        if not np.isfinite(gains).all():
            return cls(-math.inf, 1)
        slopes = gains / max(norm, 1e-30)
        return cls(float(slopes.mean()), max(float(slopes.std(ddof=1)) / math.sqrt(len(slopes)), 1e-12))

    def verdict(self, usual_slope: float) -> Verdict:
        if self._helps(usual_slope, HELPS_ABOVE):
            return "helps"
        return "harms" if self.slope < HARMS_BELOW * self.error else "unclear"

    def is_enough(self, usual_slope: float) -> bool:
        """Return whether more sequences would hardly change the verdict."""
        flat = abs(self.slope) < HELPS_EARLY_ABOVE * self.error < usual_slope
        flat &= self.slope + FLAT_EARLY_BY * self.error < usual_slope / 2
        return flat or self._helps(usual_slope, HELPS_EARLY_ABOVE) or self.slope < HARMS_EARLY_BELOW * self.error

    def is_weak(self, usual_slope: float) -> bool:
        """Return whether it gains too little to speak for a key that has failed before."""
        return self.slope < min(usual_slope / 2, CERTAIN_ABOVE * self.error)

    def blame_beside(self, control: "ProbeResult") -> float:
        """Return how much of a failure counts, by how surely it is worse than an honest change.

        Late in a run honest changes gain little more than the error, and one that passes may only have been lucky.
        """
        gap = (control.slope - self.slope) / math.hypot(control.error, self.error)
        return min(max(0, (gap - NO_BLAME_WITHIN) / (FULL_BLAME_BEYOND - NO_BLAME_WITHIN)), 1)

    def _helps(self, usual_slope: float, errors: float) -> bool:
        needed = min(LEAST_SHARE_OF_USUAL_SLOPE * usual_slope, CERTAIN_ABOVE * self.error)
        return self.slope > max(errors * self.error, needed)


class ProbeBaseline:
    """The usual slope of one module's changes. It comes from our own; other keys can lower it to a third."""

    def __init__(self) -> None:
        self.own: deque[ProbeResult] = deque(maxlen=OWN_SLOPES)
        self._others: OrderedDict[str, float] = OrderedDict()

    @property
    def slope(self) -> float:
        own = max(0, min((each.slope for each in self.own), default=0))
        return min(own, max(median(self._others.values() or [own]), own * LEAST_SHARE_OF_OWN_SLOPE))

    def note_help(self, key: str, slope: float) -> None:
        self._others[key] = slope
        self._others.move_to_end(key)
        if len(self._others) > OTHER_KEYS:
            self._others.popitem(last=False)
