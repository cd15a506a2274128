"""Reads an organiser's files as documents: JSON Lines and text, plain or gzipped."""

import glob
import gzip
import io
import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from dipaco.run.errors import DipacoError, plain
from dipaco.run.files import encoding_of

JSON_LINES_SUFFIXES = {".jsonl", ".ndjson", ".json"}  # C4 ships JSON Lines as .json.gz
TEXT_SUFFIXES = {".txt", ".text", ".md", ".rst"}
OTHER_FORMATS = {".csv", ".tsv", ".parquet", ".arrow", ".zst", ".bz2", ".xz", ".zip", ".tar", ".pdf", ".docx", ".xlsx"}
MAX_LINE_CHARACTERS = 16_000_000
TEXT_DOCUMENT_CHARACTERS = 3000
_FORMATS = "JSON Lines or text, plain or gzipped"


class Sources:
    """Can be read many times, and gives the same documents in the same order each time."""

    def __init__(self, names: Sequence[str], text_field: str) -> None:
        self.skipped_files: list[Path] = []
        self.empty_records = 0  # in the latest reading
        found = [file for name in names for file in self._expand(name)]
        self.files = list({file.resolve(): file for file in found}.values())
        self._text_field = text_field

    def __iter__(self) -> Iterator[str]:
        self.empty_records = 0
        for file in self.files:
            count = 0
            for document in self._read(file):
                count += 1
                yield document
            if not count:
                raise DipacoError(f"{file} is empty: it has no text. Fill it, or leave it out of --data.")

    def _expand(self, name: str) -> list[Path]:
        path = Path(name)
        if path.is_dir():
            return self._files_in(path)
        if path.is_file():
            if _suffix(path) in OTHER_FORMATS:
                raise DipacoError(f"{path} is a {_suffix(path)} file, which can't be read. Convert it to {_FORMATS}.")
            return [path]
        if path.exists():
            raise DipacoError(f"{path} is not a regular file, and the data is read twice. Save it to a file first.")
        if matches := sorted(glob.glob(name, recursive=True)):  # noqa: PTH207 (the pattern may be absolute)
            return [file for match in matches if match != name for file in self._expand(match)] or self._absent(name)
        return self._absent(name)

    def _absent(self, name: str) -> list[Path]:
        raise DipacoError(f"{name} does not exist. Give --data files or folders of {_FORMATS}.")

    def _files_in(self, folder: Path) -> list[Path]:
        files = [file for file in sorted(folder.rglob("*")) if file.is_file()]
        visible = [file for file in files if not any(part.startswith(".") for part in file.relative_to(folder).parts)]
        known = JSON_LINES_SUFFIXES | TEXT_SUFFIXES
        self.skipped_files += [file for file in visible if _suffix(file) not in known]
        if readable := [file for file in visible if _suffix(file) in known]:
            return readable
        raise DipacoError(f"{folder} has no files that end in {', '.join(sorted(known))}, plain or with .gz.")

    def _read(self, file: Path) -> Iterator[str]:
        suffix = _suffix(file)
        if suffix in JSON_LINES_SUFFIXES or (suffix not in TEXT_SUFFIXES and _starts_with_record(file)):
            return self._records(file)
        return cut_into_documents(_lines(file))

    def _records(self, file: Path) -> Iterator[str]:
        for number, line in enumerate(_lines(file), 1):
            if line.strip():
                text = _text_of(line, self._text_field, f"{file}, line {number}")
                if text.strip():
                    yield text
                else:
                    self.empty_records += 1


def cut_into_documents(lines: Iterable[str]) -> Iterator[str]:
    """Cut running text at the first blank line past the usual size or, failing that, at a line's end."""
    held: list[str] = []
    size = 0
    for line in lines:
        held.append(line)
        size += len(line)
        if size >= TEXT_DOCUMENT_CHARACTERS * (2 if line.strip() else 1):
            yield from _document(held)
            held, size = [], 0
    yield from _document(held)


def _document(lines: list[str]) -> list[str]:
    text = "".join(lines).lstrip("\n").rstrip()
    return [text] if text else []


def _suffix(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


def _starts_with_record(file: Path) -> bool:
    try:
        return isinstance(json.loads(next((line for line in _lines(file) if line.strip()), "")), dict)
    except (ValueError, RecursionError):
        return False


def _lines(file: Path) -> Iterator[str]:
    number = 0
    try:
        with file.open("rb") as raw:
            stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            with io.TextIOWrapper(stream, encoding_of(stream.peek(4)), errors="surrogateescape") as text:
                while line := text.readline(MAX_LINE_CHARACTERS + 1):
                    number += 1
                    _check_line(line, f"{file}, line {number}")
                    yield line
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise DipacoError(f"{file} is damaged after line {number} ({error}). Get a whole copy of it.") from None


def _check_line(line: str, where: str) -> None:
    if len(line) > MAX_LINE_CHARACTERS:
        raise DipacoError(f"{where} is over the limit of {MAX_LINE_CHARACTERS:,} characters. Split it.")
    if "\0" in line:
        raise DipacoError(f"{where} has a NUL byte, so it is not text. Save the file as UTF-8, in {_FORMATS}.")
    if not _is_unicode(line):
        raise DipacoError(f"{where} is not UTF-8 text. Save the file as UTF-8, in {_FORMATS}.")


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _text_of(line: str, field: str, where: str) -> str:
    if line.lstrip().startswith("["):
        raise DipacoError(f"{where} starts a JSON array. Save it as JSON Lines: one object on each line.")
    try:
        record = json.loads(line, parse_int=float)
    except (ValueError, RecursionError) as error:
        cause = error.msg if isinstance(error, json.JSONDecodeError) else "it is nested too deeply"
        raise DipacoError(f"{where} is not valid JSON ({cause}). Each line must be one whole JSON object.") from None
    if not isinstance(record, dict):
        raise DipacoError(f'{where} is not a JSON object. Each line must look like {{"{field}": "..."}}.')
    if field not in record:
        raise DipacoError(
            f"{where} has no field {field!r}, only: {plain(', '.join(record))}. "
            "Name the one with the text by --set data.text_field=NAME."
        )
    text = "" if record[field] is None else record[field]
    if not isinstance(text, str) or not _is_unicode(text):
        raise DipacoError(f"{where}: the field {field!r} is not valid text. Mend or remove that line.")
    return text
