"""The folder that `prepare` jobs share. None of it is signed or served.

preparation/plan.json                 from `init`
preparation/count.json                the number of shards, from the first job
preparation/shard-I.json              a finished shard: its rows, its maker and its token files
preparation/shard-I.documents         the hashes of its documents
preparation/shard-I.part/             an unfinished one: a lock, its record so far, and the starts of its next files
"""

import fcntl
import shutil
import socket
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import Field

from dipaco.data.document_hashes import append_hashes
from dipaco.data.packing import TokenStream, is_intact
from dipaco.data.plan import Plan, Span
from dipaco.data.sources import LeftOut, Part
from dipaco.data.survey import DocumentCounts
from dipaco.run.errors import DipacoError, Invalid, TooNew
from dipaco.run.files import UNFINISHED, try_lock, write_atomically, write_once
from dipaco.run.folder import RunFolder
from dipaco.run.schema import Count, Hash, Positive, Schema

SILENT_JOB_SECONDS = 300  # locks don't reach across hosts on every file system
LOCK_TRIES = 20  # `status` holds the lock for a moment
ShardState = Literal["finished", "running", "missing"]


class RowPosition(NamedTuple):
    """One row, with the part and the number that locate it."""

    part: int
    number: int
    content: str | LeftOut


def rows_of(parts: Sequence[Part], spans: Sequence[Span]) -> Iterator[RowPosition]:
    for part, first, end in spans:
        for number, content in enumerate(islice(parts[part].rows(), first, end), first):
            yield RowPosition(part, number, content)


class Rows(Schema):
    """The rows that a shard has taken from one source file."""

    source: str
    part: Count  # its index among the sources
    first: Count  # from 0
    end: Count  # the first row after them


class ShardRecord(Schema):
    """What a `prepare` job has done of one shard. A stopped job resumes from it."""

    version: Literal[1] = 1
    run: Hash
    shard: Count
    shards: Positive
    host: str
    job: str
    earlier_jobs: tuple[str, ...] = ()  # whose work it resumed
    updated_ms: Count
    spool: str = Field(pattern="^[0-9a-f]{8}$")  # each job has its own, in case locks fail and two run at once
    rows: tuple[Rows, ...] = ()
    tally: DocumentCounts
    documents: tuple[Count, ...]  # for each path
    streams: tuple[TokenStream, ...] = ()


class _ShardCount(Schema):
    version: Literal[1] = 1
    shards: Positive


