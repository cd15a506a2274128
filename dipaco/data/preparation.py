"""The plan that `init` leaves for `prepare` jobs, and the folder that they share. None of it is signed or served.

preparation/plan.json                 from `init`
preparation/count.json                the number of shards, from the first job
preparation/shard-I.json              a finished shard: its rows, its maker and its token files
preparation/shard-I.part/             an unfinished one: a lock, its record so far, and the starts of its next files
"""

import fcntl
import os
import shutil
import socket
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import quote, unquote_to_bytes

from pydantic import Field

from dipaco.data.packing import TokenStream, is_intact
from dipaco.data.sources import LeftOut, NoField, Part, Sources
from dipaco.data.splits import Splits
from dipaco.data.survey import DocumentCounts, Extent, Survey
from dipaco.run.config import Config, DataConfig
from dipaco.run.errors import DipacoError, Invalid, TooNew, plain
from dipaco.run.files import UNFINISHED, try_lock, write_atomically, write_once
from dipaco.run.folder import RunFolder
from dipaco.run.manifest import MAX_SHARD_FILES
from dipaco.run.schema import Count, Hash, Positive, Schema

_LISTED_OTHERWISE = " dipaco-peer 0.1.0 chose a folder's files otherwise: give those of plan.json as --data, in order."
SILENT_JOB_SECONDS = 300  # locks don't reach across hosts on every file system
LOCK_TRIES = 20  # `status` holds the lock for a moment
ShardState = Literal["finished", "running", "missing"]


class SourcesGone(DipacoError):
    """The sources that `init` read can no longer be opened."""

    pass


class PlannedPart(Schema):
    """One source file, as `init` saw it."""

    name: str
    size: Count
    modified_ns: int
    fingerprint: str
    rows: Count | None  # to be used, if `init` counted them
    weight: Count  # its part of the work


class Span(NamedTuple):
    """A range of rows in one part."""

    part: int
    first: int  # rows count from 0
    end: int | None  # None is the part's end


class RowPosition(NamedTuple):
    """One row, with the part and the number that locate it."""

    part: int
    number: int
    content: str | LeftOut


