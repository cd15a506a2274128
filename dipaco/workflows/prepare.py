"""`prepare`: one job turns one slice of the sources into token files. It needs no key, and no other job."""

import os
import secrets
import socket
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain

import torch

from dipaco.data.conversation import Conversation
from dipaco.data.packing import Packer, TokenStream
from dipaco.data.plan import Plan, Span
from dipaco.data.preparation import Preparation, RowPosition, Rows, ShardRecord, rows_of
from dipaco.data.rows import is_cut
from dipaco.data.sources import LeftOut, Part
from dipaco.data.splits import NearCopies, content_hash
from dipaco.data.survey import DocumentCounts
from dipaco.data.tokenizer import BATCH_CHARACTERS, Tokens
from dipaco.model.device import compute_repeatably
from dipaco.routing.sharding import on_every_core, probe_files
from dipaco.run.events import Progress
from dipaco.run.folder import RunFolder
from dipaco.workflows.load_model import open_dispatcher, open_tokenizer

BATCH_ROWS = 1024
LEAST_SAVE_SECONDS = 2
SAVE_SHARE = 0.01  # of a job's time
HELD_OUT = LeftOut("are held out for validation, testing and probes", "")
NEAR_COPY = LeftOut("repeat much of a held-out document", "")


@dataclass(frozen=True)
class _Routed:
    rows: list[RowPosition]
    hashes: list[str]  # of all that have text
    left_out: list[LeftOut]
    documents: list[Tokens]
    paths: list[list[int]]  # for each document


class Preparer:
    """Tokenizes, routes and packs the documents of one shard at a time."""

    def __init__(self, folder: RunFolder, plan: Plan, device: torch.device, progress: Progress) -> None:
        compute_repeatably(folder.config.model, device)
        self._folder = folder
        self._plan = plan
        self._progress = progress
        self._preparation = Preparation(folder)
        self._held_out = frozenset(plan.held_out)
        self._near_copies = NearCopies(plan.sketches)
        self._tokenizer = open_tokenizer(folder)
        self._dispatcher = open_dispatcher(folder, device)
        self._least = folder.config.least_document
        self._too_short = LeftOut(f"have fewer than {self._least:,} tokens, the least bucket", "")

    def prepare(self, parts: Sequence[Part], shard: int, shards: int) -> ShardRecord:
        """Write a shard's token files, resuming any earlier job's work. The caller must have claimed the shard."""
        folder, preparation = self._folder, self._preparation
        before = preparation.so_far(shard, shards)
        job = _ShardJob(folder, self._plan, shard, shards, before)
        packer = Packer(
            folder.store, preparation.spool(shard, job.spool), folder.config, self._tokenizer.end_of_document
        )
        if before:
            packer.resume(before.streams, preparation.spool_of(before))
        preparation.save_so_far(first := job.record(packer.save()))
        preparation.drop_other_spools(first)
        spans = self._plan.spans(parts, shard, shards)
        sizes = [None if span.end is None else span.end - span.first for span in spans]
        stage = "Writing the shards" if shards == 1 else f"Writing shard {shard}"
        total = None if None in sizes else sum(filter(None, sizes))
        save_at = time.monotonic()
        with closing(on_every_core(self._route, _in_batches(rows_of(parts, job.left_of(spans))))) as batches:
            for batch in batches:
                job.count(batch, _pack(packer, batch))
                preparation.note_documents(shard, batch.hashes)
                self._progress(stage, job.tally.read, total)
                if (started := time.monotonic()) >= save_at:
                    preparation.save_so_far(job.record(packer.save()))
                    packer.drop_old_spools()
                    save_at = started + max(LEAST_SAVE_SECONDS, (time.monotonic() - started) / SAVE_SHARE)
        self._progress(stage, job.tally.read, job.tally.read)
        preparation.save_finished(record := job.record(packer.finish()))
        return record

    def probe_files(self, texts: list[str]) -> Iterator[bytes]:
        return probe_files(self._folder.config, texts, self._tokenizer, self._dispatcher.route)

    def _route(self, rows: list[RowPosition]) -> _Routed:
        """Tokenize and route rows, leaving out those that are held out, near-copies of those, or too short."""
        left_out, texts = [], []
        hashes = {content: content_hash(content) for _, _, content in rows if isinstance(content, str)}
        for _, _, content in rows:
            if isinstance(content, LeftOut):
                left_out.append(content)
            elif hashes[content] in self._held_out:
                left_out.append(HELD_OUT)
            elif content in self._near_copies:
                left_out.append(NEAR_COPY)
            else:
                texts.append(content)
        documents = []
        for text, document in zip(texts, self._tokenizer.encode(texts), strict=True):
            if len(document) >= self._least:
                documents.append(document)
            else:
                left_out.append(self._tokenizer.refused(text) if isinstance(text, Conversation) else self._too_short)
        return _Routed(rows, list(hashes.values()), left_out, documents, self._dispatcher.training_paths(documents))


