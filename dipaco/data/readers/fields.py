"""Looks up the fields or columns that hold the text, and takes it from each record."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from operator import getitem
from typing import Any

from dipaco.data.readers.chats import chat_fields, chat_row, holds_turns
from dipaco.data.readers.labels import labelled_row
from dipaco.data.readers.reading import NAME_THE_FIELD, LeftOut, Reading, Row
from dipaco.run.errors import DipacoError, plain

USUAL_NAMES = ("content", "contents", "raw_content", "body", "document", "article", "markdown", "txt")
_IN_BRACES = re.compile(r"\{([^{}]*\w[^{}]*)\}")
_PART = re.compile(r"(?:^|,)\s*(system|user|input|assistant|history|tools)\s*=([^,]+)")
_SEVERAL = "If files differ, list several names, as in data.text_field=Review,text."

NumberedRecord = tuple[int, object]  # with its line; a `LeftOut` stands for one that could not be parsed


class NoField(DipacoError):
    """A file has none of the fields that could hold its text."""

    names: Sequence[str] = ()  # those that the file has


@dataclass(frozen=True)
class Fields:
    """The fields that make up a document: a single one, several that a template joins, or a conversation's."""

    names: list[str]
    between: list[str]  # a template's own text: before, between and after its fields
    parts: Sequence[str] = ()  # of a conversation, one for each name. "text" stands in where the others are empty

    def row(self, number: int, values: Sequence[object], reading: Reading) -> Row:
        """Build a row from one record's values of these fields."""
        if self.parts:
            parts = dict(zip(self.parts, values, strict=True))
            if "text" in parts and not (holds_turns(parts["turns"]) if "turns" in parts else parts["assistant"]):
                return reading.row(number, parts["text"])
            return chat_row(number, parts, reading)
        if not self.between:
            # A text may itself be a file of JSON, so only a field that isn't for text can spell out turns.
            is_text = _prefers_text(reading) or folded(self.names[0]) in ("text", *USUAL_NAMES)
            is_chat = holds_turns(values[0]) and not (is_text and isinstance(values[0], str))
            return chat_row(number, {"turns": values[0]}, reading) if is_chat else reading.row(number, values[0])
        if odd := next((value for value in values if value and isinstance(value, list | dict)), None):
            return reading.row(number, odd)
        texts = ["" if value in (None, [], {}) else str(value) for value in values]
        joined = self.between[0] + "".join(text + after for text, after in zip(texts, self.between[1:], strict=True))
        return reading.row(number, joined if any(map(str.strip, texts)) else None)


def folded(name: str) -> str:
    """Normalise a field's name, so that case, spacing and Unicode forms don't matter."""
    return unicodedata.normalize("NFKC", name).strip().lstrip("\ufeff").casefold()


def wanted(reading: Reading) -> list[Fields]:
    """Return the choices that `data.text_field` gives, best first. A name may have commas, so longer ones go first."""
    setting = reading.context.config.text_field or "text"
    last = [Fields(["text"], [])] * reading.context.or_text
    if len(pieces := _IN_BRACES.split(setting)) > 1:
        between = [piece.replace("\\n", "\n").replace("\\t", "\t") for piece in pieces[::2]]
        return [Fields(pieces[1::2], between), *last]
    if {"user", "assistant"} <= (parts := dict(_PART.findall(setting))).keys():
        return [Fields(list(parts.values()), [], list(parts)), *last]
    pieces = setting.split(",")
    names = (",".join(pieces[start:end]) for start in range(len(pieces)) for end in range(len(pieces), start, -1))
    return [Fields([name], []) for name in names if name.strip()] + last


def _prefers_text(reading: Reading) -> bool:
    """Return whether the run packs only text, so that what can be read as text is."""
    return reading.context.config.packing in ("buckets", "chunks")


def chat_among(keys: Iterable[str], reading: Reading) -> Fields | None:
    """Return the fields of a conversation, if a record with these keys is one and the user has named no other field."""
    setting = reading.context.config.text_field
    return _chat_among(tuple(keys), setting, reading.context.or_text, _prefers_text(reading))


@lru_cache(16)  # each record of a file asks
def _chat_among(keys: tuple[str, ...], setting: str | None, or_usual: bool, prefers_text: bool) -> Fields | None:
    names = {folded(key): key for key in keys}
    texts = ["text"] if "text" in names else [name for name in USUAL_NAMES if name in names]
    parts = chat_fields(names, bool(texts))
    named = {folded(name) for name in re.split(r"[,={}]", setting or "")}
    is_named = named == {parts.get("turns")}  # then the system's and the tools' fields still count
    if not parts or (setting and not is_named and (not or_usual or named & names.keys())):
        return None
    if len(texts) == 1 and not is_named:
        if prefers_text:
            return None
        parts["text"] = texts[0]
    return Fields([names[name] for name in parts.values()], [], list(parts))


def text_names(reading: Reading) -> set[str]:
    """Return every folded name that marks a column or a top-level key as the text."""
    names = {folded(name) for each in wanted(reading) for name in each.names}
    return {*names, *(() if reading.context.config.text_field else USUAL_NAMES)}


