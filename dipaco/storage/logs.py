"""Logs on disk. Commits are written first and the head last, so a crash leaves the old log or the new one."""

import logging
import shutil
import time
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from dipaco.averaging.log import Log
from dipaco.averaging.rules import Rules
from dipaco.run.errors import DipacoError, Invalid, Missing, TooNew
from dipaco.run.events import Event, Topic
from dipaco.run.files import remove_for_good, write_atomically
from dipaco.run.folder import BLOBS, RunFolder
from dipaco.run.messages import Entry, open_commit
from dipaco.run.phase import Phase
from dipaco.run.policy import RollbackPoint
from dipaco.run.store import Store
from dipaco.storage.replaced import Replaced

logger = logging.getLogger(__name__)


def has_log(folder: RunFolder, module: str) -> bool:
    """Return whether the folder has a log of the module, even one without commits."""
    return folder.module_folder(module).is_dir()


def load_log(folder: RunFolder, module: str, for_checkpoints: bool = False) -> Log:
    rules, directory = Rules.of(folder.phase, module, for_checkpoints), folder.module_folder(module)
    try:
        return Log(rules).extended(takewhile(lambda entry: not rules.is_taken_back(entry), _read_chain(directory)))
    except Invalid as error:
        raise Invalid(f"in {directory}, {error}") from None


def is_stored(folder: RunFolder, log: Log) -> bool:
    """Return whether loading the log from the folder would give the same."""
    ours, theirs = folder.phase, log.rules.phase
    try:
        head = (folder.module_folder(log.rules.module) / "head").read_bytes()
    except FileNotFoundError:
        head = b""
    same_phase = (ours.revision, ours.paths) == (theirs.revision, theirs.paths)
    return same_phase and head == (log.entries[-1].text.encode() if log.round else b"")


def _read_chain(directory: Path) -> list[Entry]:
    if not (directory / "head").exists():
        return []
    head = read_commit(directory / "head")
    return read_chain_to(directory / "commits", RollbackPoint(round=head.body.round, commit=head.id))


def read_chain_to(commits: Path, head: RollbackPoint) -> list[Entry]:
    """Read the commits from the first to `head`, by following parents."""
    entries = [read_commit(commits / head.commit)] if head.round else []
    while 0 < len(entries) < head.round and entries[-1].body.round > 1:
        entries.append(read_commit(commits / entries[-1].body.parent))
    return entries[::-1]


def move_on(folder: RunFolder, paths: int = 1, latest: bool = False) -> RunFolder:
    """Move a folder into the latest revision that can be trained, and split or roll back its logs to match.

    It then has at least so many paths, unless that revision takes the run back.
    """
    after = folder.moved_on(latest=latest)
    if after.phase.since:
        _keep_what_was_taken_back(after)
    if after.phase.state == "ended":
        _keep_what_came_after_the_end(after)
    if after.phase.since or after.phase.state == "ended":
        _drop_what_was_taken_back(after)
    if after.phase.since != folder.phase.since:
        return after
    before, after = after, after.moved_on(max(paths, folder.phase.paths), latest)
    _split_logs(before, after)
    return after


def _split_logs(before: RunFolder, after: RunFolder) -> None:
    """Start each new module with the log of the one that it is split from, if that is here. It is all or nothing."""
    if not (new := [each for each in after.modules if each not in before.modules]):
        return
    write_atomically(after.splitting, b"")
    for module in new:
        rules, parent = Rules.of(after.phase, module), after.phase.module_in(before.phase, module)
        if has_log(before, parent):
            remove_log(after, module)  # left by a split that was cut short
            with suppress(Invalid, Missing):  # loading the parent says so
                save_log(after, Log(rules).following(_read_chain(before.module_folder(parent))), Log(rules))
    remove_for_good(after.splitting)


