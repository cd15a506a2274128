"""Payloads: a pseudo-gradient or a merged update as bytes, and the codecs that make them.

To add a codec, subclass `Codec`, put it in `CODECS`, and add its name to `Encoding` in `run/config.py`. The setting
`outer.payload` then selects it, and `Rules.codec` gives it to everything else.

A trainer's `Anchor` carries the rounding error of a pseudo-gradient into the next one. A merged update and a partial
merge have no such error feedback, so a coarse codec names a finer one for them.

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
Content = bytes | memoryview

BLOCK = 64
MAX_MAGNITUDE = 1e6  # far above any real change, and low enough that no merge overflows
PIECE = 2048 * BLOCK
_NORM_BITS = 15
_HEADER = struct.Struct("<4sHHQ")


class Codec(ABC):
    """Turns values into a payload's *body*, which follows the header, one of `pieces(count)` at a time.

    - `read` gives the same bits on every machine, since holders compare the hashes of merged updates. So does the
      `write` of a codec that is used for merges.
    - A piece starts at a multiple of `PIECE`, which a codec's block size must divide. The last may have any length.
    - `write` leaves `values` as they are. Decoded, they must be closer to those than zero is, or error feedback grows
      without bound, and no more than four times as large, or they may pass `MAX_MAGNITUDE`.
    - `read` gets bodies from strangers. It returns values within `MAX_MAGNITUDE`, or raises `Invalid`.
    """

    name: Encoding
    tag: int  # its bits for a value, which name it in the header
    rounding_slack: float
    """How many times longer encoding can make a vector, at most, with a margin for `norm_of` rounding up.

    It is a rule of the protocol: a holder convicts the proposer of an update that is longer than its inputs allow.
    """

    @property
    def for_merges(self) -> "Codec":
        """The codec of merged updates and partial merges, where contributions have this one."""
        return self

    @abstractmethod
    def body_size(self, count: int) -> int:
        """Return the bytes for so many values. Peers check it before they download, so it depends on nothing else."""

    @abstractmethod
    def write(self, body: Bytes, piece: slice, values: Vector) -> None:
        """Encode one piece's values into a body that began as zeros."""

    @abstractmethod
    def read(self, body: Bytes, piece: slice) -> Vector:
        """Decode one piece into a new array."""

    def norm(self, body: Bytes, count: int) -> float:
        """Return `norm_of` the decoded values."""
        return _norm((self.read(body, piece) for piece in pieces(count)), self._largest(body, count))

    def _largest(self, body: Bytes, count: int) -> float:
        return max(_largest(self.read(body, piece)) for piece in pieces(count))

    def size(self, count: int) -> int:
        return _HEADER.size + self.body_size(count)

    def encode(self, values: Vector) -> bytes:
        payload = Payload.blank(len(values), self)
        for piece in pieces(len(values)):
            payload.write(piece, values[piece])
        return bytes(payload)

    def decode(self, content: Content, count: int) -> Vector:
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
        return _bounded(body.view("<f4")[piece].astype(np.float32))


