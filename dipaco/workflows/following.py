"""Follows a run's folder while a node, `pull` or `train` changes it. No lock is held between two looks."""

import logging
import threading
from dataclasses import dataclass
from pathlib import Path

from dipaco.run.errors import DipacoError, explain
from dipaco.run.folder import RunFolder, holds_run
from dipaco.run.schema import hash_of
from dipaco.storage.locks import at_one_moment
from dipaco.storage.logs import has_log, is_stored, load_log
from dipaco.storage.progress import path_progress, phase_of
from dipaco.storage.state_dir import StateDir
from dipaco.storage.switching import Logs, require_one_history
from dipaco.workflows.open_result import health_of, opened

logger = logging.getLogger(__name__)
_PULL = "To get all of the run, give `pull` or `serve` a new folder and --initial-peers ADDR."


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A run as its folder had it at one moment."""

    folder: RunFolder
    logs: Logs
    paths: tuple[int, ...]  # those whose modules are all here. A volunteer holds only some

    @property
    def fingerprint(self) -> str:
        """It changes whenever the weights, the router or the paths do."""
        heads = [log.head.commit for log in self.logs.values()]
        return hash_of(self.folder.id, self.folder.manifest.router.id, *heads, *map(str, self.paths))[:16]

    @property
    def trained_tokens(self) -> int:
        """What each of the paths that are here has been trained on, at least."""
        progress = path_progress(self.folder.topology, {name: log.tokens_by_path for name, log in self.logs.items()})
        return min(self.folder.phase.tokens_at(path, progress[path]) for path in self.paths)


class Follower:
    """Has the latest usable snapshot of a run's folder, or of the last run in a node's state folder.

    Threads may share it.
    """

    def __init__(self, path: Path, milestone: int | None = None, early_stop: bool = False) -> None:
        state = StateDir(path, None)
        self._path = state.folder_of(run) if not holds_run(path) and (run := state.last_run()) else path
        self._is_fixed, self.early_stop = milestone is not None, early_stop
        self._looking = threading.Lock()
        with opened(self._path, milestone, early_stop) as (folder, logs):
            self.latest = _snapshot(folder, logs)
        self._warned = self._alarm()  # `opened` has given it
        if (here := len(self.latest.paths)) < (paths := len(folder.topology.paths)):
            logger.warning("%s has %d of the run's %d paths, so only those answer. %s", path, here, paths, _PULL)

    def look(self) -> Snapshot:
        """Read the folder again. If it can't be used just now, the last snapshot stays."""
        if self._is_fixed:
            return self.latest
        with self._looking:
            try:
                found = at_one_moment(self._path, self._read)
                if found.fingerprint != self.latest.fingerprint:
                    self.latest = found
                warning = self._alarm()
            except (DipacoError, OSError) as error:
                warning = f"The model stays as it was. {explain(error)}"
            if warning and warning != self._warned:
                logger.warning("%s", warning)
            self._warned = warning
            return self.latest

    def _read(self, folder: RunFolder) -> Snapshot:
        if folder.id != self.latest.folder.id:
            raise DipacoError(f"{folder.path} holds another run now. Start again to use that one.")
        require_one_history(folder)
        known = {module: log for module, log in self.latest.logs.items() if is_stored(folder, log)}
        logs = {module: known.get(module) or load_log(folder, module) for module in folder.modules}
        return _snapshot(folder.in_phase(phase_of(logs)), logs)

    def _alarm(self) -> str | None:
        return None if self.early_stop else health_of(self.latest.folder, self.latest.logs).warning


def _snapshot(folder: RunFolder, logs: Logs) -> Snapshot:
    """A module without a log reads as the seed, which is right only while the run has no commit."""
    untrained, store = not any(log.round for log in logs.values()), folder.store
    here = {
        module
        for module, log in logs.items()
        if (untrained or has_log(folder, module)) and all(map(store.has, log.head_blobs()))
    }
    paths = tuple(number for number, path in enumerate(folder.topology.paths) if here.issuperset(path.modules))
    if not paths:
        raise DipacoError(f"{folder.path} doesn't have all the modules of any path. {_PULL}")
    if not (store.has(folder.manifest.tokenizer) and store.has(folder.manifest.router)):
        raise DipacoError(f"{folder.path} lacks the run's tokenizer or router. {_PULL}")
    return Snapshot(folder, logs, paths)
