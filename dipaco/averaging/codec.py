"""Payloads: a pseudo-gradient or a merged update as bytes, and the codecs that make them.

To add a codec, subclass `Codec`, put it in `CODECS`, and add its name to `Encoding` in `run/config.py`. The setting
`outer.payload` then selects it, and `Rules.codec` gives it to everything else.

A trainer's `Anchor` carries the rounding error of a pseudo-gradient into the next one. A merged update and a partial
merge are encoded again with the same codec and have no such error feedback, so a coarse codec loses more there.

All work is done in pieces, so temporary arrays stay in the processor's cache. No result depends on a piece's size.
"""

import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from dipaco.run.config import Encoding
from dipaco.run.errors import Invalid

Vector = NDArray[np.float32]
Bytes = NDArray[np.uint8]

BLOCK = 64
MAX_MAGNITUDE = 1e6  # far above any real change, and low enough that no merge overflows
PIECE = 2048 * BLOCK
_NORM_BITS = 15
_HEADER = struct.Struct("<4sHHQ")


class Codec(ABC):
    """Turns values into a payload's *body*, which follows the header, one of `pieces(count)` at a time.

    - `write` and `read` give the same bits on every machine, since holders compare the hashes of merged updates.
    - A piece starts at a multiple of `PIECE`, which a codec's block size must divide. The last may have any length.
    - `write` leaves `values` as they are. Decoded, they must be closer to those than zero is, or error feedback grows
      without bound, and no more than twice as large, or they may pass `MAX_MAGNITUDE`.
    - `read` gets bodies from strangers. It may return any numbers, but raises nothing except `Invalid`.
    """

    name: Encoding
    tag: int  # names it in the header, so no two codecs share one
    rounding_slack: float
    """How many times longer encoding can make a vector, at most, with a margin for `norm_of` rounding up.

    It is a rule of the protocol: a holder convicts the proposer of an update that is longer than its inputs allow.
    """

    @abstractmethod
    def body_size(self, count: int) -> int:
        """Return the bytes for so many values. Peers check it before they download, so it depends on nothing else."""

    @abstractmethod
    def write(self, body: Bytes, piece: slice, values: Vector) -> None:
        """Encode one piece's values into a body that began as zeros."""

    @abstractmethod
    def read(self, body: Bytes, piece: slice) -> Vector:
        """Decode one piece into a new array."""

    def largest(self, body: Bytes, count: int) -> float | None:
        """Return the largest magnitude among the decoded values, if that is known without decoding them all."""
        return None

    def size(self, count: int) -> int:
        return _HEADER.size + self.body_size(count)

    def encode(self, values: Vector) -> bytes:
        payload = Payload.blank(len(values), self)
        for piece in pieces(len(values)):
            payload.write(piece, values[piece])
        return bytes(payload)

    def decode(self, content: bytes, count: int) -> Vector:
        payload, values = Payload(content, count, self), np.empty(count, np.float32)
        for piece in pieces(count):
            values[piece] = payload.read(piece)
        return values


class Float32(Codec):
    name, tag = "float32", 32
    rounding_slack = 2.1  # it is exact, but which commits are valid has always rested on this figure

    def body_size(self, count: int) -> int:
        return 4 * count

    def write(self, body: Bytes, piece: slice, values: Vector) -> None:
        body.view("<f4")[piece] = values

    def read(self, body: Bytes, piece: slice) -> Vector:
        return body.view("<f4")[piece].astype(np.float32)


class FourBit(Codec):
    """Blocks of 64 values, each with a bfloat16 scale and a code from -8 to 7 for each value: 0.53 bytes a value.

    The scale is signed, so the block's largest value gets the code -8. The body has all scales, then all codes.
    """

    name, tag = "4bit", 4
    rounding_slack = 2.1  # rounding at most doubles a value
    _BLOCK_BYTES = 2 + BLOCK // 2

    def body_size(self, count: int) -> int:
        return _blocks(count) * self._BLOCK_BYTES

    def write(self, body: Bytes, piece: slice, values: Vector) -> None:
        scales, codes = self._split(body)
        scales[_blocks_of(piece)], codes[_blocks_of(piece)] = _quantise(values)

    def read(self, body: Bytes, piece: slice) -> Vector:
        scales, codes = self._split(body)
        return _dequantise(scales[_blocks_of(piece)], codes[_blocks_of(piece)])[: piece.stop - piece.start]

    def largest(self, body: Bytes, count: int) -> float | None:
        """Decode only the block with the largest scale.

        No value is over 8 times that scale, and in a payload that we encoded, that block has such a value.
        """
        scales, _ = self._split(body)
        block = int((scales & 0x7FFF).argmax())
        largest = _largest(self.read(body, slice(block * BLOCK, min((block + 1) * BLOCK, count))))
        return largest if largest == 8 * abs(float(_scales(scales[block : block + 1])[0])) else None

    def _split(self, body: Bytes) -> tuple[NDArray[np.uint16], Bytes]:
        blocks = len(body) // self._BLOCK_BYTES
        return body[: 2 * blocks].view("<u2"), body[2 * blocks :].reshape(blocks, -1)


