"""Local files: lists those that a name stands for, chooses which to read, and opens each as a `Part`.

Whatever is read reaches every volunteer, so a file that is in doubt is left out.
"""

import codecs
import glob
import hashlib
import io
import json
import os
import re
import stat
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from dulwich.ignore import IgnoreFilter, IgnoreFilterManager, read_ignore_patterns

from dipaco.data.readers.formats import READABLE, format_of, read_file, unless_empty
from dipaco.data.readers.reading import MAX_RECORD_CHARACTERS, Context, Reading, Row, encodable, shown, some_of
from dipaco.run.errors import DipacoError

END_BYTES = 1 << 20
LEAST_CODE_SHARE = 0.1  # of the bytes; less is a script that lies beside the data
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?", re.IGNORECASE)
_DATASETS_OWN = re.compile(r"(state|dataset_info|dataset_infos|dataset_dict)\.json|cache-\w+\.arrow")
_HELD_OUT = re.compile(r"(?<![a-z])(test|validation|valid|val|dev|eval)(?![a-z])")

Rule = tuple[str, Callable[[Path], object]]  # why a file is not read, and the test for it


@dataclass(frozen=True)
class LocalFile:
    """A `Part` on this machine."""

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
    """Return the absolute form of a file, folder or pattern, and its files in order."""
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
    """Make a path absolute, keeping links if possible: their targets may lack a suffix, or differ between machines."""
    if path.name == "..":
        return path.resolve()
    return path.parent.resolve() / path.name if ".." in path.parts else path.absolute()


def _absolute_pattern(name: str) -> str:
    """Make a glob pattern absolute. Folders that exist are taken literally, even with brackets in their names."""
    pattern = Path.cwd() / name
    folder = next(each for each in pattern.parents if os.path.lexists(each)) if name else pattern
    return str(glob.escape(str(folder)) / pattern.relative_to(folder))


def _checked(file: Path) -> Path:
    """Return a file that the user named, unless it is not a regular file or is code that git ignores."""
    if not stat.S_ISREG(file.stat().st_mode):
        raise DipacoError(f"{shown(file)} is not a regular file, and the data is read twice. Save it to a file first.")
    if format_of(file.name) == "code" and ignored_by_git(file.parent)(file):  # a shell's *.py brings it along
        raise DipacoError(f"{shown(file)} is code that git ignores, and may hold secrets. Give its folder, or a copy.")
    return file


def _matching(name: str, pattern: str, context: Context) -> list[Path]:
    """Return the files to read for a glob pattern."""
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
    """Yield a folder's files in order. It follows links, but not in circles, and doesn't enter hidden folders."""
    if (real := folder.resolve()) in walked:
        return
    walked.add(real)
    for entry in sorted(folder.iterdir()):
        if entry.is_dir() and not is_hidden(entry):
            yield from _walk(entry, walked)
        else:
            yield entry


def worth_reading(files: list[Path], top: Path, name: str, context: Context, any_name: bool = False) -> list[Path]:
    """Return the files that no rule leaves out, and note the others. With `any_name`, unknown suffixes are read."""
    files, reasons = list(files), defaultdict[str, list[str]](list)
    for reason, applies in _rules(files, top, any_name):
        out = {file for file in files if applies(file)}
        reasons[reason] += [str(file.relative_to(top)) for file in files if file in out]
        files[:] = [file for file in files if file not in out]
    unread = {reason: f"({reason}): {some_of(names)}" for reason, names in reasons.items() if names}
    for reason, names in unread.items():
        context.note(f"were not read ({reason})", f"Not read in {shown(name)} {names}.")
    if not files:
        raise DipacoError(
            f"{shown(name)} has no files of {READABLE} to read, such as .txt or .jsonl.gz. "
            + "".join(f"Not read {names}. " for names in unread.values())
            + "Files with other names can be given one by one, or by a pattern."
        )
    return files


def is_hidden(path: Path) -> bool:
    return path.name.startswith((".", "~$")) or path.name == "__MACOSX"


