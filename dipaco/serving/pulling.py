"""Runs `pull` again and again. Each is a process of its own, so checking a run's merges doesn't slow generation."""

import logging
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dipaco.run.errors import DipacoError

logger = logging.getLogger(__name__)
POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Source:
    """A swarm, with the flags of `pull` that reach it. It is false if it has no peers."""

    initial_peers: Sequence[str]
    invitation: str | None = None
    run: str | None = None
    mirror: Sequence[str] = ()
    allow_mirror: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not self and (self.invitation or self.run or self.mirror or self.allow_mirror):
            raise DipacoError("--run, --invitation and mirrors are for pulling. Give --initial-peers too, or none.")

    def __bool__(self) -> bool:
        return bool(self.initial_peers)

    def pull(self, folder: Path, stopping: threading.Event) -> None:
        """Bring a folder up to date. Raises with the reason if that fails. A later pull resumes one that is stopped."""
        flags = [f"--mirror={each}" for each in self.mirror] + [f"--allow-mirror={each}" for each in self.allow_mirror]
        flags += [f"--run={self.run}"] if self.run else []
        # Other users can read a command line, and these two are secrets.
        secrets = {"DIPACO_INITIAL_PEERS": " ".join(self.initial_peers), "DIPACO_INVITATION": self.invitation or ""}
        with subprocess.Popen(
            [sys.executable, "-P", "-m", "dipaco", "pull", str(folder.absolute()), *flags],
            env=os.environ | secrets,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            errors="replace",
            start_new_session=True,  # so that Ctrl-C reaches only us
        ) as process:
            try:
                said = _errors_of(process, stopping)
            finally:
                process.terminate()
        logger.debug("`pull` said:\n%s", said)
        if process.returncode and not stopping.is_set():
            raise DipacoError(said.partition("error: ")[2].strip() or f"`pull` ended with code {process.returncode}.")


def _errors_of(process: "subprocess.Popen[str]", stopping: threading.Event) -> str:
    while not stopping.is_set():
        try:
            return process.communicate(timeout=POLL_SECONDS)[1]
        except subprocess.TimeoutExpired:
            continue
    return ""
