"""Finds the field or column that holds the text, and takes it from each record."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain

from dipaco.data.readers.reading import NAME_THE_FIELD, LeftOut, Reading, Row
from dipaco.run.errors import DipacoError, plain

USUAL_NAMES = {"content", "contents", "raw_content", "body", "document", "article", "markdown"}
SAMPLE_RECORDS = 100
SAMPLE_CHARACTERS = 1_000_000
SHARE_OF_LETTERS = 0.9
_SEVERAL = "If files differ, list several names, as in data.text_field=Review,text."

Record = tuple[int, object]  # with its line; a `LeftOut` stands for one that could not be parsed


def folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().lstrip("\ufeff").casefold()


@lru_cache(maxsize=8)
def _wanted(text_field: str | None) -> dict[str, str]:
    """The names in the setting, in order, by their folded form. A name may have commas, so longer ones go first."""
    pieces = (text_field or "text").split(",")
    names = (",".join(pieces[start:end]) for start in range(len(pieces)) for end in range(len(pieces), start, -1))
    return {folded(name): name for name in names if name.strip()}


def is_wanted(name: str, reading: Reading) -> bool:
    return folded(name) in _wanted(reading.config.text_field)


def names_the_text(name: str, reading: Reading) -> bool:
    return is_wanted(name, reading) or (not reading.config.text_field and folded(name) in USUAL_NAMES)


def plainly_named(names: Sequence[str], reading: Reading) -> str | None:
    """The first field that the user named, or else `text`, in any letter case."""
    present = set(map(folded, names))
    wanted = next((name for key, name in _wanted(reading.config.text_field).items() if key in present), None)
    if wanted is None:
        return None
    matches = [name for name in names if name == wanted] or [name for name in names if folded(name) == folded(wanted)]
    if len(matches) > 1:
        raise DipacoError(f"{reading.name} has {len(matches)} fields called {plain(wanted)!r}. Rename all but one.")
    return matches[0]


def choose_field(names: Sequence[str], sample: Iterable[Mapping[str, object]], where: str, reading: Reading) -> str:
    named = reading.config.text_field
    if (field := plainly_named(names, reading)) is not None:
        if named and folded(field.split(",")[0]) != folded(first := named.split(",")[0]):  # it may be misspelt
            sentence = f"{reading.name} has no field {plain(first)!r}, so its text was taken from {plain(field)!r}."
            reading.note("lacked the first field that data.text_field names", sentence)
        return field
    listed = plain(", ".join(names)) or "none"
    if named:
        raise DipacoError(
            f"{where} has no field {plain(named)!r}, only: {listed}. Set data.text_field to one of them. {_SEVERAL}"
        )
    letters: Counter[str | None] = Counter()
    for record in sample:
        # Letters in lists and objects count for no field, so that a chat's title is not taken for its text.
        for name, value in record.items():
            letters[name if isinstance(value, str) else None] += _letters(value)
    usual = [name for name in names if folded(name) in USUAL_NAMES and letters[name]]
    fullest = [name for name in names if letters[name] > SHARE_OF_LETTERS * letters.total()]
    found = [name for name in usual if name in fullest] or usual + fullest  # the two signs must not disagree
    if len(found) != 1 or letters[None] > SHARE_OF_LETTERS * letters.total():
        raise DipacoError(
            f"{where} has no field 'text', and it isn't clear which of these holds the text: {listed}. "
            f"Name it with --set data.text_field=NAME. {_SEVERAL}"
        )
    reading.note(
        "had their text in another field than 'text'",
        f"The text of {reading.name} was taken from {plain(found[0])!r}, out of: {listed}. "
        "To take another, use --set data.text_field=NAME.",
    )
    return found[0]


def texts_of(records: Iterator[Record], reading: Reading) -> Iterator[Row]:
    """The rows of records that each name their own fields, or are bare strings."""
    field = None
    for first in records:
        if isinstance(first[1], dict):
            sample = _sample(first, records, reading)
            objects = [record for _, record in sample if isinstance(record, dict)]
            names = list(dict.fromkeys(chain.from_iterable(objects)))
            field = choose_field(names, objects, reading.at(first[0]), reading)
            records = chain(sample, records)
            break
        yield _bare(*first, reading)
    for number, record in records:
        if not isinstance(record, dict):
            yield _bare(number, record, reading)
        elif field in record:
            yield reading.row(number, record[field])
        else:
            yield _in_other_case(number, record, str(field), reading)


def _sample(first: Record, records: Iterator[Record], reading: Reading) -> list[Record]:
    sample, size = [], 0
    for number, record in chain([first], records):
        sample.append((number, record))
        if isinstance(record, dict) and plainly_named(list(record), reading) is not None:
            break
        size += len(str(record))
        if len(sample) == SAMPLE_RECORDS or size > SAMPLE_CHARACTERS:
            break
    return sample


def _letters(value: object) -> int:
    if isinstance(value, list | dict):
        return sum(map(_letters, value.values() if isinstance(value, dict) else value))
    return sum(map(str.isalpha, value[:10_000])) if isinstance(value, str) else 0


def _bare(number: int, record: object, reading: Reading) -> Row:
    if isinstance(record, LeftOut):
        return record
    if record is None or isinstance(record, str):
        return reading.row(number, record)
    return reading.bad(number, "is not a JSON object or string", 'Make it look like {"text": "..."}')


def _in_other_case(number: int, record: dict[str, object], field: str, reading: Reading) -> Row:
    for name, value in record.items():
        if folded(name) == folded(field):
            return reading.row(number, value)
    cause = f"has no field {plain(field)!r}, only: {plain(', '.join(record)) or 'none'}"
    return reading.bad(number, cause, f"Mend it, {NAME_THE_FIELD}")
