"""CSV and TSV. Quoting is strict, since a lenient reader lets one stray quote swallow the rows after it."""

import csv
from collections import deque
from collections.abc import Iterator
from itertools import chain

from dipaco.data.readers.decoding import numbered_lines
from dipaco.data.readers.fields import SAMPLE_CHARACTERS, SAMPLE_RECORDS, choose_field, folded, plainly_named
from dipaco.data.readers.reading import MAX_RECORD_CHARACTERS, REPEATED_HEADER, TOO_LONG, LeftOut, Reading, Row
from dipaco.data.readers.table_header import LINES_TO_SEARCH, Header, find_header, starts_with_a_header, two_headers
from dipaco.run.errors import DipacoError

_LONGEST_LABEL = 300

Line = tuple[int, str]
Cells = tuple[int, list[str] | LeftOut]


def read_table(blocks: Iterator[str], reading: Reading) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS + 1))
    lines = _Lines(numbered_lines(blocks, MAX_RECORD_CHARACTERS))
    top = lines.top()
    if (header := find_header([line for line in top if not line[1].isspace()], reading)) is None:
        return
    lines.put_back([line for line in top if line[0] > header.line])
    records, names = _records(lines, header, reading), header.names
    sample = _sample(records, 1 if plainly_named(names, reading) else SAMPLE_RECORDS)
    sound = [cells for _, cells in sample if isinstance(cells, list)]
    named = (dict(zip(names, cells, strict=False)) for cells in sound)
    guessing = plainly_named(names, reading) is None
    if guessing and starts_with_a_header(sound):
        raise two_headers(header, reading)
    column = names.index(choose_field(names, named, reading.at(header.line), reading))
    if guessing and sound and list(map(folded, sound[0][column : column + 1])) == ["text"]:
        raise two_headers(header, reading)
    labels = list(map(folded, names))
    # Some programs end every row with a separator. On one row alone, it shows that the cells have shifted.
    most_cells = max([len(header.cells), *map(len, sound[:1])])
    for number, cells in chain(sample, records):
        if isinstance(cells, LeftOut):
            yield cells
        elif _is_header_again(cells, labels):
            if list(map(folded, cells[column : column + 1])) != [labels[column]]:
                raise DipacoError(
                    f"{reading.at(number)} repeats the header with its columns in another order. "
                    "Split the file there, and give both parts."
                )
            yield LeftOut(REPEATED_HEADER, f"{reading.at(number)} repeats the header")
        elif len(cells) > most_cells or any(map(str.strip, cells[len(names) :])) or len(cells) <= column:
            cause = f"has {len(cells)} cell{'s' * (len(cells) > 1)}, but the header has {len(names)}"
            yield reading.bad(number, cause, "Put quotes around text that has a separator or a line end in it")
        else:
            if len(cells) < len(names):
                sentence = f"{reading.name} has rows with fewer cells than its header. Their text was read."
                reading.note("had short rows", sentence)
            yield reading.has_nul(number) if "\0" in cells[column] else reading.row(number, cells[column])


def _is_header_again(cells: list[str], labels: list[str]) -> bool:
    """In any order or letter case, as where two exports were joined."""
    short = (folded(cell) for cell in cells if len(cell) <= _LONGEST_LABEL)
    return 1 < len(labels) <= len(cells) and set(short).issuperset(labels)


class _TooLong(Exception):
    """A record has passed the limit."""


class _Lines:
    """Feeds the parser, and keeps the lines of the current record so that reading can go on after a bad one."""

    def __init__(self, lines: Iterator[Line]) -> None:
        self.taken: list[Line] = []
        self._size = 0
        self._failed_at = 0
        self._lines = lines
        self._again: deque[Line] = deque()

    def top(self) -> list[Line]:
        top: list[Line] = []
        size = 0
        for line in self._lines:
            if top or not line[1].isspace():
                top.append(line)
                size += len(line[1])
            if len(top) == LINES_TO_SEARCH or size > SAMPLE_CHARACTERS:
                break
        return top

    def put_back(self, lines: list[Line]) -> None:
        self._again.extendleft(reversed(lines))

    def give_up_record(self) -> None:
        self._failed_at = max(self._failed_at, self.taken[-1][0])
        self.put_back(self.taken[1:])

    def start_record(self) -> None:
        self.taken, self._size = [], 0

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        if self.taken and self.taken[-1][0] < self._failed_at:
            raise csv.Error  # an earlier record was inside a quote here too, and this one would fail where it did
        number, line = self._again.popleft() if self._again else next(self._lines)
        self.taken.append((number, line))
        self._size += len(line)
        if self._size - line.endswith("\n") > MAX_RECORD_CHARACTERS:
            raise _TooLong
        return line


def _records(lines: _Lines, header: Header, reading: Reading) -> Iterator[Cells]:
    parser = csv.reader(lines, delimiter=header.separator, skipinitialspace=header.spaced, strict=True)
    while True:
        lines.start_record()
        try:
            cells = next(parser, None)
        except (csv.Error, _TooLong) as error:
            yield lines.taken[0][0], _misquoted(lines.taken, isinstance(error, _TooLong), header, reading)
            lines.give_up_record()
            continue
        if cells is None:
            return
        if header.separator == "\t" and len(lines.taken) > 1 and _could_be_rows(cells):
            reading.note(
                "had a quoted cell that looks like several rows",
                f"{reading.at(lines.taken[0][0])} opens a quote, so {len(lines.taken)} lines were read as one row. "
                "If each is a row, save the file with quoted cells.",
            )
        if not any(map(str.strip, cells)):
            continue
        number = lines.taken[0][0]
        if len(cells) < len(header.names) and not lines.taken[-1][1].endswith("\n"):
            cause = "has too few cells and no line end, so the file seems cut short"
            yield number, reading.bad(number, cause, "Get a whole copy")
        else:
            yield number, cells


def _could_be_rows(cells: list[str]) -> bool:
    """In TSV without quoting, two stray quotes can pair up across rows."""
    return any("\n" in cell and "\t" in cell for cell in cells)


def _misquoted(taken: list[Line], too_long: bool, header: Header, reading: Reading) -> list[str] | LeftOut:
    number, line = taken[0]
    if too_long and len(taken) == 1:
        return reading.bad(number, TOO_LONG, "Split it")
    if header.separator == "\t" and len(cells := line.rstrip("\n").split("\t")) == len(header.cells):
        # Many programs write TSV without any quoting.
        reading.note("had quotes that were read as text", f"{reading.name} has stray quotes, which were read as text.")
        return cells
    cause = f"has a quote that is not closed, or {TOO_LONG}" if too_long else "has a quote that is not properly closed"
    return reading.bad(number, cause, "Close it and double each quote inside it")


def _sample(records: Iterator[Cells], count: int) -> list[Cells]:
    sample, size = [], 0
    for number, cells in records:
        sample.append((number, cells))
        size += sum(map(len, cells)) if isinstance(cells, list) else 0
        if len(sample) == count or size > SAMPLE_CHARACTERS:
            break
    return sample
