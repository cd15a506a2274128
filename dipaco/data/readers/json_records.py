"""Reads JSON Lines a line at a time with `json`, and streams JSON of any size with ijson."""

import io
import json
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from functools import partial
from itertools import chain
from typing import IO, Any

import ijson

from dipaco.data.readers.chats import LISTS_OF_TURNS, ROLE_KEYS, ROLES
from dipaco.data.readers.fields import USUAL_NAMES, NumberedRecord, chat_among, folded, text_names, texts_of
from dipaco.data.readers.reading import (
    MAX_NESTING,
    MAX_RECORD_CHARACTERS,
    NAME_THE_FIELD,
    TOO_DEEP,
    TOO_LONG,
    LeftOut,
    Reading,
    Row,
    is_deeper,
)
from dipaco.data.readers.streams import numbered_lines
from dipaco.run.errors import DipacoError, plain

JSON_LINES = re.compile(r"\s*\{.*\}[ \t]*\n\s*\{")
_ONE_VALUE = re.compile(r"\s*(\[\s*\{|[\[{][ \t]*\n)")
_LISTS_OF_TURNS = re.compile(r"""\s*\[\s*\{.*"(role|from)"\s*:.*\}\s*\][ \t]*\n\s*\[""")  # a line each
_ROLE_OF_A_TURN = re.compile(r"\.(item\.({0})|({0})\.item)$".format("|".join(ROLE_KEYS)))
_KEYS_SEARCHED = 100  # of one object
_DECODER = json.JSONDecoder(parse_int=Decimal)  # int() refuses very long numbers
_IJSON = ijson.get_backend("python")  # the one in C turns half a character into "?"
_AFTER_A_STRING = re.compile(r'(?<="[,}])(?=.)')  # ijson frees its buffer only if a piece ends outside a string

JsonEvent = tuple[str, str, Any]


def read_json(text: IO[str], head: str, named_lines: bool, reading: Reading) -> Iterator[Row]:
    """Read JSON or JSON Lines, as the content shows. Names often mislead: C4's JSON Lines end in .json.gz."""
    is_lines = not _ONE_VALUE.match(head) if named_lines else JSON_LINES.match(head)
    is_lines = is_lines or _LISTS_OF_TURNS.match(head)
    return texts_of(_lines(text, reading) if is_lines else _values(text, head, reading), reading)


def _lines(text: IO[str], reading: Reading) -> Iterator[NumberedRecord]:
    for number, line in numbered_lines(text):
        if len(line) - line.endswith("\n") > MAX_RECORD_CHARACTERS:
            yield number, reading.bad(number, TOO_LONG, "Split it")
        elif (line := line.lstrip("\ufeff")).strip():  # files that were joined keep their byte-order marks
            try:
                record = _DECODER.decode(line)
            except json.JSONDecodeError as error:
                cause = f"is not valid JSON ({error.msg.removesuffix(' at').removesuffix(' starting').lower()})"
                yield number, reading.bad(number, cause, "Make each line one whole JSON object")
            except RecursionError:
                yield number, reading.bad(number, TOO_DEEP)
            else:
                yield number, reading.bad(number, TOO_DEEP) if is_deeper(record, MAX_NESTING) else record


class _JsonParser:
    """Runs ijson within the limits on size and nesting. It is fed by the line, so that a message can name one."""

    def __init__(self, text: IO[str], reading: Reading) -> None:
        self.line = 1
        self.held = 0  # characters since the last record
        self._text, self._reading = text, reading

    def refusal(self, cause: str) -> DipacoError:
        remedy = "Mend it, or save the file as JSON Lines, which may have NaN and in which bad records can be skipped."
        return DipacoError(f"{self._reading.at(self.line)} {cause}. {remedy}")

    def events(self) -> Iterator[JsonEvent]:
        try:
            yield from _IJSON.parse(self._shallow())
        except (ijson.JSONError, ValueError) as error:
            cause = re.sub(r" at:? (\d+|line .*)$", "", str(error))  # positions count from ijson's buffer
            raise self.refusal(f"is not valid JSON ({plain(cause, 80)})") from None

    def _shallow(self) -> Iterator[tuple[str, Any]]:
        depth, parser = 0, _IJSON.basic_parse_coro(events := ijson.sendable_list(), multiple_values=True)
        try:
            for piece in chain(self._pieces(), [None]):
                parser.send(piece) if piece else parser.close()
                for event, value in events:
                    depth += event.startswith("start") - event.startswith("end")
                    if depth > MAX_NESTING:
                        raise self.refusal(TOO_DEEP)
                    yield event, value
                events.clear()
        finally:
            with suppress(ijson.JSONError, ValueError):  # or a parser that is left midway prints a traceback
                parser.close()

    def _pieces(self) -> Iterator[bytes]:
        ended = False
        for line in iter(partial(self._text.readline, 1 << 16), ""):
            self.line, ended = self.line + ended, line.endswith("\n")
            if "\udcff" in line:
                raise self.refusal(f"is not valid {self._reading.encoding} text, so check data.encoding")
            for piece in _AFTER_A_STRING.split(line):
                self.held += len(piece)
                if self.held > MAX_RECORD_CHARACTERS:
                    raise self.refusal(f"has a record that {TOO_LONG}")
                yield piece.encode()


