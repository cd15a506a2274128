"""Files on this machine: which ones a name stands for, and each as a part."""

import glob
import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from dipaco.data.readers.formats import READABLE, empty_file, format_of, read_file, unless_empty
from dipaco.data.readers.reading import Notes, Reading, Row, encodable, shown
from dipaco.run.config import DataConfig
from dipaco.run.errors import DipacoError

END_BYTES = 1 << 20
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?", re.IGNORECASE)
_DATASETS_OWN = re.compile(r"(state|dataset_info|dataset_infos|dataset_dict)\.json|cache-\w+\.arrow")


@dataclass(frozen=True)
class LocalFile:
    path: Path
    size: int
    modified_ns: int
    alone: bool  # named by itself, not by a folder or pattern
    config: DataConfig
    notes: Notes

    @property
    def name(self) -> str:
        return encodable(self.path)

    @property
    def identity(self) -> Path:
        return self.path.resolve()

    def fingerprint(self, whole: bool) -> str:
        with _explaining(self.path), self.path.open("rb") as file:
            if whole:
                return hashlib.file_digest(file, "sha256").hexdigest()
            size = os.fstat(file.fileno()).st_size
            start = file.read(END_BYTES)
            file.seek(max(0, size - END_BYTES))
            return hashlib.sha256(b"%d\0%b%b" % (size, start, file.read(END_BYTES))).hexdigest()

    def rows(self) -> Iterator[Row]:
        reading = Reading(self.name, self.config, self.notes, self.alone)
        with _explaining(self.path), self.path.open("rb") as file:
            yield from unless_empty(read_file(file, self.path.name, reading), self.alone, reading)


def open_local(name: str, config: DataConfig, notes: Notes) -> tuple[str, list[LocalFile]]:
    """The name made absolute, and its files in order."""
    if not os.path.lexists(name):
        name = os.path.expanduser(name)  # noqa: PTH111 (a quoted pattern keeps its ~, and Path would drop a last /)
    with _explaining(name):
        if os.path.lexists(name):
            path = _absolute(Path(name))
            pinned, alone = str(path), not path.is_dir()
            files = [_checked(path)] if alone else _worth_reading(list(_walk(path, set())), pinned, notes)
        else:
            pinned, alone = _absolute_pattern(name), False
            files = _matching(name, pinned, notes)
        stats = [file.stat() for file in files]
    parts = [
        LocalFile(file, stat.st_size, stat.st_mtime_ns, alone, config, notes)
        for file, stat in zip(files, stats, strict=True)
    ]
    return pinned, parts


@contextmanager
def _explaining(name: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DipacoError(
            f"{shown(error.filename or name)} can't be read: {error.strerror or error}. Check it, then try again."
        ) from None


def _absolute(path: Path) -> Path:
    """Links are kept where possible: their targets may lack a suffix, or differ from one machine to the next."""
    if path.name == "..":
        return path.resolve()
    return path.parent.resolve() / path.name if ".." in path.parts else path.absolute()


def _absolute_pattern(name: str) -> str:
    """Folders that exist are meant as they are written, even with brackets in their names."""
    pattern = Path.cwd() / name
    folder = next(each for each in pattern.parents if os.path.lexists(each)) if name else pattern
    return str(glob.escape(str(folder)) / pattern.relative_to(folder))


def _checked(file: Path) -> Path:
    size = file.stat().st_size
    if not file.is_file():
        raise DipacoError(f"{shown(file)} is not a regular file, and the data is read twice. Save it to a file first.")
    if not size:
        raise empty_file(shown(file))
    return file


def _matching(name: str, pattern: str, notes: Notes) -> list[Path]:
    found = glob.glob(pattern, recursive=True) if name else []  # noqa: PTH207 (the pattern is absolute)
    if not found and re.match(r"\w+://", name):
        raise DipacoError(f"{shown(name)} is a URL, and only hf:// ones are read. Download it, and give the file.")
    if not found:
        hint = f" If it is a dataset on the hub, write hf://{name}." if re.fullmatch(r"[\w-]+/[\w.-]+", name) else ""
        problem = "matches no files" if re.search(r"[*?]", name) else "does not exist"
        raise DipacoError(f"{shown(name) or repr(name)} {problem}. Give --data files or folders of {READABLE}.{hint}")
    files: set[Path] = set()
    walked: set[Path] = set()
    for match in sorted(_absolute(Path(each)) for each in found):
        files.update(_walk(match, walked) if match.is_dir() else [match])
    if not any(format_of(file.name) or not file.is_file() for file in files) and not walked:
        return sorted(files)  # such as part-*: the pattern says that they are the data
    return _worth_reading(sorted(files), name, notes)


def _walk(folder: Path, walked: set[Path]) -> Iterator[Path]:
    """All that is in it, in order. Links are followed, but not in circles, and hidden folders are not entered."""
    if (real := folder.resolve()) in walked:
        return
    walked.add(real)
    for entry in sorted(folder.iterdir()):
        if entry.is_dir() and not _is_hidden(entry):
            yield from _walk(entry, walked)
        else:
            yield entry


def _worth_reading(files: list[Path], name: str, notes: Notes) -> list[Path]:
    with_records = {file.parent for file in files if format_of(file.name) not in (None, "text")}
    saved_datasets = {file.parent for file in files if re.fullmatch(r"dataset_(info|infos|dict)\.json", file.name)}
    by_reason: dict[str | None, list[Path]] = defaultdict(list)
    for file in files:
        by_reason[_why_not(file, with_records, saved_datasets)].append(file)
    for reason, passed_over in by_reason.items():
        if reason:
            names = ", ".join(shown(file.name) for file in passed_over[:3])
            more = f" and {len(passed_over) - 3:,} more" if len(passed_over) > 3 else ""
            notes.add(f"were not read ({reason})", f"Not read in {shown(name)} ({reason}): {names}{more}.")
    if not by_reason[None]:
        raise DipacoError(
            f"{shown(name)} has no files whose names end as those of {READABLE} do, such as .txt or .jsonl.gz. "
            "Files with other names can be given one by one, or by a pattern."
        )
    return by_reason[None]


def _why_not(file: Path, with_records: set[Path], saved_datasets: set[Path]) -> str | None:
    if _is_hidden(file):
        return "hidden"
    if not format_of(file.name):
        return "not a known format"
    if not file.is_file():
        return "a broken link, or not a regular file"
    if file.parent in saved_datasets and _DATASETS_OWN.fullmatch(file.name):
        return "the datasets library's own"
    if _ABOUT_THE_DATA.fullmatch(file.name) and any(folder.is_relative_to(file.parent) for folder in with_records):
        return "about the data, not part of it"
    return None


def _is_hidden(path: Path) -> bool:
    return path.name.startswith((".", "~$")) or path.name == "__MACOSX"
