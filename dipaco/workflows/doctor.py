"""`doctor`: checks that this machine can train and can join a swarm.

The network checks use a temporary key, and leave no record on the DHT.
"""

import asyncio
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch

from dipaco.dht import reachability
from dipaco.dht.addresses import by_peer
from dipaco.dht.daemon import Listening
from dipaco.dht.network import Network
from dipaco.dht.transfer import Downloads
from dipaco.dht.wire import PeerFailed
from dipaco.model.device import check_for_idle_gpu, choose_device, cores, describe, device_names
from dipaco.model.gpu_inventory import gpu_of
from dipaco.model.memory import require_room, training_bits
from dipaco.peer.credentials import Credentials
from dipaco.peer.resources import Costs, TrafficEstimate, work_on
from dipaco.peer.rpc_client import clock_advice, clock_error, clock_tolerance, fetch_manifest, learn_amendments
from dipaco.run.base_cache import BaseCache
from dipaco.run.base_hub import require_access
from dipaco.run.base_model import BaseFiles
from dipaco.run.errors import DipacoError, explain, plain
from dipaco.run.folder import RunFolder
from dipaco.run.footprint import machine_memory_bytes
from dipaco.run.keys import Key, short
from dipaco.run.manifest import Manifest
from dipaco.run.policy import Policy
from dipaco.run.pretrained import require_adapter_packages
from dipaco.run.signed import FORMAT_VERSION, Signed
from dipaco.run.tickets import without_ticket
from dipaco.run.usual_volunteer import COMFORTABLE_SHARE

USUAL_MEMORY_BYTES = 8e9
USUAL_DISK_BYTES = 16e9
PROGRAM_SECONDS = 30
DAY_SECONDS = 86_400
_SET_THE_CLOCK = "Turn on automatic time in your system's settings."


@dataclass(frozen=True)
class Finding:
    """The result of one check."""

    level: Literal["ok", "warn", "FAIL"]  # a volunteer works despite a warning
    topic: str
    text: str  # with the remedy, unless all is well


SPEED_SECONDS = 5
LEAST_TELLING_BYTES = 1_000_000
ShowFinding = Callable[[Finding], None]


async def check_network(
    listening: Listening, addresses: Sequence[str], credentials: Credentials, show: ShowFinding
) -> Policy | None:
    """Check the daemon and, given addresses, the way into a swarm. Return the run's policy, if it met one."""
    async with AsyncExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="dipaco-doctor-")))
        Key.load_or_create(identity := scratch / "identity.key")
        try:
            network = await stack.enter_async_context(Network(replace(listening, identity=identity)))
        except DipacoError as error:
            show(Finding("FAIL", "daemon", f"{error} If it can't run at all, install hivemind again."))
            return None
        show(Finding("ok", "daemon", "The network daemon starts and listens."))
        if not addresses or not (met := await _meet(network, addresses, credentials, show)):
            return None
        peer, run = met
        folder = RunFolder(scratch / "run", run, discard_damaged=True)
        await learn_amendments(network, addresses, folder.policy.amend)
        show(await _clock(network, peer, run))
        try:
            network.certificate = credentials.certificate(folder, network.id, time.time())
            if not folder.policy.is_open:
                shown = "ticket" if folder.policy.by_ticket else "invitation"
                show(Finding("ok", "access", f"The {shown} admits this machine."))
            show(await _speed(network, peer, folder))
        except DipacoError as error:
            show(Finding("FAIL", "access", str(error)))
        show(await _reachability(network, listening, addresses))
        return folder.policy


async def _meet(
    network: Network, addresses: Sequence[str], credentials: Credentials, show: ShowFinding
) -> tuple[str, Signed[Manifest]] | None:
    """Dial the initial peers, and return one that answered with its run's manifest."""
    try:
        runs = {peer: run for peer in await network.dial(addresses) if (run := await fetch_manifest(network, peer))}
    except DipacoError as error:
        show(Finding("FAIL", "version", str(error)))
        return None
    if not runs:
        remedy = "Check the address, that its node is running, and that its TCP port is open."
        show(Finding("FAIL", "peers", f"Nobody answered at {without_ticket(addresses[0])}. {remedy}"))
        return None
    peer, run = next(iter(runs.items()))
    try:
        credentials.require_run(run.id)
        if len(set(runs.values())) > 1:
            raise DipacoError("The initial peers belong to different runs. Give those of one run.")
    except DipacoError as error:
        show(Finding("FAIL", "peers", str(error)))
        return None
    show(Finding("ok", "peers", f"{len(runs)} of {len(by_peer(addresses))} answered, in run {run.id[:12]}."))
    show(Finding("ok", "version", f"They speak format {FORMAT_VERSION}, as this program does."))
    return peer, run


