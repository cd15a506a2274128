"""JSON Lines, and JSON that holds a list of records or a single one. The content tells which, not the name."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice

from dipaco.data.readers.decoding import is_over, numbered_lines
from dipaco.data.readers.fields import Record, folded, names_the_text, texts_of
from dipaco.data.readers.json_cursor import DECODER, Cursor, TooLong, cause_of, is_too_deep
from dipaco.data.readers.reading import MAX_NESTING, MAX_RECORD_CHARACTERS, TOO_DEEP, TOO_LONG, Reading, Row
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
    try:
        return line.lstrip().startswith("{") and isinstance(DECODER.decode(line), dict)
    except (ValueError, RecursionError):
        return False


def _is_json_lines(lines: list[str], named_lines: bool) -> bool:
    if not lines:
        return True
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
    while start := cursor.next_character():
        if start == "[":
            yield from _items(cursor)
        elif start == "{":
            yield from _in_object(cursor, reading)
        else:
            yield cursor.line, cursor.take()


def _items(cursor: Cursor) -> Iterator[Record]:
    for _ in cursor.entries():
        yield cursor.line, cursor.take()


def _in_object(cursor: Cursor, reading: Reading) -> Iterator[Record]:
    """An object is a record if it has text of its own, or if it wraps no records."""
    line, whole = cursor.line, None
    try:
        whole = cursor.peek()
    except TooLong:
        only_member = False
    else:
        if _has_text(whole, reading):
            yield line, cursor.take()
            return
        only_member = isinstance(whole, dict) and len(whole) == 1
    found = False
    for record in _wrapped(cursor, reading, only_member, depth=1):
        found = True
        yield record
    if not found and whole is None:
        raise DipacoError(
            f"{reading.at(line)} starts an object that {TOO_LONG}, and no list in it has a field 'text'. "
            "Split it, or name the field with the text by --set data.text_field=NAME."
        )
    if not found:
        yield line, whole


def _wrapped(cursor: Cursor, reading: Reading, only_member: bool, depth: int) -> Iterator[Record]:
    if depth > MAX_NESTING:
        raise DipacoError(cursor.refusal(TOO_DEEP))
    for key in cursor.entries():
        start = cursor.next_character()
        if start == "[":
            expected = only_member or folded(key) in LIST_NAMES or names_the_text(key, reading)
            yield from _if_documents(_items(cursor), key, expected, reading)
        elif start == "{" and folded(key) == folded(reading.config.text_field or "text"):
            yield from _items(cursor)  # pandas saves a column as an object, keyed by row
        elif start == "{":
            yield from _wrapped(cursor, reading, False, depth + 1)
        else:
            cursor.take()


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
