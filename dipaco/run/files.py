"""File operations that survive a crash at any moment, file locks, and the detection of text encodings."""

import codecs
import errno
import fcntl
import math
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dipaco.run.errors import DipacoError

UNFINISHED = ".part"
LOCK_POLL_SECONDS = 0.01
UTF8 = "utf-8-sig"
CODE_PAGE = "cp1252"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path to write, and then move it to `path` atomically."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f"{path.name}.{secrets.token_hex(4)}{UNFINISHED}")
    try:
        yield scratch
        move_into_place(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def write_once(path: Path, content: bytes, mode: int = 0o666) -> None:
    """Write a file unless it exists. It uses a hard link, which never replaces what another process has just made."""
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
    """Write a file atomically, so that no other user can read it even for a moment."""
    with replacing(path) as scratch:
        scratch.touch(mode=0o600)
        scratch.write_bytes(secret)


def link_or_copy(source: Path, target: Path) -> None:
    """Hard-link a file that never changes, or else copy it. It is durable once the target's folder is synced."""
    try:
        target.hardlink_to(source.resolve())
    except (FileNotFoundError, FileExistsError):
        raise
    except OSError:
        with replacing(target) as scratch:
            shutil.copyfile(source, scratch)


def can_write(folder: Path) -> bool:
    """Return whether a folder is writable. A full disk counts as writable.

    It tries a write, as permission bits say nothing of a mount or a sandbox. A folder with no write bit is refused even
    for root.
    """
    try:
        if not folder.stat().st_mode & 0o222:
            return False
        with tempfile.TemporaryFile(suffix=UNFINISHED, dir=folder):
            return True
    except OSError as error:
        return error.errno in (errno.ENOSPC, errno.EDQUOT)


def move_into_place(source: Path, target: Path) -> None:
    """Rename a file or folder durably: sync it, rename it, and sync its new parent."""
    sync(source)
    source.replace(target)
    sync(target.parent)


def remove_for_good(path: Path) -> None:
    """Delete a file durably, so that no power cut brings it back."""
    if path.exists():
        path.unlink()
        sync(path.parent)


def sync(path: Path) -> None:
    """Flush a file or folder to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def locked(path: Path, remedy: str) -> Iterator[None]:
    """Lock a file or folder exclusively, or raise at once. The system drops the lock however the process ends."""
    with holding(path, fcntl.LOCK_EX, 0) as held:
        if not held:
            raise DipacoError(f"Another dipaco-peer process is using {path}. {remedy}")
        yield


@contextmanager
def holding(path: Path, kind: int, patience_seconds: float = math.inf) -> Iterator[bool]:
    """Wait a limited time for a `flock` of that kind, and yield whether it is held."""
    descriptor, deadline = os.open(path, os.O_RDONLY), time.monotonic() + patience_seconds
    try:
        while not (held := try_lock(descriptor, kind)) and time.monotonic() < deadline:
            time.sleep(LOCK_POLL_SECONDS)
        yield held
    finally:
        os.close(descriptor)


def try_lock(descriptor: int, kind: int) -> bool:
    """Take a lock without waiting, and return False if another process has it.

    Where there are no locks it returns True: some cluster file systems have none, and NFS has none for folders.
    """
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EBADF):
            raise
    return True


def encoding_of(sample: bytes) -> str | None:
    """Return the encoding of a user's text, if it is Unicode or Windows-1252. Other guesses are too often wrong."""
    if sample.startswith(codecs.BOM_UTF8) or (b"\0" not in sample and (sample.isascii() or is_mostly_utf8(sample))):
        return UTF8
    if (guess := guess_encoding(sample)).startswith("utf"):
        return guess
    return CODE_PAGE if sample.decode(guess, "replace") == sample.decode(CODE_PAGE, "replace") else None


def guess_encoding(sample: bytes) -> str:
    import chardet  # slow to load, and most files never need it

    if b"\0" not in sample:  # lines of ASCII would outvote the rest
        sample = b"\n".join(line for line in sample.splitlines() if not line.isascii())
    return chardet.detect(sample, prefer_superset=True, compat_names=False)["encoding"] or UTF8


def is_mostly_utf8(sample: bytes) -> bool:
    """Return whether most non-ASCII bytes are valid UTF-8, and False if there are none.

    chardet alone would take damaged UTF-8 for a code page.
    """
    valid = sample.decode(errors="ignore")
    size = len(valid.encode())
    return size - len(valid.encode("ascii", "ignore")) >= max(1, 2 * (len(sample) - size))