class Preparation:
    """The `preparation` folder, through which `prepare` jobs share their work."""

    def __init__(self, folder: RunFolder) -> None:
        self.path = folder.path / "preparation"
        self._folder = folder
        self._plan = self.path / "plan.json"
        self._count = self.path / "count.json"

    def save_plan(self, plan: Plan) -> None:
        write_atomically(self._plan, plan.encode())

    def plan(self) -> Plan:
        try:
            if (plan := Plan.parse(self._plan.read_bytes())).run == self._folder.id:
                return plan
        except TooNew as error:
            raise DipacoError(f"{self._plan} is {error}.") from None
        except (FileNotFoundError, Invalid):
            pass
        raise DipacoError(f"{self._plan} is missing, damaged or of another run. Restore it, or run `init` again.")

    def plan_holding_out(self, hashes: Collection[str]) -> Plan | None:
        """Return the plan if it holds out these documents.

        Signing the index changes a run's id, so after that its plan can be recognised only in this way.
        """
        with suppress(FileNotFoundError, Invalid):
            if set(hashes) <= set((plan := Plan.parse(self._plan.read_bytes())).held_out):
                return plan
        return None

    def shard_count(self) -> int | None:
        try:
            return _ShardCount.parse(self._count.read_bytes()).shards
        except FileNotFoundError:
            return None
        except Invalid:
            raise DipacoError(f"{self._count} is damaged. Delete it, and run `prepare` again.") from None

    def agree_on(self, shards: int) -> None:
        """Record the number of shards, or raise if another job has recorded a different one."""
        if self.shard_count() is None:
            write_once(self._count, _ShardCount(shards=shards).encode())
        if (agreed := self.shard_count()) != shards:
            raise DipacoError(
                f"{self._folder.path} was begun with --num-shards {agreed}, not {shards}. Give that or, to start over "
                f"with another number, stop its jobs and delete {self._count}."
            )

    def finished(self, shard: int, shards: int) -> ShardRecord | None:
        """Return a shard's record, if it is finished and intact."""
        return self._record(f"{_name(shard)}.json", shard, shards)

    def without_a_record(self, shards: int) -> list[int]:
        """Return the shards that have no finished record. It is quick, as it checks no token file."""
        names = {file.name for file in self.path.iterdir()}
        return [shard for shard in range(shards) if f"{_name(shard)}.json" not in names]

    def so_far(self, shard: int, shards: int) -> ShardRecord | None:
        """Return an unfinished shard's record, if it can be resumed."""
        return self._record(f"{_name(shard)}{UNFINISHED}/record.json{UNFINISHED}", shard, shards)

    def look_at(self, shard: int, shards: int) -> tuple[ShardState, ShardRecord | None]:
        """Return a shard's state, and its latest record."""
        record, locked = self.so_far(shard, shards), self._is_locked(shard)
        if done := self.finished(shard, shards):
            return "finished", done
        elsewhere = record and record.host != socket.gethostname()
        fresh = record and time.time() - record.updated_ms / 1000 < SILENT_JOB_SECONDS
        return "running" if locked or (elsewhere and fresh) else "missing", record

    def note_documents(self, shard: int, hashes: Iterable[str]) -> None:
        append_hashes(self.path / f"{_name(shard)}.documents", hashes)

    def hash_files(self) -> list[Path]:
        return sorted(self.path.glob("*.documents"))

    def workplace(self, shard: int) -> Path:
        """Return the folder of an unfinished shard."""
        return self.path / f"{_name(shard)}{UNFINISHED}"

    def spool(self, shard: int, name: str) -> Path:
        return self.workplace(shard) / f"spool-{name}"

    def spool_of(self, record: ShardRecord) -> Path:
        return self.spool(record.shard, record.spool)

    def drop_other_spools(self, record: ShardRecord) -> None:
        for spool in set(self.workplace(record.shard).glob("spool-*")) - {self.spool_of(record)}:
            shutil.rmtree(spool, ignore_errors=True)

    def save_so_far(self, record: ShardRecord) -> None:
        write_atomically(self.workplace(record.shard) / f"record.json{UNFINISHED}", record.encode())

    def save_finished(self, record: ShardRecord) -> None:
        write_atomically(self.path / f"{_name(record.shard)}.json", record.model_dump_json(indent=1).encode())

    def clear_workplace(self, shard: int) -> None:
        shutil.rmtree(self.workplace(shard), ignore_errors=True)

    @contextmanager
    def claimed(self, shard: int) -> Iterator[None]:
        """Lock a shard for this job, or raise if another has it."""
        self.workplace(shard).mkdir(exist_ok=True)
        with self._lock_of(shard).open("ab") as lock:  # NFS locks only files that are open for writing
            for tries_left in reversed(range(LOCK_TRIES)):
                if try_lock(lock.fileno(), fcntl.LOCK_EX):
                    break
                if not tries_left:
                    raise DipacoError(
                        f"Another job is preparing shard {shard}. Wait for it, or give another --shard-id."
                    )
                time.sleep(0.02)
            yield

    def _lock_of(self, shard: int) -> Path:
        return self.workplace(shard) / f"lock{UNFINISHED}"

    def _is_locked(self, shard: int) -> bool:
        with suppress(FileNotFoundError), self._lock_of(shard).open("rb") as lock:
            return not try_lock(lock.fileno(), fcntl.LOCK_SH)
        return False

    def _record(self, name: str, shard: int, shards: int) -> ShardRecord | None:
        """Read a record.

        If it is damaged or stale, or its files are gone, return None so that its shard is made again.
        """
        folder = self._folder
        with suppress(FileNotFoundError, Invalid):
            record = ShardRecord.parse((self.path / name).read_bytes())
            if (record.shard, record.shards) != (shard, shards):
                return None
            if folder.manifest.prepared:  # the index now speaks for the files
                return record
            if record.run == folder.id and all(
                is_intact(folder.store, self.spool_of(record), s) for s in record.streams
            ):
                return record
        return None


def _name(shard: int) -> str:
    return f"shard-{shard:05}"