class Plan(Schema):
    """What `prepare` jobs need from `init`: the source files, how to divide them, and which documents to hold out."""

    version: Literal[1, 2] = 2  # also of the readers, as all jobs must number rows alike
    run: Hash  # the id before the index is signed
    sources: tuple[str, ...]  # percent-encoded, as a file's name may be any bytes
    end_markers: tuple[str, ...] = ()  # that `init` cut running text at
    parts: tuple[PlannedPart, ...]
    held_out: tuple[str, ...]  # hashes of documents
    sketches: tuple[tuple[Count, ...], ...] = ()  # to find their near-copies
    estimated_tokens: Count

    @classmethod
    def of(cls, run: str, sources: Sources, survey: Survey, splits: Splits, estimated_tokens: int) -> "Plan":
        counted = survey.capped or len(survey.extents) == len(sources.parts)
        parts = []
        for number, part in enumerate(sources.parts):
            extent = survey.extents.get(number, Extent() if counted else None)
            planned = PlannedPart(
                name=part.name,
                size=part.size,
                modified_ns=part.modified_ns,
                fingerprint=part.fingerprint(whole=bool(extent and extent.rows)),
                rows=extent.rows if extent else None,
                weight=extent.characters + extent.rows if extent and counted else max(1, part.size),
            )
            parts.append(planned)
        names = tuple(quote(os.fsencode(name), safe="/:@*?[] ") for name in sources.pinned)
        return cls(
            run=run,
            sources=names,
            end_markers=tuple(sources.end_markers),
            parts=tuple(parts),
            held_out=splits.held_out_hashes(),
            sketches=splits.sketches,
            estimated_tokens=estimated_tokens,
        )

    def most_shards(self, config: Config) -> int:
        """Return the most shards that the limit on files allows. Each adds a partial file for every path and bucket."""
        room = MAX_SHARD_FILES - self.estimated_tokens * config.router.overlap // config.data.file_tokens
        return max(1, room // (config.model.path_count * len(config.buckets)))

    def open_sources(self, config: DataConfig, moved_to: Sequence[str] | None, ours: range, shards: int) -> Sources:
        """Open the plan's sources, and refuse them if they have changed since `init`.

        Parts outside `ours` shards are read only if their names or times differ.
        """
        try:
            names = moved_to or [os.fsdecode(unquote_to_bytes(name)) for name in self.sources]
            sources = Sources(names, config, self.end_markers)
        except DipacoError as error:
            if moved_to:
                raise
            raise SourcesGone(f"The sources that `init` read can't be opened: {error}") from None
        our_parts = {part for part, _, _ in self._shares(ours, shards)}
        if change := self._change_in(sources.parts, our_parts):
            raise DipacoError(
                f"The sources have changed since `init`: {change}. Restore them, give --data where they are now, "
                f"or make a new run.{_LISTED_OTHERWISE if self.version == 1 else ''}"
            )
        if not moved_to and (touched := self._touched_unread(sources.parts)):
            raise DipacoError(
                f"The sources may have changed since `init`: {plain(touched, 1000)} was modified, and `init` didn't "
                "read all of it. If it was only touched or copied, say so by giving the sources as --data."
            )
        return self._as_counted(sources, config, our_parts) if self.version == 1 else sources

    def spans(self, parts: Sequence[Part], shard: int, shards: int) -> list[Span]:
        """Return one shard's rows.

        A part that it shares with another shard is counted first, unless `init` did that.
        """
        spans = []
        for number, start, end in self._shares(range(shard, shard + 1), shards):
            rows, whole = self.parts[number].rows, self.parts[number].weight * shards
            if rows is None and end - start < whole:
                rows = sum(1 for _ in parts[number].rows())
            spans.append(
                Span(number, 0, None) if rows is None else Span(number, rows * start // whole, rows * end // whole)
            )
        return [span for span in spans if span.first != span.end]

    def _shares(self, ours: range, shards: int) -> Iterator[tuple[int, int, int]]:
        """Yield each part that these shards touch, with their start and end in it, out of its weight times `shards`."""
        total, before = sum(part.weight for part in self.parts), 0
        for number, part in enumerate(self.parts):
            start, end = max(0, ours.start * total - before), min(part.weight * shards, ours.stop * total - before)
            if start < end:
                yield number, start, end
            before += part.weight * shards

    def _as_counted(self, sources: Sources, config: DataConfig, ours: Collection[int]) -> Sources:
        """Check that the sources still give the rows in a plan of version 1, which the readers of 0.1.0 made.

        Those readers could guess the text's field, so this looks for the field that reproduces their counts.
        """
        weighed = all(part.rows is not None for part in self.parts)  # a weight then counts rows and characters
        for number in sorted(ours):
            if (planned := self.parts[number]).rows is None:
                continue
            rows = weight = 0
            most = planned.rows if config.max_documents or config.max_tokens else None
            try:
                for row in islice(sources.parts[number].rows(), most):
                    rows, weight = rows + 1, weight + 1 + (len(row) if isinstance(row, str) else 0)
            except NoField as error:
                fields = config.text_field or "text"
                for name in error.names if weighed else ():
                    if name not in fields.split(","):
                        named = config.model_copy(update={"text_field": f"{fields},{name}"})
                        with suppress(DipacoError):
                            return self._as_counted(Sources(sources.pinned, named, ()), named, ours)
                raise _read_otherwise(planned) from None
            except DipacoError as error:
                raise DipacoError(f"{error} {_read_otherwise(planned)}") from None
            if rows != planned.rows or (weighed and weight != planned.weight):
                raise _read_otherwise(planned)
        return sources

    def _touched_unread(self, found: Sequence[Part]) -> str | None:
        """Return the name of a part that has been modified, and that `init` didn't read in full."""
        pairs = zip(self.parts, found, strict=True)
        return next((now.name for was, now in pairs if was.rows is None and was.modified_ns != now.modified_ns), None)

    def _change_in(self, found: Sequence[Part], ours: Collection[int]) -> str | None:
        """Describe the first difference between these parts and the plan's, if any."""
        if len(found) != len(self.parts):
            odd = sorted({part.name for part in found} ^ {part.name for part in self.parts})
            return f"there were {len(self.parts):,} files and now are {len(found):,}; see {plain(odd[0], 1000)}"
        for number, (planned, part) in enumerate(zip(self.parts, found, strict=True)):
            in_doubt = number in ours or (part.name, part.modified_ns) != (planned.name, planned.modified_ns)
            if part.size != planned.size or (in_doubt and part.fingerprint(bool(planned.rows)) != planned.fingerprint):
                was = "what it" if part.name == planned.name else f"what {plain(planned.name, 1000)}"
                return f"{plain(part.name, 1000)} is not {was} was"
        return None


def _read_otherwise(part: PlannedPart) -> DipacoError:
    return DipacoError(
        f"{plain(part.name, 1000)} no longer gives the documents that it gave the `init` of dipaco-peer 0.1.0. "
        "Finish this step with that version, or make a new run."
    )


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