def path_to(name: str, record: dict[str, Any]) -> list[str]:
    """Return the keys that lead to a field in any letter case, or an empty list. A dot may lead into an object."""
    if name in record:
        return [name]
    name, keys = folded(name), {folded(key): key for key in record}
    if name in keys:
        return [keys[name]]
    for start, key in keys.items():
        if name.startswith(f"{start}."):
            if record[key] is None:
                return [key]
            if isinstance(record[key], dict) and (rest := path_to(name[len(start) + 1 :], record[key])):
                return [key, *rest]
    return []


def label_path(members: Sequence[tuple[str, object]], reading: Reading) -> list[str]:
    """Return the keys that lead to the field that labels documents. It is empty if none does, or it is not here."""
    if (name := reading.context.by) is None:
        return []
    record = dict(members)
    reading.context.field_names = reading.context.field_names or list(_names_in(record))
    if (path := path_to(name, record)) and [key for key, _ in members].count(path[0]) > 1:
        raise DipacoError(f"{reading.name} has several fields called {plain(name)!r}. Rename all but one.")
    return path


def choose(members: Sequence[tuple[str, object]], where: str, reading: Reading) -> Fields:
    """Choose the text's fields from a header or first record: the user's, `text`, or the only one with a usual name."""
    record, setting = dict(members), reading.context.config.text_field
    if chat := chat_among(record, reading):
        return _noted(chat, reading)
    listed = plain(", ".join(_names_in(record))) or "none"
    found = [each for each in wanted(reading) if all(path_to(name, record) for name in each.names)]
    usual = [key for key in record if folded(key) in USUAL_NAMES]
    if not found and (setting or len(usual) != 1):
        remedy = f"Set data.text_field to one of them. {_SEVERAL}" if setting else f"So {NAME_THE_FIELD}."
        error = NoField(f"{where} has no field {plain(setting or 'text')!r}, only: {listed}. {remedy}")
        error.names = list(record)
        raise error
    fields = found[0] if found else Fields(usual, [])
    for name in fields.names:
        if [key for key, _ in members].count(path_to(name, record)[0]) > 1:
            raise DipacoError(f"{where} has several fields called {plain(name)!r}. Rename all but one.")
    taken = plain(fields.names[0].strip())
    if (
        not fields.between
        and not fields.parts
        and folded(fields.names[0].split(",")[0]) != folded((setting or "text").split(",")[0])
    ):
        reading.note("had their text in another field", f"had its text taken from {taken!r}, out of: {listed}.")
    elif not reading.context.or_text and (unread := plain(", ".join(each.names[0] for each in found[1:]))):
        sentence = f"had its text taken from {taken!r}, and not: {unread}. To join fields, write '{{first}} {{next}}'."
        reading.note("had several of the named fields", sentence)
    return fields


def _noted(chat: Fields, reading: Reading) -> Fields:
    if "text" in chat.parts:
        *used, text = map(plain, chat.names)
        sentence = f"has its conversations read from {', '.join(used)}. To read {text!r}, set data.text_field={text}."
        reading.note("had both conversations and text", sentence)
    elif chat.parts[0] == "user" and not chat_among([*chat.names, "text"], reading):  # these names say less
        pairs = plain(",".join(f"{part}={name}" for part, name in zip(chat.parts, chat.names, strict=True)))
        reading.note("were read as conversations", f"was read as conversations, as with data.text_field={pairs}.")
    return chat


def _names_in(record: dict[str, Any]) -> Iterator[str]:
    for key, value in record.items():
        yield from [f"{key}.{name}" for name in _names_in(value)] if value and isinstance(value, dict) else [key]


def texts_of(records: Iterator[NumberedRecord], reading: Reading) -> Iterator[Row]:
    """Yield a row for each record, which is an object, a bare string or a list of turns."""
    fields, refusal, had_chats = None, None, False
    for number, record in records:
        if isinstance(record, LeftOut):
            yield record
        elif record is None or isinstance(record, str):
            yield reading.row(number, record)
        elif isinstance(record, list) and holds_turns(record):
            yield chat_row(number, {"turns": record}, reading)
        elif not isinstance(record, dict):
            yield reading.bad(number, "is not a JSON object or string", 'Make it look like {"text": "..."}')
        elif chat := chat_among(record, reading):  # by each record, as one may lack a field that others have
            had_chats = True
            yield _text_of(number, record, _noted(chat, reading), reading)
        else:
            try:
                fields = fields or choose(list(record.items()), reading.at(number), reading)
            except NoField as error:
                refusal = refusal or error
                if not reading.context.config.skip_bad_records:
                    raise
            yield _text_of(number, record, fields or wanted(reading)[0], reading)
    if refusal and not fields and not had_chats:  # a few records may lack the field, but not all
        raise refusal


def _text_of(number: int, record: dict[str, Any], fields: Fields, reading: Reading) -> Row:
    paths = [path_to(name, record) for name in fields.names]
    if all(paths):
        row = fields.row(number, [reduce(getitem, path, record) for path in paths], reading)
        label = label_path(list(record.items()), reading)
        return labelled_row(row, number, reduce(getitem, label, record) if label else None, reading)
    cause = f"has no field {plain(fields.names[paths.index([])])!r}, only: {plain(', '.join(record)) or 'none'}"
    return reading.bad(number, cause, f"Mend it, {NAME_THE_FIELD}")
