"""Files with eight bytes of each document's hash, by which `amend --data` knows the documents that a run has."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

HASH = np.dtype(">u8")


def append_hashes(file: Path, hashes: Iterable[str]) -> None:
    """Add some of `content_hash`'s hashes to a file. A job that resumes may repeat some."""
    with file.open("ab") as stream:
        stream.truncate(stream.tell() - stream.tell() % HASH.itemsize)  # what a kill left of one
        stream.write(b"".join(bytes.fromhex(each)[: HASH.itemsize] for each in hashes))


class KnownDocuments:
    """The hashes in some files, and others that come later."""

    def __init__(self, files: Sequence[Path]) -> None:
        parts = [np.fromfile(file, HASH, file.stat().st_size // HASH.itemsize) for file in files]
        self._sorted = np.concatenate([np.zeros(0, HASH), *parts], dtype=np.uint64)
        self._sorted.sort()
        self._later: set[int] = set()

    def add(self, content_hash: str) -> bool:
        """Note a hash, and return whether it is new."""
        number = int(content_hash[: 2 * HASH.itemsize], 16)
        at = int(self._sorted.searchsorted(np.uint64(number)))
        if number in self._later or number in self._sorted[at : at + 1].tolist():
            return False
        self._later.add(number)
        return True
