"""The GPUs that this machine has, as torch and the system report them, and what keeps torch from using one."""

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

from dipaco.model.gpu_support import Build, Gpu, Obstacle, obstacle_to
from dipaco.run.installer import installer

SYSFS = Path("/sys")
NVIDIA_SMI_SECONDS = 20
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"
_NO_DRIVER = Obstacle(
    "This machine has an NVIDIA card, but no driver answers. Install NVIDIA's driver, or restart after an update of "
    "it. A Docker container needs --gpus all."
)


def gpu_of(device: torch.device) -> Gpu:
    facts = torch.cuda.get_device_properties(device)
    architecture = facts.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{facts.major}{facts.minor}"
    return Gpu(facts.name, architecture)


def count_gpus() -> int:
    """Count the usable GPUs. `device_count` alone also counts those whose driver is too old."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def obstacle_on(device: torch.device) -> Obstacle | None:
    """Return why torch can't use a GPU that it sees, if it can't."""
    gpu, build = gpu_of(device), _own_build()
    if not build.kernels or gpu.runs(build.kernels):
        return None
    return obstacle_to(gpu, _nvidia_driver(), build, installer())


def obstacle_to_any_gpu() -> Obstacle | None:
    """Return why no card can be used, if the machine has one and its user hasn't hidden it."""
    if any(os.environ.get(f"{kind}_VISIBLE_DEVICES") in ("", "-1") for kind in ("CUDA", "HIP")):
        return None
    found = [obstacle_on(torch.device("cuda", number)) for number in range(count_gpus())] or list(_unseen())
    return max(filter(None, found), key=lambda each: each.is_fault, default=None) if all(found) else None


def _unseen() -> Iterator[Obstacle]:
    if names := _nvidia_smi("name"):
        driver, capabilities = _nvidia_driver(), dict(enumerate(_nvidia_smi("compute_cap")))  # old drivers lack that
        for number, name in enumerate(names):
            digits = re.sub(r"\D", "", capabilities.get(number, ""))
            yield obstacle_to(Gpu(name, digits and f"sm_{digits}"), driver, _own_build(), installer())
    elif any(
        _read(each / "vendor") == _NVIDIA_VENDOR and _read(each / "class").startswith(_DISPLAY_CLASS)
        for each in SYSFS.glob("bus/pci/devices/*")
    ):
        yield _NO_DRIVER
    for node in sorted(SYSFS.glob("class/kfd/kfd/topology/nodes/*/properties")):
        if found := re.search(r"^gfx_target_version (\d+)(\d\d)(\d\d)$", _read(node), re.MULTILINE):  # a CPU has 0
            gpu = Gpu("this machine's AMD GPU", "gfx{}{:x}{:x}".format(*map(int, found.groups())))
            yield obstacle_to(gpu, None, _own_build(), installer())


def _own_build() -> Build:
    return Build(str(torch.__version__), torch.version.cuda, torch.cuda.get_arch_list())


def _nvidia_driver() -> int | None:
    found = re.match(r"\d+", "".join(_nvidia_smi("driver_version")))
    return int(found[0]) if found else None


def _nvidia_smi(field: str) -> list[str]:
    """Return one value for each card."""
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError):
        ended = subprocess.run(command, capture_output=True, check=True, timeout=NVIDIA_SMI_SECONDS)
        return ended.stdout.decode(errors="replace").strip().splitlines()
    return []


def _read(file: Path) -> str:
    with suppress(OSError):  # a container may list a device that it can't open
        return file.read_text().strip()
    return ""
