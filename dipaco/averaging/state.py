"""A module's state: its weights, and the outer optimiser's buffers. `Rules.digest_of` names its bytes."""

import struct
from collections.abc import Callable, Sequence

import numpy as np
import xxhash

from dipaco.averaging.codec import Vector
from dipaco.run.errors import Invalid
from dipaco.run.schema import hash_of
from dipaco.run.store import Blob

_HEADER = struct.Struct("<4sHHQ")
MAX_BUFFERS = 3


class State:
    def __init__(self, weights: Vector, *buffers: Vector) -> None:
        self.weights = weights
        self.buffers = buffers  # each as long as the weights; a seed has none

    def parts(self) -> list[memoryview]:
        """Return its bytes, without a copy."""
        header = _header(len(self.weights), len(self.buffers))
        return [memoryview(header), *map(_bytes_of, (self.weights, *self.buffers))]

    def encode(self) -> bytes:
        return b"".join(self.parts())

    def digest(self) -> Blob:
        return Blob.of_parts(self.parts())

    def checksum(self) -> Blob:
        """Return a name for these bytes that is many times cheaper than their hash, but that a forger could match."""
        parts = self.parts()
        return Blob(id=hash_of("state", *map(xxhash.xxh3_128_hexdigest, parts)), size=sum(map(len, parts)))

    @classmethod
    def decode(cls, content: bytes, count: int) -> "State":
        if not content.startswith(_header(count, _buffers_in(len(content), count))):
            raise _not_a_state(count)
        return cls(*np.frombuffer(content, "<f4", offset=_HEADER.size).reshape(-1, count))

    @classmethod
    def read(cls, blob: Blob, count: int, fill: Callable[[Blob, Sequence[memoryview]], None]) -> "State":
        """Read into separate writable arrays, so that whoever keeps the weights doesn't keep the buffers too."""
        buffers = _buffers_in(blob.size, count)
        header, arrays = bytearray(_HEADER.size), [np.empty(count, "<f4") for _ in range(1 + buffers)]
        fill(blob, [memoryview(header), *map(_bytes_of, arrays)])
        if header != _header(count, buffers):
            raise _not_a_state(count)
        return cls(*arrays)


def state_size(count: int, buffers: int) -> int:
    return _HEADER.size + 4 * (1 + buffers) * count


def _buffers_in(size: int, count: int) -> int:
    for buffers in range(MAX_BUFFERS + 1):
        if size == state_size(count, buffers):
            return buffers
    raise _not_a_state(count)


def _header(count: int, buffers: int) -> bytes:
    return _HEADER.pack(b"DPCS", 1, 1 + buffers, count)


def _bytes_of(vector: Vector) -> memoryview:
    return np.ascontiguousarray(vector, "<f4").view(np.uint8).data


def _not_a_state(count: int) -> Invalid:
    return Invalid(f"not the state of a module of {count:,} parameters")
