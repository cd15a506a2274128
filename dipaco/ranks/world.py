"""All ranks of a job, and the groups among them."""

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from dipaco.ranks.launch import ON_LOOPBACK, Launch
from dipaco.ranks.lifeline import Lifeline
from dipaco.ranks.roll_call import roll_call
from dipaco.ranks.talk import Group, Talk
from dipaco.run.errors import DipacoError

TALK_TIMEOUT = timedelta(days=365)  # a run may be paused; the lifeline notices a rank that is gone
STEP_TIMEOUT = timedelta(hours=1)  # for a card that hangs in a process that lives


@dataclass(frozen=True)
class Team:
    """Ranks that train one path together. The first leads."""

    talk: Talk
    group: Group  # for tensors on their devices


class World:
    """All ranks call each method together, also those that a group leaves out."""

    def __init__(self, talk: Talk) -> None:
        self.talk = talk
        self.rank, self.size = talk.rank, talk.size
        self._backend = "gloo"
        self._groups: dict[tuple[int, ...], Group] = {}

    def compute_on(self, device: torch.device) -> None:
        """NCCL needs a card of its own for every rank."""
        card = None
        if device.type == "cuda":
            torch.cuda.set_device(device)
            card = f"{socket.gethostname()}/{torch.cuda.get_device_properties(device).uuid}"
        cards = self.talk.gather(card if dist.is_nccl_available() else None)
        self._backend = "nccl" if all(cards) and len(set(cards)) == self.size else "gloo"

    def group(self, ranks: Sequence[int]) -> Group:
        """None outside it, and for a single rank."""
        if (key := tuple(sorted(ranks))) not in self._groups:
            self._groups[key] = self._new_group(key, self._backend, STEP_TIMEOUT)
        return self._groups[key]

    def team(self, ranks: Sequence[int]) -> Team | None:
        talk, group = self._new_group(ranks, "gloo", TALK_TIMEOUT), self.group(ranks)
        return Team(Talk(talk), group) if group else None

    def _new_group(self, ranks: Sequence[int], backend: str, timeout: timedelta) -> Group:
        group = dist.new_group(list(ranks), timeout, backend) if len(ranks) > 1 else None
        return group if self.rank in ranks else None


ALONE = World(Talk(None))


@contextmanager
def assembled(launch: Launch, job: str) -> Iterator[World]:
    """If one rank leaves this block by an exception, all do. They should then exit without tidying up."""
    store, hosts = roll_call(launch, job)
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
    lifeline = Lifeline(launch, hosts)
    try:
        yield World(Talk(dist.new_group(timeout=TALK_TIMEOUT)))
    except BaseException as error:
        lifeline.end(error)
        raise
    lifeline.end(None)
