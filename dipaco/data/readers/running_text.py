"""Cuts plain text, Markdown and source code, which have no records, into documents."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import dropwhile, groupby
from typing import IO

from dipaco.data.readers.reading import LeftOut, Reading, Row

DOCUMENT_CHARACTERS = 3000
MARKED_CHARACTERS = 100_000  # in a file whose markers say where documents end
LONGEST_WHOLE_LINE = 100_000
# Private keys, passwords in URLs, and the tokens of AWS, Google, GitHub, GitLab, Hugging Face, Slack and model APIs.
# Each starts with plain text, which makes the search far quicker than for one pattern with them all.
_SECRETS = [
    *map(re.compile, ["PRIVATE KEY( BLOCK)?-----", r"://[\w.-]+:[^\s/@{$%<]{8,}@", "AKIA[0-9A-Z]{16}"]),
    *(re.compile(rf"{start}[A-Za-z0-9]{{24}}") for start in ("gh[pousr]_", "hf_", "k_live_", "sk-")),
    *(
        re.compile(rf"{start}[\w-]{{20}}")
        for start in ("AIzaSy", "github_pat_", "glpat-", "xox[bp]-", "sk-(proj|ant)-")
    ),
]


def read_running_text(text: IO[str], head: str, markers: Sequence[str], reading: Reading) -> Iterator[Row]:
    """Yield documents, cut at end markers and by size. One that seems to hold a secret is left out."""
    marker = re.compile("|".join(f"{re.escape(each)} *" for each in markers) or r"\A(?!)")
    usual_size = MARKED_CHARACTERS if len(marker.findall(head)) > 1 else DOCUMENT_CHARACTERS
    secret = LeftOut("seem to hold a key or a password", f"{reading.name} seems to hold one")

    def pieces() -> Iterator[str | LeftOut | None]:
        """Yield the pieces of each line, with None for each marker."""
        for number, line in dropwhile(lambda each: each[1].isspace(), _short_lines(text, markers)):
            if "\0" in line:
                yield reading.bad(number, "has a NUL byte, so it is not text", "Save the file as UTF-8")
            elif left_out := reading.garbled(number, line):
                yield left_out
            elif marker.search(line):
                first, *others = marker.split(line)
                yield from [first, *(piece for other in others for piece in (None, other))]
            else:
                yield line

    for is_text, group in groupby(pieces(), lambda piece: isinstance(piece, str)):
        if is_text:
            for document in cut_into_documents(map(str, group), usual_size):
                yield secret if any(each.search(document) for each in _SECRETS) else document
        else:
            yield from filter(None, group)


def cut_into_documents(lines: Iterable[str], usual_size: int = DOCUMENT_CHARACTERS) -> Iterator[str]:
    """Cut running text at the first blank line past the usual size or, failing that, at a line's end."""
    held: list[str] = []
    size = 0
    for line in lines:
        held.append(line)
        size += len(line)
        if size >= usual_size * (2 if line.strip() else 1):
            yield from _document(held)
            held, size = [], 0
    yield from _document(held)


def _document(lines: list[str]) -> list[str]:
    text = "".join(lines).lstrip("\n").rstrip()
    return [text] if text else []


def _short_lines(text: IO[str], markers: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Yield numbered lines. A giant line is cut after spaces or markers, into pieces that each fill a document."""
    gap = re.compile("|".join([" ", *(f"(?<={re.escape(each)})" for each in markers)]))
    number, rest, least = 1, "", 2 * DOCUMENT_CHARACTERS
    for piece in iter(partial(text.readline, LONGEST_WHOLE_LINE), ""):
        if rest or len(piece) == LONGEST_WHOLE_LINE:
            rest += piece
            while len(rest) > least + DOCUMENT_CHARACTERS:
                end = found.end() if (found := gap.search(rest, least, least + DOCUMENT_CHARACTERS)) else least
                yield number, rest[:end]
                rest = rest[end:]
            if not rest.endswith("\n"):
                continue
        yield number, rest or piece
        number, rest = number + 1, ""
    if rest:
        yield number, rest
