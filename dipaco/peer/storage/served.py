"""A user's notes of the bootstrap nodes that they have run: where each listens, and what it did with its DIR.

They lie outside the state folder, so that other commands find a node wherever that is, and outside DIR, which may be
read-only or be passed on. An address may be a secret, so only the user can read them.
"""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from fcntl import LOCK_EX, LOCK_SH
from pathlib import Path
from typing import Literal

import platformdirs

from dipaco.peer.storage.state_dir import StateDir
from dipaco.run.errors import Invalid
from dipaco.run.files import holding, write_privately
from dipaco.run.folder import RunFolder
from dipaco.run.schema import Advisory, Count, hash_of

logger = logging.getLogger(__name__)
SERVICE_NOTES = Path("/var/lib/dipaco/.local/share/dipaco/served")  # of deploy/dipaco-bootstrap.service; for root


class Served(Advisory):
    version: Literal[1] = 1
    time_ms: Count
    state: str
    folder: str | None  # its DIR
    follows: bool  # whether it can keep DIR up to date
    addresses: tuple[str, ...]


@contextmanager
def noting(run: str, state: Path, folder: Path | None, addresses: Sequence[str]) -> Iterator[Callable[[bool], None]]:
    """Yields a function that writes the note, given whether DIR follows. A running node's note is locked."""
    places = {"state": str(state.resolve()), "folder": str(folder.resolve()) if folder else None}
    file = _notes() / f"{run[:32]}-{hash_of(*places.values())[:12]}.json"

    def note(follows: bool) -> None:
        found = {"time_ms": time.time_ns() // 1_000_000, "follows": follows, "addresses": tuple(addresses)}
        locks.close()
        try:
            write_privately(file, Served.model_validate(places | found).encode())
            locks.enter_context(holding(file, LOCK_EX, 1))
        except OSError as error:
            logger.warning("%s can't be written (%s), so `amend` and `invite` need --state-dir.", file, error.strerror)

    with ExitStack() as locks:
        yield note


def known_addresses(folder: RunFolder, state: Path) -> list[str]:
    """Of a node that is running, or else the last that were printed. One with this state folder or DIR comes first."""
    own = str(state.resolve()), str(folder.path.resolve())
    notes = sorted(
        _read(folder.id), key=lambda pair: (pair[1], pair[0].state == own[0], pair[0].folder == own[1], pair[0].time_ms)
    )
    if notes and notes[-1][1]:
        return list(notes[-1][0].addresses)
    return StateDir(state, None).join_addresses(folder.id) or (list(notes[-1][0].addresses) if notes else [])


def last_served(folder: RunFolder) -> Served | None:
    ours = (note for note, _ in _read(folder.id) if note.folder == str(folder.path.resolve()))
    return max(ours, key=lambda note: note.time_ms, default=None)


def _notes() -> Path:
    return platformdirs.user_data_path("dipaco") / "served"


def _read(run: str) -> list[tuple[Served, bool]]:
    """Each note, and whether its node is running."""
    found = []
    for place in {_notes(), SERVICE_NOTES}:
        with suppress(OSError):
            for file in place.glob(f"{run[:32]}-*.json"):
                with suppress(OSError, Invalid), holding(file, LOCK_SH, 0) as stopped:
                    found.append((Served.parse(file.read_bytes()), not stopped))
    return found