class BlockCodec(Codec):
    """Blocks of values, each with a bfloat16 scale and a code for each value. The body has all scales, then all codes.

    A value is its code's level times its block's scale. A byte has its first code in its lowest bits.
    """

    block: int
    _top_level: int

    @abstractmethod
    def _quantise(self, blocks: Vector) -> tuple[NDArray[np.uint16], Bytes]:
        """Return the bits of each row's scale, and its packed codes."""

    @abstractmethod
    def _levels(self, packed: Bytes) -> Vector:
        """Return the codes' levels, in a new flat array."""

    @abstractmethod
    def _filled(self, rest: Vector) -> Vector:
        """Return a whole block that begins with a vector's last values."""

    def body_size(self, count: int) -> int:
        return -(-count // self.block) * self._block_bytes

    def write(self, body: Bytes, piece: slice, values: Vector) -> None:
        if rest := len(values) % self.block:
            values = np.concatenate([values[:-rest], self._filled(values[-rest:])])
        scale_bits, packed = self._blocks_of(body, piece)
        scale_bits[:], packed[:] = self._quantise(values.reshape(-1, self.block))

    def read(self, body: Bytes, piece: slice) -> Vector:
        scale_bits, packed = self._blocks_of(body, piece)
        scales, values = _from_bfloat16(scale_bits), self._levels(packed)
        with np.errstate(all="ignore"):  # a scale may be hostile
            values *= scales.repeat(self.block)  # which is faster than broadcasting over such short rows
        values = values[: piece.stop - piece.start]
        return values if within_bounds(scales, MAX_MAGNITUDE // self._top_level) else _bounded(values)

    @property
    def _block_bytes(self) -> int:
        return 2 + self.block * self.tag // 8

    def _blocks_of(self, body: Bytes, piece: slice) -> tuple[NDArray[np.uint16], Bytes]:
        count, wanted = len(body) // self._block_bytes, slice(piece.start // self.block, -(-piece.stop // self.block))
        return body[: 2 * count].view("<u2")[wanted], body[2 * count :].reshape(count, -1)[wanted]


class FourBit(BlockCodec):
    """Levels from -8 to 7 in blocks of 64: 0.53 bytes a value. The scale is signed, so the largest value gets -8."""

    name, tag, block, _top_level = "4bit", 4, BLOCK, 8
    rounding_slack = 2.1  # rounding at most doubles a value

    def _quantise(self, blocks: Vector) -> tuple[NDArray[np.uint16], Bytes]:
        values = blocks.reshape(-1)
        largest = values[np.abs(blocks).argmax(axis=1) + np.arange(0, len(values), self.block)]
        largest[np.abs(largest) < 1e-30] = 0  # processors differ in how they treat subnormal numbers
        scale_bits = _to_bfloat16(largest / np.float32(-8))
        scales = _from_bfloat16(scale_bits)
        scales[scales == 0] = np.inf  # which makes all of the block's ratios 0
        ratios = scales.repeat(self.block)
        np.divide(values, ratios, out=ratios)
        codes = np.rint(ratios, out=ratios).astype(np.int8)  # from -8 to 8, as a scale is truncated by under 1%
        codes += 8
        codes -= (codes == 16).view(np.int8)
        pairs = codes.view("<u2")
        pairs |= pairs >> 4
        return scale_bits, pairs.astype(np.uint8).reshape(len(blocks), -1)

    def _levels(self, packed: Bytes) -> Vector:
        pairs = packed.astype("<u2").reshape(-1)  # each code moves into a byte of its own, without strided access
        pairs |= pairs << 4
        pairs &= 0x0F0F
        codes = pairs.view(np.int8)
        codes -= 8
        return codes.astype(np.float32)

    def _filled(self, rest: Vector) -> Vector:
        return np.concatenate([rest, np.zeros(self.block - len(rest), np.float32)])

    def _largest(self, body: Bytes, count: int) -> float:
        """Decode only the block with the largest scale.

        No value is over 8 times that scale, and in a payload that we encoded, that block has such a value.
        """
        scale_bits, _ = self._blocks_of(body, slice(0, count))
        block = int((scale_bits & 0x7FFF).argmax())
        largest = _largest(self.read(body, slice(block * self.block, min((block + 1) * self.block, count))))
        scale = abs(float(_from_bfloat16(scale_bits[block : block + 1])[0]))
        return largest if largest == 8 * scale else super()._largest(body, count)


class TwoBit(BlockCodec):
    """The levels 1, 3, -1 and -3 in blocks of 128: 0.27 bytes a value. They are nearly the best for a normal spread.

    The scale makes a block as long in its own direction as it was. So what rounding holds back is noise and no share of
    the work, and a trainer that leaves without sending it has still given all that it did.
    """

    name, tag, block, _top_level = "2bit", 2, 2 * BLOCK, 3
    rounding_slack = 1.3
    _MOST_GAIN = 1.25  # over the least-squares scale, which a block with a few huge values would far exceed
    _LEVELS_OF_BYTE: Vector = np.array([1, 3, -1, -3], np.float32)[np.arange(256)[:, None] >> np.arange(0, 8, 2) & 3]

    @property
    def for_merges(self) -> Codec:
        return FOUR_BIT

    def norm(self, body: Bytes, count: int) -> float:
        """Count each block's large levels, in place of decoding it."""
        whole = count - count % self.block
        scale_bits, packed = self._blocks_of(body, slice(0, whole))
        scales = np.abs(_from_bfloat16(scale_bits))
        if not whole or not within_bounds(scales, MAX_MAGNITUDE // self._top_level):
            return super().norm(body, count)
        large, words = np.empty(len(scales), np.uint8), packed.view("<u8")
        for rows in pieces(len(scales)):
            counts = np.bitwise_count(words[rows] & 0x5555_5555_5555_5555)
            large[rows] = counts.view("<u4")[:, 0] * 0x0101_0101 >> 24  # the sum of a row's four bytes
        tops = np.where(large, 3 * scales, scales)
        rest = self.read(body, slice(whole, count)) if whole < count else np.zeros(1, np.float32)
        exponent = _unit_exponent(max(float(tops.max()), _largest(rest)))
        total = _squares(rest, exponent)
        for rows in pieces(len(scales)):
            total += _squares(tops[rows], exponent, large[rows])
            total += _squares(scales[rows], exponent, self.block - large[rows])
        return math.ldexp(math.sqrt(total), exponent)

    def _quantise(self, blocks: Vector) -> tuple[NDArray[np.uint16], Bytes]:
        with np.errstate(all="ignore"):  # values that aren't finite give such a scale, which is refused
            sizes, energy = np.abs(blocks), np.einsum("ij,ij->i", blocks, blocks)
            fitted = np.sqrt(energy / self.block) / 2
            for _ in range(2):  # Lloyd's method, from the best scale for a normal spread
                large = sizes > 2 * fitted[:, None]
                levels = (2 * large.view(np.uint8) + 1).astype(np.float32)
                along = np.einsum("ij,ij->i", sizes, levels)
                fitted = along / np.einsum("ij,ij->i", levels, levels)
            scales = np.minimum(energy / along, self._MOST_GAIN * fitted) * np.float32(1 + 2**-9)  # as it is truncated
        scales[energy < 1e-36] = 0
        fours = (2 * (blocks < 0).view(np.uint8) + large.view(np.uint8)).view("<u4")
        return _to_bfloat16(scales), (fours * 0x0104_1040 >> 24).astype(np.uint8)  # four bytes' codes in one

    def _levels(self, packed: Bytes) -> Vector:
        return self._LEVELS_OF_BYTE.take(packed, axis=0).reshape(-1)

    def _filled(self, rest: Vector) -> Vector:
        return np.resize(rest, self.block)  # zeros would spoil the scale


FLOAT32, FOUR_BIT, TWO_BIT = Float32(), FourBit(), TwoBit()
CODECS: dict[Encoding, Codec] = {codec.name: codec for codec in (FLOAT32, FOUR_BIT, TWO_BIT)}


class Payload:
    """A payload's bytes, with their size and header checked."""

    def __init__(self, content: Content, count: int, codec: Codec) -> None:
        if len(content) != codec.size(count) or content[: _HEADER.size] != _header(count, codec):
            raise Invalid(f"the payload is not {count:,} values in {codec.name}")
        self.content = content
        self._count = count
        self._codec = codec
        self._body = np.frombuffer(content, np.uint8, offset=_HEADER.size)

    @classmethod
    def blank(cls, count: int, codec: Codec) -> "Payload":
        content = np.zeros(codec.size(count), np.uint8).data  # NumPy asks for huge pages, which are cheaper to fill
        content[: _HEADER.size] = _header(count, codec)
        return cls(content, count, codec)

    def __bytes__(self) -> bytes:
        return bytes(self.content)

    def write(self, piece: slice, values: Vector) -> None:
        self._codec.write(self._body, piece, values)

    def read(self, piece: slice) -> Vector:
        """Return a new array of finite values, or raise `Invalid`."""
        return self._codec.read(self._body, piece)

    def norm(self) -> float:
        return self._codec.norm(self._body, self._count)


def pieces(count: int) -> list[slice]:
    """Return the slices in which so many values are processed."""
    return [slice(start, min(start + PIECE, count)) for start in range(0, count, PIECE)]


def norm_of(values: Vector) -> float:
    return _norm((values[piece] for piece in pieces(len(values))), _largest(values))


def within_bounds(values: Vector, bound: float = MAX_MAGNITUDE) -> bool:
    return bool(-bound <= values.min() and values.max() <= bound)  # false for NaN


def _bounded(values: Vector) -> Vector:
    if not within_bounds(values):
        raise Invalid("the payload has values that are not finite, or huge")
    return values


def _largest(values: Vector) -> float:
    return float(max(values.max(), -values.min()))


def _norm(parts: Iterable[Vector], largest: float) -> float:
    """Return the Euclidean norm, to the same bits on every machine.

    Values are rounded up to whole numbers of a small unit, so their squares add up exactly, in whatever order.
    """
    exponent = _unit_exponent(largest)
    return math.ldexp(math.sqrt(sum(_squares(part, exponent) for part in parts)), exponent)


def _unit_exponent(largest: float) -> int:
    return math.frexp(largest)[1] - _NORM_BITS


def _squares(values: Vector, exponent: int, repeats: Bytes | None = None) -> int:
    """Return the sum of the values' squares, in whole units of `2 ** exponent`."""
    # Scaling up by a power of two that float32 has is exact in it. Scaling down could underflow.
    scaled = np.abs(values, dtype=np.float32 if -127 <= exponent <= 0 else np.float64)
    scaled *= math.ldexp(1, -exponent)
    units = np.ceil(scaled, out=scaled).astype(np.float64, copy=False)
    if repeats is None:
        return int(np.einsum("i,i", units, units))
    return int((units * units * repeats).sum(dtype=np.int64))  # which may be more than float64 holds exactly


def _header(count: int, codec: Codec) -> bytes:
    return _HEADER.pack(b"DPCU", 1, codec.tag, count)


def _to_bfloat16(values: Vector) -> NDArray[np.uint16]:
    return (values.view(np.uint32) >> 16).astype(np.uint16)


def _from_bfloat16(bits: NDArray[np.uint16]) -> Vector:
    return (bits.astype(np.uint32) << 16).view(np.float32)
