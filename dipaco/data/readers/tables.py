"""Reads CSV and TSV. Quoting is strict, since a lenient reader lets one stray quote swallow the rows after it."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import IO, NamedTuple

from dipaco.data.readers.fields import USUAL_NAMES, chat_among, choose, folded, label_path, path_to, text_names
from dipaco.data.readers.labels import labelled_row
from dipaco.data.readers.reading import MAX_RECORD_CHARACTERS, NAME_THE_FIELD, TOO_LONG, LeftOut, Reading, Row
from dipaco.data.readers.streams import numbered_lines
from dipaco.run.errors import DipacoError, plain

LINES_TO_SEARCH = 30
_NO_SEPARATOR = "\udc00"  # no decoded text has it, so a table of one column keeps its commas


class _Header(NamedTuple):
    line: int
    separator: str
    cells: list[str]
    spaced: bool  # a space follows every separator, and is no part of a cell

    @property
    def width(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def read_table(text: IO[str], head: str, reading: Reading) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS + 1))
    if (header := _header(top := head.split("\n"), reading)) is None:
        return
    names = [cell.strip() for cell in header.cells]
    fields = choose(members := [(name, "") for name in names], f"{reading.at(header.line)}, as the header,", reading)
    columns = [names.index(path_to(name, dict.fromkeys(names, ""))[0]) for name in fields.names]
    by = [names.index(name) for name in label_path(members, reading)]  # one column or none
    labels, most_cells = list(map(folded, names)), 0
    while not labels[-1]:  # spreadsheets add empty cells on the right
        labels.pop()
    for number, cells, ended in _rows(text, top, header, reading):
        if isinstance(cells, LeftOut):
            yield cells
            continue
        # Some programs end every row with a separator. On one row alone, it shows that the cells have shifted.
        most_cells = most_cells or max(len(names), len(cells))
        if 1 < len(labels) <= len(cells) and {folded(cell[:300]) for cell in cells}.issuperset(labels):
            if any(folded(cells[column]) != labels[column] for column in columns + by):
                raise DipacoError(f"{reading.at(number)} repeats the header in another order. Split the file there.")
            yield LeftOut("repeated a table's header", f"{reading.at(number)} repeats the header")
        elif len(cells) < len(labels) and not ended:
            yield reading.bad(number, "has too few cells and no line end, so the file seems cut short", "Get it whole")
        elif not max(columns) < len(cells) <= most_cells or any(map(str.strip, cells[len(labels) :])):
            cause = f"has {len(cells)} cell{'s' * (len(cells) > 1)}, but the header has {len(labels)}"
            yield reading.bad(number, cause, "Put quotes around text that has a separator or a line end in it")
        elif any("\0" in cells[column] for column in columns):
            yield reading.bad(number, "has a NUL byte, so it is not text", "Save the file as UTF-8")
        else:
            if len(cells) < len(labels):
                reading.note("had short rows", "has rows with fewer cells than its header. Their text was read.")
            row = fields.row(number, [cells[column] for column in columns], reading)
            yield labelled_row(row, number, cells[by[0]] if by and by[0] < len(cells) else None, reading)


def _header(top: list[str], reading: Reading) -> _Header | None:
    """Find the first line that has the text column's name as a cell, and the separator that makes it one."""
    lines = list(islice(((n, line) for n, line in enumerate(top, 1) if line.strip(' \t,;|"')), LINES_TO_SEARCH))
    hint = re.match(r'(?i)"?sep=([^"\n])', lines[0][1]) if lines else None  # Excel's
    separators = _NO_SEPARATOR + (hint[1] if hint else ",\t;|")
    ways = [_split(number, line, each) for number, line in lines[bool(hint) :] for each in separators]
    names = text_names(reading)
    labelled = [(way, [folded(cell[:300]) for cell in way.cells]) for way in ways]
    named = [way for way, labels in labelled if names.intersection(labels) or chat_among(labels, reading)]
    if not named:  # the message will list its cells
        return max((way for way in ways if way.line == ways[0].line), key=lambda way: way.width, default=None)
    header = min(named, key=lambda way: (way.line, -len(way.cells)))
    above = [way for way in ways if way.line < header.line]
    # A value may be a word such as "text", so a title must be narrower, punctuated as prose, or set apart.
    rivals = [way for way in above if way.width >= max(2, header.width) and way.spaced <= header.spaced]
    if above and not top[header.line - 2].strip(' \t,;|"') and "".join(top[header.line : header.line + 1]).strip():
        rivals = []
    if header.width == 1 and folded(header.cells[0]) in USUAL_NAMES and not reading.context.config.text_field:
        rivals += [way for way in named if way.width > 1]  # it may be a title, such as "Content"
    if rivals:
        first, second = sorted([header.line, rivals[0].line])
        raise DipacoError(
            f"{reading.at(first)} may be a title or the header, as line {second} could be the header too. "
            f"Delete what is above the header, or {NAME_THE_FIELD}."
        )
    if above:
        sentence = f"has its header on line {header.line}, so what is above it was not read"
        reading.note("had lines above their header", f"{sentence}: {plain(above[0].cells[0], 60)!r}.")
    return header


def _split(number: int, line: str, separator: str) -> _Header:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return _Header(number, separator, cells, 0 < line.count(separator) == line.count(f"{separator} "))


def _rows(
    text: IO[str], top: list[str], header: _Header, reading: Reading
) -> Iterator[tuple[int, list[str] | LeftOut, bool]]:
    """Yield each row that isn't blank: its first line's number, its cells, and whether its last line has a line end."""
    first, last, size, ended = header.line + 1, header.line, 0, True

    def lines() -> Iterator[str]:
        nonlocal last, size, ended
        for number, line in islice(numbered_lines(text), header.line, None):
            last, size, ended = number, size + len(line), line.endswith("\n")
            if size - ended > MAX_RECORD_CHARACTERS:
                raise DipacoError(f"{reading.at(first)} has a quote that is not closed, or {TOO_LONG}. Mend it.")
            yield line

    separator = header.separator
    quote = None if separator == "\t" and _is_unquoted(top[header.line :], reading) else '"'
    parser = csv.reader(lines(), delimiter=separator, skipinitialspace=header.spaced, quotechar=quote, strict=True)
    while True:
        first, size = last + 1, 0
        try:
            if (cells := next(parser, None)) is None:
                return
        except csv.Error:
            cause, remedy = "has a quote that is not properly closed", "Close it and double each quote inside it"
            if last > first:  # it may have swallowed rows, so it can't be skipped as one
                raise DipacoError(f"{reading.at(first)} {cause}. {remedy}.") from None
            yield first, reading.bad(first, cause, remedy), ended
            continue
        if separator == "\t" and any("\n" in cell and "\t" in cell for cell in cells):
            sentence = f"has a quote on line {first} that joins {last - first + 1} lines into one row."
            reading.note("had quotes that join lines", f"{sentence} If each is a row, save it with quoted cells.")
        if any(map(str.strip, cells)):
            yield first, cells, ended


def _is_unquoted(top: list[str], reading: Reading) -> bool:
    """Return whether a TSV file's quotes are plain text. Many programs write TSV without any quoting."""
    lines = iter([*top, ""])
    try:
        deque(csv.reader(lines, delimiter="\t", strict=True), maxlen=0)
    except csv.Error:
        if next(lines, None) is not None:  # otherwise a quoted cell was only cut where `top` ends
            reading.note("had stray quotes", "has stray quotes, so all its quotes were read as text.")
            return True
    return False
