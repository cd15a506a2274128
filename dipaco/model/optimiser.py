"""The inner optimisers, Muon and AdamW, over a module's flat buffers. No step waits for the device."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch.optim.adamw import adamw

from dipaco.model.muon import momentum_for, muon_update, polynomials_for, whiten
from dipaco.run.config import Config
from dipaco.run.topology import block_of

BETAS = (0.9, 0.95)
SECOND_BETA_BESIDE_MUON = 0.99  # AdamW is left with the tables of tokens, most of whose rows few batches touch
# A few directions dominate the head's inputs, and so AdamW's update. Once whitened, it bears a higher rate.
WHITENED_RATE_FACTOR = 1.5
VALUES_AT_ONCE = 1 << 24  # bounds Muon's temporary tensors
VALUES_AT_ONCE_ON_A_CPU = 1 << 16  # so that they stay in the cache


class Tables(NamedTuple):
    """The names of a model's embedding and head. A tied one counts as the embedding, and a base has neither."""

    embedding: str | None = None
    head: str | None = None


class Optimiser:
    def __init__(
        self, parameters: Mapping[str, torch.Tensor], tables: Tables, config: Config, precision: torch.dtype
    ) -> None:
        self._precision = precision
        is_muon = config.training.optimizer == "muon"
        by_shape: dict[torch.Size, list[torch.Tensor]] = defaultdict(list)
        self._embedding: list[torch.Tensor] = []
        self._decayed: list[torch.Tensor] = []
        self._whitened: list[torch.Tensor] = []
        self._vectors: list[torch.Tensor] = []
        for name, parameter in parameters.items():
            if parameter.ndim < 2:
                self._vectors.append(parameter)
            elif name == tables.embedding:
                self._embedding.append(parameter)
            elif is_muon and name == tables.head:
                self._whitened.append(parameter)
            elif is_muon and block_of(name) is not None:
                by_shape[parameter.shape].append(parameter)
            else:
                self._decayed.append(parameter)
        device = next(iter(parameters.values())).device
        under_muon = [parameter for alike in by_shape.values() for parameter in alike]
        under_adamw = [*self._embedding, *self._decayed, *self._whitened, *self._vectors]
        momenta, self._momentum_of = _flat([*under_muon, *under_adamw], device)
        squares, self._square_of = _flat(under_adamw, device)
        steps = torch.zeros(len(under_adamw), device=device)
        self._steps_of = dict(zip(under_adamw, steps, strict=True))
        self.state = {"momenta": momenta, "squares": squares, "steps": steps}
        self._stacks: list[tuple[list[torch.Tensor], torch.Tensor]] = []
        start, most = 0, VALUES_AT_ONCE_ON_A_CPU if device.type == "cpu" else VALUES_AT_ONCE
        for shape, alike in by_shape.items():
            at_once = max(1, most // shape.numel())
            for stack in (alike[first : first + at_once] for first in range(0, len(alike), at_once)):
                end = start + len(stack) * shape.numel()
                self._stacks.append((stack, momenta[start:end].view(-1, *shape)))
                start = end

    @torch.no_grad()
    def step(self, rate: torch.Tensor, config: Config, overflowed: torch.Tensor | None) -> None:
        training, factor = config.training, config.training.embedding_rate_factor
        momentum = momentum_for(training.tokens_per_path / config.step_tokens)
        betas = (min(momentum, BETAS[0]), SECOND_BETA_BESIDE_MUON) if training.optimizer == "muon" else BETAS
        adam = partial(self._step_adamw, betas=betas, overflowed=overflowed)
        adam(self._embedding, self._embedding, rate * factor, training.weight_decay / factor)
        adam(self._decayed, self._decayed, rate, training.weight_decay)
        adam(self._vectors, self._vectors, rate, 0)
        for head in self._whitened:
            update = torch.zeros_like(head)
            adam([head], [update], torch.ones_like(rate), 0)
            whiten(update, self._precision)
            head.mul_(1 - rate * training.weight_decay).add_(update.mul_(rate * WHITENED_RATE_FACTOR))
        polynomials = polynomials_for(config.step_tokens, config.model.width)
        for parameters, momenta in self._stacks:
            updates = torch.stack(_gradients_of(parameters))
            muon_update(updates, momenta, momentum, polynomials, self._precision)
            torch._foreach_mul_(parameters, 1 - rate * training.weight_decay)
            torch._foreach_sub_(parameters, updates.mul_(rate).unbind())

    def _step_adamw(
        self,
        parameters: list[torch.Tensor],
        moved: list[torch.Tensor],
        rate: torch.Tensor,
        decay: float,
        betas: tuple[float, float],
        overflowed: torch.Tensor | None,
    ) -> None:
        """Take the parameters' step, and add it to the tensors in `moved`."""
        momenta, squares, steps = (
            [of[each] for each in parameters] for of in (self._momentum_of, self._square_of, self._steps_of)
        )
        adamw(
            moved,
            _gradients_of(parameters),
            momenta,
            squares,
            [],
            steps,
            fused=True,
            found_inf=overflowed,
            amsgrad=False,
            beta1=betas[0],
            beta2=betas[1],
            lr=rate,
            weight_decay=decay,
            eps=1e-8,
            maximize=False,
        )


def _gradients_of(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    gradients = [each.grad for each in parameters if each.grad is not None]
    assert len(gradients) == len(parameters), "the reducer gives each its gradient"
    return gradients


def _flat(
    parameters: list[torch.Tensor], device: torch.device
) -> tuple[torch.Tensor, dict[torch.Tensor, torch.Tensor]]:
    sizes = [each.numel() for each in parameters]
    buffer = torch.zeros(sum(sizes), device=device)
    views = buffer.split(sizes) if sizes else ()
    return buffer, {each: view.view_as(each) for each, view in zip(parameters, views, strict=True)}
