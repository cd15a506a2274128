"""Token files: documents joined end to end and cut into sequences of one length.

A row holds one token more than that length, the last target, which is also the next row's first token.
"""

import struct

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from dipaco.data.tokenizer import END_OF_DOCUMENT, Tokens
from dipaco.run.config import Config
from dipaco.run.errors import Invalid
from dipaco.run.manifest import ShardFile
from dipaco.run.store import Store

Rows = NDArray[np.unsignedinteger]
_HEADER = struct.Struct("<4sHHII")


class ShardWriter:
    def __init__(self, store: Store, config: Config) -> None:
        self._store = store
        self._length = config.model.context
        self._file_rows = max(1, config.data.file_tokens // self._length)
        self._dtype = _token_type(config)
        self._pending = bytearray()
        self.files: list[ShardFile] = []
        self.documents = 0

    @property
    def tokens(self) -> int:
        return sum(file.sequences * file.length for file in self.files)

    def add(self, document: Tokens) -> None:
        self.documents += 1
        self._pending += np.append(document, END_OF_DOCUMENT).astype(self._dtype).tobytes()
        while self._whole_rows() >= self._file_rows:
            self._write(self._file_rows)

    def finish(self) -> None:
        """Less than one sequence is left over."""
        if self._whole_rows() > 0:
            self._write(self._whole_rows())

    def _whole_rows(self) -> int:
        return (len(self._pending) // self._dtype.itemsize - 1) // self._length

    def _write(self, count: int) -> None:
        length, width = self._length, self._dtype.itemsize
        tokens = np.frombuffer(self._pending[: (count * length + 1) * width], self._dtype)
        rows = sliding_window_view(tokens, length + 1)[::length]
        blob = self._store.put(_HEADER.pack(b"DPCT", 1, width, length, count) + rows.tobytes())
        self.files.append(ShardFile(blob=blob, length=length, sequences=count))
        del self._pending[: count * length * width]


def read_rows(store: Store, file: ShardFile, config: Config) -> Rows:
    content, dtype = store.get(file.blob), _token_type(config)
    if (
        file.length == config.model.context
        and len(content) == _HEADER.size + file.sequences * (file.length + 1) * dtype.itemsize
        and content.startswith(_HEADER.pack(b"DPCT", 1, dtype.itemsize, file.length, file.sequences))
    ):
        rows: Rows = np.frombuffer(content, dtype, offset=_HEADER.size).reshape(file.sequences, -1)
        if rows.max() < config.model.vocabulary:
            return rows
    raise Invalid(f"{store.path(file.blob)} is not the token file that the run's index describes")


def _token_type(config: Config) -> np.dtype[np.unsignedinteger]:
    return np.dtype("<u2" if config.model.vocabulary <= 1 << 16 else "<u4")
