"""The plan that `init` leaves for `prepare` jobs: the source files, and the documents to hold out."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import quote, unquote_to_bytes

from pydantic import Field

from dipaco.data.additions import Addition, StoredText
from dipaco.data.sources import NoField, Part, Sources
from dipaco.data.splits import Splits
from dipaco.data.survey import Extent, Survey
from dipaco.run.config import Config, DataConfig
from dipaco.run.errors import DipacoError, plain
from dipaco.run.manifest import MAX_SHARD_FILES
from dipaco.run.schema import Count, Hash, Schema

_LISTED_OTHERWISE = " dipaco-peer 0.1.0 chose a folder's files otherwise: give those of plan.json as --data, in order."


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
    # Of all paths together, if `init` shortened the run for lack of text.
    uncut_tokens: Count | None = Field(default=None, exclude_if=lambda tokens: tokens is None)
    added: tuple[str, ...] = Field(default=(), exclude_if=lambda added: not added)  # the last parts: added text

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
        return cls(
            run=run,
            sources=tuple(map(_quoted, sources.pinned)),
            end_markers=tuple(sources.end_markers),
            parts=tuple(parts),
            held_out=splits.held_out_hashes(),
            sketches=splits.sketches,
            estimated_tokens=estimated_tokens,
        )

    def holding_out(self, additions: Sequence[Addition]) -> "Plan":
        """Return the plan with the held-out documents of added text too."""
        held_out = (*self.held_out, *(each for addition in additions for each in addition.record.held_out))
        sketches = (*self.sketches, *(each for addition in additions for each in addition.record.sketches))
        return self.model_copy(update={"held_out": held_out, "sketches": sketches})

    def with_additions(self, additions: Sequence[Addition]) -> "Plan":
        """Return the plan for its own sources and then the added text."""
        parts = [
            PlannedPart(
                name=text.name,
                size=text.size,
                modified_ns=text.modified_ns,
                fingerprint=record.text,
                rows=record.documents,
                weight=record.characters + record.documents,
            )
            for text, record in ((each.text, each.record) for each in additions)
        ]
        added = tuple(_quoted(each.text.path.absolute()) for each in additions)
        return self.holding_out(additions).model_copy(update={"parts": (*self.parts, *parts), "added": added})

    def most_shards(self, config: Config) -> int:
        """Return the most shards that the limit on files allows. Each adds a partial file for every path and bucket."""
        room = MAX_SHARD_FILES - self.estimated_tokens * config.router.overlap // config.data.file_tokens
        return max(1, room // (config.model.path_count * len(config.buckets)))

    def open_sources(self, config: DataConfig, moved_to: Sequence[str] | None, ours: range, shards: int) -> Sources:
        """Open the plan's sources, and refuse them if they have changed since `init`.

        Parts outside `ours` shards are read only if their names or times differ.
        """
        try:
            names = moved_to or list(map(_unquoted, self.sources))
            sources = Sources(names, config, self.end_markers)
        except DipacoError as error:
            if moved_to:
                raise
            raise SourcesGone(f"The sources that `init` read can't be opened: {error}") from None
        our_parts = {part for part, _, _ in self._shares(ours, shards)}
        added = [StoredText(Path(_unquoted(name))) for name in self.added]
        firsts = {part.name for part in self.parts[: len(self.parts) - len(added)]}
        if added and firsts < {part.name for part in sources.parts}:  # the added files were put beside them
            sources.parts = [part for part in sources.parts if part.name in firsts]
        if change := self._change_in([*sources.parts, *added], our_parts):
            raise DipacoError(
                f"The sources have changed since `init`: {change}. Restore them, give --data where they are now, "
                f"or make a new run.{_LISTED_OTHERWISE if self.version == 1 else ''}"
            )
        if not moved_to and (touched := self._touched_unread([*sources.parts, *added])):
            raise DipacoError(
                f"The sources may have changed since `init`: {plain(touched, 1000)} was modified, and `init` didn't "
                "read all of it. If it was only touched or copied, say so by giving the sources as --data."
            )
        if self.version == 1:
            sources = self._as_counted(sources, config, our_parts.intersection(range(len(sources.parts))))
        sources.parts += added
        return sources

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


def _quoted(name: str | Path) -> str:
    return quote(os.fsencode(name), safe="/:@*?[] ")


def _unquoted(name: str) -> str:
    return os.fsdecode(unquote_to_bytes(name))


def _read_otherwise(part: PlannedPart) -> DipacoError:
    return DipacoError(
        f"{plain(part.name, 1000)} no longer gives the documents that it gave the `init` of dipaco-peer 0.1.0. "
        "Finish this step with that version, or make a new run."
    )
