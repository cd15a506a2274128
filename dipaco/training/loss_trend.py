"""Whether a trainer's loss on its own batches has got clearly worse. Of private text, that is all that it tells."""

import math
from collections import deque
from statistics import fmean

WINDOW = 16  # losses
MARGIN = 1.0  # in nats a token; batches of mixed text differ by much of that


class LossTrend:
    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=WINDOW)
        self._best = math.inf

    def add(self, loss: float) -> None:
        self._recent.append(loss)
        if len(self._recent) >= WINDOW // 4:  # a run may diverge in its first steps
            self._best = min(self._best, fmean(self._recent))

    @property
    def worsening(self) -> bool:
        return bool(self._recent) and fmean(self._recent) > self._best + MARGIN
