"""Tells a file's format, from its first bytes or else its name, and hands it to that format's reader."""

import re
import tempfile
from collections.abc import Iterator
from itertools import chain
from pathlib import PurePath
from typing import IO

from dipaco.data.readers import compression
from dipaco.data.readers.decoding import decoded
from dipaco.data.readers.json_records import first_lines, is_object, read_json
from dipaco.data.readers.reading import Reading, Row
from dipaco.data.readers.running_text import read_running_text
from dipaco.data.readers.tables import read_table
from dipaco.run.errors import DipacoError

READABLE = "text, Markdown, JSON Lines, JSON, CSV, TSV, Parquet or Arrow"
FORMATS = {
    **dict.fromkeys([".txt", ".text", ".md", ".markdown", ".rst"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson", ".jsonlines"], "JSON Lines"),
    ".json": "JSON",
    **dict.fromkeys([".csv", ".tsv", ".tab"], "table"),
    **dict.fromkeys([".parquet", ".pq"], "Parquet"),
    **dict.fromkeys([".arrow", ".arrows", ".feather", ".ipc"], "Arrow"),
}
_COLUMNAR = {"Parquet": rb"PAR1[\0\x15]", "Arrow": rb"ARROW1\0\0|\xff\xff\xff\xff"}
_UNREADABLE = {
    rb"PK\x03\x04": f"a zip archive or an Office file. Unpack it, or export it as {READABLE}",
    rb"(?s).{257}ustar(\0|  \0)": "a tar archive. Unpack it, and give the folder",
    rb"%PDF-": f"a PDF. Export it as {READABLE}",
    rb"\xd0\xcf\x11\xe0": f"an Office file. Export it as {READABLE}",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a": f"an image. Give {READABLE}",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Fetch that with `git lfs pull`",
}
_JSON_LIST = re.compile(r'\s*\[\s*\{\s*"')


def format_of(name: str) -> str | None:
    """What a file's name says that it holds."""
    path = PurePath(name.lower().rstrip())
    return FORMATS.get((path.with_suffix("") if path.suffix in compression.SUFFIXES else path).suffix)


def read_file(file: IO[bytes], name: str, reading: Reading) -> Iterator[Row]:
    packed = compression.compression_of(file) is not None
    blocks = compression.unpacked(file, reading.name)
    if not (start := next(blocks, b"")):
        return
    for magic, what in _UNREADABLE.items():
        if re.match(magic, start):
            raise DipacoError(f"{reading.name} is {what}.")
    blocks = chain([start], blocks)
    kind = next((kind for kind, magic in _COLUMNAR.items() if re.match(magic, start)), format_of(name))
    if kind not in _COLUMNAR:
        yield from _read_text(decoded(blocks, reading), kind, reading)
        return
    from dipaco.data.readers.columnar import read_columnar

    if packed:
        with tempfile.TemporaryFile() as copy:  # these formats are read from their end
            copy.writelines(blocks)
            yield from read_columnar(copy, kind, reading)
    else:
        yield from read_columnar(file, kind, reading)


def _read_text(blocks: Iterator[str], kind: str | None, reading: Reading) -> Iterator[Row]:
    if kind == "text":
        lines, blocks = first_lines(blocks)
        if lines and all(map(is_object, lines)):
            sentence = f"{reading.name} looks like JSON Lines, but was read as running text, as its name says."
            reading.note("looked like JSON Lines", f"{sentence} To read its records, make the name end in .jsonl.")
    elif kind is None:
        lines, blocks = first_lines(blocks)
        kind = "JSON" if lines and (is_object(lines[0]) or _JSON_LIST.match("".join(lines) + '"')) else "text"
        if kind == "text":
            sentence = f"The name of {reading.name} doesn't tell its format, so it was read as running text."
            reading.note("were taken for running text", sentence)
    if kind == "text":
        return read_running_text(blocks, reading)
    if kind == "table":
        return read_table(blocks, reading)
    return read_json(blocks, reading, named_lines=kind == "JSON Lines")


def unless_empty(rows: Iterator[Row], alone: bool, reading: Reading) -> Iterator[Row]:
    """An empty file is an error if the user named that very file, and otherwise worth a note."""
    if (first := next(rows, None)) is not None:
        yield first
        yield from rows
    elif alone:
        raise empty_file(reading.name)
    else:
        reading.note("were empty", f"{reading.name} is empty.")


def empty_file(name: str) -> DipacoError:
    return DipacoError(f"{name} is empty: it has no text. Fill it, or leave it out of --data.")
