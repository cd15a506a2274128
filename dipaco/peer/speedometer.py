"""How fast a volunteer trains, by its latest steps."""

from dipaco.run.config import Config

WINDOW_SECONDS = 3


class Speedometer:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._steps, self._seconds = 0, 0.0
        self.tokens_per_second = 0  # until it is known

    def count_step(self, seconds: float) -> None:
        self._steps, self._seconds = self._steps + 1, self._seconds + max(seconds, 1e-6)
        if self._seconds >= WINDOW_SECONDS or self._steps >= self._config.training.inner_steps:
            self.tokens_per_second = max(1, round(self._steps * self._config.step_tokens / self._seconds))
            self._steps, self._seconds = 0, 0.0
