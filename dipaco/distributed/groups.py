"""Process groups: all ranks of a job, the data-parallel groups among them, and how a group divides a batch."""

import os
import socket
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from statistics import median

import torch
import torch.distributed as dist

from dipaco.distributed.collectives import Communicator, OptionalGroup
from dipaco.distributed.launch import ON_LOOPBACK, Launch
from dipaco.distributed.rendezvous import rendezvous
from dipaco.distributed.watchdog import Watchdog
from dipaco.run.errors import DipacoError

READINGS_KEPT = 5
COMM_TIMEOUT = timedelta(days=365)  # a run may be paused; the watchdog notices a rank that is gone
STEP_TIMEOUT = timedelta(hours=1)  # for a GPU that hangs in a process that lives


def divide(sequences: int, speeds: Sequence[float], least: int = 0) -> list[int]:
    """Share a batch among ranks so that the last finishes as early as can be.

    Each gets `least`, if there are enough.
    """
    shares = [least if least * len(speeds) <= sequences else 0] * len(speeds)
    for _ in range(sequences - sum(shares)):
        shares[min(range(len(speeds)), key=lambda rank: (shares[rank] + 1) / speeds[rank])] += 1
    return shares


def part_of(shares: Sequence[int], rank: int) -> slice:
    """Return a rank's slice of a batch."""
    return slice(sum(shares[:rank]), sum(shares[: rank + 1]))


class Speeds:
    """Each rank's median speed over its last steps, so that a compilation or a hiccup moves no share."""

    def __init__(self, ranks: int) -> None:
        self._readings = [deque[float](maxlen=READINGS_KEPT) for _ in range(ranks)]

    def note(self, speeds: Sequence[float]) -> None:
        """Record each rank's speed. Zero means that it has no reading."""
        for readings, speed in zip(self._readings, speeds, strict=True):
            readings.extend([speed] if speed else [])

    def now(self) -> list[float]:
        known = [median(each) for each in self._readings if each]
        return [median(each or known or [1.0]) for each in self._readings]


@dataclass(frozen=True)
class DataParallelGroup:
    """Ranks that train one path together. The first leads."""

    comm: Communicator
    group: OptionalGroup  # for tensors on their devices


class World:
    """All ranks of a job. They call each method together, also those that a new group leaves out."""

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self.rank, self.size = comm.rank, comm.size
        self._backend = "gloo"
        self._groups: dict[tuple[int, ...], OptionalGroup] = {}

    def compute_on(self, device: torch.device) -> None:
        """Set this rank's device, and choose the backend: NCCL if every rank has a GPU of its own, or else gloo."""
        gpu = None
        if device.type == "cuda":
            torch.cuda.set_device(device)
            gpu = f"{socket.gethostname()}/{torch.cuda.get_device_properties(device).uuid}"
        gpus = self.comm.gather(gpu if dist.is_nccl_available() else None)
        self._backend = "nccl" if all(gpus) and len(set(gpus)) == self.size else "gloo"

    def group(self, ranks: Sequence[int]) -> OptionalGroup:
        """Return the process group of these ranks, or None outside it and for a single rank."""
        if (key := tuple(sorted(ranks))) not in self._groups:
            self._groups[key] = self._new_group(key, self._backend, STEP_TIMEOUT)
        return self._groups[key]

    def dp_group(self, ranks: Sequence[int]) -> DataParallelGroup | None:
        comm, group = self._new_group(ranks, "gloo", COMM_TIMEOUT), self.group(ranks)
        return DataParallelGroup(Communicator(comm), group) if group else None

    def _new_group(self, ranks: Sequence[int], backend: str, timeout: timedelta) -> OptionalGroup:
        group = dist.new_group(list(ranks), timeout, backend) if len(ranks) > 1 else None
        return group if self.rank in ranks else None


ALONE = World(Communicator(None))


@contextmanager
def assembled(launch: Launch, job: str) -> Iterator[World]:
    """Connect the ranks, and run the block under a watchdog.

    If one rank leaves the block by an exception, all do. They should then exit without tidying up.
    """
    store, hosts = rendezvous(launch, job)
    if launch.local_size == launch.size:  # or torch would take unauthenticated connections from the network
        os.environ.update(ON_LOOPBACK | os.environ)
    patience = timedelta(seconds=launch.patience)
    try:
        dist.init_process_group("gloo", store=store, rank=launch.rank, world_size=launch.size, timeout=patience)
    except RuntimeError as error:
        raise DipacoError(
            f"The ranks met, but can't connect to each other ({str(error).partition(chr(10))[0][:200]}). Set "
            "GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to the network interface that joins the nodes."
        ) from None
    watchdog = Watchdog(launch, hosts)
    try:
        yield World(Communicator(dist.new_group(timeout=COMM_TIMEOUT)))
    except BaseException as error:
        watchdog.end(error)
        raise
    watchdog.end(None)
