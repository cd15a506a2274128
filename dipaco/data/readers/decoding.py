"""Bytes to text with Unix line ends, and text to lines of bounded length."""

import codecs
import io
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from dipaco.data.readers.reading import Reading
from dipaco.run.errors import DipacoError
from dipaco.run.files import CODE_PAGE, UTF8, encoding_of, is_mostly_utf8

BLOCKS_TO_JUDGE_BY = 16
_NAME_IT = "name its encoding with --set data.encoding=NAME"

# Bytes that can't be decoded become a lone surrogate, so that only their record is refused, and with its line.
_MARK = "dipaco-mark"
codecs.register_error(_MARK, lambda error: ("\udcff", getattr(error, "end", 0)))


def decoded(blocks: Iterator[bytes], reading: Reading) -> Iterator[str]:
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    started = False
    for block in _decoded(blocks, reading):
        text = newlines.decode(block if started else block.lstrip("\ufeff"))
        started = True
        yield text
    yield newlines.decode("", final=True)


def lines_of(blocks: Iterable[str], longest: int) -> Iterator[str]:
    """Lines with their ends. A longer one comes in pieces: all but its last are `longest` long and have no end."""
    held: list[str] = []
    room = longest
    for block in blocks:
        start = 0
        while (end := block.find("\n", start, start + room) + 1) or len(block) - start >= room:
            end = end or start + room
            if held:
                yield "".join([*held, block[start:end]])
                held, room = [], longest
            else:
                yield block[start:end]
            start = end
        if start < len(block):
            held.append(block[start:])
            room -= len(block) - start
    if held:
        yield "".join(held)


def numbered_lines(blocks: Iterable[str], longest: int) -> Iterator[tuple[int, str]]:
    """Of a line over `longest`, not counting its end, only the first `longest + 1` characters are given."""
    pieces = lines_of(blocks, longest + 1)
    for number, line in enumerate(pieces, 1):
        yield number, line
        while line[-1] != "\n":
            line = next(pieces, "\n")


def is_over(line: str, longest: int) -> bool:
    return len(line) > longest and line[-1] != "\n"


def _decoded(blocks: Iterator[bytes], reading: Reading) -> Iterator[str]:
    """ASCII says nothing of the encoding, so the choice waits for the first block that has more."""
    named = reading.config.encoding
    decoder = codecs.getincrementaldecoder(named or "utf-8")(_MARK)
    line = 1
    try:
        for block in blocks:
            if not block.isascii() or (line == 1 and b"\0" in block):
                ahead = [block, *islice(blocks, BLOCKS_TO_JUDGE_BY - 1)]
                encoding = _choose(b"".join(ahead), line, reading)
                if encoding != named:
                    decoder = codecs.getincrementaldecoder(encoding)(_MARK)
                rest: Iterator[bytes] = chain(ahead, blocks)
                if encoding == CODE_PAGE and not named:
                    rest = _while_no_utf8(rest, line, reading)
                yield from map(decoder.decode, rest)
                break
            line += block.count(b"\n")
            yield decoder.decode(block)
        yield decoder.decode(b"", final=True)
    except UnicodeError as error:  # some codecs raise it without asking the error handler
        raise DipacoError(f"{reading.name} is not {named} text ({error}). Set data.encoding to another.") from None


def _choose(sample: bytes, line: int, reading: Reading) -> str:
    named = reading.config.encoding
    encoding = encoding_of(sample, named)
    if encoding is None:
        raise DipacoError(
            f"{reading.at(line + _first_odd_line(sample))} is neither UTF-8 nor Western European text. "
            f"Save the file as UTF-8, or {_NAME_IT}, such as cp1251, shift_jis or gbk."
        )
    if encoding == CODE_PAGE and not named:
        reading.note(
            "were read as Windows-1252",
            f"{reading.name} is not UTF-8, so it was read as Windows-1252. If that is wrong, {_NAME_IT}.",
        )
    if encoding == UTF8 and named and codecs.lookup(named).name not in ("utf-8", UTF8):
        reading.note("were read as UTF-8", f"{reading.name} is UTF-8, so it was read as that and not as {named}.")
    reading.encoding = {UTF8: "UTF-8", CODE_PAGE: "Windows-1252"}.get(encoding, encoding.upper())
    return encoding


def _while_no_utf8(blocks: Iterator[bytes], line: int, reading: Reading) -> Iterator[bytes]:
    """One stray byte early in a UTF-8 file must not garble all that follows."""
    for block in blocks:
        if is_mostly_utf8(block):
            raise DipacoError(
                f"{reading.at(line + _first_odd_line(block))} is UTF-8, but other lines are not. Mend the file, or "
                "leave those out with --set data.encoding=utf-8 --set data.skip_bad_records=true."
            )
        line += block.count(b"\n")
        yield block


def _first_odd_line(block: bytes) -> int:
    return next(index for index, line in enumerate(block.split(b"\n")) if not line.isascii())
