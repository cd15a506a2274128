"""Plain text and Markdown, which have no records, cut into documents of a few thousand characters."""

from collections.abc import Iterable, Iterator
from itertools import dropwhile, groupby

from dipaco.data.readers.decoding import lines_of
from dipaco.data.readers.reading import Reading, Row, is_unicode

DOCUMENT_CHARACTERS = 3000
LONGEST_WHOLE_LINE = 100_000


def read_running_text(blocks: Iterable[str], reading: Reading) -> Iterator[Row]:
    numbered = dropwhile(lambda each: each[1].isspace(), _short_lines(blocks))  # or they would move every cut
    for sound, lines in groupby(numbered, lambda each: "\0" not in each[1] and is_unicode(each[1])):
        if sound:
            yield from cut_into_documents(line for _, line in lines)
            continue
        for number, line in lines:
            yield reading.has_nul(number) if "\0" in line else reading.undecodable(number)


def cut_into_documents(lines: Iterable[str]) -> Iterator[str]:
    """Cut running text at the first blank line past the usual size or, failing that, at a line's end."""
    held: list[str] = []
    size = 0
    for line in lines:
        held.append(line)
        size += len(line)
        if size >= DOCUMENT_CHARACTERS * (2 if line.strip() else 1):
            yield from _document(held)
            held, size = [], 0
    yield from _document(held)


def _document(lines: list[str]) -> list[str]:
    text = "".join(lines).lstrip("\n").rstrip()
    return [text] if text else []


def _short_lines(blocks: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Numbered lines, with a giant one cut after spaces into pieces that each fill a document."""
    number, rest, least = 1, "", 2 * DOCUMENT_CHARACTERS
    for piece in lines_of(blocks, LONGEST_WHOLE_LINE):
        if rest or len(piece) == LONGEST_WHOLE_LINE:
            rest += piece
            while len(rest) > least + DOCUMENT_CHARACTERS:
                end = rest.find(" ", least, least + DOCUMENT_CHARACTERS) + 1 or least
                yield number, rest[:end]
                rest = rest[end:]
            if not rest.endswith("\n"):
                continue
        yield number, rest or piece
        number, rest = number + 1, ""
    if rest:
        yield number, rest