FLOAT32, FOUR_BIT = Float32(), FourBit()
CODECS: dict[Encoding, Codec] = {codec.name: codec for codec in (FLOAT32, FOUR_BIT)}


class Payload:
    """A payload's bytes, with their size and header checked."""

    def __init__(self, content: bytes | bytearray, count: int, codec: Codec) -> None:
        if len(content) != codec.size(count) or not content.startswith(_header(count, codec)):
            raise Invalid(f"the payload is not {count:,} values in {codec.name}")
        self._content = content
        self._count = count
        self._codec = codec
        self._body = np.frombuffer(content, np.uint8, offset=_HEADER.size)

    @classmethod
    def blank(cls, count: int, codec: Codec) -> "Payload":
        content = bytearray(codec.size(count))
        content[: _HEADER.size] = _header(count, codec)
        return cls(content, count, codec)

    def __bytes__(self) -> bytes:
        return bytes(self._content)

    def write(self, piece: slice, values: Vector) -> None:
        self._codec.write(self._body, piece, values)

    def read(self, piece: slice) -> Vector:
        """Return a new array of finite values, or raise `Invalid`."""
        if not within_bounds(values := self._codec.read(self._body, piece)):
            raise Invalid("the payload has values that are not finite, or huge")
        return values

    def norm(self) -> float:
        largest = self._codec.largest(self._body, self._count)
        if largest is None or not largest <= MAX_MAGNITUDE:
            largest = max(_largest(self.read(piece)) for piece in pieces(self._count))
        return _norm(map(self.read, pieces(self._count)), largest)


def pieces(count: int) -> list[slice]:
    """Return the slices in which so many values are processed."""
    return [slice(start, min(start + PIECE, count)) for start in range(0, count, PIECE)]


def norm_of(values: Vector) -> float:
    return _norm((values[piece] for piece in pieces(len(values))), _largest(values))


def within_bounds(values: Vector, bound: float = MAX_MAGNITUDE) -> bool:
    return bool(-bound <= values.min() and values.max() <= bound)  # false for NaN


def _largest(values: Vector) -> float:
    return float(max(values.max(), -values.min()))


def _norm(parts: Iterable[Vector], largest: float) -> float:
    """Return the Euclidean norm, to the same bits on every machine.

    Values are rounded up to whole numbers of a small unit, so their squares add up exactly, in whatever order.
    """
    exponent, total = math.frexp(largest)[1] - _NORM_BITS, 0
    # Scaling up by a power of two that float32 has is exact in it. Scaling down could underflow.
    exact = np.float32 if -127 <= exponent <= 0 else np.float64
    for part in parts:
        scaled = np.abs(part, dtype=exact)
        scaled *= math.ldexp(1, -exponent)
        units = np.ceil(scaled, out=scaled).astype(np.float64, copy=False)
        total += int(np.einsum("i,i", units, units))
    return math.ldexp(math.sqrt(total), exponent)


def _header(count: int, codec: Codec) -> bytes:
    return _HEADER.pack(b"DPCU", 1, codec.tag, count)


def _blocks(count: int) -> int:
    return -(-count // BLOCK)


def _blocks_of(piece: slice) -> slice:
    return slice(piece.start // BLOCK, _blocks(piece.stop))


def _quantise(values: Vector) -> tuple[NDArray[np.uint16], NDArray[np.uint8]]:
    if short := -len(values) % BLOCK:
        values = np.concatenate([values, np.zeros(short, np.float32)])
    blocks = values.reshape(-1, BLOCK)
    ratios = np.abs(blocks)
    largest = values[ratios.argmax(axis=1) + np.arange(0, len(values), BLOCK)]
    largest[np.abs(largest) < 1e-30] = 0  # processors differ in how they treat subnormal numbers
    scale_bits = ((largest / np.float32(-8)).view(np.uint32) >> 16).astype(np.uint16)
    scales = _scales(scale_bits)
    scales[scales == 0] = np.inf  # which makes all of the block's ratios 0
    np.divide(blocks, scales[:, None], out=ratios)
    codes = np.rint(ratios, out=ratios).astype(np.int8)  # from -8 to 8, as a scale is truncated by under 1%
    codes += 8
    codes -= codes == 16
    pairs = codes.view("<u2")
    return scale_bits, (pairs | pairs >> 4).astype(np.uint8)


def _dequantise(scale_bits: NDArray[np.uint16], packed: NDArray[np.uint8]) -> Vector:
    pairs = packed.astype("<u2")  # each code moves into a byte of its own, without strided access
    pairs |= pairs << 4
    pairs &= 0x0F0F
    codes = pairs.view(np.int8)
    codes -= 8
    values = codes.astype(np.float32)
    with np.errstate(all="ignore"):  # the caller refuses what a hostile scale gives
        values *= _scales(scale_bits)[:, None]
    return values.reshape(-1)


def _scales(bits: NDArray[np.uint16]) -> Vector:
    return (bits.astype(np.uint32) << 16).view(np.float32)
