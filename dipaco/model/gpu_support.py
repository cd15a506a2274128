"""What each kind of GPU is good at, and which build of torch can use it: pure functions of what it reports."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch

# The chips TU116 and TU117 report the same capability as the RTX 20 series, so only their names tell.
_NO_TENSOR_CORES = re.compile(r"GTX 16|MX ?[45]50|CMP 30HX|\bT(400|5[05]0|600|1[02]00|2000)\b")
_AMD_BFLOAT16 = re.compile(r"gfx(908|90a|9[45].|1[1-9]..)")  # CDNA, and RDNA from 3 on
_AMD_FLOAT16 = re.compile(r"gfx(906|103.)")  # Vega 20 and RDNA 2
_AMD_FUSED_ATTENTION = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")  # those that torch 2.13 enables unasked
_AMPERE, _VOLTA = 80, 70
RELEASE = "2.13.0"  # the one that is tested; from 2.15 on, no build has kernels for cards before Turing
INDEX = "https://download.pytorch.org/whl"
LEAST_DRIVERS = {"12": 525, "13": 580}  # NVIDIA's, for each major version of CUDA


@dataclass(frozen=True)
class Gpu:
    name: str
    architecture: str  # sm_86 or gfx1030; empty if the driver is too old to say

    @property
    def is_amd(self) -> bool:
        return self.architecture.startswith("gfx")

    @property
    def precision(self) -> torch.dtype:
        """The fastest dtype for matrix products. torch says that bfloat16 works wherever it can emulate it."""
        if self.is_amd:
            if _AMD_BFLOAT16.fullmatch(self.architecture):
                return torch.bfloat16
            return torch.float16 if _AMD_FLOAT16.fullmatch(self.architecture) else torch.float32
        if self._capability >= _AMPERE:
            return torch.bfloat16
        return torch.float16 if self._capability >= _VOLTA and not _NO_TENSOR_CORES.search(self.name) else torch.float32

    @property
    def has_triton(self) -> bool:
        return self.is_amd or self._capability >= _VOLTA

    def has_flash_attention(self, precision: torch.dtype) -> bool:
        """Return whether it has flash attention, the only fused kernel for grouped keys and values."""
        new_enough = self.architecture in _AMD_FUSED_ATTENTION if self.is_amd else self._capability >= _AMPERE
        return new_enough and precision != torch.float32

    def fuses_attention(self, precision: torch.dtype, head_width: int) -> bool:
        """Return whether any fused kernel serves ungrouped heads. Otherwise the math kernel keeps every score."""
        if self.is_amd:
            return self.architecture in _AMD_FUSED_ATTENTION and head_width <= 256
        aligned = head_width * precision.itemsize % 16 == 0
        return aligned or (self.has_flash_attention(precision) and head_width <= 192)

    def runs(self, kernels: Sequence[str]) -> bool:
        """Return whether it runs any of these kernels, named as by `torch.cuda.get_arch_list`."""
        if self.is_amd:
            targets = [each.partition(":")[0] for each in kernels]
            families = tuple(each.removesuffix("-generic").replace("-", "") for each in targets if "generic" in each)
            return self.architecture in targets or self.architecture.startswith(families)
        # A binary runs on later cards of its generation. The driver compiles PTX for any later card.
        return any(
            int(built) <= self._capability and (kind == "compute" or int(built) // 10 == self._capability // 10)
            for kind, built in re.findall(r"(sm|compute)_(\d+)", " ".join(kernels))
        )

    @property
    def _capability(self) -> int:
        return int(self.architecture.removeprefix("sm_") or 0)


@dataclass(frozen=True)
class Build:
    version: str
    cuda: str | None
    kernels: Sequence[str]

    @property
    def least_driver(self) -> int:
        return LEAST_DRIVERS.get((self.cuda or "").partition(".")[0], 0)


@dataclass(frozen=True)
class Obstacle:
    text: str  # the cause and the remedy
    is_fault: bool = False  # this torch is meant for such cards, and a remedy is known; otherwise the CPU may be meant


CUDA_BUILDS = (
    Build(f"{RELEASE}+cu130", "13.0", [f"sm_{each}" for each in (75, 80, 86, 90, 100, 120)]),
    Build(f"{RELEASE}+cu126", "12.6", [f"sm_{each}" for each in (50, 60, 70, 75, 80, 86, 90)]),
)
_ROCM_TARGETS = "900 906 908 90a 942 950 1030 1100 1101 1102 1103 1150 1151 1200 1201"
ROCM_BUILD = Build(f"{RELEASE}+rocm7.2", None, [f"gfx{each}" for each in _ROCM_TARGETS.split()])
# These run gfx1030's kernels. So do some processors' own graphics, but there the variable may break a better card.
_SMALL_RDNA_2, _AS_GFX1030 = ("gfx1031", "gfx1032", "gfx1034"), "HSA_OVERRIDE_GFX_VERSION=10.3.0"


def obstacle_to(gpu: Gpu, driver: int | None, build: Build, installer: str) -> Obstacle:
    """Explain why torch can't use a GPU that the system has. `driver` is NVIDIA's major version, if it is known."""
    return _amd(gpu, build, installer) if gpu.is_amd else _nvidia(gpu, driver, build, installer)


def _nvidia(gpu: Gpu, driver: int | None, build: Build, installer: str) -> Obstacle:
    def starts(each: Build) -> bool:
        return driver is None or driver >= each.least_driver

    needs = f"torch {build.version} needs NVIDIA's driver {build.least_driver} or newer, and {gpu.name} has {driver}."
    if not gpu.architecture:
        return Obstacle(f"NVIDIA's driver {driver} is too old for torch. Update it, if {gpu.name} has a newer one.")
    fitting = [each for each in CUDA_BUILDS if gpu.runs(each.kernels)]
    best = next(filter(starts, fitting), None)
    if gpu.runs(build.kernels):
        if starts(build):
            return Obstacle(f"torch can't start CUDA on {gpu.name}. Check CUDA_VISIBLE_DEVICES, or reboot.")
        return Obstacle(f"{needs} Update the driver{f', or run `{_line(best, installer)}`' if best else ''}.", True)
    if not fitting:
        return _no_build(gpu)
    update = "Run" if best else f"Update NVIDIA's driver from {driver} to {fitting[-1].least_driver} or newer, and run"
    return Obstacle(f"{_lacks(build, gpu)} {update} `{_line(best or fitting[-1], installer)}`.", bool(build.cuda))


def _amd(gpu: Gpu, build: Build, installer: str) -> Obstacle:
    if gpu.runs(build.kernels):
        return Obstacle(f"torch can't open {gpu.name}. Add your user to the groups render and video, and log in again.")
    is_rocm = any(each.startswith("gfx") for each in build.kernels)
    install = f"Run `{_line(ROCM_BUILD, installer)}`"
    if gpu.runs(ROCM_BUILD.kernels):
        return Obstacle(f"{_lacks(build, gpu)} {install}.", is_rocm)
    if gpu.architecture in _SMALL_RDNA_2:
        first = "Set" if "gfx1030" in build.kernels else f"{install}, and set"
        return Obstacle(f"{_lacks(build, gpu)} {first} {_AS_GFX1030} in the environment.", is_rocm)
    return _no_build(gpu)


def _lacks(build: Build, gpu: Gpu) -> str:
    return f"torch {build.version} has no kernels for {gpu.name} ({gpu.architecture})."


def _no_build(gpu: Gpu) -> Obstacle:
    return Obstacle(f"No build of torch {RELEASE} on pytorch.org has kernels for {gpu.name} ({gpu.architecture}).")


def _line(build: Build, installer: str) -> str:
    """Name the build's suffix too, since pip takes any build of a bare version as installed already."""
    return f"{installer} torch=={build.version} --index-url {INDEX}/{build.version.partition('+')[2]}"
