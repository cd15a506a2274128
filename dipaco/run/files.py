"""File operations that survive a crash at any moment."""

import codecs
import fcntl
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dipaco.run.errors import DipacoError

UNFINISHED = ".part"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path. Once it is written, `path` shows all of it; until then, none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f"{path.name}.{secrets.token_hex(4)}{UNFINISHED}")
    try:
        yield scratch
        move_into_place(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def write_once(path: Path, content: bytes, mode: int = 0o666) -> None:
    """Unless it is there: a link never replaces what another process has just made."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f"{path.name}.{secrets.token_hex(4)}{UNFINISHED}")
    scratch.touch(mode)
    try:
        scratch.write_bytes(content)
        sync(scratch)
        path.hardlink_to(scratch)
    except OSError:
        if not path.exists() and scratch.stat().st_size == len(content):  # some file systems have no links
            scratch.replace(path)
        if not path.exists():
            raise
    finally:
        scratch.unlink(missing_ok=True)
    sync(path.parent)


def write_privately(path: Path, secret: bytes) -> None:
    """No other user can read it, even for a moment."""
    with replacing(path) as scratch:
        scratch.touch(mode=0o600)
        scratch.write_bytes(secret)


def move_into_place(source: Path, target: Path) -> None:
    sync(source)
    source.replace(target)
    sync(target.parent)


def remove_for_good(path: Path) -> None:
    """Once it returns, no power cut brings the file back."""
    if path.exists():
        path.unlink()
        sync(path.parent)


def sync(path: Path) -> None:
    """Returns once the file or folder would outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def locked(path: Path, remedy: str) -> Iterator[None]:
    """Hold a file or folder for this process alone. The system drops the lock however the process ends."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise DipacoError(f"Another dipaco-peer process is using {path}. {remedy}") from None
        yield
    finally:
        os.close(descriptor)


def encoding_of(start: bytes) -> str:
    """The encoding of a user's text file, from its first bytes: what its byte-order mark says, or else UTF-8."""
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
