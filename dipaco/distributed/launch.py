"""Which rank a process is: one that torchrun started, or one of several that we start on this machine."""

import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from dipaco.run.errors import DipacoError, plain

MAX_RANKS = 4096
PATIENCE = "DIPACO_RANK_TIMEOUT"
DEFAULT_PATIENCE_SECONDS = 300
MEETING_FILE = "DIPACO_MEETING_FILE"  # only we set it
EXIT_SECONDS = 5
ON_LOOPBACK = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo0" if sys.platform == "darwin" else "lo")
_REMEDY = "Start the ranks with torchrun, or unset RANK and WORLD_SIZE to run alone."


@dataclass(frozen=True)
class Launch:
    """This process's rank, and where it meets the others."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    meeting: Path | tuple[str, int]  # a file, or a host and a port
    patience: float  # in seconds, for a rank to come or to answer
    children: tuple[subprocess.Popen[bytes], ...] = ()

    @property
    def is_child(self) -> bool:
        """Whether rank 0 started it. It then shares a terminal with rank 0, which prints for it."""
        return isinstance(self.meeting, Path) and self.rank > 0


def launch_from_environment() -> Launch | None:
    """Read torchrun's variables. Return None if this process runs alone."""
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return None
    size = _whole("WORLD_SIZE", 1, MAX_RANKS)
    rank = _whole("RANK", 0, MAX_RANKS)
    if (rank, size) == (0, 1):
        return None
    local = _whole("LOCAL_RANK", 0, MAX_RANKS, default=0), _whole("LOCAL_WORLD_SIZE", 1, MAX_RANKS, default=1)
    if file := os.environ.get(MEETING_FILE):
        return Launch(rank, size, *local, Path(file), _patience())
    if not (host := os.environ.get("MASTER_ADDR")):
        raise DipacoError(f"WORLD_SIZE is {size}, but MASTER_ADDR isn't set. {_REMEDY}")
    return Launch(rank, size, *local, (host, _whole("MASTER_PORT", 1, 65535)), _patience())


def own_command(arguments: Sequence[str]) -> list[str]:
    """Return the command that runs this program. -P keeps a folder named dipaco here from being imported."""
    return [sys.executable, "-P", "-m", "dipaco", *arguments]


@contextmanager
def launch_here(size: int, arguments: Sequence[str]) -> Iterator[Launch]:
    """Become rank 0, and start the other ranks with the same command. They listen on loopback alone."""
    patience = _patience()
    os.environ.update(ON_LOOPBACK)
    with tempfile.TemporaryDirectory(prefix="dipaco-ranks-") as scratch:
        file, children = Path(scratch, "meeting"), []
        shared = {**os.environ, MEETING_FILE: str(file), "WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size)}
        try:
            for rank in range(1, size):
                command = own_command(arguments)
                own = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
                # In a session of its own, so that Ctrl-C reaches rank 0 alone.
                children.append(subprocess.Popen(command, env=own, stdin=subprocess.DEVNULL, start_new_session=True))
            yield Launch(0, size, 0, size, file, patience, tuple(children))
            for child in children:
                with suppress(subprocess.TimeoutExpired):
                    child.wait(EXIT_SECONDS)
        finally:
            for child in children:
                child.kill()
                child.wait()


def _whole(variable: str, least: int, most: int, default: int | None = None) -> int:
    text = os.environ.get(variable, "" if default is None else str(default))
    if not (text.isdecimal() and len(text) < 10 and least <= int(text) <= most):
        raise DipacoError(f"{variable} is {plain(text, 40)!r}, and must be from {least} to {most}. {_REMEDY}")
    return int(text)


def _patience() -> float:
    text, seconds = os.environ.get(PATIENCE) or str(DEFAULT_PATIENCE_SECONDS), math.nan
    with suppress(ValueError):
        seconds = float(text)
    if not 1 <= seconds <= 86_400:
        raise DipacoError(f"{PATIENCE} is {plain(text, 40)!r}. Set it to a number of seconds from 1 to 86400.")
    return seconds
