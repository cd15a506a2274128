"""Muon, scaled to AdamW's update size so that the two share one learning rate.

torch's own always computes in bfloat16, which is several times slower on processors without it.
"""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch

MOMENTUM = 0.95
NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
ADAMW_UPDATE_RMS = 0.2


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Iterable[torch.Tensor], weight_decay: float, dtype: torch.dtype) -> None:
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        super().__init__([{"params": group} for group in by_shape.values()], {"lr": 0.0, "weight_decay": weight_decay})
        self._dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            matrices = group["params"]
            directions = torch.stack([self._look_ahead(matrix).to(self._dtype) for matrix in matrices])
            rate = group["lr"] * ADAMW_UPDATE_RMS * math.sqrt(max(matrices[0].shape))
            for matrix, update in zip(matrices, orthogonalise(directions), strict=True):
                matrix.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=rate)

    def _look_ahead(self, matrix: torch.Tensor) -> torch.Tensor:
        assert matrix.grad is not None
        state = self.state[matrix]
        if not state:
            state["exp_avg"] = torch.zeros_like(matrix)
        return matrix.grad.lerp(state["exp_avg"].lerp_(matrix.grad, 1 - MOMENTUM), MOMENTUM)


def orthogonalise(batch: torch.Tensor) -> torch.Tensor:
    """Push the singular values of each matrix toward one."""
    if batch.shape[1] > batch.shape[2]:
        return orthogonalise(batch.mT).mT
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    batch = batch / batch.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = batch @ batch.mT
        batch = torch.baddbmm(batch, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), batch, beta=linear)
    return batch
