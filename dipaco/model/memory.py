"""Fits training and inference to their device, by the estimates in `run/footprint.py`.

Choices follow from total memory, and not from free memory, so that a run repeats.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import cast, get_args

import torch

from dipaco.model.device import from_environment, precision_for
from dipaco.model.network import keeps_scores
from dipaco.run.base_model import Bits
from dipaco.run.config import Config
from dipaco.run.errors import DipacoError
from dipaco.run.footprint import (
    DRIVER_BYTES,
    USABLE,
    Fit,
    Kernels,
    cpu_step_bytes,
    fits_on_cpu,
    fits_on_gpu,
    inference_bytes,
    least_step_bytes,
    machine_memory_bytes,
    most_bits,
    window_within,
)
from dipaco.run.model_config import ModelConfig

# Of a machine's memory, for a model on its CPU or Apple GPU. The rest is for the node and the user's other programs.
SHARE_OF_RAM = 0.6


def fits_for(config: Config, device: torch.device) -> list[Fit]:
    """Return the micro-batch sizes to try."""
    if device.type != "cuda":
        return fits_on_cpu(config, kernels_for(config, device))
    return fits_on_gpu(config, kernels_for(config, device), _room(device), training_bits(config, device))


def training_bits(config: Config, device: torch.device, most_ram_bytes: float = math.inf) -> Bits:
    """Return how many bits to hold a base in. `most_ram_bytes` is what the user's limit leaves for a step."""
    if device.type == "cuda":
        return _bits(config.model, partial(least_step_bytes, config, kernels_for(config, device)), _room(device))
    return _bits(config.model, partial(cpu_step_bytes, config), min(_room(device), most_ram_bytes))


def inference_bits(model: ModelConfig, device: torch.device) -> Bits:
    """Return how many bits to hold a base in, with no room for gradients."""
    return _bits(model, partial(inference_bytes, model), _room(device))


def window_for(model: ModelConfig, device: torch.device, bits: Bits) -> int:
    """Return the most tokens that a path attends to while it generates."""
    return window_within(model, bits, _room(device)) if model.base else model.positions


def kernels_for(config: Config, device: torch.device) -> Kernels:
    model, precision = config.model, precision_for(config.model, device)
    head_width = model.architecture.head_width if model.architecture else model.width // model.heads
    return Kernels(precision != torch.float32, keeps_scores(device, precision, config.buckets[-1], head_width))


def cap_memory(device: torch.device, most_bytes: float) -> None:
    """Treat the GPU as one of that size from now on. torch's allocator refuses more."""
    if device.type != "cuda":
        raise DipacoError(f"--max-gpu-gb caps a CUDA card, and this volunteer would train on {device}. Leave it out.")
    total = torch.cuda.get_device_properties(device).total_memory
    card = torch.cuda.current_device() if device.index is None else device.index
    torch.cuda.set_per_process_memory_fraction(min(1.0, (most_bytes - DRIVER_BYTES) / total), card)


def require_room(config: Config, device: torch.device) -> None:
    """Refuse a GPU that is too small, before anything is fetched or built."""
    if device.type == "cuda" and _least_bytes(config, device) > _available_bytes(device):
        raise no_room(config, device)


def require_room_to_infer(model: ModelConfig, device: torch.device) -> None:
    """Refuse a GPU that is too small for a base, before it is loaded."""
    if model.base and device.type == "cuda":
        bits = inference_bits(model, device)
        if (needed := inference_bytes(model, bits)) > _available_bytes(device):
            raise _too_small(model, device, needed, bits)


def is_out_of_memory(error: Exception) -> bool:
    return any(sign in str(error) for sign in ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED"))


def no_room(config: Config, device: torch.device) -> DipacoError:
    return _too_small(config.model, device, _least_bytes(config, device), training_bits(config, device))


def _too_small(model: ModelConfig, device: torch.device, needed: int, bits: Bits) -> DipacoError:
    has = f", and has {_available_bytes(device) / 1e9:.1f}" if device.type == "cuda" else ""
    held = f" and with its base in {bits} bits" if model.base else ""
    fewer = f"set DIPACO_BASE_BITS={bits // 2}, " if model.base and bits > 4 else ""
    return DipacoError(
        f"The path doesn't fit in the memory of {device}: even one sequence at a time{held}, it needs about "
        f"{needed / 1e9:.1f} GB{has}. Close other programs that use it, {fewer}raise any --max-gpu-gb, or choose "
        "another --device."
    )


def _bits(model: ModelConfig, needed: Callable[[Bits], int], room: float) -> Bits:
    if not model.base:
        return 16
    wish = from_environment("DIPACO_BASE_BITS", tuple(map(str, get_args(Bits))))
    return cast(Bits, int(wish)) if wish else most_bits(needed, room)


def _least_bytes(config: Config, device: torch.device) -> int:
    return least_step_bytes(config, kernels_for(config, device), training_bits(config, device))


def _room(device: torch.device) -> float:
    return USABLE * _allowed_bytes(device) if device.type == "cuda" else SHARE_OF_RAM * machine_memory_bytes()


def _allowed_bytes(device: torch.device) -> float:
    total: int = torch.cuda.get_device_properties(device).total_memory
    card = torch.cuda.current_device() if device.index is None else device.index
    return min(total - DRIVER_BYTES, total * torch.cuda.get_per_process_memory_fraction(card))


def _available_bytes(device: torch.device) -> float:
    return min(_allowed_bytes(device), torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device))