async def _clock(network: Network, peer: str, run: Signed[Manifest]) -> Finding:
    if (error := await clock_error(network, time.time, peer)) is None:
        return Finding("warn", "clock", f"Peer {short(peer)} didn't tell its time. Try again.")
    if abs(error) > clock_tolerance(run.body.config):
        return Finding("FAIL", "clock", clock_advice(error, f"peer {short(peer)}"))
    return Finding("ok", "clock", f"It differs from that of peer {short(peer)} by {abs(error):.1f} s.")


async def _speed(network: Network, peer: str, folder: RunFolder) -> Finding:
    """Time the start of a real download. Upload isn't measured, as no peer takes data that it hasn't asked for."""
    blob, before = max(folder.manifest.seeds, key=lambda each: each.size), network.received_bytes
    folder.store.folder.mkdir(parents=True, exist_ok=True)
    began = time.monotonic()
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(SPEED_SECONDS):
                await Downloads(network, folder.store).fetch(blob, [peer])
    except PeerFailed as error:
        return Finding("warn", "speed", f"Not measured: {error}. Try again, with a bootstrap node's address first.")
    received = network.received_bytes - before
    mbit, wanted = (
        8e-6 * received / (time.monotonic() - began),
        TrafficEstimate.of(folder.manifest).mbit / COMFORTABLE_SHARE,
    )
    text = f"{'At least ' * (blob.size < LEAST_TELLING_BYTES)}{mbit:,.1f} Mbit/s down from peer {short(peer)}. "
    text += f"The run wants {wanted:,.1f} each way; upload isn't measured."
    if mbit < wanted and blob.size >= LEAST_TELLING_BYTES:
        return Finding("warn", "speed", f"{text} Work may come late. Use a cable, or stop other downloads.")
    return Finding("ok", "speed", text)


async def _reachability(network: Network, listening: Listening, addresses: Sequence[str]) -> Finding:
    await network.upkeep(addresses)
    if network.trouble:
        return Finding("FAIL", "reachability", network.trouble)
    if network.verdict is None:
        return Finding("ok", "reachability", "No peer outside this machine could test it. Relays serve either way.")
    return Finding("ok", "reachability", reachability.explain(network.verdict, listening))


def check_machine(wish: str, state_dir: Path, policy: Policy | None) -> Iterator[Finding]:
    """Check the devices, memory, disk and compiler, against the run's needs if there is a run."""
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
    base = policy.run.body.base if policy else None  # it goes in a cache, which may be on another disk
    yield _disk(state_dir, costs.disk_bytes - (base.size if base else 0) if costs else None)
    if base:
        yield _base(base)
    yield _compiler(device)
    if policy is None:  # otherwise it was set against the peers' clocks
        yield _system_clock()


def _device(device: torch.device, policy: Policy | None) -> Finding:
    try:
        ones = torch.ones(64, 64, device=device)
        if float((ones @ ones).mean()) != len(ones):
            raise RuntimeError("a product of matrices came out wrong")
    except RuntimeError as error:
        remedy = "Update its driver, and install a torch that supports it (pytorch.org), or give --device cpu."
        return Finding("FAIL", "device", f"{device} can't compute: {plain(str(error))}. {remedy}")
    held = ""
    if policy:
        require_room(config := policy.manifests[-1].config, device)
        held = f" It would hold the base in {training_bits(config, device)} bits." if config.model.base else ""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return Finding("ok", "device", f"{describe(device)}, with {free / 1e9:.1f} of {total / 1e9:.1f} GB free.{held}")
    where = f"{cores()} CPU cores" if device.type == "cpu" else describe(device)
    return Finding("ok", "device", f"{where}, with torch {torch.__version__}.{held}")


def _enough(topic: str, have: float, needed: float | None, usual: float, where: str, remedy: str) -> Finding:
    """Compare an amount with what the run needs or, without a run, with the usual need."""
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


def _base(base: BaseFiles) -> Finding:
    """Check the packages for adapters, the cache's room and, for a gated base, this user's access."""
    cache = BaseCache()
    lacking = [blob for blob in base.weights if not cache.has(blob)]
    try:
        require_adapter_packages()
        cache.require_room(lacking)
        if lacking and base.hub and base.gated:
            require_access(base.hub)
    except (DipacoError, OSError) as error:
        return Finding("FAIL", "base", explain(error))
    to_come = sum(blob.size for blob in lacking)
    return Finding("ok", "base", f"{to_come / 1e9:,.2f} of {base.size / 1e9:,.2f} GB is yet to come to {cache.folder}.")


def _compiler(device: torch.device) -> Finding:
    """Check the compiler that torch would call, with the headers that its kernels need."""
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


def _system_clock() -> Finding:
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