class _ShardJob:
    """Keeps the record of one shard, going on from that of a job that was stopped."""

    def __init__(self, folder: RunFolder, plan: Plan, shard: int, shards: int, before: ShardRecord | None) -> None:
        self.tally = before.tally if before else DocumentCounts()
        self.spool = secrets.token_hex(4)
        self._plan = plan
        self._context = folder.config.model.context
        self._shard = (shard, shards)
        self._earlier = (*before.earlier_jobs, f"{before.job} on {before.host}") if before and before.rows else ()
        self._documents = list(before.documents) if before else [0] * folder.manifest.config.model.path_count
        self._rows = {each.part: (each.first, each.end) for each in before.rows} if before else {}

    def left_of(self, spans: Sequence[Span]) -> list[Span]:
        """Return what is still to be read of these spans."""
        if not self._rows:
            return list(spans)
        last = max(self._rows)
        return [
            span._replace(first=self._rows[last][1]) if span.part == last else span
            for span in spans
            if span.part >= last
        ]

    def count(self, batch: _Routed, tokens_kept: Sequence[int]) -> None:
        for part, number, _ in batch.rows:
            self._rows[part] = (self._rows.get(part, (number,))[0], number + 1)
        for each in batch.left_out:
            self.tally.leave_out(each)
        for path in chain.from_iterable(batch.paths):
            self._documents[path] += 1
        self.tally.kept += len(batch.documents)
        self.tally.tokens_cut += sum(map(len, batch.documents)) - sum(tokens_kept)
        self.tally.conversations_cut += sum(is_cut(each, self._context) for each in batch.documents)

    def record(self, streams: Sequence[TokenStream]) -> ShardRecord:
        return ShardRecord(
            run=self._plan.run,
            shard=self._shard[0],
            shards=self._shard[1],
            host=socket.gethostname(),
            job=_job_name(),
            earlier_jobs=self._earlier,
            updated_ms=time.time_ns() // 1_000_000,
            spool=self.spool,
            rows=tuple(
                Rows(source=self._plan.parts[part].name, part=part, first=first, end=end)
                for part, (first, end) in self._rows.items()
            ),
            tally=self.tally,
            documents=tuple(self._documents),
            streams=tuple(streams),
        )


def _pack(packer: Packer, batch: _Routed) -> list[int]:
    """Pack a batch, and return how many tokens of each document are kept, however many paths get a copy of it."""
    numbers = [number for number, paths in enumerate(batch.paths) for _ in paths]
    kept = packer.add([batch.documents[number] for number in numbers], list(chain.from_iterable(batch.paths)))
    return list(dict(zip(numbers, kept, strict=True)).values())


def _in_batches(rows: Iterable[RowPosition]) -> Iterator[list[RowPosition]]:
    batch: list[RowPosition] = []
    characters = 0
    for row in rows:
        batch.append(row)
        characters += len(row.content) if isinstance(row.content, str) else 0
        if characters >= BATCH_CHARACTERS or len(batch) >= BATCH_ROWS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _job_name() -> str:
    job, array, task = (os.environ.get(f"SLURM_{name}_ID") for name in ("JOB", "ARRAY_JOB", "ARRAY_TASK"))
    if array and task:
        return f"Slurm job {array}_{task}" + (f" ({job})" if job else "")
    return f"Slurm job {job}" if job else f"process {os.getpid()}"
