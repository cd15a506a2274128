"""Why a build of torch can't use a GPU, and the line that installs one that can. Nothing here touches a GPU."""

from collections.abc import Sequence
from dataclasses import dataclass

from dipaco.model.gpus import Gpu

RELEASE = "2.13.0"  # the one that is tested; from 2.15 on, no build has kernels for cards before Turing
INDEX = "https://download.pytorch.org/whl"
LEAST_DRIVERS = {"12": 525, "13": 580}  # NVIDIA's, for each major version of CUDA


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
    """For a card that the system has and torch can't use. `driver` is NVIDIA's major version, if it is known."""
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
    """With the build's suffix, since pip takes any build of a bare version as installed already."""
    return f"{installer} torch=={build.version} --index-url {INDEX}/{build.version.partition('+')[2]}"
