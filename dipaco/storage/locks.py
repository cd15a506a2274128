"""How commands share a run's folder with a `bootstrap` that keeps it up to date.

The locks are on what the folder has anyway, so they work between users, and in a folder that is read-only.

DIR         exclusive for a command that changes the run
manifest    shared by the nodes that serve the folder; exclusive for `train`
modules/    shared while the logs are read; exclusive while they are switched
blobs/      shared while blobs are in use; exclusive to delete some
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from fcntl import LOCK_EX, LOCK_SH
from pathlib import Path
from typing import TypeVar

from dipaco.run.errors import DipacoError
from dipaco.run.files import holding
from dipaco.run.folder import BLOBS, MANIFEST, MODULES, RunFolder

Result = TypeVar("Result")
PROBE_SECONDS = 0.2  # `is_served` holds the lock for a moment, which others must not take for a node or for `train`


@contextmanager
def serving(path: Path) -> Iterator[None]:
    """Mark a folder as served by a node. Raises if `train` is running in it."""
    with holding(path / MANIFEST, LOCK_SH, PROBE_SECONDS) as acquired:
        if not acquired:
            raise DipacoError(f"`train` is running in {path}, and a swarm would undo its rounds. Stop it first.")
        yield


@contextmanager
def unserved(path: Path) -> Iterator[None]:
    """Keep nodes from serving a folder, for `train`. Raises if one does."""
    with holding(path / MANIFEST, LOCK_EX, PROBE_SECONDS) as acquired:
        if not acquired:
            raise DipacoError(
                f"A `bootstrap` serves {path}, and saves the swarm's rounds there. Stop it, or train a copy. To help "
                "the swarm, run `dipaco-peer join`."
            )
        yield


def is_served(path: Path) -> bool:
    with holding(path / MANIFEST, LOCK_EX, PROBE_SECONDS) as free:
        if free:
            return False
    with holding(path / MANIFEST, LOCK_SH, 0) as shared:
        return shared


def at_one_moment(path: Path, read: Callable[[RunFolder], Result]) -> Result:
    """Call `read` on a folder's amendments and logs, between two changes."""
    if not (modules := path / MODULES).is_dir():  # whoever changes them makes it first
        try:
            result = read(RunFolder.open(path))
            if not modules.is_dir():
                return result
        except DipacoError:
            if not modules.is_dir():
                raise
    with holding(modules, LOCK_SH):
        return read(RunFolder.open(path))


def reading_logs(path: Path) -> AbstractContextManager[object]:
    """Lock the logs for reading, if there are any. It is for those who read them again before they act on them."""
    return holding(path / MODULES, LOCK_SH) if (path / MODULES).is_dir() else nullcontext()


@contextmanager
def changing_logs(path: Path, patience_seconds: float = math.inf) -> Iterator[None]:
    (path / MODULES).mkdir(exist_ok=True)
    with holding(path / MODULES, LOCK_EX, patience_seconds) as acquired:
        if not acquired:
            raise DipacoError(f"Another dipaco-peer process keeps reading the logs in {path}. Let it go on, or end it.")
        yield


def using_blobs(path: Path) -> AbstractContextManager[object]:
    """Keep other commands from deleting blobs meanwhile."""
    return holding(path / BLOBS, LOCK_SH) if (path / BLOBS).is_dir() else nullcontext()


def remove_if_unread(folder: RunFolder, find: Callable[[], Iterable[str]]) -> bool:
    """Delete the blobs that `find` names, unless another command is using some. Return whether it did."""
    with holding(folder.store.folder, LOCK_EX, 0) as acquired:
        if acquired:
            folder.store.remove(find())
        return acquired
