"""The inner optimisers, Muon and AdamW, over a module's flat buffers. No step waits for the device.

torch's own Muon takes one matrix at a time, and always computes in bfloat16, which is slow on processors without it.
"""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch.optim.adamw import adamw

from dipaco.run.config import TrainingConfig
from dipaco.run.topology import block_of

MOMENTUM = 0.95
NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
ADAMW_UPDATE_RMS = 0.2
BETAS = (0.9, 0.95)
VALUES_AT_ONCE = 1 << 24  # bounds Muon's temporary tensors


def muon_update(gradients: torch.Tensor, momenta: torch.Tensor, rate: torch.Tensor, dtype: torch.dtype) -> None:
    """Replace a stack of gradient matrices, in place, with the Muon updates to subtract from the weights."""
    gradients.lerp_(momenta.lerp_(gradients, 1 - MOMENTUM), MOMENTUM)
    gradients.div_(torch.linalg.vector_norm(gradients, dim=(1, 2), keepdim=True).clamp_(min=1e-7))
    wide = gradients.mT if gradients.shape[1] > gradients.shape[2] else gradients
    wide.copy_(_orthogonalise(wide.to(dtype, memory_format=torch.contiguous_format)))
    gradients.mul_(rate * (ADAMW_UPDATE_RMS * math.sqrt(wide.shape[2])))


def _orthogonalise(batch: torch.Tensor) -> torch.Tensor:
    """Push the singular values, which are at most one, toward one."""
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = batch @ batch.mT
        batch = torch.baddbmm(batch, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), batch, beta=linear)
    return batch


class Optimiser:
    def __init__(self, parameters: Mapping[str, torch.Tensor], config: TrainingConfig, precision: torch.dtype) -> None:
        self._precision = precision
        by_shape: dict[torch.Size, list[torch.Tensor]] = defaultdict(list)
        self._decayed: list[torch.Tensor] = []
        self._vectors: list[torch.Tensor] = []
        for name, parameter in parameters.items():
            if parameter.ndim < 2:
                self._vectors.append(parameter)
            elif config.optimizer == "muon" and block_of(name) is not None:
                by_shape[parameter.shape].append(parameter)
            else:
                self._decayed.append(parameter)
        device = next(iter(parameters.values())).device
        under_muon = [parameter for alike in by_shape.values() for parameter in alike]
        under_adamw = [*self._decayed, *self._vectors]
        momenta, self._momentum_of = _flat([*under_muon, *under_adamw], device)
        squares, self._square_of = _flat(under_adamw, device)
        steps = torch.zeros(len(under_adamw), device=device)
        self._steps_of = dict(zip(under_adamw, steps, strict=True))
        self.state = {"momenta": momenta, "squares": squares, "steps": steps}
        self._stacks: list[tuple[list[torch.Tensor], torch.Tensor]] = []
        start = 0
        for shape, alike in by_shape.items():
            at_once = max(1, VALUES_AT_ONCE // shape.numel())
            for stack in (alike[first : first + at_once] for first in range(0, len(alike), at_once)):
                end = start + len(stack) * shape.numel()
                self._stacks.append((stack, momenta[start:end].view(-1, *shape)))
                start = end

    @torch.no_grad()
    def step(self, rate: torch.Tensor, config: TrainingConfig, overflowed: torch.Tensor | None) -> None:
        self._step_adamw(self._decayed, rate, config.weight_decay, overflowed)
        self._step_adamw(self._vectors, rate, 0, overflowed)
        for parameters, momenta in self._stacks:
            updates = torch.stack(_gradients_of(parameters))
            muon_update(updates, momenta, rate, self._precision)
            torch._foreach_mul_(parameters, 1 - rate * config.weight_decay)
            torch._foreach_sub_(parameters, updates.unbind())

    def _step_adamw(
        self, parameters: list[torch.Tensor], rate: torch.Tensor, decay: float, overflowed: torch.Tensor | None
    ) -> None:
        momenta, squares, steps = (
            [of[each] for each in parameters] for of in (self._momentum_of, self._square_of, self._steps_of)
        )
        adamw(
            parameters,
            _gradients_of(parameters),
            momenta,
            squares,
            [],
            steps,
            fused=True,
            found_inf=overflowed,
            amsgrad=False,
            beta1=BETAS[0],
            beta2=BETAS[1],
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
