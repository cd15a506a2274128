"""Before the ranks connect, they check that all are there and agree on the job. torch would wait without a word."""

import os
import socket
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from torch.distributed import DistError, FileStore, PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from dipaco.distributed.launch import PATIENCE, Launch
from dipaco.run.errors import DipacoError
from dipaco.run.schema import Count, Schema

POLL_SECONDS = 0.05
LINGER_SECONDS = 3
RANKS_NAMED = 8


class _Answer(Schema):
    rank: Count
    size: Count
    host: str
    job: str


def rendezvous(launch: Launch, job: str) -> tuple[Store, list[str]]:
    """Wait for all ranks. Return their store, and each rank's host."""
    try:
        store = PrefixStore(f"dipaco/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", _store_of(launch))
        ours = _Answer(rank=launch.rank, size=launch.size, host=socket.gethostname(), job=job)
        store.append("present", ours.model_dump_json() + "\n")  # type: ignore[attr-defined]
        try:
            return store, _wait_for_all(launch, store)
        except DipacoError as error:
            problem = store.compare_set("problem", "", str(error)).decode()  # the first to be found is everyone's
            _linger(store)
            raise DipacoError(problem) from None
    except DistError:
        address = launch.meeting if isinstance(launch.meeting, Path) else "{}:{}".format(*launch.meeting)
        raise DipacoError(
            f"Rank {launch.rank} can't meet the other ranks at {address}. Check that rank 0 is running there, that "
            "no other job has the port, and that no firewall is between them."
        ) from None


def _store_of(launch: Launch) -> Store:
    if isinstance(launch.meeting, Path):
        return FileStore(str(launch.meeting))
    is_server = launch.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    patience = timedelta(seconds=launch.patience)
    return TCPStore(*launch.meeting, is_master=is_server, timeout=patience, wait_for_workers=False)


def _answers(store: Store) -> list[_Answer]:
    return sorted(map(_Answer.parse, store.get("present").splitlines()), key=lambda each: each.rank)


def _wait_for_all(launch: Launch, store: Store) -> list[str]:
    deadline = time.monotonic() + launch.patience
    while True:
        if store.check(["problem"]):
            raise DipacoError(store.get("problem").decode())
        _require_agreement(answers := _answers(store))
        if len(answers) == launch.size:
            return [each.host for each in answers]
        for rank, child in enumerate(launch.children, 1):
            if child.poll() is not None:
                raise DipacoError(f"Rank {rank} ended as it started. Run again with --debug to see why.")
        if time.monotonic() > deadline:
            absent = sorted(set(range(launch.size)) - {each.rank for each in answers})
            raise DipacoError(
                f"The world size is {launch.size}, but only {len(answers)} came within {launch.patience:g} s. "
                f"Missing: rank {', '.join(map(str, absent[:RANKS_NAMED]))}. Check --nnodes and --nproc-per-node, "
                f"or allow more seconds with {PATIENCE}."
            )
        time.sleep(POLL_SECONDS)


def _require_agreement(answers: list[_Answer]) -> None:
    def require_same(fact: Callable[[_Answer], object], what: str, remedy: str) -> None:
        first = answers[0]
        if other := next((each for each in answers if fact(each) != fact(first)), None):
            raise DipacoError(
                f"The ranks disagree on {what}: rank {first.rank} on {first.host} has {fact(first)}, and rank "
                f"{other.rank} on {other.host} has {fact(other)}. {remedy}"
            )

    sizes = "Give every node the same --nnodes, and a --node-rank of its own."
    require_same(lambda each: each.size, "the world size", sizes)
    require_same(lambda each: each.job, "the job", "Run the same command and version on every node.")
    for rank, claims in Counter(each.rank for each in answers).items():
        if rank >= answers[0].size:
            raise DipacoError(f"There is no rank {rank} in a world of size {answers[0].size}. {sizes}")
        if claims > 1:
            raise DipacoError(f"{claims} processes claim to be rank {rank}. {sizes}")


def _linger(store: Store) -> None:
    """Give the other ranks a moment to read the problem, as the store may end with this process."""
    deadline = time.monotonic() + LINGER_SECONDS
    with suppress(DistError):
        store.add("told", 1)
        while store.add("told", 0) < len(_answers(store)) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
