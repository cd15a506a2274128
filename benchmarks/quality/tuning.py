"""Tunes the inner rate and the outer step by hill climbing, with full-length trials."""

from typing import NamedTuple

OUTER_STEPS = ((1.0, 0.0), (1.0, 0.25), (0.8, 0.6), (0.8, 0.75), (0.7, 0.9))  # rate and momentum, the longest last
FACTOR = 1.5


class Rates(NamedTuple):
    inner: float
    outer: float
    momentum: float

    def settings(self):
        return (
            f"training.learning_rate={self.inner}",
            f"outer.learning_rate={self.outer}",
            f"outer.momentum={self.momentum}",
        )

    def neighbours(self):
        longer = [Rates(self.inner, *step) for step in OUTER_STEPS if step[1] > self.momentum][:1]
        shorter = [Rates(self.inner, *step) for step in OUTER_STEPS if step[1] < self.momentum][-1:]
        scaled = [self._replace(inner=float(f"{self.inner * each:.2g}")) for each in (FACTOR, 1 / FACTOR)]
        return [*longer, *scaled, *shorter]


class Search(NamedTuple):
    best: Rates  # so far
    to_try: Rates | None
    trials: int


def search(starts, budget, perplexity_at):
    """Try the `starts`, and then the best one's neighbours. `perplexity_at` gives None for what has yet to be tried."""
    tried, best = {}, starts[0]
    while len(tried) < budget and (rates := next((r for r in (*starts, *best.neighbours()) if r not in tried), None)):
        if (perplexity := perplexity_at(rates)) is None:
            return Search(best, rates, len(tried))
        tried[rates] = perplexity
        best = min(tried, key=tried.get)
    return Search(best, None, len(tried))
