"""Can this machine train? Against a run's needs, if there is one."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

from dipaco.model.device import check_for_idle_gpu, choose_device, cores, describe, device_names
from dipaco.model.gpu_inventory import gpu_of
from dipaco.model.memory import require_room
from dipaco.peer.resources import Costs, machine_memory_bytes, work_on
from dipaco.run.errors import DipacoError, explain, plain
from dipaco.run.policy import Policy
from dipaco.workflows.doctor_swarm import Finding

USUAL_MEMORY_BYTES = 8e9
USUAL_DISK_BYTES = 16e9
PROGRAM_SECONDS = 30
DAY_SECONDS = 86_400
_SET_THE_CLOCK = "Turn on automatic time in your system's settings."


def check_machine(wish: str, state_dir: Path, policy: Policy | None) -> Iterator[Finding]:
    costs, device = Costs.of(policy) if policy else None, torch.device("cpu")
    try:
        idle = check_for_idle_gpu(wish)
        for device in map(choose_device, device_names(wish)):
            found = _device(device, policy)
            yield Finding("warn", "device", f"{found.text} {idle}") if idle and found.level == "ok" else found
    except DipacoError as error:
        yield Finding("FAIL", "device", str(error))
    needed = costs.memory_bytes[work_on(device.type)] if costs else None
    yield _enough("memory", machine_memory_bytes(), needed, USUAL_MEMORY_BYTES, "in all", "Use a machine with more.")
    yield _disk(state_dir, costs.disk_bytes if costs else None)
    yield _compiler(device)
    if policy is None:  # otherwise it was set against the peers' clocks
        yield _clock()


def _device(device: torch.device, policy: Policy | None) -> Finding:
    try:
        ones = torch.ones(64, 64, device=device)
        if float((ones @ ones).mean()) != len(ones):
            raise RuntimeError("a product of matrices came out wrong")
    except RuntimeError as error:
        remedy = "Update its driver, and install a torch that supports it (pytorch.org), or give --device cpu."
        return Finding("FAIL", "device", f"{device} can't compute: {plain(str(error))}. {remedy}")
    if policy:
        require_room(policy.manifests[-1].config, device)
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return Finding("ok", "device", f"{describe(device)}, with {free / 1e9:.1f} of {total / 1e9:.1f} GB free.")
    where = f"{cores()} CPU cores" if device.type == "cpu" else describe(device)
    return Finding("ok", "device", f"{where}, with torch {torch.__version__}.")


def _enough(topic: str, have: float, needed: float | None, usual: float, where: str, remedy: str) -> Finding:
    text = f"{have / 1e9:,.1f} GB {where}"
    if needed is not None:
        text += f"; the run needs about {needed / 1e9:,.2f}."
        return Finding("ok", topic, text) if have >= needed else Finding("FAIL", topic, f"{text} {remedy}")
    if have < usual:
        return Finding("warn", topic, f"{text}, and a `consumer` run needs about {usual / 1e9:.0f}. {remedy}")
    return Finding("ok", topic, f"{text}.")


def _disk(state_dir: Path, needed: int | None) -> Finding:
    try:
        nearest = next(each for each in (state_dir, *state_dir.absolute().parents) if each.exists())
        with tempfile.NamedTemporaryFile(dir=nearest):
            free = shutil.disk_usage(nearest).free
    except OSError as error:
        return Finding("FAIL", "disk", f"{state_dir} can't be written: {error.strerror}. Give another --state-dir.")
    remedy = "Free some space, or give a --state-dir on another disk."
    return _enough("disk", free, needed, USUAL_DISK_BYTES, f"free for {state_dir}", remedy)


def _compiler(device: torch.device) -> Finding:
    """The one that torch would call, with the headers that its kernels need."""
    if (kind := device.type) == "mps" or (kind == "cuda" and not gpu_of(device).has_triton):
        return Finding("ok", "compiler", f"None is used on {describe(device)}.")
    usual = ("CC", "gcc") if kind == "cuda" else ("CXX", "clang++" if sys.platform == "darwin" else "g++")
    compiler, language = os.environ.get(*usual), "c" if kind == "cuda" else "c++"
    command = [compiler, "-fsyntax-only", "-I", sysconfig.get_path("include"), "-x", language, "-"]
    try:
        ended = subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True, timeout=PROGRAM_SECONDS)
        trouble = f"{compiler} can't compile against Python's headers." if ended.returncode else None
    except (OSError, subprocess.TimeoutExpired) as error:
        trouble = f"{compiler} doesn't run." if isinstance(error, OSError) else explain(error)
    if trouble:
        remedy = "Install build-essential and python3-dev, or on macOS run `xcode-select --install`."
        return Finding("warn", "compiler", f"{trouble} Training works, but more slowly. {remedy}")
    if kind == "cuda" and not importlib.util.find_spec("triton"):
        return Finding("warn", "compiler", "Triton is missing, so training is slower. Run `pip install triton`.")
    return Finding("ok", "compiler", f"{compiler} works, so long runs can be compiled.")


def _clock() -> Finding:
    if time.time() < Path(__file__).stat().st_mtime - DAY_SECONDS:
        return Finding("FAIL", "clock", f"It says {time.ctime()}, before this program was installed. {_SET_THE_CLOCK}")
    answer = b""
    with suppress(OSError, subprocess.TimeoutExpired):
        command = ["timedatectl", "show", "--property", "NTPSynchronized", "--value"]
        answer = subprocess.run(command, capture_output=True, timeout=PROGRAM_SECONDS).stdout.strip()
    if answer == b"no":
        return Finding("warn", "clock", f"It isn't synchronised. {_SET_THE_CLOCK}")
    if answer == b"yes":
        return Finding("ok", "clock", "It is synchronised.")
    return Finding("ok", "clock", f"It says {time.ctime()}. With --initial-peers, it is set against theirs.")
