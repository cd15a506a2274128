"""Content-addressed files. A blob's id is the hash of its chunks' hashes, so each chunk can be checked on arrival."""

import hashlib
import os
import shutil
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path

from pydantic import Field

from dipaco.run.errors import Missing
from dipaco.run.files import UNFINISHED, replacing, write_atomically
from dipaco.run.schema import Hash, Schema

CHUNK_BYTES = 1 << 20
HASH_BYTES = 32
MAX_BLOB_BYTES = 1 << 36


class Blob(Schema):
    """A reference to a stored file: its content hash and its size."""

    id: Hash
    size: int = Field(ge=1, le=MAX_BLOB_BYTES)

    def __eq__(self, other: object) -> bool:
        """Nodes compare blobs all the time, and pydantic's own way takes ten times as long."""
        return isinstance(other, Blob) and self.id == other.id and self.size == other.size

    def __hash__(self) -> int:
        return hash(self.id)

    @classmethod
    def of(cls, content: bytes | memoryview) -> "Blob":
        return cls.of_parts([memoryview(content)])

    @classmethod
    def of_parts(cls, parts: Sequence[memoryview]) -> "Blob":
        """Hash these buffers as one blob, without joining them."""
        return cls(id=blob_id(hash_chunks(_chunks_of(parts))), size=sum(map(len, parts)))

    @property
    def chunk_count(self) -> int:
        return -(-self.size // CHUNK_BYTES)


def hash_chunks(chunks: Iterable[bytes | memoryview]) -> bytes:
    return b"".join(hashlib.sha256(chunk).digest() for chunk in chunks)


def _chunks_of(parts: Iterable[memoryview]) -> Iterator[bytes | memoryview]:
    """Cut consecutive buffers into chunks. Only a chunk that lies across two of them is copied."""
    rest: bytes | memoryview = b""
    for part in parts:
        start = -len(rest) % CHUNK_BYTES
        if rest:
            rest = b"".join([rest, part[:start]])
        for offset in range(start, len(part), CHUNK_BYTES):
            if rest:
                yield rest
            rest = part[offset : offset + CHUNK_BYTES]
    if rest:
        yield rest


def hash_at(chunk_hashes: bytes, chunk: int) -> bytes:
    return chunk_hashes[chunk * HASH_BYTES : (chunk + 1) * HASH_BYTES]


def blob_id(chunk_hashes: bytes) -> str:
    return hashlib.sha256(b"dipaco/1 blob\n" + chunk_hashes).hexdigest()


def read_chunks(path: Path, first: int = 0) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(first * CHUNK_BYTES)
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


def resume_at(unfinished: Path, blob: Blob) -> int:
    """Return where to go on with a download: at the chunk with its first gap, and at the latest at its last chunk."""
    if not unfinished.exists() or not unfinished.stat().st_size:
        return 0
    with unfinished.open("rb") as file:
        gap = os.lseek(file.fileno(), 0, os.SEEK_HOLE)
    return min(gap, blob.size - 1) // CHUNK_BYTES * CHUNK_BYTES


class Store:
    """A folder of blobs, each named by its id. Whatever is read is checked."""

    def __init__(self, folder: Path, discard_damaged: bool = False) -> None:
        self.folder = folder
        self._discard_damaged = discard_damaged  # a node does, and fetches the blob again
        self.discarded: deque[str] = deque(maxlen=16)  # for whoever reports it
        self._known_hashes = lru_cache(maxsize=32)(self.chunk_hashes)

    def path(self, blob: Blob) -> Path:
        return self.folder / blob.id

    def has(self, blob: Blob) -> bool:
        return self.size_of(blob) == blob.size

    def size_of(self, blob: Blob) -> int | None:
        """Return the size of the file with this blob's id, or None if there is none."""
        try:
            return self.path(blob).stat().st_size
        except OSError as error:
            if self._is_absence(error, blob):
                return None
            raise

    def names(self) -> set[str]:
        """Return the names of all files here, unfinished ones too."""
        return {path.name for path in self.folder.iterdir()} if self.folder.is_dir() else set()

    def put(self, content: bytes | memoryview) -> Blob:
        blob = Blob.of(content)
        write_atomically(self.path(blob), content)
        return blob

    def put_file(self, file: Path) -> Blob:
        """Hard-link or copy a file here, without holding it in memory."""
        blob = Blob(id=blob_id(hash_chunks(read_chunks(file))), size=file.stat().st_size)
        self._link_or_copy(file, blob)
        return blob

    def put_parts(self, parts: Sequence[memoryview]) -> Blob:
        blob = Blob.of_parts(parts)
        with replacing(self.path(blob)) as scratch:
            scratch.touch()
            with scratch.open("r+b") as file:
                file.writelines(parts)
        return blob

    def read_into(self, blob: Blob, parts: Sequence[memoryview]) -> None:
        """Read and check a blob like `get`, but into buffers that together have its size."""
        with self._reading(blob), self.path(blob).open("rb") as file:
            fits = sum(map(file.readinto, parts)) == blob.size and not file.read(1)
        if not fits:
            self.chunk_hashes(blob)  # if the file is sound, it was only misnamed
            raise self._absent(blob)
        if Blob.of_parts(parts) != blob:
            raise self._damaged(blob)

    def get(self, blob: Blob) -> bytes:
        """Read a blob and check its hash. Raise `Missing` if it is absent or damaged."""
        with self._reading(blob):
            content = self.path(blob).read_bytes()
        if not content or Blob.of(content).id != blob.id:
            raise self._damaged(blob)
        if len(content) != blob.size:  # the file is sound, so a peer that misnames it can't make us discard it
            raise self._absent(blob)
        return content

    def chunk_hashes(self, blob: Blob) -> bytes:
        """Check a blob without holding it in memory, and return its chunks' hashes."""
        with self._reading(blob):
            hashes = hash_chunks(read_chunks(self.path(blob)))
        if blob_id(hashes) != blob.id:
            raise self._damaged(blob)
        return hashes

    def unfinished(self, blob: Blob) -> Path:
        return self.folder / (blob.id + UNFINISHED)

    def bytes_here(self, blob: Blob) -> int:
        """Return how much of a blob has come. Peers' chunks come out of order, so it counts the file's blocks."""
        with suppress(FileNotFoundError):
            return blob.size if self.has(blob) else min(blob.size, 512 * self.unfinished(blob).stat().st_blocks)
        return 0

    def span(self, blob: Blob, first: int, count: int) -> list[bytes]:
        """Return the hashes of all of a blob's chunks, followed by up to `count` checked chunks from `first` on."""
        hashes = self._known_hashes(blob)
        first = min(first, len(hashes) // HASH_BYTES)
        with self._reading(blob):
            chunks = list(islice(read_chunks(self.path(blob), first), count))
        if hash_chunks(chunks) != hashes[first * HASH_BYTES : (first + count) * HASH_BYTES]:
            raise self._damaged(blob)
        return [hashes, *chunks]

    def copy_from(self, other: "Store", blob: Blob) -> None:
        """Check another store's blob, and hard-link or copy it here."""
        other.chunk_hashes(blob)
        self._link_or_copy(other.path(blob), blob)

    def _link_or_copy(self, file: Path, blob: Blob) -> None:
        with replacing(self.path(blob)) as scratch:
            try:
                scratch.hardlink_to(file.resolve())
            except OSError:
                shutil.copyfile(file, scratch)

    def link_to(self, other: "Store", blob: Blob) -> None:
        """Link to another store's blob without reading it.

        Across file systems the link is symbolic, so it may break.
        """
        source, link = other.path(blob).resolve(), self.path(blob)
        self.folder.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        try:
            link.hardlink_to(source)
        except OSError:
            link.symlink_to(source)

    def discard_cut_short(self, blobs: Iterable[Blob]) -> None:
        """Discard broken links and files of the wrong size, without reading any. The sizes must be the organiser's."""
        names = self.names()
        for blob in (each for each in blobs if each.id in names):
            size = self.size_of(blob)
            if size is None and self._discard_damaged and self.path(blob).is_symlink():
                self.remove([blob.id])
            elif size not in (None, blob.size):
                self._damaged(blob)

    def unused(self, keep: Iterable[Blob]) -> set[str]:
        """Return the names that are neither one of these blobs nor a download of one."""
        return self.names() - {name for blob in keep for name in (blob.id, blob.id + UNFINISHED)}

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            (self.folder / name).unlink(missing_ok=True)

    @contextmanager
    def _reading(self, blob: Blob) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if self._is_absence(error, blob):
                raise self._absent(blob) from None
            raise

    def _is_absence(self, error: OSError, blob: Blob) -> bool:
        """Return whether an error means that the blob is absent. A link to a disk that has gone fails in many ways."""
        return isinstance(error, FileNotFoundError) or self.path(blob).is_symlink()

    def _absent(self, blob: Blob) -> Missing:
        return Missing(f"{self.path(blob)} is missing")

    def _damaged(self, blob: Blob) -> Missing:
        if self._discard_damaged:
            self.remove([blob.id])
            self.discarded.append(blob.id)
        return Missing(f"{self.path(blob)} is damaged")
