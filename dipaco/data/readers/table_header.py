"""Finds a table's header among its first lines, and with it the separator."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from dipaco.data.readers.fields import names_the_text
from dipaco.data.readers.reading import NAME_THE_FIELD, Reading
from dipaco.run.errors import DipacoError, plain

SEPARATORS = ",\t;|"
NO_SEPARATOR = "\udc00"  # no decoded text has it, so a table of one column keeps its commas
LINES_TO_SEARCH = 30
_LONGEST_HEADER = 100_000
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*\n?', re.IGNORECASE)
_LABEL = re.compile(r"\s*(([^\W\d]|[#%$])[\w.:#%$()/-]*( [\w.#%$&()/-]+){0,2})?\s*")
_YEAR = re.compile(r"\b(19|20)\d\d\b")


@dataclass(frozen=True)
class Header:
    line: int
    cells: list[str]
    separator: str
    spaced: bool  # a space follows every separator, and is no part of a cell

    @property
    def names(self) -> list[str]:
        """Without the empty cells that spreadsheets add on the right."""
        last = max((index for index, cell in enumerate(self.cells) if cell.strip()), default=-1)
        return [cell.strip() for cell in self.cells[: last + 1]]

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))


def find_header(lines: Sequence[tuple[int, str]], reading: Reading) -> Header | None:
    """`lines` are the first that are not blank. None if they hold only separators."""
    separators = SEPARATORS
    if lines and (hint := _EXCEL_HINT.fullmatch(lines[0][1])):
        separators, lines = hint[1], lines[1:]
    rows = [row for number, line in lines if (row := _split(number, line, separators, reading)).width]
    if not rows:
        return None
    header = _by_name(rows, reading) or _by_shape(rows)
    if header is None:
        raise DipacoError(
            f"{reading.at(rows[0].line)} is not a header, and none follows. Add a line that names the columns, "
            "one of them 'text', or name the column with --set data.text_field=NAME."
        )
    if above := rows[: rows.index(header)]:
        title = plain(" ".join(above[0].names), 60)
        reading.note(
            "had lines above their header",
            f"The header of {reading.name} is on line {header.line}, so what is above it was not read: {title!r}.",
        )
    return header


def starts_with_a_header(rows: list[list[str]]) -> bool:
    """The first row has only labels, and one of them stands over nothing but numbers."""
    return (
        len(rows) > 2
        and all(map(_LABEL.fullmatch, rows[0]))
        and any(label.strip() and all(map(str.isdigit, below)) for label, *below in zip(*rows, strict=False))
    )


def two_headers(first: Header, reading: Reading) -> DipacoError:
    return DipacoError(
        f"{reading.at(first.line)} may be a title or the header, as the next row could be the header too. "
        f"Delete it if it is a title, or else {NAME_THE_FIELD}."
    )


def _split(number: int, line: str, separators: str, reading: Reading) -> Header:
    """With the separator that shows a text column or, failing that, gives the most cells."""
    line = line[:_LONGEST_HEADER].rstrip("\n")
    tried = [each for each in separators if each in line] or [NO_SEPARATOR]
    ways = []
    for each in tried:
        cells = next(csv.reader([line], delimiter=each, skipinitialspace=True))
        ways.append(Header(number, cells, each, spaced=0 < line.count(each) == line.count(f"{each} ")))
    return max(ways, key=lambda way: (_names_text(way, reading), len(way.cells)))


def _names_text(row: Header, reading: Reading) -> bool:
    return any(names_the_text(name, reading) for name in row.names)


def _by_name(rows: list[Header], reading: Reading) -> Header | None:
    named = [row for index, row in enumerate(rows) if _names_text(row, reading) and _may_be_header(rows, index)]
    if not named:
        return None
    may_be_title = named[0].width == 1 and named[0].names != ["text"]
    if may_be_title and len(named) > 1 and named[1].width > 1 and _is_labels(named[1]):
        return named[1]  # the first was one, such as "Content"
    return named[0]


def _by_shape(rows: list[Header]) -> Header | None:
    """The first line of labels after titles of one cell, unless a wider table starts right below it."""
    wide = [row for row in rows if row.width > 1]
    for title, row, below in zip(wide[:1], wide[1:], wide[2:], strict=False):
        wider = min(len(row.names), len(below.cells)) > len(title.names)
        if wider and _is_labels(row) and row.separator == below.separator:
            return row
    if wide and _is_labels(wide[0]):
        return wide[0]
    first = rows[0]
    return first if first.width == 1 and _is_labels(first) and first.names[-1].isidentifier() else None


def _may_be_header(rows: list[Header], index: int) -> bool:
    """A value may be a word such as "text", so every line above must be narrower or look like a title."""
    row, above = rows[index], [each for each in rows[:index] if each.width > 1]
    if not _is_labels(row):
        return all(len(each.names) < len(row.names) and not _is_labels(each) for each in above)
    gaps = [later.line - earlier.line > 1 for earlier, later in pairwise(rows[:3])]
    set_apart = index == 1 and gaps == [True, False]  # by a blank line, in a file that isn't double-spaced
    return set_apart or all(len(each.names) < len(row.names) or _is_title(each, row) for each in above)


def _is_title(line: Header, header: Header) -> bool:
    """It has a date or a year, or is punctuated otherwise than the table."""
    return (line.separator, line.spaced) != (header.separator, header.spaced) or (
        len(line.names) == 2 and bool(_YEAR.search(line.names[1]))
    )


def _is_labels(row: Header) -> bool:
    return all(len(cell) <= 60 and _LABEL.fullmatch(cell) for cell in row.cells)
