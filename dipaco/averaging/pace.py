"""A module's pace: how long a round takes those who do most of its work. Slower trainers keep to it, and send less."""

from collections.abc import Mapping
from dataclasses import dataclass

from dipaco.averaging.rules import STALE_AFTER_COMMITS, Rules

TIMED_AFTER_COMMITS = 4
MUCH_SLOWER = 2  # times
SHORTEST_SHARE = 1 / 24  # of a round's steps, which bounds what a false speed can do


@dataclass(frozen=True)
class Pace:
    seconds: float
    is_quick: bool  # far under a round length
    steps: int  # of a full round
    least_steps: int  # that a trainer takes before it sends early
    step_seconds: Mapping[str, float]  # of each key

    @classmethod
    def of(cls, rules: Rules, step_seconds: Mapping[str, float], work: Mapping[str, float]) -> "Pace":
        """Take the median speed by work done, so that one fast GPU doesn't make a whole crowd send more often."""
        steps, seconds = rules.config.training.inner_steps, rules.round_seconds
        timed = sorted((step_seconds[key], done) for key, done in work.items() if key in step_seconds)
        rest = sum(done for _, done in timed) / 2
        for step, done in timed:
            if (rest := rest - done) < 0:
                seconds = min(seconds, step * steps)
                break
        return cls(seconds, 2 * seconds < rules.round_seconds, steps, max(1, int(steps * SHORTEST_SHARE)), step_seconds)

    @classmethod
    def claimed(cls, rules: Rules, tokens_per_second: Mapping[str, int]) -> "Pace":
        """Estimate it from heartbeats. Those cost nothing to make up, so this is only for a log too short to tell."""
        known = {key: speed for key, speed in tokens_per_second.items() if speed}
        return cls.of(rules, {key: rules.config.step_tokens / speed for key, speed in known.items()}, known)

    def is_straggler(self, key: str) -> bool:
        """Return whether a key is too slow for rounds to wait for. One whose work would then go stale is waited for."""
        if key not in self.step_seconds:
            return self.is_quick
        shortest = max(self.seconds / 2, MUCH_SLOWER * self.seconds * self.least_steps / self.steps)
        return shortest < self.least_steps * self.step_seconds[key] and not self.would_go_stale(key)

    def would_go_stale(self, key: str) -> bool:
        return self.least_steps * self.step_seconds.get(key, 0) >= STALE_AFTER_COMMITS * self.seconds
