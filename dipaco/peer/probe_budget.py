"""How much of a trainer's time goes to loss probes."""

from collections.abc import Callable
from random import Random

from dipaco.averaging.probe import FIRST_SAMPLE
from dipaco.run.config import Config

SAMPLED_SHARE = 0.025  # of training; second samples, controls and new keys come on top
SAMPLE_CHANCE = 0.6  # even when there is time, so that nobody can tell which change will be probed
SAVED_ROUNDS = 2
NEEDED_IN_A_ROUND = 16
MOST_NEEDED_AT_ONCE = 64


class ProbeBudget:
    """Proven keys are sampled within a share of the steps. Others must be probed, up to a limit on floods of them."""

    def __init__(self, config: Config, clock: Callable[[], float], random: Random) -> None:
        self._training = config.training
        self._clock = clock
        self._random = random
        self._most_steps = SAVED_ROUNDS * SAMPLED_SHARE * config.training.inner_steps
        self._probe_steps = 2 * FIRST_SAMPLE / (3 * config.training.batch_size)  # a step is three forward passes
        self._steps = 0.0
        self._needed, self._counted_at = float(MOST_NEEDED_AT_ONCE), clock()

    def count_step(self) -> None:
        self._steps = min(self._most_steps, self._steps + SAMPLED_SHARE)
        self._needed += NEEDED_IN_A_ROUND / self._training.inner_steps

    def allows(self, needed: bool) -> bool:
        """The two have separate accounts, or one cheat could draw all probes away from another."""
        if not needed:
            allowed = self._steps > 0 and self._random.random() < SAMPLE_CHANCE
            self._steps -= allowed * self._probe_steps
            return allowed
        now = self._clock()
        rounds, self._counted_at = max(0, now - self._counted_at) / self._training.round_seconds, now
        self._needed = min(MOST_NEEDED_AT_ONCE, self._needed + NEEDED_IN_A_ROUND * rounds)
        allowed = self._needed >= 1
        self._needed -= allowed
        return allowed
