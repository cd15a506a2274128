"""Files on this machine: which ones a name stands for, and each as a part."""

import glob
import hashlib
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from dipaco.data.readers.formats import READABLE, format_of, read_file, unless_empty
from dipaco.data.readers.reading import Context, Reading, Row, encodable, shown
from dipaco.data.readers.selection import ignored_by_git, is_hidden, worth_reading
from dipaco.run.errors import DipacoError

END_BYTES = 1 << 20


@dataclass(frozen=True)
class LocalFile:
    path: Path
    size: int
    modified_ns: int
    alone: bool  # named by itself, not by a folder or pattern
    context: Context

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
        reading = Reading(self.name, self.context, self.alone)
        with _explaining(self.path), self.path.open("rb") as file:
            yield from unless_empty(read_file(file, self.path.name, reading), reading)


def open_local(name: str, context: Context) -> tuple[str, list[LocalFile]]:
    """The name made absolute, and its files in order."""
    if not os.path.lexists(name):
        name = os.path.expanduser(name)  # noqa: PTH111 (a quoted pattern keeps its ~, and Path would drop a last /)
    with _explaining(name):
        if os.path.lexists(name):
            path = _absolute(Path(name))
            pinned, alone = str(path), not path.is_dir()
            files = [_checked(path)] if alone else worth_reading(list(_walk(path, set())), path, pinned, context)
        else:
            pinned, alone = _absolute_pattern(name), False
            files = _matching(name, pinned, context)
        stats = {file: file.stat() for file in files}
    return pinned, [LocalFile(file, each.st_size, each.st_mtime_ns, alone, context) for file, each in stats.items()]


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
    if not stat.S_ISREG(file.stat().st_mode):
        raise DipacoError(f"{shown(file)} is not a regular file, and the data is read twice. Save it to a file first.")
    if format_of(file.name) == "code" and ignored_by_git(file.parent)(file):  # a shell's *.py brings it along
        raise DipacoError(f"{shown(file)} is code that git ignores, and may hold secrets. Give its folder, or a copy.")
    return file


def _matching(name: str, pattern: str, context: Context) -> list[Path]:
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
    unknown = not walked and not any(format_of(file.name) or not file.is_file() for file in files)
    top = Path(os.path.commonpath([_absolute(Path(each)).parent for each in found]))
    return worth_reading(sorted(files), top, name, context, any_name=unknown)  # such as part-*: they are the data


def _walk(folder: Path, walked: set[Path]) -> Iterator[Path]:
    """All that is in it, in order. Links are followed, but not in circles, and hidden folders are not entered."""
    if (real := folder.resolve()) in walked:
        return
    walked.add(real)
    for entry in sorted(folder.iterdir()):
        if entry.is_dir() and not is_hidden(entry):
            yield from _walk(entry, walked)
        else:
            yield entry
