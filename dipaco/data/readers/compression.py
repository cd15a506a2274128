"""A file's bytes in blocks, unpacked if its first bytes say that it is compressed."""

import bz2
import gzip
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Protocol

from dipaco.run.errors import DipacoError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SUFFIXES = {".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz"}
BLOCK_BYTES = 1 << 16
MAX_EXPANSION = 500  # text shrinks to between a third and a twentieth
FREE_BYTES = 64_000_000  # this much may be unpacked from a file of any size

_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd starts with a skippable frame
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
}


class _Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...
    @property
    def needs_input(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, max_length: int) -> bytes: ...


_DECOMPRESSORS: dict[str, Callable[[], _Decompressor]] = {
    # Large dumps are often packed with --long=31.
    "zstd": partial(zstd.ZstdDecompressor, options={zstd.DecompressionParameter.window_log_max: 31}),
    "bz2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
}


def compression_of(file: IO[bytes]) -> str | None:
    file.seek(0)
    start = file.read(10)
    file.seek(0)
    return next((kind for kind, magic in _MAGIC.items() if re.match(magic, start)), None)


def unpacked(file: IO[bytes], name: str) -> Iterator[bytes]:
    """Every block but the last has the same size, so that nothing later depends on how the file was packed."""
    kind = compression_of(file)
    if kind is None:
        yield from iter(partial(file.read, BLOCK_BYTES), b"")
        return
    total = 0
    try:
        for block in _gunzipped(file) if kind == "gzip" else _even(_members(file, _DECOMPRESSORS[kind])):
            total += len(block)
            check_expansion(name, file.tell(), total)
            yield block
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        if isinstance(error, OSError) and error.errno:
            raise  # the disk or the network failed, not the data
        cause = "it is cut short" if isinstance(error, EOFError) else error
        raise DipacoError(
            f"{name} is damaged after {total:,} bytes of text ({kind}: {cause}). Get a whole copy of it."
        ) from None


def most_unpacked(stored: int) -> int:
    return max(FREE_BYTES, MAX_EXPANSION * stored)


def check_expansion(name: str, stored: int, total: int) -> None:
    if total > most_unpacked(stored):
        raise DipacoError(
            f"{name} unpacks to over {MAX_EXPANSION} times its size, which is the limit. "
            "If it really is text, save it as text or JSON Lines, without compression."
        )


def _gunzipped(file: IO[bytes]) -> Iterator[bytes]:
    with gzip.GzipFile(fileobj=file, mode="rb") as stream:
        yield from iter(partial(stream.read, BLOCK_BYTES), b"")


def _members(file: IO[bytes], start_member: Callable[[], _Decompressor]) -> Iterator[bytes]:
    """BZ2File and LZMAFile won't do: they take a damaged later member for the end of the file."""
    packed = b""
    while packed := packed or file.read(BLOCK_BYTES):
        if not (packed := packed.lstrip(b"\0")):  # members may be padded
            continue
        member = start_member()
        while not member.eof:
            if member.needs_input and not (packed := packed or file.read(BLOCK_BYTES)):
                raise EOFError
            yield member.decompress(packed, BLOCK_BYTES)
            packed = b""
        packed = member.unused_data


def _even(pieces: Iterator[bytes]) -> Iterator[bytes]:
    held = b""
    for piece in pieces:
        held += piece
        if len(held) >= BLOCK_BYTES:
            yield held[:BLOCK_BYTES]
            held = held[BLOCK_BYTES:]
    if held:
        yield held
