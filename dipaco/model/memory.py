"""Fits a training step to its device, by the estimates in `run/footprint.py`."""

from typing import cast, get_args

import torch

from dipaco.model.device import from_environment, precision_for
from dipaco.model.network import keeps_scores
from dipaco.run.base_model import Bits
from dipaco.run.config import Config
from dipaco.run.errors import DipacoError
from dipaco.run.footprint import (
    DRIVER_BYTES,
    GPU_TOKENS_AT_ONCE,
    Fit,
    Kernels,
    fits_on_cpu,
    fits_within,
    least_step_bytes,
    state_bytes,
)
from dipaco.run.model_config import ModelConfig

USABLE = 0.9  # the allocator leaves gaps


def fits_for(config: Config, device: torch.device) -> list[Fit]:
    """Return the micro-batch sizes to try. They follow from total memory, not free memory, so that a run repeats."""
    if device.type != "cuda":
        return fits_on_cpu(config, kernels_for(config, device))
    room = USABLE * _allowed_bytes(device) - state_bytes(config)
    return fits_within(config, room, GPU_TOKENS_AT_ONCE, kernels_for(config, device))


def base_bits(model: ModelConfig, device: torch.device) -> Bits:
    """Return how many bits this machine holds a base in."""
    wish = from_environment("DIPACO_BASE_BITS", tuple(map(str, get_args(Bits))))
    return cast(Bits, int(wish or 16))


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
    if device.type == "cuda" and _least_bytes(config, device) > min(_allowed_bytes(device), _free_bytes(device)):
        raise no_room(config, device)


def is_out_of_memory(error: Exception) -> bool:
    return any(sign in str(error) for sign in ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED"))


def no_room(config: Config, device: torch.device) -> DipacoError:
    has = f", and has {min(_allowed_bytes(device), _free_bytes(device)) / 1e9:.1f}" if device.type == "cuda" else ""
    return DipacoError(
        f"The path doesn't fit in the memory of {device}: even one sequence at a time, it needs about "
        f"{_least_bytes(config, device) / 1e9:.1f} GB{has}. Close other programs that use it, raise "
        "any --max-gpu-gb, or choose another --device."
    )


def _least_bytes(config: Config, device: torch.device) -> int:
    return least_step_bytes(config, kernels_for(config, device))


def _allowed_bytes(device: torch.device) -> float:
    total: int = torch.cuda.get_device_properties(device).total_memory
    card = torch.cuda.current_device() if device.index is None else device.index
    return min(total - DRIVER_BYTES, total * torch.cuda.get_per_process_memory_fraction(card))


def _free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
