"""What all readers share: the rows that they give, their limits, and their notes and errors for the user."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from dipaco.run.config import DataConfig
from dipaco.run.errors import DipacoError, plain
from dipaco.run.files import is_mostly_utf8

MAX_RECORD_CHARACTERS = 16_000_000
MAX_NESTING = 100
MAX_EXPANSION = 500  # text shrinks to between a third and a twentieth
FREE_BYTES = 64_000_000  # this much may be unpacked from a file of any size
NOTES_OF_A_KIND = 5

NO_TEXT = "had no text"
BAD_RECORD = "were bad records"

TOO_LONG = f"is over the limit of {MAX_RECORD_CHARACTERS:,} characters"
TOO_DEEP = f"is nested over the limit of {MAX_NESTING} levels"
NAME_THE_FIELD = "name the field with the text by --set data.text_field=NAME"
NAME_THE_ENCODING = "name the file's encoding with --set data.encoding=NAME"
_KINDS = {bool: "true or false", list: "a list", dict: "an object"}
_HALF_A_CHARACTER = re.compile("[\ud800-\udc7f\udd00-\udfff]")  # the other surrogates stand for bad bytes


@dataclass(frozen=True)
class LeftOut:
    """A row that gives no document."""

    reason: str  # reads well after a count
    where: str  # file, line and cause


Row = str | LeftOut


class Part(Protocol):
    """One source file, local or on the hub."""

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int:
        """Its bytes as stored."""

    @property
    def modified_ns(self) -> int: ...

    def fingerprint(self, whole: bool) -> str:
        """Return a SHA-256 of the `whole` content, or else of only its size and its two ends."""

    def rows(self) -> Iterator[Row]:
        """Yield a row for each record, the same on every call and machine."""


@dataclass
class Context:
    """What all the files of one `--data` share."""

    config: DataConfig
    end_markers: list[str] = field(default_factory=list)  # each ends a document of running text
    or_text: bool = False  # the field `text` will do in a file that lacks `data.text_field`
    by: str | None = None  # the field whose value labels each document
    field_names: list[str] = field(default_factory=list)  # with `by`, those of the first record
    notes: list[str] = field(default_factory=list)
    _counts: Counter[str] = field(default_factory=Counter)

    def note(self, kind: str, sentence: str) -> None:
        """Add a note for the user, up to a few of each kind. `kind` ends the sentence "More files than these"."""
        if self._counts[kind] <= NOTES_OF_A_KIND and sentence not in self.notes:
            self._counts[kind] += 1
            self.notes.append(sentence if self._counts[kind] <= NOTES_OF_A_KIND else f"More files than these {kind}.")


class Reading:
    """The state of one pass over one file, which words that file's notes and errors."""

    def __init__(self, name: str, context: Context, alone: bool) -> None:
        self.name = shown(name)
        self.context = context
        self.alone = alone  # not just found in a folder, in a dataset or by a pattern
        self.unit = "line"
        self.encoding = "UTF-8"
        self.is_guessed = False  # whether the encoding is a code page that we guessed

    def at(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"

    def note(self, kind: str, predicate: str) -> None:
        self.context.note(kind, f"{self.name} {predicate}")

    def bad(self, number: int, cause: str, remedy: str = "Mend it") -> LeftOut:
        """Raise for a bad record, or return it as left out if the user chose to skip such records."""
        where = f"{self.at(number)} {cause}"
        if self.context.config.skip_bad_records:
            return LeftOut(BAD_RECORD, where)
        raise DipacoError(f"{where}. {remedy}, or skip such records with --set data.skip_bad_records=true.")

    def row(self, number: int, text: object) -> Row:
        """Turn the value of a record's text field into a row."""
        if text is not None and not isinstance(text, str):
            kind = _KINDS.get(type(text), "a number")
            return self.bad(number, f"has {kind} where its text should be", f"Mend it, {NAME_THE_FIELD}")
        if not text or text.isspace():
            return LeftOut(NO_TEXT, f"{self.at(number)} has no text")
        if len(text) > MAX_RECORD_CHARACTERS:
            return self.bad(number, TOO_LONG, "Split it")
        return self.garbled(number, text) or text

    def garbled(self, number: int, text: str) -> LeftOut | None:
        """Treat a text that was decoded wrongly as a bad record. Return None for a sound one."""
        if text.isascii():
            return None
        if self.is_guessed and is_mostly_utf8(text.encode(self.encoding, "replace")):
            return self.bad(number, "is UTF-8, but the file's start is not", f"Mend it, {NAME_THE_ENCODING}")
        try:
            text.encode()
        except UnicodeEncodeError:  # a lone surrogate, which is also what bytes that can't be decoded become
            if half := _HALF_A_CHARACTER.search(text):
                cause = f"has the escape \\u{ord(half[0]):x}, which is half a character, as of an emoji that was cut"
                return self.bad(number, cause, "Delete it")
            return self.bad(number, f"is not valid {self.encoding} text", f"Mend it, {NAME_THE_ENCODING}")
        return None

    def check_expansion(self, stored: int, unpacked: int) -> None:
        """Refuse a decompression bomb."""
        if unpacked > most_unpacked(stored):
            raise DipacoError(
                f"{self.name} unpacks to over {MAX_EXPANSION} times its size, which is the limit. "
                "If it really is text, save it as text or JSON Lines, without compression."
            )


def is_deeper(value: object, levels: int) -> bool:
    inside = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return inside is not None and (not levels or any(is_deeper(each, levels - 1) for each in inside))


def most_unpacked(stored: int) -> int:
    return max(FREE_BYTES, MAX_EXPANSION * stored)


def some_of(names: Sequence[str]) -> str:
    """Join the first three names for a message, and count the rest."""
    return shown(", ".join(names[:3])) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def encodable(name: object) -> str:
    """Return a path as text, with any bytes that are not UTF-8 spelled out."""
    return str(name).encode(errors="surrogateescape").decode(errors="backslashreplace")


def shown(name: object) -> str:
    """Return a path in a form that is safe for a message."""
    return plain(encodable(name), 1000)
