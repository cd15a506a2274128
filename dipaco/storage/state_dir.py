"""A node's state folder, with its key and its runs, and a user's notes of the bootstrap nodes that they have run.

The notes lie outside the state folder, so that other commands find a node wherever that is, and outside DIR, which may
be read-only or be passed on. An address may be a secret, so only the user can read them.
"""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from fcntl import LOCK_EX, LOCK_SH
from pathlib import Path
from typing import Literal

import platformdirs

from dipaco.dht.addresses import peer_of, with_free_port
from dipaco.run.errors import DipacoError, Invalid
from dipaco.run.files import UNFINISHED, holding, locked, write_atomically, write_privately
from dipaco.run.folder import MANIFEST, RunFolder
from dipaco.run.keys import Key
from dipaco.run.manifest import Manifest
from dipaco.run.schema import Advisory, Count, Schema, hash_of
from dipaco.run.signed import Signed

logger = logging.getLogger(__name__)
MAX_REMEMBERED = 64
SERVICE_NOTES = Path("/var/lib/dipaco/.local/share/dipaco/served")  # of deploy/dipaco-bootstrap.service; for root


class _Addresses(Schema):
    version: Literal[1] = 1
    addresses: tuple[str, ...]


class _Listened(Schema):
    version: Literal[1] = 1
    addresses: dict[str, str]  # as given, and as used


class _LastJoin(Schema):
    version: Literal[1] = 1
    flags: dict[str, list[str]]


class AddressBook:
    """Where a run's nodes were last seen, so that it can be found again when its initial peers are gone."""

    def __init__(self, run_path: Path) -> None:
        self._file = run_path / "private" / "addresses.json"
        self.addresses: tuple[str, ...] = ()
        with suppress(FileNotFoundError, Invalid):
            self.addresses = _Addresses.parse(self._file.read_bytes()).addresses

    def remember(self, addresses: Iterable[str]) -> None:
        merged = tuple(dict.fromkeys([*addresses, *self.addresses]))[:MAX_REMEMBERED]
        if set(merged) != set(self.addresses):
            write_atomically(self._file, _Addresses(addresses=merged).encode())
        self.addresses = merged


