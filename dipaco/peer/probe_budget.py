"""Limits the share of a trainer's time that loss probes take."""

from collections.abc import Callable
from random import Random

from dipaco.averaging.probe import SAMPLES
from dipaco.run.config import Config

LEAST_SHARE, MOST_SHARE = 0.004, 0.04  # of training. Between them, it is what one short probe in each round takes
RESERVED = 0.25  # of that, for samples whatever else is probed, or one cheat could draw all probes away from another
MOST_CHANCE = 0.6  # of a sample, even when there is time
SAVED_ROUNDS = 8
MOST_DEBT_ROUNDS = 25
NEEDED_IN_A_ROUND = 16
MOST_NEEDED_AT_ONCE = 64
SMOOTHING = 0.25


class ProbeBudget:
    """Unproven keys must be probed, up to a limit on floods of them. Proven keys are sampled with the time left.

    The chance of a sample falls as that time is used up, so no place in a round's order is safe. Time is in steps.
    """

    def __init__(self, config: Config, clock: Callable[[], float], random: Random) -> None:
        self._training = training = config.training
        self._clock = clock
        self._random = random
        self._sequence_steps = 2 / (3 * training.batch_size)  # two forward passes, and a step costs as much as three
        self._usual_cost = SAMPLES[0] * self._sequence_steps
        self._share = min(max(self._usual_cost / training.inner_steps, LEAST_SHARE), MOST_SHARE)
        self._most_saved = self._share * SAVED_ROUNDS * training.inner_steps
        self._step_seconds = training.round_seconds / training.inner_steps
        self._balance = self._reserve = 0.0
        self._promised = 0.0  # to samples since the last step, as several may be asked for before any has run
        self._needed, self._counted_at = float(MOST_NEEDED_AT_ONCE), clock()

    def count_step(self, seconds: float) -> None:
        self._step_seconds += SMOOTHING * (seconds - self._step_seconds)
        self._promised = 0
        self._balance = min(self._most_saved, self._balance + self._share)
        self._reserve = min(RESERVED * self._most_saved, self._reserve + RESERVED * self._share)
        self._needed += NEEDED_IN_A_ROUND / self._training.inner_steps

    def count_probe(self, sequences: int, seconds: float) -> None:
        """Count a probe by the time that it took, as copying weights and float32 may cost more than its passes."""
        cost = max(sequences * self._sequence_steps, seconds / self._step_seconds)
        most_debt = max(self._share * MOST_DEBT_ROUNDS * self._training.inner_steps, cost)
        self._balance = max(-most_debt, self._balance - cost)
        self._usual_cost += SMOOTHING * (cost - self._usual_cost)

    def allows(self, needed: bool) -> bool:
        return self._allows_needed() if needed else self._allows_sample()

    def _allows_sample(self) -> bool:
        saved = max(self._balance - self._promised, self._reserve / RESERVED) / self._most_saved
        allowed = self._random.random() < MOST_CHANCE * saved
        self._promised += allowed * self._usual_cost
        self._reserve -= (allowed and self._reserve > 0) * self._usual_cost
        return allowed

    def _allows_needed(self) -> bool:
        now = self._clock()
        rounds, self._counted_at = max(0, now - self._counted_at) / self._training.round_seconds, now
        self._needed = min(MOST_NEEDED_AT_ONCE, self._needed + NEEDED_IN_A_ROUND * rounds)
        allowed = self._needed >= 1
        self._needed -= allowed
        return allowed
