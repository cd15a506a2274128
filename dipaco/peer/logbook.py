"""Logs on disk. Commits are written first and the head last, so a crash leaves the old log or the new one."""

import shutil
from pathlib import Path

from dipaco.averaging.log import Log
from dipaco.averaging.rules import Rules
from dipaco.run.errors import Invalid, Missing
from dipaco.run.files import write_atomically
from dipaco.run.folder import RunFolder
from dipaco.run.messages import Entry, open_commit


def has_log(folder: RunFolder, module: str) -> bool:
    return (folder.module_folder(module) / "head").exists()


def load_log(folder: RunFolder, module: str) -> Log:
    empty = Log(Rules.of(folder.signed, module))
    if not has_log(folder, module):
        return empty
    place = folder.module_folder(module)
    head = read_commit(place / "head")
    entries = [read_commit(place / "commits" / head.id)]
    while entries[-1].body.round > 1 and len(entries) < head.body.round:
        entries.append(read_commit(place / "commits" / entries[-1].body.parent))
    try:
        return empty.extended(reversed(entries))
    except Invalid as error:
        raise Invalid(f"in {place}, {error}") from None


def load_logs(folder: RunFolder) -> dict[str, Log]:
    return {module: load_log(folder, module) for module in folder.topology.modules()}


def read_commit(path: Path) -> Entry:
    try:
        entry = open_commit(path.read_bytes())
    except FileNotFoundError:
        raise Missing(f"{path} is missing") from None
    except Invalid as error:
        raise Missing(f"{path} is damaged: it is {error}") from None
    if path.name not in ("head", entry.id):
        raise Missing(f"{path} is damaged: it holds another commit")
    return entry


def save_log(folder: RunFolder, log: Log, previous: Log) -> None:
    place, fork = folder.module_folder(log.rules.module), previous.fork_round(log)
    for entry in log.entries[fork:]:
        write_atomically(place / "commits" / entry.id, entry.text.encode())
    if log.entries:
        write_atomically(place / "head", log.entries[-1].text.encode())
    for entry in previous.entries[fork:]:
        (place / "commits" / entry.id).unlink(missing_ok=True)


def remove_log(folder: RunFolder, module: str) -> None:
    (folder.module_folder(module) / "head").unlink(missing_ok=True)
    shutil.rmtree(folder.module_folder(module), ignore_errors=True)
