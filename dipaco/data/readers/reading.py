"""What all readers share: the rows that they give, their limits, and how they speak to the user."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from dipaco.run.config import DataConfig
from dipaco.run.errors import DipacoError, plain

MAX_RECORD_CHARACTERS = 16_000_000
MAX_NESTING = 100
NOTES_OF_A_KIND = 5

NO_TEXT = "had no text"
BAD_RECORD = "were bad records"
NOT_DATA = "were lone JSON objects with no text field"
REPEATED_HEADER = "repeated a table's header"

TOO_LONG = f"is over the limit of {MAX_RECORD_CHARACTERS:,} characters"
TOO_DEEP = f"is nested over the limit of {MAX_NESTING} levels"
NAME_THE_FIELD = "name the field with the text by --set data.text_field=NAME"


@dataclass(frozen=True)
class LeftOut:
    """A row that gives no document."""

    reason: str  # reads well after a count
    where: str  # file, line and cause


Row = str | LeftOut


class Twice:
    """The value of a key that one JSON object gives twice, differently."""


_HALF_A_CHARACTER = re.compile("[\ud800-\udc7f\udd00-\udfff]")  # the other surrogates stand for bad bytes
_KINDS = {bool: "true or false", list: "a list", dict: "an object", Twice: "two different values"}


class Part(Protocol):
    """One file, here or on the hub."""

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int:
        """Bytes as stored."""

    @property
    def modified_ns(self) -> int: ...

    def fingerprint(self, whole: bool) -> str:
        """A SHA-256 that changes with the content: with all of it, or only with its size and its two ends."""

    def rows(self) -> Iterator[Row]:
        """One for each record, the same on every call and machine."""


class Notes:
    """Sentences for the user. A million files alike must not make a million of them."""

    def __init__(self) -> None:
        self.sentences: list[str] = []
        self._counts: Counter[str] = Counter()

    def add(self, kind: str, sentence: str) -> None:
        """`kind` ends the sentence "More files than these ..."."""
        if self._counts[kind] <= NOTES_OF_A_KIND and sentence not in self.sentences:
            self._counts[kind] += 1
            self.sentences.append(
                sentence if self._counts[kind] <= NOTES_OF_A_KIND else f"More files than these {kind}."
            )


class Reading:
    """One pass over one file."""

    def __init__(self, name: str, config: DataConfig, notes: Notes, alone: bool = True) -> None:
        self.name = shown(name)
        self.alone = alone  # not just found in a folder or by a pattern
        self.config = config
        self.note = notes.add
        self.unit = "line"
        self.encoding = "UTF-8"

    def at(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"

    def bad(self, number: int, cause: str, remedy: str = "Mend it") -> LeftOut:
        """Refuses a record, unless the user chose to skip such records."""
        where = f"{self.at(number)} {cause}"
        if self.config.skip_bad_records:
            return LeftOut(BAD_RECORD, where)
        raise DipacoError(f"{where}. {remedy}, or skip such records with --set data.skip_bad_records=true.")

    def undecodable(self, number: int) -> LeftOut:
        remedy = "Mend it, name the file's encoding with --set data.encoding=NAME"
        return self.bad(number, f"is not valid {self.encoding} text", remedy)

    def has_nul(self, number: int) -> LeftOut:
        return self.bad(number, "has a NUL byte, so it is not text", "Save the file as UTF-8")

    def row(self, number: int, text: object) -> Row:
        """What becomes of the value in a record's text field."""
        if text is not None and not isinstance(text, str):
            kind = _KINDS.get(type(text), "a number")
            return self.bad(number, f"has {kind} where its text should be", f"Mend it, {NAME_THE_FIELD}")
        if not text or text.isspace():
            return LeftOut(NO_TEXT, f"{self.at(number)} has no text")
        if len(text) > MAX_RECORD_CHARACTERS:
            return self.bad(number, TOO_LONG, "Split it")
        if is_unicode(text):
            return text
        if half := _HALF_A_CHARACTER.search(text):
            cause = f"has the escape \\u{ord(half[0]):x}, which is half a character, as of an emoji that was cut"
            return self.bad(number, cause, "Delete it")
        return self.undecodable(number)


def is_unicode(text: str) -> bool:
    """False with a lone surrogate, which is also what bytes that can't be decoded become."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def encodable(name: object) -> str:
    """A path, with any bytes that are not UTF-8 spelled out."""
    return str(name).encode(errors="surrogateescape").decode(errors="backslashreplace")


def shown(name: object) -> str:
    return plain(encodable(name), 1000)
