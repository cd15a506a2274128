"""Histories that lost a fork or were taken back. Each is kept for a while, as the folder had it, for `recover`.

private/replaced/NAME/ has `history.json`, and by their ids the commits, the blobs that rebuild each head, and the
run's base files. They are hard links, so a history costs only what the folder itself has since deleted.
"""

import logging
import math
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import Field

from dipaco.averaging.log import Log
from dipaco.run.errors import Invalid, TooNew
from dipaco.run.files import link_or_copy, write_atomically
from dipaco.run.folder import RunFolder
from dipaco.run.policy import RollbackPoint, day_of
from dipaco.run.schema import Count, Name, Positive, Schema, hash_of
from dipaco.storage.progress import is_complete, phase_of

logger = logging.getLogger(__name__)
KEPT_DAYS = 30
MOST_KEPT = 3
ONE_EVENT_ROUNDS = 10  # a node's modules switch one by one
COMPLETE_LOST = "A complete history lost a fork to another."
_RECORD = "history.json"


class Kept(Schema):
    """The record of one archived history."""

    version: Literal[1] = 1
    name: str = Field(pattern=r"^[0-9a-f]{12}$")
    time_ms: Count
    revision: Count
    paths: Positive
    heads: dict[Name, RollbackPoint]  # of the modules that the folder had
    complete: bool
    taken_back: bool
    tokens: Count  # that the module which lost most had after the fork
    size: Count  # of the blobs that rebuild the heads

    @property
    def expires_ms(self) -> int:
        return self.time_ms + KEPT_DAYS * 86_400_000


def is_worth_keeping(loser: Log, winner: Log) -> bool:
    """Return whether to archive a fork's loser. A live swarm often forks by one commit, whose inputs merge again."""
    lost = loser.round - loser.fork_round(winner)
    if lost != 1:
        return lost > 1
    return loser.head.digest != winner.head.digest and (is_complete(loser) or loser.entries[-1].body.lock_step)


