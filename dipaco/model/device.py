"""Where to compute, in what precision, and on how many threads."""

import logging
import os

import torch

from dipaco.model.gpu_inventory import count_gpus, gpu_of, obstacle_on, obstacle_to_any_gpu
from dipaco.model.gpu_support import Obstacle
from dipaco.run.errors import DipacoError
from dipaco.run.model_config import ModelConfig

logger = logging.getLogger(__name__)
PARAMETERS_PER_THREAD = 500_000  # below this, another thread costs more than it gives
LEAST_WIDTH_FOR_BFLOAT16 = 128  # on a CPU; below this, the conversions cost more than it gives
PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def choose_device(name: str = "auto") -> torch.device:
    others = ["cpu", *(["mps"] if torch.backends.mps.is_available() else [])]
    if name in others:
        return torch.device(name)
    cards = [torch.device("cuda", number) for number in range(count_gpus())]
    if name in ("auto", "cuda") and (card := next((each for each in cards if not obstacle_on(each)), None)):
        return card if card.index else torch.device("cuda")
    if name == "auto":
        if (obstacle := obstacle_to_any_gpu()) and obstacle.is_fault:
            logger.warning("Using the CPU. %s", obstacle.text)
        return torch.device(others[-1])
    if name in map(str, cards):
        if not (obstacle := obstacle_on(torch.device(name))):
            return torch.device(name)
        raise _refusal(obstacle)
    if name.startswith("cuda") and (obstacle := obstacle_to_any_gpu()):
        raise _refusal(obstacle)
    usable = [*others, *(["cuda"] if cards else []), *map(str, cards)]
    raise DipacoError(f"This machine has no device {name!r}. Give --device one of: auto, {', '.join(usable)}.")


def check_for_idle_gpu(wish: str) -> str | None:
    """Return why a GPU stays idle, or raise if the user can mend that.

    A volunteer is left alone for days, so it mustn't fall back on the CPU over a fault that one command mends.
    """
    obstacle = obstacle_to_any_gpu() if wish in ("auto", "all") else None
    if obstacle and obstacle.is_fault:
        raise _refusal(obstacle)
    return obstacle.text if obstacle else None


def _refusal(obstacle: Obstacle) -> DipacoError:
    return DipacoError(f"{obstacle.text} To do without the card, give --device cpu.")


def device_names(wish: str) -> list[str]:
    """Expand --device into one name for each rank on this machine."""
    if wish == "all":
        cards = (torch.device("cuda", number) for number in range(count_gpus()))
        return [str(card) for card in cards if _is_wanted(card)] or ["auto"]
    names = [name.strip() for name in wish.split(",")]
    if len(names) > 1 and not all(name == "cpu" or name.startswith("cuda:") for name in names):
        raise DipacoError(f"--device {wish} can't be used: a list takes cuda:N and cpu, as in cuda:0,cuda:1.")
    return names


def _is_wanted(card: torch.device) -> bool:
    """Return False for a GPU that no build of torch can use, such as integrated graphics."""
    obstacle = obstacle_on(card)
    return not obstacle or obstacle.is_fault


def device_of_rank(wish: str, rank: int, ranks: int) -> torch.device:
    """Return a local rank's device. A single GPU or `cpu` is shared by all; otherwise each gets its own."""
    if wish in ("auto", "all", "cuda"):
        if (names := device_names("all")) == ["auto"]:
            names = ["cuda" if wish == "cuda" or torch.cuda.device_count() else "cpu"] * ranks
    else:
        names = device_names(wish) if "," in wish else [wish] * ranks
    if len(names) < ranks or ("," in wish and len(names) > ranks) or "mps" in names:
        raise DipacoError(
            f"This machine has {ranks} ranks, and --device {wish} gives {', '.join(names)}. Start one rank for each "
            "CUDA card with --nproc-per-node, or give --device cpu."
        )
    return choose_device(names[min(rank, len(names) - 1)])


def describe(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def precision_for(model: ModelConfig, device: torch.device) -> torch.dtype:
    """Return the dtype of training's matrix products. Weights, gradients and evaluation are in float32."""
    if wish := from_environment("DIPACO_PRECISION", tuple(PRECISIONS)):
        return PRECISIONS[wish]
    fastest = _fastest_precision(model, device)
    if fastest == torch.bfloat16 and model.base and model.base.in_float16:
        # It may need float16's three more bits: in bfloat16, Pythia-70M has six times its perplexity.
        return torch.float16 if device.type == "cuda" else torch.float32
    return fastest


def _fastest_precision(model: ModelConfig, device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return gpu_of(device).precision
    if device.type == "cpu" and model.width >= LEAST_WIDTH_FOR_BFLOAT16 and has_bfloat16_instructions():
        return torch.bfloat16
    return torch.float32


def has_bfloat16_instructions() -> bool:
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


def from_environment(variable: str, choices: tuple[str, ...]) -> str | None:
    """Return a variable's value, or None if it is unset or `auto`."""
    if (value := os.environ.get(variable) or "auto") not in ("auto", *choices):
        raise DipacoError(f"{variable} is {value!r}. Set it to one of: auto, {', '.join(choices)}.")
    return None if value == "auto" else value


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_threads(model: ModelConfig) -> int:
    """Return a thread count from the settings and hardware alone, because it can change a sum's last bits."""
    return max(1, min(cores(), model.path_parameters // PARAMETERS_PER_THREAD))


def compute_repeatably(model: ModelConfig, device: torch.device) -> None:
    torch.set_num_threads(default_threads(model))
    if device.type == "cuda":  # CPU kernels already repeat
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
