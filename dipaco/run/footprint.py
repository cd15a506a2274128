"""Estimates the device memory of training and of inference, and chooses what fits. It doesn't import torch."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import get_args

from dipaco.run.base_model import Bits
from dipaco.run.config import Config
from dipaco.run.model_config import ModelConfig

DRIVER_BYTES = 800_000_000  # what the driver and a desktop take of a GPU
USABLE = 0.9  # of the rest; the allocator leaves gaps
LOGITS_AT_ONCE = 1 << 26
LOGITS_AT_ONCE_BESIDE_A_BASE = 1 << 25
BYTES_PER_LOGIT = 14  # uncompiled: the logits in two precisions, their softmax, and gradients
MIXED_BYTES_PER_ACTIVATION = 2.5  # the residual stream and its norms stay in float32
BYTES_PER_KEPT_SCORE = 6  # of attention that isn't fused: the softmax, at most in two precisions
BYTES_PER_LIVE_SCORE = 12  # and in the block at work: the scores, masked, or their gradients
LONGEST_WRITTEN_OUT = 256  # attention on a CPU; its scores grow with the square of the length
CPU_TOKENS_AT_ONCE = 2048  # more only spills the caches
CPU_PASS_BYTES = 2_000_000_000
CPU_PASS_BYTES_BESIDE_A_BASE = 4_000_000_000  # with no weight gradients, recomputing costs half as much again
GPU_TOKENS_AT_ONCE = 32_768  # with fewer, a large card waits for its launches; more is hardly faster

FEWEST_BITS: Bits = 4
PACKED_BYTES: dict[Bits, float] = {16: 2, 8: 1.002, 4: 0.516}  # of a value, with its share of the scales
UNPACKED_AT_ONCE = 1 << 26  # values; a large model's head would take gigabytes
MOST_TOKENS_INFERRED = 4096  # in a pass without gradients, which is in float32
MLP_VALUES_AT_ONCE = 1 << 24  # in such a pass beside a base
BYTES_PER_SCORED_LOGIT = 12  # in such a pass: the head's pieces, the whole, and the softmax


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


def inferred_at_once(model: ModelConfig, usual: int = MOST_TOKENS_INFERRED) -> int:
    """Return how many tokens go through a pass without gradients. A large base leaves room for fewer than usual."""
    return min(usual, MLP_VALUES_AT_ONCE // model.mlp_width) if model.base else usual


def machine_memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def most_bits(needed: Callable[[Bits], int], room: float) -> Bits:
    """Return the most bits for a base with which a job fits, or else the fewest."""
    choices: tuple[Bits, ...] = get_args(Bits)
    return next((bits for bits in choices if needed(bits) <= room), FEWEST_BITS)


def frozen_bytes(model: ModelConfig, bits: Bits) -> int:
    """Return the device's bytes for the weights that aren't trained. A quantised base's embedding stays in RAM."""
    if not (base := model.base):
        return 4 * model.frozen_parameters
    tables = 2 * model.embedding_parameters if bits == 16 else PACKED_BYTES[8] * model.vocabulary * model.width
    others = max(0, base.parameters - base.packed - model.embedding_parameters)
    return int(PACKED_BYTES[bits] * base.packed + tables) + 4 * others


def state_bytes(config: Config, bits: Bits = 16) -> int:
    """Return the bytes of the weights, gradients and optimiser state. Muon keeps no second moments."""
    model = config.model
    tables = 0 if model.embedding == "frozen" else model.embedding_parameters
    second_moments = tables if config.training.optimizer == "muon" else model.trainable_parameters
    return frozen_bytes(model, bits) + 4 * (3 * model.trainable_parameters + second_moments)


def pass_bytes(config: Config, fit: Fit, kernels: Kernels) -> int:
    """Estimate the bytes of one forward and backward pass without `torch.compile`, which is the worst case."""
    model, mixed = config.model, kernels.mixed
    kept = 1 if fit.recompute else model.blocks
    block = (MIXED_BYTES_PER_ACTIVATION if mixed else 4) * model.block_activations
    activations = block * (kept + 1)
    if kernels.keep_scores:
        activations += (BYTES_PER_KEPT_SCORE * kept + BYTES_PER_LIVE_SCORE) * model.heads * config.buckets[-1]
    inputs = 4 * model.width * model.blocks * fit.recompute
    logits = BYTES_PER_LOGIT * model.vocabulary * min(fit.tokens, scored_at_once(model))
    if model.base:  # the logits are gone before any block is recomputed, or has its gradients
        beside_logits = fit.tokens * (activations - block * (1 + fit.recompute))
        casts = 2 * mixed * model.trainable_parameters * kept // model.blocks
        most = max(fit.tokens * activations, beside_logits + logits)
        return int(most) + fit.tokens * inputs + casts + _unpacked_bytes(model)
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
    room = CPU_PASS_BYTES_BESIDE_A_BASE if config.model.base else CPU_PASS_BYTES
    return fits_within(config, room, CPU_TOKENS_AT_ONCE, kernels)