def _keep_what_was_taken_back(folder: RunFolder) -> None:
    """Archive the history that a rollback voids, under the last revision before the run went back."""
    heads, phase = {}, folder.phase
    for file in folder.path.glob("modules/*/head"):
        with suppress(Missing):
            heads[file.parent.name] = read_commit(file)
    points = {point.commit for point in phase.rollbacks[phase.since].points.values()}
    void = [head.body.revision for head in heads.values() if head.body.revision < phase.since and head.id not in points]
    if not void:
        return
    then = Phase(folder.policy, revision=min(number for number in phase.rollbacks if number > max(void)) - 1)
    paths = max(then.first_paths, *(then.paths_shown_by(head, module) for module, head in heads.items()))
    before, logs, forks = folder.in_phase(then.other(then.revision, paths)), {}, {}
    for module in (each for each in before.modules if has_log(before, each)):
        with suppress(Invalid, Missing):
            log = logs[module] = load_log(before, module)
            forks[module] = Log(Rules.of(phase.other(phase.revision, paths), module)).following(log.entries).round
    Replaced(before).keep(logs, forks, time.time_ns() / 1e9, taken_back=True)


def _keep_what_came_after_the_end(folder: RunFolder) -> None:
    phase = folder.phase
    revision = max([0, *(each.number for each in phase.revisions if each.state != "ended")])
    before, logs, forks = folder.in_phase(phase.other(revision, phase.paths)), {}, {}
    for module in (each for each in folder.modules if has_log(folder, each)):
        with suppress(Invalid, Missing):
            log = logs[module] = load_log(before, module)
            forks[module] = Log(Rules.of(phase, module)).following(log.entries).round
    Replaced(before).keep(logs, forks, time.time_ns() / 1e9, taken_back=True)


def _drop_what_was_taken_back(folder: RunFolder) -> None:
    for directory in list(folder.path.glob("modules/*")):
        if directory.name not in folder.modules:
            remove_log(folder, directory.name)
            continue
        with suppress(Invalid, Missing):
            if Rules.of(folder.phase, directory.name).is_taken_back(read_commit(directory / "head")):
                stored, log = _read_chain(directory), load_log(folder, directory.name)
                save_log(folder, log, log)
                for entry in stored[log.round :]:
                    (directory / "commits" / entry.id).unlink(missing_ok=True)


def load_or_set_aside(folder: RunFolder, module: str) -> Log:
    """Load a log, or return an empty one if it is damaged.

    That may be the last copy, so it is set aside with its weights.
    """
    try:
        return load_log(folder, module)
    except (Invalid, Missing) as error:
        directory, aside = folder.module_folder(module), folder.private / "damaged" / f"{module}-{time.time_ns()}"
        for path in [directory / "head", *directory.glob("commits/*")]:
            with suppress(Missing):
                commit = read_commit(path).body
                for blob in filter(folder.store.has, (commit.state, commit.update)):
                    Store(aside / BLOBS).copy_from(folder.store, blob)
        aside.mkdir(parents=True, exist_ok=True)
        directory.rename(aside / module)
        text = f"{error}. What is left of {module} is in {aside}; delete that once another node has it."
        Event(Topic.DAMAGE, module).log(logger, text, logging.WARNING)
        return Log(Rules.of(folder.phase, module))


def load_logs(folder: RunFolder) -> dict[str, Log]:
    return {module: load_log(folder, module) for module in folder.topology.modules()}


def read_commit(path: Path) -> Entry:
    try:
        entry = open_commit(path.read_bytes())
    except FileNotFoundError:
        raise Missing(f"{path} is missing") from None
    except TooNew as error:
        raise DipacoError(f"{path} is {error}.") from None
    except Invalid as error:
        raise Missing(f"{path} is damaged: it is {error}") from None
    if path.name not in ("head", entry.id):
        raise Missing(f"{path} is damaged: it holds another commit")
    return entry


def save_log(folder: RunFolder, log: Log, previous: Log) -> None:
    """Write `log` over `previous`, which is what the folder has."""
    directory, fork = folder.module_folder(log.rules.module), previous.fork_round(log)
    directory.mkdir(parents=True, exist_ok=True)
    for entry in log.entries[fork:]:
        write_atomically(directory / "commits" / entry.id, entry.text.encode())
    if log.entries:
        write_atomically(directory / "head", log.entries[-1].text.encode())
    else:
        remove_for_good(directory / "head")
    for entry in previous.entries[fork:]:
        (directory / "commits" / entry.id).unlink(missing_ok=True)


def remove_log(folder: RunFolder, module: str) -> None:
    remove_for_good(folder.module_folder(module) / "head")
    shutil.rmtree(folder.module_folder(module), ignore_errors=True)
