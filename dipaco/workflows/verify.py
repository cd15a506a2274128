"""`verify`: audits a run's folder offline, and changes nothing in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from dipaco.averaging.log import Log
from dipaco.averaging.state import State
from dipaco.run.errors import Invalid, Missing, plain
from dipaco.run.events import Progress
from dipaco.run.files import UNFINISHED
from dipaco.run.folder import BASE, RunFolder
from dipaco.run.local_base import LocalBase
from dipaco.run.messages import partials_in
from dipaco.run.store import Store, blob_id, hash_chunks, read_chunks
from dipaco.storage.locks import at_one_moment, using_blobs
from dipaco.storage.logs import load_log, read_commit
from dipaco.storage.progress import Credit, credit_table
from dipaco.storage.states import recompute_merge, replay
from dipaco.storage.switching import HALF_SWITCHED


@dataclass
class Verification:
    """The faults that an audit found, and counts of what it checked."""

    faults: list[str] = field(default_factory=list)
    files: int = 0
    absent_shard_files: int = 0
    absent_base_files: int = 0  # of a base on the hub
    commits: int = 0
    contributions: int = 0
    digests: int = 0
    merges: int = 0
    credit: list[Credit] = field(default_factory=list)

    def fault(self, text: str) -> None:
        if text not in self.faults:
            self.faults.append(text)

    @contextmanager
    def noting_faults(self) -> Iterator[None]:
        try:
            yield
        except (Invalid, Missing) as error:
            self.fault(str(error))


def verify_at(path: Path, progress: Progress) -> tuple[RunFolder, Verification]:
    """Open and audit a folder that a `bootstrap` may be changing meanwhile."""
    with using_blobs(path):
        folder, read = at_one_moment(path, lambda folder: (folder, _read(folder)))
        return folder, _check(folder, *read, progress)


def verify(folder: RunFolder, progress: Progress) -> Verification:
    return _check(folder, *_read(folder), progress)


def _read(folder: RunFolder) -> tuple[dict[str, Log], Verification]:
    audit, logs = Verification(), {}
    for read in (folder.stored_evidence, folder.issued_invitations):
        with audit.noting_faults():
            read()
    if folder.switching.exists():
        audit.fault(f"{folder.path} {HALF_SWITCHED}")
    for module in folder.modules:
        with audit.noting_faults():
            logs[module] = load_log(folder, module)
            _check_head(folder, logs[module])
    return logs, audit


def _check(folder: RunFolder, logs: dict[str, Log], audit: Verification, progress: Progress) -> Verification:
    _check_files(folder, audit, progress)
    if folder.manifest.base:
        _check_base(folder, audit, progress)
    for done, log in enumerate(logs.values(), 1):
        with audit.noting_faults():
            _check_module(folder, log, audit)
        progress("Checking modules", done, len(logs))
    if not audit.faults:
        audit.credit = credit_table(folder.topology, logs)
    return audit


def _check_head(folder: RunFolder, log: Log) -> None:
    """Raise if a module has commits but has lost its head."""
    in_log = {log.commit_at(round) for round in range(1, log.round + 1)}
    for path in folder.module_folder(log.rules.module).glob("commits/*"):
        # A crash can leave one round's commit without its head. Only a lost head leaves later ones.
        if path.name not in in_log and path.suffix != UNFINISHED and read_commit(path).body.round > 1 and not in_log:
            raise Missing(f"{path.parent.parent / 'head'} is missing")


def _check_files(folder: RunFolder, audit: Verification, progress: Progress) -> None:
    store = folder.store
    names = sorted(name for name in store.names() if not name.endswith(UNFINISHED))
    for audit.files, name in enumerate(names, 1):
        if blob_id(hash_chunks(read_chunks(store.folder / name))) != name:
            audit.fault(f"{store.folder / plain(name)} is damaged")
        progress("Checking files", audit.files, len(names))
    for blob in folder.manifest.common_files():
        if not store.path(blob).exists():
            audit.fault(f"{store.path(blob)} is missing")
    with audit.noting_faults():
        shard_files = set(folder.index.files())
        absent = [blob for blob in shard_files if not store.path(blob).exists()]
        audit.absent_shard_files = len(absent)
        if len(absent) < len(shard_files):  # a run pulled without its data has none, and that is no fault
            for blob in absent:
                audit.fault(f"{store.path(blob)} is missing")


def _check_base(folder: RunFolder, audit: Verification, progress: Progress) -> None:
    """Hash the base's files afresh: the folder's own, or else those of the hub's that are in the cache."""
    base = LocalBase(folder)
    store = Store(base.cache.folder if base.pinned.hub else folder.path / BASE)
    for done, blob in enumerate(base.files, 1):
        if base.pinned.hub and not store.has(blob):
            audit.absent_base_files += 1
        else:
            audit.files += 1
            try:
                store.chunk_hashes(blob)
            except Missing as error:
                base.cache.distrust(blob)
                remedy = ". It is in the cache, and is fetched again when it is needed" if base.pinned.hub else ""
                audit.fault(f"{error}{remedy}")
        progress("Checking the base model", done, len(base.files))


def _check_module(folder: RunFolder, log: Log, audit: Verification) -> None:
    """Replay a log from its oldest usable snapshot, and recompute the merges whose inputs are here."""
    store, rules = folder.store, log.rules
    audit.commits += log.round
    audit.contributions += sum(len(entry.contributions) for entry in log.entries)
    start = log.older_snapshot_round
    if not all(map(store.has, [log.state_at(start), *log.updates_after(start)])):
        start = log.snapshot_round
    store.chunk_hashes(log.state_at(log.snapshot_round))
    state = State.decode(store.get(log.state_at(start)), rules.size)
    for entry in log.entries[start:]:
        state = replay(store, rules, state, entry)
    audit.digests += 1 + log.round - start
    for entry in log.entries:
        audit.merges += recompute_merge(store, rules, entry)
        audit.merges += sum(recompute_merge(store, rules, each) for each in partials_in(entry.inputs))