def fits_on_gpu(config: Config, kernels: Kernels, room: float, bits: Bits) -> list[Fit]:
    return fits_within(config, room - state_bytes(config, bits), GPU_TOKENS_AT_ONCE, kernels)


def step_bytes(config: Config, fit: Fit, kernels: Kernels, bits: Bits) -> int:
    probe = _scoring_bytes(config.model) if config.model.base else 0  # between steps, beside the optimiser's state
    return state_bytes(config, bits) + max(pass_bytes(config, fit, kernels), probe)


def least_step_bytes(config: Config, kernels: Kernels, bits: Bits) -> int:
    """Estimate the bytes of a step with the smallest fit."""
    return step_bytes(config, Fit(config.buckets[-1], True), kernels, bits)


def cpu_step_bytes(config: Config, bits: Bits) -> int:
    """Estimate the most bytes that a step takes on a CPU, with or without bfloat16 instructions."""
    ways = Kernels(mixed=False), Kernels(mixed=True, keep_scores=config.buckets[-1] <= LONGEST_WRITTEN_OUT)
    return max(step_bytes(config, fits_on_cpu(config, each)[0], each, bits) for each in ways)


def inference_bytes(model: ModelConfig, bits: Bits) -> int:
    """Estimate the bytes with which a base scores text, or generates as much as its context."""
    generating = model.context * _generating_bytes(model) + _unpacked_bytes(model)
    return _weight_bytes(model, bits) + max(_scoring_bytes(model), generating)


def window_within(model: ModelConfig, bits: Bits, room: float) -> int:
    """Return how many tokens a base can attend to while it generates. They may all come at once, as a prompt."""
    spare = room - _weight_bytes(model, bits) - _unpacked_bytes(model)
    return min(model.positions, max(model.context, int(spare // _generating_bytes(model))))


def _weight_bytes(model: ModelConfig, bits: Bits) -> int:
    return frozen_bytes(model, bits) + 4 * model.trainable_parameters


def _unpacked_bytes(model: ModelConfig) -> int:
    """Return the most of a base that is unpacked at a time, in float32."""
    assert model.base
    matrix = 4 * max(model.width * model.mlp_width, min(UNPACKED_AT_ONCE, model.vocabulary * model.width))
    # Other layers than linear ones keep their weights for a block's backward pass, in two precisions.
    return matrix if model.base.regular else matrix + 6 * model.base.packed // model.blocks


def _inferring_bytes(model: ModelConfig) -> int:
    """Return what a token takes in the block at work, when there are no gradients."""
    return 4 * (4 * model.mlp_width + 6 * model.width)


def _scoring_bytes(model: ModelConfig) -> int:
    tokens = max(model.context, inferred_at_once(model))
    logits = BYTES_PER_SCORED_LOGIT * model.vocabulary * min(tokens, scored_at_once(model)) + 8 * model.width * tokens
    return max(tokens * _inferring_bytes(model), logits) + _unpacked_bytes(model)


def _generating_bytes(model: ModelConfig) -> int:
    """Return what a token of a prompt takes, with its keys and values in float32."""
    assert model.base
    settings = json.loads(model.base.settings)
    text = settings["text_config"] if isinstance(settings.get("text_config"), dict) else settings

    def stated(name: str, usual: int) -> int:
        return text[name] if isinstance(text.get(name), int) and text[name] > 0 else usual

    cached = stated("num_key_value_heads", model.heads) * stated("head_dim", model.width // model.heads)
    return 8 * model.blocks * cached + _inferring_bytes(model)


def flops_per_token(config: Config, recompute: bool) -> float:
    """Count the products of a training pass. Of a mixture of experts it counts all, though a token meets a few."""
    model = config.model
    head = model.vocabulary * model.width
    blocks = model.base.packed if model.base else model.path_parameters - model.embedding_parameters
    attention = model.blocks * model.width * config.buckets[-1]  # as so many weights, at half the length on average
    # A weight costs two for each pass through it: forward, backward, any recomputation, and its own gradient.
    with_gradients = 0 if model.base else blocks + head * (model.embedding != "frozen")
    adapters = model.trainable_parameters if model.base else 0
    return 2 * ((2 + recompute) * blocks + 2 * head + with_gradients + (3 + recompute) * (attention + adapters))
