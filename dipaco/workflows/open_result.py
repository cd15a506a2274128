"""Opens a folder for a command that uses its model, and warns if that model is untrained, unfinished or diverged."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from dipaco.run.errors import DipacoError
from dipaco.run.files import can_write
from dipaco.run.folder import MODULES, RunFolder
from dipaco.storage.divergence import Health, HealthReader
from dipaco.storage.locks import at_one_moment, is_served, using_blobs
from dipaco.storage.logs import load_logs
from dipaco.storage.progress import (
    UNTRAINED_COPIES,
    at_milestone,
    has_untrained_copies,
    is_complete,
    phase_of,
    stored_milestones,
)
from dipaco.storage.state_dir import last_served
from dipaco.storage.switching import Logs, require_one_history

logger = logging.getLogger(__name__)
_PULL = "Get the result with `dipaco-peer pull NEW_DIR --initial-peers ADDR`"


@contextmanager
def opened(path: Path, milestone: int | None = None, early_stop: bool = False) -> Iterator[tuple[RunFolder, Logs]]:
    """Yield the folder and its logs, now or at a milestone. They stay usable even if the folder changes meanwhile."""
    if milestone is not None and early_stop:
        raise DipacoError("Early stopping chooses the milestones itself. Ask for one or the other.")
    with using_blobs(path):
        folder, logs = at_one_moment(path, _read)
        if milestone is None:
            _warn_about_model(folder, logs, early_stop)
        else:
            logs = _stored_at(folder, logs, milestone)
        yield folder.in_phase(phase_of(logs)), logs


def _read(folder: RunFolder) -> tuple[RunFolder, Logs]:
    require_one_history(folder)
    return folder, load_logs(folder)


def _stored_at(folder: RunFolder, logs: Logs, milestone: int) -> Logs:
    """Return the logs as of a milestone, or raise if the folder lacks its states."""
    if milestone < 0:
        raise DipacoError(f"There is no milestone {milestone}. Give 0 for the starting model, or more.")
    then = at_milestone(logs, milestone)
    if milestone and not all(folder.store.has(blob) for log in then.values() for blob in log.head_blobs()):
        here = ", ".join(map(str, [0, *stored_milestones(folder.store, logs.values())]))
        raise DipacoError(
            f"{folder.path} lacks milestone {milestone}, and has {here}. Give one of those, or fetch it with "
            "`dipaco-peer pull --with-milestones`."
        )
    return then


def _warn_about_model(folder: RunFolder, logs: Logs, early_stop: bool) -> None:
    if not any(log.round for log in logs.values()):
        if _was_left_behind(folder) or not can_write(folder.path):
            raise DipacoError(
                f"{folder.path} has only the starting model, as `bootstrap` couldn't write there. {_PULL}, or give "
                "--milestone 0 to use the starting model."
            )
        more = (
            f" If its swarm has trained since: {_PULL}." if last_served(folder) and not is_served(folder.path) else ""
        )
        logger.warning("This is the starting model: no training has been merged into %s.%s", folder.path, more)
        return
    if not all(map(is_complete, logs.values())):
        if _was_left_behind(folder) or (last_served(folder) and not is_served(folder.path)):
            logger.warning("%s doesn't follow its swarm now, and its model is unfinished. %s.", folder.path, _PULL)
    elif has_untrained_copies(logs):
        logger.warning("%s", UNTRAINED_COPIES)
    if not early_stop and (warning := health_of(folder, logs).warning):
        logger.warning("%s", warning)


def health_of(folder: RunFolder, logs: Logs) -> Health:
    """Judge a run. A warning offers the best milestone that the folder has."""
    health = HealthReader().read(logs)
    if not health.warning:
        return health
    here = {0, *stored_milestones(folder.store, logs.values())}
    return replace(health, ranking=tuple(each for each in health.ranking if each in here))


def _was_left_behind(folder: RunFolder) -> bool:
    """Return whether a `bootstrap`, this user's or another's that is running, couldn't keep the folder up to date."""
    if note := last_served(folder):
        return not note.follows
    return not (folder.path / MODULES).is_dir() and is_served(folder.path)
