"""Estimates the device memory of a training step, and lists the micro-batch sizes that fit."""

from dataclasses import dataclass

from dipaco.run.config import Config
from dipaco.run.model_config import ModelConfig

DRIVER_BYTES = 800_000_000  # what the driver and a desktop take of a GPU
LOGITS_AT_ONCE = 1 << 26
LOGITS_AT_ONCE_BESIDE_A_BASE = 1 << 25
BYTES_PER_LOGIT = 14  # uncompiled: the logits in two precisions, their softmax, and gradients
MIXED_BYTES_PER_ACTIVATION = 2.5  # the residual stream and its norms stay in float32
BYTES_PER_KEPT_SCORE = 6  # of attention that isn't fused: the softmax, at most in two precisions
BYTES_PER_LIVE_SCORE = 12  # and in the block at work: the scores, masked, or their gradients
LONGEST_WRITTEN_OUT = 256  # attention on a CPU; its scores grow with the square of the length
CPU_TOKENS_AT_ONCE = 2048  # more only spills the caches
CPU_PASS_BYTES = 2_000_000_000
GPU_TOKENS_AT_ONCE = 16_384  # more is no faster


@dataclass(frozen=True)
class Fit:
    """A way to fit a step in memory: the size of a micro-batch, and whether activations are recomputed."""

    tokens: int  # in one forward pass; a step accumulates the gradients of as many as it needs
    recompute: bool  # activation checkpointing: keep only each block's input

    def __str__(self) -> str:
        return f"{self.tokens:,} tokens at once" + (", recomputing activations" if self.recompute else "")


@dataclass(frozen=True)
class Kernels:
    """The properties of a device's kernels that affect memory."""

    mixed: bool  # products are in 16 bits
    keep_scores: bool = False  # attention isn't fused


def scored_at_once(model: ModelConfig) -> int:
    """Return how many tokens' logits are computed at a time."""
    return max(1, (LOGITS_AT_ONCE_BESIDE_A_BASE if model.base else LOGITS_AT_ONCE) // model.vocabulary)


def state_bytes(config: Config) -> int:
    """Return the bytes of the weights, gradients and optimiser state. Muon keeps no second moments."""
    model = config.model
    tables = 0 if model.embedding == "frozen" else model.embedding_parameters
    second_moments = tables if config.training.optimizer == "muon" else model.trainable_parameters
    return 4 * (model.path_parameters + 2 * model.trainable_parameters + second_moments)


def pass_bytes(config: Config, fit: Fit, kernels: Kernels) -> int:
    """Estimate the bytes of one forward and backward pass without `torch.compile`, which is the worst case."""
    model, mixed = config.model, kernels.mixed
    kept = 1 if fit.recompute else model.blocks
    activations = (MIXED_BYTES_PER_ACTIVATION if mixed else 4) * model.block_activations * (kept + 1)
    if kernels.keep_scores:
        activations += (BYTES_PER_KEPT_SCORE * kept + BYTES_PER_LIVE_SCORE) * model.heads * config.buckets[-1]
    inputs = 4 * model.width * model.blocks * fit.recompute
    logits = BYTES_PER_LOGIT * model.vocabulary * min(fit.tokens, scored_at_once(model))
    casts = 2 * mixed * model.path_parameters * kept // model.blocks
    return int(fit.tokens * (activations + inputs)) + logits + casts + 8 * model.vocabulary * model.width


def fits_within(config: Config, room: float, most_tokens: int, kernels: Kernels) -> list[Fit]:
    """List the fits for `room` bytes, fastest first and each smaller than the last. The smallest is always listed."""
    longest, sizes = config.buckets[-1], []
    sequences = max(1, min(most_tokens, config.step_tokens) // longest)
    while sequences:
        sizes.append(sequences * longest)
        sequences //= 2
    fits, least = [], Fit(longest, True)
    base = config.model.base
    choices = (True,) if base and not base.regular else (False, True)  # or autograd would keep its unpacked weights
    for fit in (Fit(tokens, recompute) for recompute in choices for tokens in sizes):
        if (needed := pass_bytes(config, fit, kernels)) < room or fit == least:
            fits.append(fit)
            room = needed
    return fits


def fits_on_cpu(config: Config, kernels: Kernels) -> list[Fit]:
    return fits_within(config, CPU_PASS_BYTES, CPU_TOKENS_AT_ONCE, kernels)


def least_step_bytes(config: Config, kernels: Kernels) -> int:
    """Estimate the bytes of a step with the smallest fit."""
    return state_bytes(config) + pass_bytes(config, Fit(config.buckets[-1], True), kernels)


def cpu_step_bytes(config: Config) -> int:
    """Estimate the most bytes that a step takes on a CPU, with or without bfloat16 instructions."""
    ways = Kernels(mixed=False), Kernels(mixed=True, keep_scores=config.buckets[-1] <= LONGEST_WRITTEN_OUT)
    return state_bytes(config) + max(pass_bytes(config, fits_on_cpu(config, each)[0], each) for each in ways)