class StateDir:
    def __init__(self, path: Path, identity: Path | None) -> None:
        self.path = path
        self.identity = identity or path / "identity.key"

    @contextmanager
    def claimed(self) -> Iterator[Key]:
        """Lock the folder and the key against other nodes, and yield the key. It is made if there is none."""
        self.path.mkdir(parents=True, exist_ok=True)
        with locked(self.path, "To run two on one machine, give each its own --state-dir."):
            new = not self.identity.exists()
            key = Key.load_or_create(self.identity)
            with locked(self.identity, "Each node needs a key of its own: give another --identity-path."):
                if new:
                    logger.info("Made a new key in %s. Keep a copy: it is this node's name and credit.", self.identity)
                yield key

    @property
    def is_paused(self) -> bool:
        return (self.path / "paused").exists()

    def pause(self, paused: bool) -> None:
        if paused:
            (self.path / "paused").touch()
        else:
            (self.path / "paused").unlink(missing_ok=True)

    def note_join(self, flags: dict[str, list[str]]) -> None:
        """Save the flags for a later bare `join`, privately, as a mirror's URL may hold a secret."""
        if flags != self.last_join():
            with suppress(OSError):  # a node on a full disk says so in its own time
                write_privately(self.path / "last-join.json", _LastJoin(flags=flags).encode())

    def last_join(self) -> dict[str, list[str]]:
        with suppress(OSError, Invalid):
            return _LastJoin.parse((self.path / "last-join.json").read_bytes()).flags
        return {}

    def with_lasting_ports(self, addresses: Sequence[str]) -> list[str]:
        """Replace port 0 with a free one: last time's if possible, so that those who remember us find us again."""
        file, before = self.path / "listened.json", dict[str, str]()
        with suppress(FileNotFoundError, Invalid):
            before = _Listened.parse(file.read_bytes()).addresses
        used = {address: with_free_port(address, before.get(address)) for address in addresses}
        if used != before:
            write_atomically(file, _Listened(addresses=used).encode())
        return list(used.values())

    def folder_of(self, run: Signed[Manifest]) -> Path:
        return self.path / "runs" / run.id[:32]

    def enter(self, run: Signed[Manifest]) -> RunFolder:
        """Return the node's folder for a run, with its manifest saved and half-written files removed."""
        folder = RunFolder(self.folder_of(run), run, discard_damaged=True)
        try:
            RunFolder.open(folder.path)
            (folder.path / MANIFEST).touch()  # needs no free space
        except DipacoError:
            folder.save_manifest()
        for torn in [*folder.private.rglob(f"*{UNFINISHED}"), *folder.path.glob(f"modules/**/*{UNFINISHED}")]:
            torn.unlink()
        return folder

    def note_join_addresses(self, run: str, addresses: Sequence[str]) -> None:
        """Save a bootstrap node's addresses, for `invite`."""
        if list(addresses) != self.join_addresses(run):
            write_privately(self._join_file(run), _Addresses(addresses=tuple(addresses)).encode())

    def join_addresses(self, run: str) -> list[str]:
        with suppress(FileNotFoundError, Invalid):
            return list(_Addresses.parse(self._join_file(run).read_bytes()).addresses)
        return []

    def last_run(self) -> Signed[Manifest] | None:
        return next((RunFolder.open(path).signed for path in self._runs()), None)

    def run_with(self, initial_peers: Sequence[str]) -> Signed[Manifest] | None:
        """Return the latest run that we were in with any of these peers."""
        peers = tuple(map(peer_of, initial_peers))
        shared = (path for path in self._runs() if any(each.endswith(peers) for each in AddressBook(path).addresses))
        with suppress(DipacoError):  # a damaged manifest is fetched again, once someone answers
            return next((RunFolder.open(path).signed for path in shared), None)
        return None

    def _join_file(self, run: str) -> Path:
        return self.path / "runs" / run[:32] / "private" / "join.json"

    def _runs(self) -> list[Path]:
        manifests = sorted(self.path.glob(f"runs/*/{MANIFEST}"), key=lambda file: -file.stat().st_mtime_ns)
        return [manifest.parent for manifest in manifests]


class Served(Advisory):
    """A note of a bootstrap node that this user has run."""

    version: Literal[1] = 1
    time_ms: Count
    state: str
    folder: str | None  # its DIR
    follows: bool  # whether it can keep DIR up to date
    addresses: tuple[str, ...]


@contextmanager
def noting(run: str, state: Path, folder: Path | None, addresses: Sequence[str]) -> Iterator[Callable[[bool], None]]:
    """Yield a function that writes a node's note, given whether DIR follows. The note is locked while the node runs."""
    folders = {"state": str(state.resolve()), "folder": str(folder.resolve()) if folder else None}
    file = _notes() / f"{run[:32]}-{hash_of(*folders.values())[:12]}.json"

    def note(follows: bool) -> None:
        found = {"time_ms": time.time_ns() // 1_000_000, "follows": follows, "addresses": tuple(addresses)}
        locks.close()
        try:
            write_privately(file, Served.model_validate(folders | found).encode())
            locks.enter_context(holding(file, LOCK_EX, 1))
        except OSError as error:
            logger.warning("%s can't be written (%s), so `amend` and `invite` need --state-dir.", file, error.strerror)

    with ExitStack() as locks:
        yield note


def known_addresses(folder: RunFolder, state: Path) -> list[str]:
    """Return the addresses of a running node, or else the last printed.

    One with this state folder or DIR is preferred.
    """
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
    """Return each of a run's notes, and whether its node is running."""
    found = []
    for directory in {_notes(), SERVICE_NOTES}:
        with suppress(OSError):
            for file in directory.glob(f"{run[:32]}-*.json"):
                with suppress(OSError, Invalid), holding(file, LOCK_SH, 0) as stopped:
                    found.append((Served.parse(file.read_bytes()), not stopped))
    return found
