"""Payloads: a change to a module, as bytes.

A 4-bit payload cuts the values into blocks of 64. Each block has a bfloat16 scale and a code from -8 to 7 for each
value, which makes 0.53 bytes a value. The scale is signed, so the block's largest value gets the code -8.
"""

import math
import struct
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from dipaco.run.errors import Invalid

Vector = NDArray[np.float32]
Encoding = Literal["4bit", "float32"]

BLOCK = 64
MAX_MAGNITUDE = 1e6  # far above any real change, and low enough that no merge overflows
_PIECE_BLOCKS = 1 << 14  # bounds the temporary arrays
_NORM_BITS = 15
_HEADER = struct.Struct("<4sHHQ")
_BITS = {"4bit": 4, "float32": 32}


def payload_size(count: int, encoding: Encoding) -> int:
    return _HEADER.size + (4 * count if encoding == "float32" else _blocks(count) * (2 + BLOCK // 2))


def encode(values: Vector, encoding: Encoding) -> bytes:
    header = _header(len(values), encoding)
    if encoding == "float32":
        return header + values.astype("<f4", copy=False).tobytes()
    step = _PIECE_BLOCKS * BLOCK
    pieces = [_quantise(values[start : start + step]) for start in range(0, len(values), step)]
    return b"".join([header, *(scales for scales, _ in pieces), *(codes for _, codes in pieces)])


def decode(payload: bytes, count: int, encoding: Encoding) -> Vector:
    if len(payload) != payload_size(count, encoding) or not payload.startswith(_header(count, encoding)):
        raise Invalid(f"the payload is not {count:,} values in {encoding}")
    if encoding == "float32":
        values = np.frombuffer(payload, "<f4", offset=_HEADER.size).astype(np.float32)
    else:
        values = _dequantise(payload, _blocks(count))[:count]
    if not within_bounds(values):
        raise Invalid("the payload has values that are not finite, or huge")
    return values


def norm_of(values: Vector) -> float:
    """The Euclidean norm, to the same bits on every machine. Values are rounded up to whole numbers of a small unit,
    so their squares add up exactly, in whatever order."""
    largest = float(max(values.max(), -values.min()))
    unit, step, total = math.ldexp(1, math.frexp(largest)[1] - _NORM_BITS), _PIECE_BLOCKS * BLOCK, 0
    for start in range(0, len(values), step):
        units = np.ceil(np.abs(values[start : start + step], dtype=np.float64) / unit)
        total += int(np.einsum("i,i", units, units))
    return math.sqrt(total) * unit


def within_bounds(values: Vector, bound: float = MAX_MAGNITUDE) -> bool:
    return bool(-bound <= values.min() and values.max() <= bound)  # false for NaN


def _header(count: int, encoding: Encoding) -> bytes:
    return _HEADER.pack(b"DPCU", 1, _BITS[encoding], count)


def _blocks(count: int) -> int:
    return -(-count // BLOCK)


def _quantise(values: Vector) -> tuple[bytes, bytes]:
    blocks = np.pad(values, (0, -len(values) % BLOCK)).reshape(-1, BLOCK)
    largest = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1, keepdims=True), axis=1)
    largest[np.abs(largest) < 1e-30] = 0  # processors differ in how they treat subnormal numbers
    scale_bits = ((largest / np.float32(-8)).view(np.uint32) >> 16).astype("<u2")
    scales = _scales(scale_bits)
    ratios = np.divide(blocks, scales, out=np.zeros_like(blocks), where=scales != 0)
    codes = (np.clip(np.rint(ratios), -8, 7) + 8).astype(np.uint8)
    return scale_bits.tobytes(), (codes[:, ::2] | codes[:, 1::2] << 4).tobytes()


def _dequantise(payload: bytes, blocks: int) -> Vector:
    scales = _scales(np.frombuffer(payload, "<u2", blocks, _HEADER.size))
    packed = np.frombuffer(payload, np.uint8, offset=_HEADER.size + 2 * blocks).reshape(blocks, -1)
    values = np.empty((blocks, BLOCK), np.float32)
    values[:, ::2] = packed & 15
    values[:, 1::2] = packed >> 4
    values -= 8
    with np.errstate(all="ignore"):  # the caller refuses what a hostile scale gives
        values *= scales[:, None]
    return values.reshape(-1)


def _scales(bits: NDArray[np.uint16]) -> Vector:
    return (bits.astype(np.uint32) << 16).view(np.float32)
