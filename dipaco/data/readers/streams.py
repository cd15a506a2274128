"""Turns a stored file into a stream of text: it is decompressed as its name says, and then decoded."""

import bz2
import codecs
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any, cast

from dipaco.data.readers.reading import MAX_RECORD_CHARACTERS, NAME_THE_ENCODING, Reading
from dipaco.run.errors import DipacoError
from dipaco.run.files import CODE_PAGE, UTF8, encoding_of, guess_encoding, is_mostly_utf8

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

HEAD_BYTES = 1 << 20
_LONG_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # as large dumps are packed
UNPACKERS: dict[str, Callable[[IO[bytes]], Any]] = {
    **dict.fromkeys([".gz", ".gzip"], gzip.open),
    **dict.fromkeys([".zst", ".zstd"], partial(zstd.open, options=_LONG_WINDOW)),
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)

# Bytes that can't be decoded become a lone surrogate, so that only their record is refused, and with its line.
codecs.register_error("dipaco-mark", lambda error: ("\udcff", getattr(error, "end", 0)))


class Unpacked(io.RawIOBase):
    """A file's decompressed bytes, within the limit on expansion."""

    def __init__(self, file: IO[bytes], suffix: str, reading: Reading) -> None:
        self._file, self._suffix, self._reading, self._total = file, suffix, reading, 0
        self._stream = UNPACKERS[suffix](file) if suffix in UNPACKERS else cast(Any, file)
        if suffix in (".bz2", ".xz"):  # or they take a damaged later member for the end of the file
            self._stream._buffer.raw._trailing_error = ()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            size = int(self._stream.readinto(buffer))
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            if isinstance(error, OSError) and error.errno:
                raise  # the disk or the network failed, not the data
            raise DipacoError(
                f"{self._reading.name} is damaged, or is not compressed as its name says ({error}). "
                f"Get a whole copy or, if it is already unpacked, take {self._suffix} off its name."
            ) from None
        self._total += size
        self._reading.check_expansion(self._file.tell(), self._total)
        return size


def decoded(stream: IO[bytes], head: bytes, reading: Reading) -> tuple[IO[str], str]:
    """Return the stream as text with Unix line ends, and a copy of its start."""
    encoding = _encoding(head, reading)
    reading.encoding = {UTF8: "UTF-8", CODE_PAGE: "Windows-1252"}.get(encoding, encoding.upper())
    start = io.TextIOWrapper(io.BytesIO(head), encoding, "ignore").read()
    return io.TextIOWrapper(stream, encoding, "dipaco-mark"), start


def numbered_lines(text: IO[str]) -> Iterator[tuple[int, str]]:
    """Yield lines, numbered from 1. One that is over the limit is cut just after it."""
    for number, line in enumerate(iter(partial(text.readline, MAX_RECORD_CHARACTERS + 1), ""), 1):
        yield number, line
        while line and line[-1] != "\n":
            line = text.readline(HEAD_BYTES)


def _encoding(head: bytes, reading: Reading) -> str:
    """Choose a file's encoding, from `data.encoding` and its first bytes."""
    if (named := reading.context.config.encoding) and not head.startswith(_BYTE_ORDER_MARKS):
        if not is_mostly_utf8(head) or codecs.lookup(named).name.startswith("utf"):
            return named
        if reading.alone:
            reading.note("were also valid UTF-8", f"was read as {named}, as you said, though it is also valid UTF-8.")
            return named
        reading.note("were read as UTF-8", f"is UTF-8, so it was read as that. To read it as {named}, give it alone.")
        return UTF8
    if (encoding := encoding_of(head)) is None:
        raise DipacoError(
            f"{reading.name} is neither UTF-8 nor clearly Windows-1252; it may be {guess_encoding(head)}. "
            f"Save it as UTF-8, or {NAME_THE_ENCODING}."
        )
    if encoding == CODE_PAGE:
        reading.is_guessed = True
        reading.note("were read as Windows-1252", f"was read as Windows-1252. If that is wrong, {NAME_THE_ENCODING}.")
    return encoding
