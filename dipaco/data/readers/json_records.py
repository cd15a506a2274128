"""JSON Lines, and JSON that holds a list of records or a single one. The content tells which, not the name."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice

from dipaco.data.readers.decoding import is_over, numbered_lines
from dipaco.data.readers.fields import Record, folded, is_wanted, names_the_text, texts_of
from dipaco.data.readers.json_cursor import DECODER, Cursor, TooLong, cause_of, is_too_deep
from dipaco.data.readers.reading import (
    MAX_NESTING,
    MAX_RECORD_CHARACTERS,
    NAME_THE_FIELD,
    NOT_DATA,
    TOO_DEEP,
    TOO_LONG,
    LeftOut,
    Reading,
    Row,
)
from dipaco.run.errors import DipacoError, plain

LIST_NAMES = {"data", "rows", "records", "items", "documents", "docs", "texts", "examples", "results"}
_OPENS_A_LIST = re.compile(r'\s*\[\s*([][{"]|$)')  # and is not a line such as "[INFO] Exporting"


def read_json(blocks: Iterator[str], reading: Reading, named_lines: bool) -> Iterator[Row]:
    lines, blocks = first_lines(blocks)
    if _is_json_lines(lines, named_lines):
        return texts_of(_line_records(blocks, reading), reading)
    return texts_of(_records(Cursor(blocks, reading), reading), reading)


def first_lines(blocks: Iterator[str]) -> tuple[list[str], Iterator[str]]:
    """Up to two lines that are not blank, and all the blocks again."""
    held: list[str] = []

    def holding() -> Iterator[str]:
        size = 0
        while size <= MAX_RECORD_CHARACTERS and (block := next(blocks, None)) is not None:
            held.append(block)
            size += len(block)
            yield block

    lines = (line.rstrip() for _, line in numbered_lines(holding(), MAX_RECORD_CHARACTERS))
    return list(islice(filter(None, lines), 2)), chain(held, blocks)


def is_object(line: str) -> bool:
    return line.lstrip().startswith("{") and isinstance(_parsed(line), dict)


def _parsed(line: str) -> object:
    try:
        return DECODER.decode(line)
    except (ValueError, RecursionError):
        return None


def _is_json_lines(lines: list[str], named_lines: bool) -> bool:
    if not lines:
        return True
    if len(lines) == 2 and isinstance(row := _parsed(lines[0]), list) and not all(isinstance(x, dict) for x in row):
        return True  # each line is a row whose cells have no names, which makes it a bad record
    if _OPENS_A_LIST.match(lines[0]) or lines[0].strip() == "{":
        return False
    if len(lines) == 2 and not lines[0].endswith(("[", ":")) and is_object(lines[1]):
        return True  # even if the first record is damaged
    return named_lines or (len(lines) == 2 and is_object(lines[0]))


def _line_records(blocks: Iterator[str], reading: Reading) -> Iterator[Record]:
    for number, line in numbered_lines(blocks, MAX_RECORD_CHARACTERS):
        if is_over(line, MAX_RECORD_CHARACTERS):
            yield number, reading.bad(number, TOO_LONG, "Split it")
            continue
        line = line.lstrip("\ufeff")  # files that were joined keep their byte-order marks
        if not line or line.isspace():
            continue
        try:
            record = DECODER.decode(line)
        except json.JSONDecodeError as error:
            yield number, reading.bad(number, cause_of(error), "Make each line one whole JSON object")
        except RecursionError:
            yield number, reading.bad(number, TOO_DEEP)
        else:
            yield number, reading.bad(number, TOO_DEEP) if is_too_deep(record) else record


def _records(cursor: Cursor, reading: Reading) -> Iterator[Record]:
    is_first = True
    while start := cursor.next_character():
        if start == "[":
            yield from _items(cursor)
        elif start == "{":
            yield from _in_object(cursor, reading, may_be_stray=is_first and not reading.alone)
        else:
            yield cursor.line, cursor.take()
        is_first = False


def _items(cursor: Cursor) -> Iterator[Record]:
    for _ in cursor.entries():
        yield cursor.line, cursor.take()


def _in_object(cursor: Cursor, reading: Reading, may_be_stray: bool) -> Iterator[Record]:
    """An object is a record if it has text of its own, or if it wraps no records."""
    line, whole = cursor.line, None
    try:
        whole = cursor.peek()
    except TooLong:
        only_member = False
    else:
        if _is_record(whole, reading):
            yield line, cursor.take()
            return
        only_member = isinstance(whole, dict) and len(whole) == 1 and not may_be_stray
    found, passed_over = False, list[str]()
    for record in _wrapped(cursor, reading, only_member, passed_over, depth=1):
        found = True
        yield record
    if not found and whole is None:
        raise DipacoError(
            f"{reading.at(line)} starts an object that {TOO_LONG}, and no list in it has a field 'text'. "
            "Split it, or name the field with the text by --set data.text_field=NAME."
        )
    if found:
        if passed_over:
            sentence = f"Beside the records in {reading.name}, {plain(passed_over[0])!r} and its like were not read."
            reading.note("had more than their records", sentence)
    elif may_be_stray and not _has_text(whole, reading) and not cursor.next_character():
        sentence = f"{reading.name} is one JSON object with no text field, so it was not read."
        reading.note(NOT_DATA, f"{sentence} If it is data, {NAME_THE_FIELD}.")
        yield line, LeftOut(NOT_DATA, f"{reading.at(line)} has no text field")
    else:
        yield line, whole


def _is_record(whole: object, reading: Reading) -> bool:
    """Text beside a list of records is taken for its title if the list is named as data, or the field is a guess."""
    if not isinstance(whole, dict) or not _has_text(whole, reading):
        return False
    lists = [key for key, value in whole.items() if isinstance(value, list) and value and _has_text(value[0], reading)]
    if not lists:
        return True
    if LIST_NAMES.intersection(map(folded, lists)) or not any(is_wanted(key, reading) for key in whole):
        return False
    sentence = f"The list {plain(lists[0])!r} in {reading.name} was not read, as its object has text of its own."
    reading.note("had lists that were not read", f"{sentence} To read the list, save it by itself.")
    return True


def _wrapped(
    cursor: Cursor, reading: Reading, only_member: bool, passed_over: list[str], depth: int
) -> Iterator[Record]:
    """`passed_over` gets the key of some text or object that gave no record, if there is one."""
    if depth > MAX_NESTING:
        raise DipacoError(cursor.refusal(TOO_DEEP))
    for key in cursor.entries():
        start = cursor.next_character()
        if start == "[":
            expected = only_member or folded(key) in LIST_NAMES or names_the_text(key, reading)
            yield from _if_documents(_items(cursor), key, expected, reading)
        elif start == "{" and is_wanted(key, reading):
            yield from _items(cursor)  # pandas saves a column as an object, keyed by row
        elif start == "{":
            inner = _wrapped(cursor, reading, False, passed_over, depth + 1)
            if (first := next(inner, None)) is None:
                passed_over[:] = [key]
            else:
                yield from chain([first], inner)
        elif isinstance(cursor.take(), str) and names_the_text(key, reading):
            passed_over[:] = [key]


def _if_documents(items: Iterator[Record], key: str, expected: bool, reading: Reading) -> Iterator[Record]:
    for first in items:
        if expected or _has_text(first[1], reading):
            reading.note("had their records in a list", f"{reading.name} was read from its list {plain(key)!r}.")
            yield first
            yield from items
        elif isinstance(first[1], dict | str):
            sentence = f"The list {plain(key)!r} in {reading.name} was not read, as it starts with no text field."
            reading.note("had lists that were not read", sentence)
        for _ in items:
            pass


def _has_text(record: object, reading: Reading) -> bool:
    return isinstance(record, dict) and any(
        names_the_text(name, reading) and not isinstance(value, dict | list) for name, value in record.items()
    )
