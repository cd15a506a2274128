"""The cache of base models' files, which all of a user's runs and processes share.

ID             a file, or a link to one in the hub's cache or in a run's folder
ID.part        its download so far
ID.lock        held by the process that downloads it
ID.checked     its chunks' hashes, and the files on disk that had them
ID.MARK        an empty file that says where it may be served; see `LocalBase`
"""

import fcntl
import os
import shutil
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Literal

import platformdirs
from pydantic import Field

from dipaco.run.errors import DipacoError, Invalid, Missing
from dipaco.run.files import holding, replacing, write_atomically
from dipaco.run.schema import Schema
from dipaco.run.store import Blob, Store, blob_id, hash_chunks, read_chunks

CACHE_VARIABLE = "DIPACO_BASE_CACHE"
COPIES_REMEMBERED = 8
Stamp = tuple[int, int, int]


class _Checked(Schema):
    version: Literal[1] = 1
    stamps: tuple[Stamp, ...]  # the latest first
    chunk_hashes: str = Field(pattern=r"^([0-9a-f]{2})+$")


def stamp_of(file: Path) -> Stamp:
    """Return what changes when a file is written or replaced, but not when it is linked or renamed."""
    facts = file.stat()
    return facts.st_ino, facts.st_size, facts.st_mtime_ns


class BaseCache(Store):
    """A store that hashes a file only if it has changed since the last time, as a base may take minutes to read."""

    def __init__(self) -> None:
        chosen = os.environ.get(CACHE_VARIABLE, "").strip()
        folder = Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("dipaco") / "bases"
        super().__init__(folder, discard_damaged=True)
        self._wrong: set[tuple[str, Stamp]] = set()

    def holds(self, blob: Blob) -> bool:
        """Return whether a sound copy is here. A damaged one is discarded."""
        with suppress(Missing):
            return self.has(blob) and bool(self.chunk_hashes(blob))
        return False

    def chunk_hashes(self, blob: Blob) -> bytes:
        with self._reading(blob):
            hashes = self.check(self.path(blob), blob)
        if not hashes:
            raise self._damaged(blob)
        return hashes

    def check(self, file: Path, blob: Blob) -> bytes | None:
        """Return the chunks' hashes if a file, wherever it is, is this blob."""
        stamp = stamp_of(file)
        if (blob.id, stamp) in self._wrong:
            return None
        if (checked := self._checked(blob)) and stamp in checked.stamps:
            return bytes.fromhex(checked.chunk_hashes)
        if blob_id(hashes := hash_chunks(read_chunks(file))) != blob.id:
            self._wrong.add((blob.id, stamp))
            return None
        self.note_checked(blob, stamp, hashes)
        return hashes

    def note_checked(self, blob: Blob, stamp: Stamp, hashes: bytes) -> None:
        stamps = (stamp, *(checked.stamps if (checked := self._checked(blob)) else ()))[:COPIES_REMEMBERED]
        write_atomically(self._beside(blob, ".checked"), _Checked(stamps=stamps, chunk_hashes=hashes.hex()).encode())

    def distrust(self, blob: Blob) -> None:
        """Have every copy hashed again before its next use. A disk can damage a file and leave its stamp as it was."""
        self._beside(blob, ".checked").unlink(missing_ok=True)

    def is_copy(self, file: Path, blob: Blob) -> bool:
        return os.access(file, os.R_OK) and file.stat().st_size == blob.size and bool(self.check(file, blob))

    def adopt(self, file: Path, blob: Blob) -> bool:
        """Link to a file that nobody overwrites, if it is this blob. Across file systems the link is symbolic."""
        if not self.is_copy(file, blob):
            return False
        source = file.resolve()
        with replacing(self.path(blob)) as scratch:
            try:
                scratch.hardlink_to(source)
            except OSError:
                scratch.symlink_to(source)
        return True

    def mark(self, blob: Blob, mark: str) -> None:
        if not self.is_marked(blob, mark):
            self._beside(blob, f".{mark}").touch()

    def is_marked(self, blob: Blob, mark: str) -> bool:
        return self._beside(blob, f".{mark}").exists()

    def downloading(self, blob: Blob, patience_seconds: float) -> AbstractContextManager[bool]:
        """Take the right to write a blob's unfinished file, and yield whether it came in time."""
        self.folder.mkdir(parents=True, exist_ok=True)
        (lock := self._beside(blob, ".lock")).touch()
        return holding(lock, fcntl.LOCK_EX, patience_seconds)

    def require_room(self, blobs: list[Blob], spare_bytes: int = 0) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        needed = spare_bytes + sum(blob.size - self.bytes_here(blob) for blob in blobs)
        free = shutil.disk_usage(self.folder).free
        if needed > free:
            raise DipacoError(
                f"The base model needs {needed / 1e9:,.2f} GB more in {self.folder}, whose disk has "
                f"{free / 1e9:,.2f} GB free. Free some space, or set {CACHE_VARIABLE} to a folder on a larger disk."
            )

    def _damaged(self, blob: Blob) -> Missing:
        self.distrust(blob)
        return super()._damaged(blob)

    def _checked(self, blob: Blob) -> _Checked | None:
        with suppress(FileNotFoundError, Invalid):
            checked = _Checked.parse(self._beside(blob, ".checked").read_bytes())
            return checked if blob_id(bytes.fromhex(checked.chunk_hashes)) == blob.id else None
        return None

    def _beside(self, blob: Blob, suffix: str) -> Path:
        return self.folder / f"{blob.id}{suffix}"
