"""The organiser's own record of the text that `amend --data` has added. None of it is served.

additions/ID/record.json      its held-out documents, and the id of the addition before it
additions/ID/text.jsonl.gz    its documents, so that `reshard` needs neither their sources nor their reading settings
additions/ID/documents        their hashes

ID is the hash of the record, and the run's manifest names the latest.
"""

import gzip
import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Literal

from dipaco.data.conversation import Conversation
from dipaco.data.readers.reading import Row, shown
from dipaco.data.splits import NearCopies, Splits, content_hash, lowest_ranked
from dipaco.run.config import Config
from dipaco.run.errors import DipacoError, TooNew
from dipaco.run.manifest import AddedText
from dipaco.run.schema import Count, Hash, Positive, Schema

ADDITIONS = "additions"
RECORD, TEXT, HASHES = "record.json", "text.jsonl.gz", "documents"


class AdditionRecord(Schema):
    version: Literal[1] = 1
    previous: Hash | None
    text: Hash  # of its file
    documents: Positive
    characters: Count
    held_out: tuple[str, ...]  # hashes of documents, those of the probe split last
    sketches: tuple[tuple[Count, ...], ...]
    probes: Count  # documents in the probe split

    @property
    def id(self) -> str:
        return hashlib.sha256(self.encode()).hexdigest()


@dataclass(frozen=True)
class StoredText:
    """A `Part` with the documents of one addition."""

    path: Path

    @classmethod
    def write(cls, path: Path, documents: Iterable[str]) -> "StoredText":
        with gzip.GzipFile(path, "wb", compresslevel=1, mtime=0) as file:  # the same text gives the same bytes
            for document in documents:
                stored = [document.turns, document.tools] if isinstance(document, Conversation) else document
                file.write(json.dumps(stored, ensure_ascii=False).encode() + b"\n")
        return cls(path)

    @property
    def name(self) -> str:
        return shown(self.path)

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    @property
    def modified_ns(self) -> int:
        return self.path.stat().st_mtime_ns

    def fingerprint(self, whole: bool = True) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def documents(self) -> Iterator[str]:
        with gzip.open(self.path) as file:
            yield from (each if isinstance(each, str) else Conversation(*each) for each in map(json.loads, file))

    def rows(self) -> Iterator[Row]:
        return self.documents()


@dataclass(frozen=True)
class Addition:
    """What one `amend --data` has added."""

    path: Path
    record: AdditionRecord

    @property
    def text(self) -> StoredText:
        return StoredText(self.path / TEXT)

    def check_text(self) -> None:
        if not self.text.path.is_file() or self.text.fingerprint() != self.record.text:
            raise _lost(self.text.path)


def read_additions(run: Path, added: AddedText | None) -> list[Addition]:
    """Return a run's additions from its folder, the first one first."""
    found: list[Addition] = []
    wanted = added.latest if added else None
    while wanted:
        file = run / ADDITIONS / wanted / RECORD
        if not file.is_file() or hashlib.sha256(content := file.read_bytes()).hexdigest() != wanted:
            raise _lost(file)
        try:
            found.append(Addition(file.parent, AdditionRecord.parse(content)))
        except TooNew as error:
            raise DipacoError(f"{file} is {error}.") from None
        wanted = found[-1].record.previous
    return found[::-1]


def with_added_text(splits: Splits, documents: int, additions: Sequence[Addition], config: Config) -> Splits:
    """Return the splits of `init`'s so many documents, with the added text in their sample and their probe split.

    Each addition has the share there that it has of all documents.
    """
    held_out = {each for addition in additions for each in addition.record.held_out}
    near_copies = NearCopies([*splits.sketches, *(each for addition in additions for each in addition.record.sketches)])
    everything = chain(splits.sample, *(addition.text.documents() for addition in additions))
    sample, _, _ = lowest_ranked((each for each in everything if content_hash(each) not in held_out), config, 0)
    groups = [(documents, splits.probe), *((each.record.documents, _probe_split(each)) for each in additions)]
    room = min(config.data.held_out_documents, sum(len(probe) for _, probe in groups))
    share = room / sum(count for count, _ in groups)
    probe = sorted((each for count, probe in groups for each in probe[: math.ceil(share * count)]), key=content_hash)
    return replace(splits, sample=[each for each in sample if each not in near_copies], probe=probe)


def _probe_split(addition: Addition) -> list[str]:
    record = addition.record
    hashes = set(record.held_out[len(record.held_out) - record.probes :])
    return sorted((each for each in addition.text.documents() if content_hash(each) in hashes), key=content_hash)


def _lost(file: Path) -> DipacoError:
    return DipacoError(
        f"Text was added to this run, and {file} is missing or damaged. Copy `{ADDITIONS}` from the folder in which "
        "`amend --data` was run, or work there."
    )
