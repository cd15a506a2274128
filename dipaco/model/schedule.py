"""The inner learning rate. It follows a path's progress in tokens, so peers need no shared step counter."""

import math

from dipaco.run.config import Config


def learning_rate(config: Config, tokens_done: int, tokens_in_all: int) -> float:
    """Return the rate after a linear warm-up and the schedule's decay."""
    training = config.training
    warmed = min(1.0, (tokens_done / config.step_tokens + 1) / (training.warmup_steps + 1))
    left = max(tokens_in_all - tokens_done, config.step_tokens) / tokens_in_all
    decay = math.sin(math.pi / 2 * left) ** 2 if training.schedule == "cosine" else min(1.0, 2 * left)
    return training.learning_rate * warmed * decay
