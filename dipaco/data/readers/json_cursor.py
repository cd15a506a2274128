"""Steps through JSON of any size, holding one value at a time."""

import json
import re
from collections.abc import Iterator

from dipaco.data.readers.reading import MAX_NESTING, MAX_RECORD_CHARACTERS, TOO_DEEP, TOO_LONG, Reading, Twice
from dipaco.run.errors import DipacoError

_NOT_SPACE = re.compile(r"[^ \t\n\r\ufeff]")
_LONGEST_TOKEN = 16  # a number, a constant or an escape that a block's end cuts lies this near to that end


def _object_of(pairs: list[tuple[str, object]]) -> dict[str, object]:
    members = dict(pairs)
    if len(members) < len(pairs):
        members |= {key: Twice() for key, value in pairs if isinstance(value, str) and value != members[key]}
    return members


# Numbers are never used, and int() refuses very long ones.
DECODER = json.JSONDecoder(parse_int=float, object_pairs_hook=_object_of)


class TooLong(DipacoError):
    """The value at the cursor can't be held whole. The cursor has not moved."""


def is_too_deep(value: object) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        if not level:
            break
        level = [
            inner
            for outer in level
            for inner in (outer.values() if isinstance(outer, dict) else outer)
            if isinstance(inner, (dict, list))
        ]
    return bool(level)


def cause_of(error: json.JSONDecodeError) -> str:
    return f"is not valid JSON ({error.msg.removesuffix(' at').removesuffix(' starting').lower()})"


class Cursor:
    def __init__(self, blocks: Iterator[str], reading: Reading) -> None:
        self.line = 1
        self._blocks = blocks
        self._reading = reading
        self._text = ""
        self._at = 0

    def next_character(self) -> str:
        """Passes over white space only. Empty at the end of the file."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def peek(self) -> object:
        return self._parse()[0]

    def take(self) -> object:
        value, end = self._parse()
        self._move_to(end)
        return value

    def entries(self) -> Iterator[str]:
        """Enters a list or object and stops at each value, which the caller must pass. Gives an object's keys."""
        closing = "]" if self._expect("[{") == "[" else "}"
        while self.next_character() != closing:
            key = ""
            if closing == "}":
                if self.next_character() != '"':
                    self._expect('"')
                key = str(self.take())
                self._expect(":")
                self.next_character()
            yield key
            if self._expect("," + closing) == closing:
                return
        self._expect(closing)

    def refusal(self, cause: str, lines_on: int = 0) -> str:
        return (
            f"{self._reading.at(self.line + lines_on)} {cause}. "
            "Mend it, or save the file as JSON Lines, in which bad records can be skipped."
        )

    def _expect(self, allowed: str) -> str:
        character = self.next_character()
        if not character or character not in allowed:
            cause = f"expecting {' or '.join(map(repr, allowed))}" if character else "the file is cut short"
            raise DipacoError(self.refusal(f"is not valid JSON ({cause})"))
        self._at += 1
        return character

    def _parse(self) -> tuple[object, int]:
        self.next_character()
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
            except RecursionError:
                raise DipacoError(self.refusal(TOO_DEEP)) from None
            except json.JSONDecodeError as error:
                unfinished = error.msg.startswith("Unterminated") or error.pos + _LONGEST_TOKEN > len(self._text)
                if unfinished and len(self._text) - self._at > MAX_RECORD_CHARACTERS:
                    raise TooLong(self.refusal(TOO_LONG)) from None
                if not (unfinished and self._read_more()):
                    lines_on = self._text.count("\n", self._at, error.pos)
                    raise DipacoError(self.refusal(cause_of(error), lines_on)) from None
                continue
            if end - self._at > MAX_RECORD_CHARACTERS:
                raise TooLong(self.refusal(TOO_LONG))
            if end + _LONGEST_TOKEN > len(self._text) and self._read_more():
                continue
            if is_too_deep(value):
                raise DipacoError(self.refusal(TOO_DEEP))
            return value, end

    def _read_more(self) -> bool:
        """Doubles what is held, up to the limit, so that a long value is parsed only a few times."""
        held = len(self._text) - self._at
        blocks, size = [], 0
        for block in self._blocks:
            blocks.append(block)
            size += len(block)
            if size > max(0, min(held, MAX_RECORD_CHARACTERS - held)):
                break
        if size:
            self._text, self._at = "".join([self._text[self._at :], *blocks]), 0
        return size > 0

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._at, position)
        self._at = position
