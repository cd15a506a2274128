"""Every arm gets the same number of full-length trials, chosen by the same rule."""

from typing import NamedTuple

RATE_TRIALS = 3  # any more try the outer momentum, where there is one
FACTORS = (2, 1 / 2, 2**0.5, 2**-0.5, 2**0.25, 2**-0.25)
MOMENTA = (0.5, 0.0, 0.75, 0.25, 0.9)


class Rates(NamedTuple):
    learning_rate: float
    momentum: float

    def settings(self):
        return f"training.learning_rate={self.learning_rate}", f"outer.momentum={self.momentum}"


class Search(NamedTuple):
    best: Rates  # so far
    to_try: Rates | None
    trials: int


def search(start, has_outer_step, budget, perplexity_at):
    """`perplexity_at` gives None for rates that have yet to be tried."""
    tried, best, rates = {}, start, start
    while rates and len(tried) < budget:
        if (perplexity := perplexity_at(rates)) is None:
            return Search(best, rates, len(tried))
        tried[rates] = perplexity
        best = min(tried, key=tried.get)
        nearby = [best._replace(learning_rate=float(f"{best.learning_rate * each:.3g}")) for each in FACTORS]
        if has_outer_step and len(tried) >= RATE_TRIALS:
            nearby = [best._replace(momentum=each) for each in MOMENTA] + nearby
        rates = next((each for each in nearby if each not in tried), None)
    return Search(best, None, len(tried))
