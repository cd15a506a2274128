"""SparseLoCo's payload (arXiv 2508.15706): the largest values of each chunk, at 2 bits, with decaying error feedback.

Positions are Elias-Fano coded: the low bits of each as they are, and the high bits in unary. That is within a bit a
position of the entropy, and it gives every payload of a module one size, as the protocol requires.
"""

from dataclasses import dataclass

import numpy as np

from dipaco.averaging.anchor import Anchor
from dipaco.averaging.codec import FLOAT32, norm_of

CHUNK = 4096
LLOYD_STEPS = 8


@dataclass(frozen=True)
class SparseCodec:
    kept: int  # of each chunk
    two_bits: bool = True  # or else float32

    def encode(self, values):
        chunks = np.pad(values, (0, -len(values) % CHUNK)).reshape(-1, CHUNK)
        places = np.sort(np.argpartition(-np.abs(chunks), self.kept - 1, axis=1)[:, : self.kept], axis=1)
        chosen = np.take_along_axis(chunks, places, axis=1)
        unary = np.zeros((len(chunks), self._unary_bits), np.uint8)
        np.put_along_axis(unary, (places >> self._low_bits) + np.arange(self.kept), 1, axis=1)
        low = (places[..., None] >> np.arange(self._low_bits) & 1).reshape(len(chunks), -1)
        value_bits = _in_two_bits(chosen) if self.two_bits else _bits_of(chosen.astype("<f4"))
        return np.packbits(np.hstack([unary, low.astype(np.uint8), value_bits]), axis=1).tobytes()

    def decode(self, payload, count):
        chunks = np.zeros((-(-count // CHUNK), CHUNK), np.float32)
        bits = np.unpackbits(np.frombuffer(payload, np.uint8).reshape(len(chunks), -1), axis=1)
        unary, low, value_bits = np.split(bits, np.cumsum([self._unary_bits, self.kept * self._low_bits]), axis=1)
        high = np.nonzero(unary)[1].reshape(len(chunks), self.kept) - np.arange(self.kept)
        low = low.reshape(len(chunks), self.kept, self._low_bits) @ (1 << np.arange(self._low_bits))
        chosen = _from_two_bits(value_bits, self.kept) if self.two_bits else _numbers(value_bits, self.kept, "<f4")
        np.put_along_axis(chunks, high << self._low_bits | low, chosen, axis=1)
        return chunks.reshape(-1)[:count]

    @property
    def _low_bits(self):
        return (CHUNK // self.kept).bit_length() - 1

    @property
    def _unary_bits(self):
        return self.kept + (CHUNK >> self._low_bits)


def sparse_anchor(codec, decay, sizes):
    """An `Anchor` for a run with float32 payloads, which then carry what the sparse bytes decode to.

    `sizes` gets each payload's bytes and values.
    """

    class SparseAnchor(Anchor):
        def pseudo_gradient(self, weights, rounds=1):
            self.residual = self.residual * np.float32(decay)
            change = FLOAT32.decode(super().pseudo_gradient(weights)[0], len(weights))
            payload = codec.encode(change)
            sent = codec.decode(payload, len(change))
            sizes.append((len(payload), len(change)))
            self.residual = change - sent
            return FLOAT32.encode(sent), norm_of(sent)

    return SparseAnchor


def _in_two_bits(chosen):
    """Two bfloat16 magnitudes for the chunk, fitted by Lloyd's method, then a sign and a choice for each value."""
    sizes = np.abs(chosen)
    large = sizes > sizes.mean(axis=1, keepdims=True)
    for _ in range(LLOYD_STEPS):
        levels = np.stack([(sizes * side).sum(1) / np.maximum(side.sum(1), 1) for side in (~large, large)], axis=1)
        large = np.abs(sizes - levels[:, 1:]) < np.abs(sizes - levels[:, :1])
    halves = ((levels.astype(np.float32).view(np.uint32) + 0x8000) >> 16).astype("<u2")
    return np.hstack([_bits_of(halves), chosen < 0, large])


def _from_two_bits(bits, kept):
    levels = (_numbers(bits, 2, "<u2").astype(np.uint32) << 16).view(np.float32)
    negative, large = bits[:, 32 : 32 + kept], bits[:, 32 + kept : 32 + 2 * kept]
    sizes = np.take_along_axis(levels, large.astype(np.intp), axis=1)
    return np.where(negative, -sizes, sizes)


def _bits_of(numbers):
    return np.unpackbits(numbers.view(np.uint8), axis=1)


def _numbers(bits, count, dtype):
    return np.packbits(bits[:, : 8 * np.dtype(dtype).itemsize * count], axis=1).view(dtype)