def _rules(files: list[Path], top: Path, any_name: bool) -> Iterator[Rule]:
    """Yield the rules that leave files out. The caller removes each rule's files from `files` before the next."""
    yield "hidden", is_hidden
    yield "not a known format", lambda file: not any_name and not format_of(file.name)
    yield "a broken link, or not a regular file", lambda file: not file.is_file()
    yield from _dataset_rules(files, top)
    kinds = {file: format_of(file.name) for file in files}
    ignored = ignored_by_git(top)
    written = (file for file in files if kinds[file] in ("code", "text") and not _ABOUT_THE_DATA.fullmatch(file.name))
    tracked = {kinds[file] for file in written if not ignored(file)}
    # Data is commonly kept out of git, so the rules hold only where git keeps code or prose beside it.
    covered = {"code", *({"text"} & tracked), *(kinds.values() if "code" in tracked else ())}
    yield "named by .gitignore", lambda file: kinds[file] in covered and ignored(file)
    code = {file for file in files if kinds[file] == "code"}
    records = {file for file in files if kinds[file] not in ("code", "text", None)}
    if len(code) > len(records) and _bytes_of(code) >= LEAST_CODE_SHARE * _bytes_of(set(files)):
        yield "data among source code", records.__contains__
        yield "a link to what is not read", lambda file: _leads_out(file, top, ignored)
        return
    yield "source code beside the data", code.__contains__
    above = {folder for file in records for folder in file.parents}
    yield "about the data, not part of it", lambda file: _ABOUT_THE_DATA.fullmatch(file.name) and file.parent in above
    # Names that differ only in the split's name and the shard's number.
    shapes = {file: re.sub(r"-\d{5}-of-[^.]*|\d+", "", str(file.relative_to(top)).lower()) for file in files}
    known = {shape for shape in shapes.values() if not shape.endswith((".md", ".rst"))}  # not a manual's eval.md
    held_out = {shape for shape in known if known & {_HELD_OUT.sub("train", shape)} - {shape}}
    yield "another split", lambda file: shapes[file] in held_out


def _leads_out(file: Path, top: Path, ignored: Callable[[Path], bool]) -> bool:
    """Return whether a file is a link to something outside `top`, or to a file that would not be read itself."""
    if not (real := file.resolve()).is_relative_to(top.resolve()):
        return True
    inside = real.relative_to(top.resolve())
    return any(map(is_hidden, (inside, *inside.parents))) or not format_of(inside.name) or ignored(top / inside)


def _bytes_of(files: set[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def _dataset_rules(files: list[Path], top: Path) -> Iterator[Rule]:
    """Yield the rules for what `datasets.save_to_disk` wrote, from the same lists that `load_from_disk` reads."""
    folders = {file.parent for file in files}
    for saved in sorted({folder.parent for folder in folders if folder != top}):
        if (saved / "dataset_dict.json").is_file():
            splits = _listed(saved / "dataset_dict.json", lambda whole: whole["splits"])
            if len(splits) != 1 and "train" not in splits:
                raise DipacoError(f"{shown(saved)} has no split 'train', only: {some_of(splits)}. Give one's folder.")
            split = saved / ("train" if "train" in splits else splits[0])
            yield "another split", {f for f in files if f.parent.parent == saved and f.parent != split}.__contains__
    marks = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")
    described = {folder for folder in folders if any((folder / mark).is_file() for mark in marks)}
    yield "the datasets library's own", lambda file: file.parent in described and _DATASETS_OWN.fullmatch(file.name)
    shards = {
        folder / name
        for folder in described.intersection(file.parent for file in files)
        if (folder / "state.json").is_file()
        for name in _listed(folder / "state.json", lambda whole: [each["filename"] for each in whole["_data_files"]])
    }
    if missing := sorted(str(shard) for shard in shards if not shard.is_file()):
        raise DipacoError(f"A saved dataset lacks {some_of(missing)}, which state.json lists. Get a whole copy.")
    saved_folders = {shard.parent for shard in shards}
    yield "not listed in state.json", lambda file: file.parent in saved_folders and file not in shards


def _listed(file: Path, take: Callable[[Any], list[str]]) -> list[str]:
    try:
        with file.open("rb") as opened:
            return list(map(str, take(json.loads(opened.read(MAX_RECORD_CHARACTERS)))))
    except (ValueError, LookupError, TypeError, RecursionError):
        raise DipacoError(f"{shown(file)} is damaged. Save the dataset again, or give its files one by one.") from None


def ignored_by_git(top: Path) -> Callable[[Path], bool]:
    """Return a test of whether git ignores a file under `top`.

    Rules count from the repository's root or, as in a download that has no .git, from every folder above.
    """
    real = top.resolve()
    root = next((folder for folder in (real, *real.parents) if (folder / ".git").exists()), Path(real.anchor))
    rules = _rules_from(root)
    if real != root and rules.is_ignored(f"{real.relative_to(root)}/"):  # such as data/, which the user asked for
        root, rules = real, _rules_from(real)
    return cache(lambda file: bool(rules.is_ignored(str(real.relative_to(root) / file.relative_to(top)))))


def _rules_from(root: Path) -> IgnoreFilterManager:
    rules = IgnoreFilterManager(str(root), [_patterns(root / ".git/info/exclude")], ignorecase=False)
    rules._load_path = cache(lambda path: _patterns(root / path / ".gitignore"))  # type: ignore[method-assign]
    return rules


def _patterns(file: Path) -> IgnoreFilter:
    """Load an ignore file. dulwich's own loader, unlike git, loses the first pattern to a byte-order mark."""
    raw = file.read_bytes().removeprefix(codecs.BOM_UTF8) if file.is_file() else b""
    return IgnoreFilter(read_ignore_patterns(io.BytesIO(raw)), path=str(file))