def _values(text: IO[str], head: str, reading: Reading) -> Iterator[NumberedRecord]:
    """Yield a JSON file's records: a list's items, even inside an object; a pandas column; or whole objects."""
    parser, place = _JsonParser(text, reading), "item"
    events = parser.events() if head.strip() else iter(())
    if head.lstrip().startswith("{") and (chats := _place_of_chats(head, reading)) is not None:
        if place := chats:
            reading.note("had their records in a member", f"was read from its member {_member(place)}, and no other.")
    elif head.lstrip().startswith("{"):
        places, is_stray = list[str](), False
        with suppress(DipacoError):  # the start may end anywhere, and a real fault is met again below
            deque(_under_one_prefix(_JsonParser(io.StringIO(head), reading).events(), places, reading), maxlen=0)
            is_stray = not places and not reading.alone
        if is_stray:
            reading.note("had no text field", f"has no text field, so was not read. If it is data, {NAME_THE_FIELD}.")
            yield 1, LeftOut("were lone JSON objects with no text field", f"{reading.at(1)} has no text field")
            return
        places = places[:1] or [""]
        place, events = places[0], _under_one_prefix(events, places, reading)
        if place:
            reading.note("had their records in a member", f"was read from its member {_member(place)}, and no other.")
    is_column = place != "" and place.rpartition(".")[2] != "item"
    for record in (value for _, value in _IJSON.kvitems(events, place)) if is_column else _IJSON.items(events, place):
        parser.held = 0
        yield parser.line, record


def _place_of_chats(head: str, reading: Reading) -> str | None:
    """Return the ijson prefix of the first record of chat data at a file's start: the file itself, or a list's item."""
    keys = defaultdict[str, list[str]](list)
    with suppress(DipacoError):
        for prefix, event, value in _JsonParser(io.StringIO(head), reading).events():
            outer, _, key = prefix.rpartition(".")
            if event == "start_map":
                keys[prefix] = []
            elif event == "string" and (role := _ROLE_OF_A_TURN.search(prefix)) and folded(value) in ROLES:
                outer, _, key = prefix[: role.start()].rpartition(".")  # the field that has this turn
            elif folded(key) in LISTS_OF_TURNS:  # a messenger's export has such a field too, with other things in it
                continue
            if event == "string" and outer.rpartition(".")[2] in ("", "item") and len(keys[outer]) < _KEYS_SEARCHED:
                keys[outer].append(key)
                is_lone = not outer and not reading.alone  # it may be settings, with an `input` and an `output`
                if chat_among([*keys[outer], *["text"] * is_lone], reading):
                    return outer
    return None


def _under_one_prefix(events: Iterator[JsonEvent], places: list[str], reading: Reading) -> Iterator[JsonEvent]:
    """Pass events on, and add to `places` the ijson prefix under which the text is found. Raise at a second one."""
    names = text_names(reading)
    for prefix, event, value in events:
        outer, in_list, name = (f"{prefix}.{value}" if event == "map_key" else prefix).partition(".item.")
        place = None
        if in_list and event == "map_key" and folded(name) in names:
            place = f"{outer}.item"
        elif not in_list and event in ("string", "start_array", "start_map") and folded(prefix) in names:
            is_column = folded(prefix) not in USUAL_NAMES
            place = {"string": "", "start_array": f"{prefix}.item", "start_map": prefix if is_column else None}[event]
        if place is not None and place not in places:
            places.append(place)
            if len(places) > 1:
                both = " and in ".join(_member(each) if each else "a field of its own" for each in places)
                raise DipacoError(f"{reading.name} has text in {both}. Save the records by themselves, as one list.")
        yield prefix, event, value


def _member(place: str) -> str:
    return repr(plain(place.removesuffix(".item")))
