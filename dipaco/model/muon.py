"""Muon's update for a stack of matrices of one shape.

torch's own Muon takes one matrix at a time, and always computes in bfloat16, which is slow on processors without it.
"""

import math
from functools import reduce

import torch

Polynomials = tuple[tuple[float, float, float], ...]
"""For each Newton-Schulz step, the coefficients of a singular value's first, third and fifth power."""

FIVE_STEPS: Polynomials = ((3.4445, -4.7750, 2.0315),) * 5  # as published with Muon
# Each is the minimax fit to 1 over what the step before leaves of [0.03, 1], with 4% of room for rounding.
THREE_STEPS: Polynomials = ((7.1165, -18.5757, 12.5599), (2.8749, -2.0064, 0.4034), (2.0356, -1.3575, 0.3466))
TOKENS_PER_WIDTH_FOR_FIVE_STEPS = 32  # each then adds under 3% to the products of a training step
ADAMW_UPDATE_RMS = 0.2
LEAST_MOMENTUM, MOST_MOMENTUM = 0.7, 0.95


def polynomials_for(step_tokens: int, width: int) -> Polynomials:
    """Return five steps where they cost little. In small batches three train as well."""
    return FIVE_STEPS if step_tokens >= TOKENS_PER_WIDTH_FOR_FIVE_STEPS * width else THREE_STEPS


def momentum_for(steps: float) -> float:
    """Return the momentum for a run of that many steps. In a short run, gradients soon go out of date."""
    return min(max(1 - 4 / math.sqrt(steps), LEAST_MOMENTUM), MOST_MOMENTUM)


def muon_update(
    gradients: torch.Tensor, momenta: torch.Tensor, momentum: float, polynomials: Polynomials, dtype: torch.dtype
) -> None:
    """Replace the gradients, in place, with the updates to subtract from the weights at a rate of one."""
    gradients.lerp_(momenta.lerp_(gradients, 1 - momentum), momentum)
    _orthogonalise(gradients, polynomials, dtype)
    gradients.mul_(ADAMW_UPDATE_RMS * math.sqrt(max(gradients.shape[1:])))


def whiten(update: torch.Tensor, dtype: torch.dtype) -> None:
    """Even out a matrix's singular values, in place, and keep its norm."""
    stack = update[None]
    before = _norms(stack)
    _orthogonalise(stack, THREE_STEPS, dtype)
    stack.mul_(before / _norms(stack))


def _orthogonalise(stack: torch.Tensor, polynomials: Polynomials, dtype: torch.dtype) -> None:
    """Push the singular values toward one, in place."""
    stack.div_(_norms(stack))
    is_tall = stack.shape[1] > stack.shape[2]
    wide = stack.mT if is_tall else stack
    batch = wide.to(dtype)
    # The first step's products bound the largest singular value far more closely than the matrix's own norm does.
    gram = batch @ batch.mT
    first = _norms(gram)
    square = gram.div_(first) @ gram
    second = _norms(square).sqrt_()
    gram, square, scale = gram.div_(second), square.div_(second**2), (first * second).rsqrt_()
    if dtype == torch.float32 and stack.shape[1] != stack.shape[2]:
        factor = _product_of_steps(gram, square, polynomials).mul_(scale)
        stack.copy_(stack @ factor.mT if is_tall else factor @ stack)
        return
    (linear, cubic, quintic), *others = polynomials
    batch = torch.baddbmm(batch, square.mul_(quintic).add_(gram, alpha=cubic), batch, beta=linear).mul_(scale)
    for linear, cubic, quintic in others:
        gram = batch @ batch.mT
        batch = torch.baddbmm(batch, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), batch, beta=linear)
    wide.copy_(batch)


def _product_of_steps(gram: torch.Tensor, square: torch.Tensor, polynomials: Polynomials) -> torch.Tensor:
    """Return the one matrix that does all the steps. It needs only the short side, but also float32's digits."""
    factors: list[torch.Tensor] = []
    for linear, cubic, quintic in polynomials:
        if factors:
            gram = factors[-1] @ gram @ factors[-1]
            square = gram @ gram
        factors.append(square.mul_(quintic).add_(gram, alpha=cubic))
        factors[-1].diagonal(dim1=1, dim2=2).add_(linear)
    return reduce(torch.matmul, reversed(factors))


def _norms(batch: torch.Tensor) -> torch.Tensor:
    rows = torch.linalg.vector_norm(batch, dim=2, keepdim=True, dtype=torch.float32)  # one long sum would lose digits
    norms: torch.Tensor = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    return norms.clamp_(min=1e-7)
