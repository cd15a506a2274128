"""A module's state: weights and outer momentum. The id of its bytes is the module's digest."""

import struct
from dataclasses import dataclass

import numpy as np

from dipaco.averaging.codec import Vector
from dipaco.run.errors import Invalid

_HEADER = struct.Struct("<4sHHQ")


@dataclass(frozen=True, eq=False)
class State:
    weights: Vector
    momentum: Vector | None = None  # a seed has none

    def encode(self) -> bytes:
        vectors = [self.weights] if self.momentum is None else [self.weights, self.momentum]
        parts = (vector.astype("<f4", copy=False).data for vector in vectors)
        return b"".join([_header(len(self.weights), len(vectors)), *parts])

    @classmethod
    def decode(cls, content: bytes, count: int) -> "State":
        for vectors in (1, 2):
            if content.startswith(_header(count, vectors)) and len(content) == state_size(count, vectors):
                return cls(*np.frombuffer(content, "<f4", offset=_HEADER.size).reshape(vectors, count))
        raise Invalid(f"not the state of a module of {count:,} parameters")


def state_size(count: int, vectors: int = 2) -> int:
    return _HEADER.size + 4 * vectors * count


def _header(count: int, vectors: int) -> bytes:
    return _HEADER.pack(b"DPCS", 1, vectors, count)
