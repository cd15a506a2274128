"""Token files: documents joined end to end and cut into sequences of one length.

A row holds one token more than that length, the last target, which is also the next row's first token.
"""

import struct
from contextlib import suppress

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
        self._config = config
        self._length = config.model.context
        self._file_rows = config.file_sequences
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
        blob = self._store.put(encode_rows(rows, self._config))
        self.files.append(ShardFile(blob=blob, length=length, sequences=count))
        del self._pending[: count * length * width]


def encode_rows(rows: NDArray[np.integer], config: Config) -> bytes:
    return _header(config, len(rows)) + rows.astype(_token_type(config)).tobytes()


def decode_rows(content: bytes, config: Config) -> Rows:
    width = config.model.context + 1
    count, rest = divmod(len(content) - _HEADER.size, width * config.model.token_bytes)
    if count >= 0 and not rest and content.startswith(_header(config, count)):
        rows: Rows = np.frombuffer(content, _token_type(config), offset=_HEADER.size).reshape(count, width)
        if rows.max(initial=0) < config.model.vocabulary:
            return rows
    raise Invalid("not a token file of this run")


def read_rows(store: Store, file: ShardFile, config: Config) -> Rows:
    with suppress(Invalid):
        rows = decode_rows(store.get(file.blob), config)
        if (len(rows), config.model.context) == (file.sequences, file.length):
            return rows
    raise Invalid(f"{store.path(file.blob)} is not the token file that the run's index describes")


def _header(config: Config, count: int) -> bytes:
    return _HEADER.pack(b"DPCT", 1, config.model.token_bytes, config.model.context, count)


def _token_type(config: Config) -> np.dtype[np.unsignedinteger]:
    return np.dtype(f"<u{config.model.token_bytes}")
