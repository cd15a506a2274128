"""Makes a corpus from text that every machine with Python has: the standard library's source, and the built-in help."""

import json
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dipaco.data.sources import cut_into_documents

_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "lib2to3", "pydoc_data"}


def write_python_text(file: Path, most_characters: int) -> None:
    with file.open("w", encoding="utf-8") as out:
        for text in _texts():
            for document in cut_into_documents(text.splitlines(keepends=True)):
                out.write(json.dumps({"text": document}) + "\n")
            most_characters -= len(text)
            if most_characters <= 0:
                return


def _texts() -> Iterator[str]:
    with suppress(ImportError):  # some distributions leave it out
        from pydoc_data.topics import topics

        yield from topics.values()
    library = Path(sysconfig.get_path("stdlib"))
    files = [*library.glob("*.py")]
    for package in library.iterdir():
        if package.is_dir() and package.name not in _LEFT_OUT:
            files += [file for file in package.rglob("*.py") if _LEFT_OUT.isdisjoint(file.relative_to(library).parts)]
    for file in sorted(files):
        yield file.read_text(encoding="utf-8", errors="ignore")
