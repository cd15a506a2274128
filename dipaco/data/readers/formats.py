"""Detects a file's format, and hands the file to that format's reader."""

import io
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import PurePath
from typing import IO

from dipaco.data.readers.json_records import JSON_LINES, read_json
from dipaco.data.readers.reading import Reading, Row
from dipaco.data.readers.running_text import read_running_text
from dipaco.data.readers.streams import HEAD_BYTES, UNPACKERS, Unpacked, decoded
from dipaco.data.readers.tables import read_table
from dipaco.run.errors import DipacoError

READABLE = "text, Markdown, source code, JSON Lines, JSON, CSV, TSV, Parquet or Arrow"
_SUFFIXES = {
    "text": "txt text md markdown rst",
    "code": "py pyi pyx c h cc cpp cxx hh hpp cu cs java kt scala go rs swift dart zig js mjs cjs jsx ts tsx vue "
    "svelte css scss rb php pl lua r jl hs ml ex exs erl clj lisp el f90 sh bash ps1",
    "JSON Lines": "jsonl ndjson jsonlines",
    "JSON": "json",
    "table": "csv tsv tab",
    "Parquet": "parquet pq",
    "Arrow": "arrow arrows feather ipc",
}
FORMATS = {f".{suffix}": kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_COLUMNAR = {"Parquet": rb"PAR1[\0\x15]", "Arrow": rb"ARROW1\0\0|\xff\xff\xff\xff"}
_UNREADABLE = {
    rb"\x1f\x8b|\x28\xb5\x2f\xfd|BZh[1-9]1AY&SY|\xfd7zXZ": "compressed. Add its .gz, .zst, .bz2 or .xz to its name",
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": f"a zip archive or an Office file. Unpack it, or export it as {READABLE}",
    rb"(?s).{257}ustar(\0|  \0)": "a tar archive. Unpack it, and give the folder",
    rb"%PDF-": f"a PDF. Export it as {READABLE}",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a": f"an image. Give {READABLE}",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Fetch that with `git lfs pull`",
}


def format_of(name: str) -> str | None:
    """Return the format that a file's name gives, ignoring a suffix of compression."""
    path = PurePath(name.lower().rstrip())
    return FORMATS.get((path.with_suffix("") if path.suffix in UNPACKERS else path).suffix)


def read_file(file: IO[bytes], name: str, reading: Reading) -> Iterator[Row]:
    """Yield a file's rows. Its first bytes decide the format where they can, and otherwise its name does."""
    suffix = PurePath(name.lower().rstrip()).suffix
    stream = io.BufferedReader(Unpacked(file, suffix, reading), HEAD_BYTES)
    if not (head := stream.peek()):
        return
    if what := next((what for magic, what in _UNREADABLE.items() if re.match(magic, head)), None):
        raise DipacoError(f"{reading.name} is {what}.")
    kind = next((kind for kind, magic in _COLUMNAR.items() if re.match(magic, head)), format_of(name))
    if kind in _COLUMNAR:
        from dipaco.data.readers.columnar import read_columnar

        if suffix not in UNPACKERS:
            yield from read_columnar(file, kind, reading)
            return
        with tempfile.TemporaryFile() as copy:  # these formats are read from their end
            shutil.copyfileobj(stream, copy)
            yield from read_columnar(copy, kind, reading)
        return
    try:
        yield from _read_text(*decoded(stream, head, reading), kind, reading)
    except UnicodeError as error:  # some codecs raise it without asking the error handler
        raise DipacoError(f"{reading.name} is not {reading.encoding} ({error}). Check data.encoding.") from None


def _read_text(text: IO[str], head: str, kind: str | None, reading: Reading) -> Iterator[Row]:
    if kind == "code":
        return read_running_text(text, head, [], reading)  # a marker in code is only a string
    if kind == "table":
        return read_table(text, head, reading)
    if kind in ("JSON", "JSON Lines") or (kind is None and re.match(r'\s*(\[\s*)?\{\s*"', head)):
        return read_json(text, head, kind == "JSON Lines", reading)
    if kind is None:
        reading.note("were taken for running text", "was read as running text, as its name doesn't tell its format.")
    elif JSON_LINES.match(head):
        reading.note("looked like JSON Lines", "looks like JSON Lines. To read its records, end its name in .jsonl.")
    return read_running_text(text, head, reading.context.end_markers, reading)


def unless_empty(rows: Iterator[Row], reading: Reading) -> Iterator[Row]:
    """Pass rows on. If there are none, raise if the user named that very file, and otherwise leave a note."""
    if (first := next(rows, None)) is not None:
        yield first
        yield from rows
    elif reading.alone:
        raise DipacoError(f"{reading.name} is empty: it has no text. Fill it, or leave it out of --data.")
    else:
        reading.note("were empty", "is empty.")
