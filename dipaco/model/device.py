"""Where to compute, and on how many threads."""

import os

import torch

from dipaco.run.errors import DipacoError
from dipaco.run.model_config import ModelConfig

PARAMETERS_PER_THREAD = 500_000  # below this, another thread costs more than it gives


def choose_device(name: str = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    usable = ["cpu", *(["mps"] if torch.backends.mps.is_available() else [])]
    if cards := torch.cuda.device_count():
        usable += ["cuda", *(f"cuda:{card}" for card in range(cards))]
    if name not in usable:
        raise DipacoError(f"This machine has no device {name!r}. Give --device one of: auto, {', '.join(usable)}.")
    return torch.device(name)


def describe(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def has_fast_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_threads(model: ModelConfig) -> int:
    """From the settings and the hardware alone, because the number of threads can change a sum's last bits."""
    return max(1, min(cores(), model.path_parameters // PARAMETERS_PER_THREAD))


def compute_repeatably(model: ModelConfig, device: torch.device) -> None:
    torch.set_num_threads(default_threads(model))
    if device.type == "cuda":  # CPU kernels already repeat
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
