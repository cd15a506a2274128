"""Labels each document with the value that its record has in one field, for `eval --by`."""

import math
import unicodedata
from collections.abc import Iterable
from decimal import Decimal

from dipaco.data.conversation import Labelled
from dipaco.data.readers.reading import Context, LeftOut, Reading, Row
from dipaco.run.errors import DipacoError, plain

MAX_VALUES = 1000
MAX_VALUE_CHARACTERS = 200


class BadLabel(ValueError):
    """Its text says what the value is, as in "a list"."""


def label_of(value: object) -> str | None:
    """Return a value as text that is the same in every format, or None for an empty one."""
    if isinstance(value, list | tuple | dict):
        raise BadLabel("an object" if isinstance(value, dict) else "a list")
    if isinstance(value, Decimal) and value.as_tuple().exponent:
        value = float(value)
    if value is None or (isinstance(value, float) and math.isnan(value)):  # pandas writes NaN for an empty cell,
        return None
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:  # and then 2.0 for its column's 2
        value = int(value)
    text = unicodedata.normalize("NFC", str(value).lower() if isinstance(value, bool) else str(value)).strip()
    if len(text) > MAX_VALUE_CHARACTERS:
        raise BadLabel(f"more characters than the limit of {MAX_VALUE_CHARACTERS}")
    return text or None


def with_label(document: str, label: str | None) -> Labelled:
    labelled = document if isinstance(document, Labelled) else Labelled(document)
    labelled.label = label
    return labelled


def labelled_row(row: Row, number: int, value: object, reading: Reading) -> Row:
    """Label a row with its record's value of the field, if a field was asked for."""
    if isinstance(row, LeftOut) or (field := reading.context.by) is None:
        return row
    try:
        label = label_of(value)
    except BadLabel as error:
        raise DipacoError(
            f"{reading.at(number)} has {error} in {plain(field)!r}. Give --by a field with a short text, a number or "
            "a boolean. A dot leads into an object, as in meta.source."
        ) from None
    return reading.garbled(number, label or "") or with_label(row, label)


def labels_in(documents: Iterable[str]) -> set[str]:
    """Return the documents' labels, or raise as soon as there are too many."""
    labels = set[str]()
    for document in documents:
        if isinstance(document, Labelled) and document.label is not None:
            labels.add(document.label)
        if len(labels) > MAX_VALUES:
            raise DipacoError(
                f"There are more values to report by than the limit of {MAX_VALUES:,}. Choose a field that many "
                "documents share, such as their source."
            )
    return labels


def require_labels(documents: Iterable[str], context: Context) -> None:
    """Read the documents, and raise unless their labels make a table."""
    if labels_in(documents):
        return
    field = plain(context.by or "")
    if not context.field_names:
        raise DipacoError(
            f"--data has no records with fields, so no {field!r}. Text files have none, and nor has JSON that holds "
            "strings or columns. Give JSON Lines, a JSON list of objects, CSV, Parquet or Arrow, or leave out --by."
        )
    raise DipacoError(
        f"No record of --data has a value in a field {field!r}. The first has the fields: "
        f"{plain(', '.join(context.field_names))}. Give --by one that has values."
    )
