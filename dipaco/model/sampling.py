"""Draws a path's next tokens, one at a time."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from transformers import (
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from dipaco.model.memory import window_for
from dipaco.model.path import PathModel
from dipaco.run.errors import DipacoError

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

    def __post_init__(self) -> None:
        for name, allowed, holds in [
            ("temperature", "0 or more", 0 <= self.temperature < math.inf),
            ("top_k", "0 or more", self.top_k >= 0),
            ("top_p", "over 0 and at most 1", 0 < self.top_p <= 1),
            ("repetition_penalty", "from 1 to 1,000", 1 <= self.repetition_penalty <= 1000),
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

    Whenever the text enters another window, as `eval` cuts them, `changes_path` may load other weights into `model`.
    """
    tokens, window = list(prompt), window_for(model.config, model.device, model.bits)
    if window < min(len(tokens), model.config.positions):
        logger.warning("Only the prompt's last %d tokens are read, as more don't fit in memory.", window)
    generator = torch.Generator().manual_seed(sampling.seed)
    cache, seen, unseen = None, 0, tokens[-window:]
    for _ in range(count):
        if seen == window:  # cached keys have their positions in them, so the window jumps and doesn't slide
            cache, seen, unseen = None, 0, tokens[-(window // 2) :]
        if len(tokens) % model.config.context == 1 and len(tokens) > len(prompt) and changes_path(tokens):
            cache, seen, unseen = None, 0, tokens[-(seen + len(unseen)) :]  # the cached keys are the other path's
        inputs = torch.tensor([unseen], device=model.device)
        output = model.network(input_ids=inputs, cache=cache, use_cache=True, logits_to_keep=1)
        token = _draw(output.logits[:, -1].cpu().double(), tokens, sampling, generator)
        if token == stop:
            return
        yield token
        tokens.append(token)
        cache, seen, unseen = output.cache, seen + len(unseen), [token]


def _draw(logits: torch.Tensor, tokens: list[int], sampling: Sampling, generator: torch.Generator) -> int:
    if not logits.isfinite().all():
        raise Diverged("The path gives numbers that aren't finite: it has diverged. Try --early-stop.")
    before = torch.LongTensor([tokens])
    scores = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))(before, logits)
    if not sampling.temperature:
        return int(scores.argmax())
    scores = TemperatureLogitsWarper(float(sampling.temperature))(before, scores - scores.max())  # can't overflow
    if sampling.top_k:
        scores = TopKLogitsWarper(sampling.top_k)(before, scores)
    if sampling.top_p < 1:
        scores = TopPLogitsWarper(sampling.top_p)(before, scores)
    return int(torch.multinomial(scores[0].softmax(0), 1, generator=generator))
