"""Draws a path's next tokens, one at a time."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from transformers import (
    Cache,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from dipaco.model.memory import window_for
from dipaco.model.path import PathModel
from dipaco.run.errors import DipacoError
from dipaco.run.model_config import ROUTING_TOKENS

logger = logging.getLogger(__name__)


class Diverged(DipacoError):
    """A path gives numbers that aren't finite."""


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 always takes the likeliest token
    top_k: int = 40  # 0 is all
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int = 0
    presence_penalty: float = 0.0  # is taken off the logit of a token that has been written
    frequency_penalty: float = 0.0  # and this, for each time

    def __post_init__(self) -> None:
        for name, allowed, holds in [
            ("temperature", "0 or more", 0 <= self.temperature < math.inf),
            ("top_k", "0 or more", self.top_k >= 0),
            ("top_p", "over 0 and at most 1", 0 < self.top_p <= 1),
            ("repetition_penalty", "from 1 to 1,000", 1 <= self.repetition_penalty <= 1000),
            ("presence_penalty", "from -2 to 2", -2 <= self.presence_penalty <= 2),
            ("frequency_penalty", "from -2 to 2", -2 <= self.frequency_penalty <= 2),
            ("seed", "from 0 to 2**64 - 1", 0 <= self.seed < 2**64),
        ]:
            if not holds:
                raise DipacoError(
                    f"--{name.replace('_', '-')} can't be {getattr(self, name)}. Give a number {allowed}."
                )


@torch.inference_mode()
def sample(
    model: PathModel,
    prompt: Sequence[int],
    count: int,
    stop: int,
    sampling: Sampling,
    changes_path: Callable[[Sequence[int]], bool] = lambda _: False,
) -> Iterator[int]:
    """Yield up to `count` tokens, ending before `stop`.

    Wherever `eval` chooses a path, at the 32nd token and at each window, `changes_path` may load other weights.
    """
    tokens, window = list(prompt), window_for(model.config, model.device, model.bits)
    if window < min(len(tokens), model.config.positions):
        logger.warning("Only the prompt's last %d tokens are read, as more don't fit in memory.", window)
    generator = torch.Generator().manual_seed(sampling.seed)
    cache, seen, unseen = None, 0, tokens[-window:]
    for _ in range(count):
        if seen == window:  # cached keys have their positions in them, so the window jumps and doesn't slide
            cache, seen, unseen = None, 0, tokens[-(window // 2) :]
        is_due = len(tokens) == ROUTING_TOKENS or len(tokens) % model.config.context == 1
        if is_due and len(tokens) > len(prompt) and changes_path(tokens):
            cache, seen, unseen = None, 0, tokens[-(seen + len(unseen)) :]  # the cached keys are the other path's
        logits, cache = _forward(model, unseen, cache)
        token = _draw(logits, tokens, len(prompt), sampling, generator)
        if token == stop:
            return
        yield token
        tokens.append(token)
        seen, unseen = seen + len(unseen), [token]


def _forward(model: PathModel, tokens: list[int], cache: Cache | None) -> tuple[torch.Tensor, Cache]:
    """Return the last logits and the cache. Nothing else may hold that, as a card has no room for two."""
    inputs = torch.tensor([tokens], device=model.device)
    output = model.network(input_ids=inputs, cache=cache, use_cache=True, logits_to_keep=1)
    return output.logits[:, -1].cpu().double(), output.cache


def _draw(scores: torch.Tensor, tokens: list[int], given: int, sampling: Sampling, generator: torch.Generator) -> int:
    """Choose the next token. The first `given` tokens are the prompt."""
    if not scores.sum().isfinite():
        raise Diverged("The path gives numbers that aren't finite: it has diverged. Try --early-stop.")
    before = torch.LongTensor([tokens if sampling.repetition_penalty > 1 else []])
    if sampling.repetition_penalty > 1:
        scores = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))(before, scores)
    if sampling.presence_penalty or sampling.frequency_penalty:
        counts = torch.bincount(torch.LongTensor(tokens[given:]), minlength=scores.shape[1])
        scores = scores - sampling.presence_penalty * (counts > 0) - sampling.frequency_penalty * counts
    if not sampling.temperature:
        return int(scores.argmax())
    scores = TemperatureLogitsWarper(float(sampling.temperature))(before, scores - scores.max())  # can't overflow
    if sampling.top_k:
        scores = TopKLogitsWarper(sampling.top_k)(before, scores)
    if sampling.top_p < 1:
        scores = TopPLogitsWarper(sampling.top_p)(before, scores)
    return int(torch.multinomial(scores[0].softmax(0), 1, generator=generator))