class Replaced:
    """A folder's archive of replaced histories."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._root = folder.private / "replaced"
        self._lock = threading.Lock()
        self._too_new: set[str] = set()
        self.kept = self._read()  # the oldest first

    def directory(self, kept: Kept) -> Path:
        return self._root / kept.name

    def keep_losers(self, ours: Mapping[str, Log], theirs: Mapping[str, Log], now: float) -> Kept | None:
        """Archive our logs if any loses a fork that matters.

        Call it before saving `theirs`, with all logs in `ours`.
        """
        forks = {module: ours[module].fork_round(log) for module, log in theirs.items()}
        if not any(is_worth_keeping(ours[module], log) for module, log in theirs.items()):
            return None
        return self.keep(ours, forks, now, taken_back=False)

    def keep(self, logs: Mapping[str, Log], forks: Mapping[str, int], now: float, taken_back: bool) -> Kept | None:
        """Archive logs whose commits after the rounds in `forks` are about to go. Return None if nothing is new."""
        with self._lock:
            heads = {point.commit for each in self.kept for point in each.heads.values()}
            losing = {name: logs[name] for name, fork in forks.items() if fork < logs[name].round}
            losing = {name: log for name, log in losing.items() if log.head.commit not in heads and self._has(log)}
            if not losing:
                return None
            tokens = max(log.head.tokens - log.prefix(forks[name]).head.tokens for name, log in losing.items())
            if earlier := self._same_event(losing, forks, now):
                kept = self._extend(earlier, losing, tokens)
            else:
                kept = self._add({name: log for name, log in logs.items() if self._has(log)}, tokens, now, taken_back)
            self._prune(now, math.inf)
        if not earlier:
            until, path = day_of(kept.expires_ms), self._folder.path
            logger.info("The history that is replaced is kept until %s. See `dipaco-peer recover %s`.", until, path)
        return kept

    def prune(self, now: float, most_bytes: float = math.inf) -> None:
        with self._lock:
            self._prune(now, most_bytes)

    def notice(self) -> str | None:
        """Return the heartbeat's notice of a complete history that was lost. `pull` and `status` read it."""
        lost = [each for each in self.kept if each.complete and not each.taken_back]
        if not lost:
            return None
        return f"{COMPLETE_LOST} This node keeps it for `dipaco-peer recover` until {day_of(lost[-1].expires_ms)}."

    def _has(self, log: Log) -> bool:
        return all(map(self._folder.store.has, log.head_blobs()))

    def _same_event(self, losing: Mapping[str, Log], forks: Mapping[str, int], now: float) -> Kept | None:
        """Return a history that was archived a moment ago for another module, if these logs continue it."""

        def leads_to(point: RollbackPoint | None, module: str) -> bool:
            log = losing[module]
            return bool(
                point and forks[module] <= point.round <= log.round and log.commit_at(point.round) == point.commit
            )

        phase = phase_of(losing)
        since_ms = 1000 * (now - ONE_EVENT_ROUNDS * phase.config.training.round_seconds)
        for each in reversed(self.kept):
            recent = each.time_ms > since_ms and (each.revision, each.paths) == (phase.revision, phase.paths)
            if recent and all(leads_to(each.heads.get(module), module) for module in losing):
                return each
        return None

    def _add(self, logs: Mapping[str, Log], tokens: int, now: float, taken_back: bool) -> Kept:
        phase, store = phase_of(logs), self._folder.store
        kept = Kept(
            name=hash_of(*(log.head.commit for log in logs.values()))[:12],
            time_ms=int(now * 1000),
            revision=phase.revision,
            paths=phase.paths,
            heads={},
            complete=all(map(is_complete, logs.values())),
            taken_back=taken_back,
            tokens=tokens,
            size=0,
        )
        self._link(kept, map(store.path, filter(store.has, phase.manifest.common_files())))
        return self._extend(kept, logs, tokens)

    def _extend(self, kept: Kept, logs: Mapping[str, Log], tokens: int) -> Kept:
        heads, size, store = dict(kept.heads), kept.size, self._folder.store
        for module, log in logs.items():
            commits = self._folder.module_folder(module) / "commits"
            size += sum(blob.size for blob in log.head_blobs() if not (self.directory(kept) / blob.id).exists())
            files = [*map(store.path, log.head_blobs()), *(commits / log.commit_at(at + 1) for at in range(log.round))]
            if self._link(kept, files):
                heads[module] = RollbackPoint(round=log.round, commit=log.head.commit)
        kept = kept.model_copy(update={"heads": heads, "size": size, "tokens": max(tokens, kept.tokens)})
        write_atomically(self.directory(kept) / _RECORD, kept.encode())  # last, so that half a history is never listed
        self.kept = self._read()
        return kept

    def _link(self, kept: Kept, files: Iterable[Path]) -> bool:
        """Link files into a history's folder. Return whether all were there."""
        (directory := self.directory(kept)).mkdir(parents=True, exist_ok=True)
        try:
            for file in files:
                if not (directory / file.name).exists():
                    link_or_copy(file, directory / file.name)
        except FileNotFoundError:
            return False
        return True

    def _read(self) -> list[Kept]:
        found = []
        for directory in self._root.glob("*"):
            try:
                found.append(Kept.parse((directory / _RECORD).read_bytes()))
            except TooNew:
                self._too_new.add(directory.name)
            except (Invalid, OSError):
                pass
        return sorted(found, key=lambda each: (each.time_ms, each.name))

    def _prune(self, now: float, most_bytes: float) -> None:
        """Keep the newest history and those with the most work. For lack of room, the least work goes first."""

        def worth(each: Kept) -> tuple[bool, int, int]:
            return each.complete, each.tokens, each.time_ms

        fresh = [each for each in self.kept if each.expires_ms > now * 1000]
        chosen = sorted([*sorted(fresh[:-1], key=worth)[1 - MOST_KEPT :], *fresh[-1:]], key=worth)
        while sum(each.size for each in chosen) > most_bytes:
            del chosen[0]
        self.kept = [each for each in self.kept if each in chosen]
        for directory in list(self._root.glob("*")):
            if directory.name not in {*self._too_new, *(each.name for each in chosen)} and directory.is_dir():
                with suppress(FileNotFoundError):  # another process may be at it too
                    for file in [directory / _RECORD, *directory.glob("*")]:
                        file.unlink(missing_ok=True)
                    directory.rmdir()
