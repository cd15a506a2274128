from types import SimpleNamespace

import pytest
import torch

from dipaco.model.gpu_support import CUDA_BUILDS, Gpu

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
NEEDS_CUDA = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]
NEEDS_MPS = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="no MPS device")
DEVICES = [
    pytest.param(CPU, id="cpu"),
    pytest.param(CUDA, id="cuda", marks=NEEDS_CUDA),
    pytest.param(torch.device("mps"), id="mps", marks=NEEDS_MPS),
]
AMPERE = Gpu("NVIDIA GeForce RTX 3060", "sm_86")


def pretend_cards(monkeypatch, gpus, build=CUDA_BUILDS[0], starts=True, gigabytes=8, free=None):
    """torch answers as that build does. With a driver that is too old it still counts the cards, but can't start."""
    total, is_rocm = int(gigabytes * 2**30), "rocm" in build.version

    def properties(device):
        assert starts, "CUDA can't start"
        gpu = gpus[device.index or 0]
        major, minor = (10, 3) if gpu.is_amd else divmod(int(gpu.architecture[3:]), 10)
        architecture = f"{gpu.architecture}:sramecc+:xnack-" if is_rocm else gpu.name
        return SimpleNamespace(name=gpu.name, major=major, minor=minor, gcnArchName=architecture, total_memory=total)

    answers = {
        "is_available": lambda: starts and bool(gpus),
        "device_count": lambda: len(gpus),
        "get_arch_list": lambda: list(build.kernels),
        "get_device_properties": properties,
        "get_per_process_memory_fraction": lambda _: 1.0,
        "mem_get_info": lambda _: (total if free is None else free, total),
        "memory_reserved": lambda _: 0,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(build.version))
    monkeypatch.setattr(torch.version, "cuda", build.cuda)
    monkeypatch.setattr(torch.version, "hip", "7.2" if is_rocm else None)


def pretend_a_card(monkeypatch, gigabytes, free=None):
    pretend_cards(monkeypatch, [AMPERE], gigabytes=gigabytes, free=free)
    return torch.device("cuda:0")
