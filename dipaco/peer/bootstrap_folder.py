"""The run's folder that `bootstrap` serves, its DIR: imports it into the state folder, and keeps it up to date."""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dipaco.averaging.log import Log
from dipaco.averaging.rules import Rules
from dipaco.dht.wire import PeerFailed
from dipaco.peer.context import NodeContext
from dipaco.peer.fetcher import BlobFetcher
from dipaco.peer.keeper import sizes_of, within_budget
from dipaco.peer.replica_logs import ReplicaLogs
from dipaco.peer.replicas import Replicas
from dipaco.peer.tasks import next_change
from dipaco.run.errors import DipacoError, Missing, explain
from dipaco.run.events import Topic
from dipaco.run.files import UNFINISHED, can_write
from dipaco.run.folder import MODULES, RunFolder
from dipaco.run.messages import Head
from dipaco.run.store import Blob
from dipaco.storage.locks import changing_logs, remove_if_unread, using_blobs
from dipaco.storage.logs import is_stored, move_on
from dipaco.storage.progress import is_complete
from dipaco.storage.switching import Logs, Switch

logger = logging.getLogger(__name__)
PATIENCE_SECONDS = 60  # for a reader of the logs, which may have been suspended


def import_run(source: RunFolder, logs: Logs, folder: RunFolder, keep_bytes: int, now: float) -> RunFolder:
    """Import DIR's amendments, logs and files. Return the node's folder, in the phase that it is in then."""
    folder.amend_in_memory(source.policy.amendments)
    switch = Switch.plan(folder, logs, latest=True)
    if switch.parted and switch.ahead and switch.behind:
        raise DipacoError(
            f"{source.path} and the state folder hold two histories of the run, and each has more work in some "
            "modules. To serve the first, give another --state-dir. To serve the second, leave out DIR."
        )
    if switch.parted and switch.ahead:
        logger.warning("The state folder has another history than %s, with more work. That one is served.", source.path)
    folder.save_amendments()
    if source.store.has(index := source.manifest.index) and not folder.store.has(index):
        folder.store.copy_from(source.store, index)  # DIR may know of a reshard whose files it lacks
    folder = import_logs(source, logs, move_on(folder), now)
    import_files(source, folder, keep_bytes)
    return folder


def import_logs(source: RunFolder, logs: Logs, folder: RunFolder, now: float, split: bool = True) -> RunFolder:
    """Import those of DIR's logs that are better. Without `split`, the folder keeps its number of paths."""
    switch = Switch.plan(folder, logs, split=split)
    if switch.parted and switch.ahead:
        return folder
    milestones = (blob for log in switch.theirs.values() for blob in log.milestone_blobs() if source.store.has(blob))
    for blob in (*(blob for log in switch.taken.values() for blob in log.head_blobs()), *milestones):
        if not folder.store.has(blob):
            folder.store.copy_from(source.store, blob)
    switch.make(folder, now)
    return switch.folder


def import_files(source: RunFolder, folder: RunFolder, keep_bytes: int) -> None:
    """Copy the run's files from DIR, and link to those beyond the budget."""
    with suppress(Missing):  # a damaged copy is discarded here, and so copied again
        folder.store.chunk_hashes(folder.manifest.index)
    if not folder.store.has(index := folder.manifest.index):
        if index != folder.signed.body.index and not source.store.has(index):
            return  # the run was resharded in another folder
        folder.store.copy_from(source.store, index)
    copied = worth_a_copy(folder, keep_bytes)
    for blob in filter(source.store.has, folder.files):
        lacking = not folder.store.has(blob)
        if blob.id in copied and (lacking or folder.store.path(blob).is_symlink()):  # the budget may have grown
            folder.store.copy_from(source.store, blob)
        elif lacking:  # checked when it is served, as reading a whole corpus now could take hours
            folder.store.link_to(source.store, blob)
    if linked := sum(folder.store.path(blob).is_symlink() for blob in folder.files):
        logger.info(
            "%s token files are beyond --keep-gb, so they are served from %s. Leave it there.",
            f"{linked:,}",
            source.path,
        )
    if absent := sum(not folder.store.has(blob) for blob in folder.files):
        logger.warning(
            "%s lacks %s of the run's files. Volunteers can train only if a peer or a mirror has them.",
            source.path,
            absent,
        )


def worth_a_copy(folder: RunFolder, keep_bytes: int) -> set[str]:
    """Return the files to copy. The others are linked to, as a corpus may be larger than the state folder's disk."""
    return {*within_budget(sizes_of(folder), keep_bytes), *(blob.id for blob in folder.manifest.common_files())}


def _can_follow(source: RunFolder) -> bool:
    """Return whether this node may write to DIR. A run in another node's state folder is that node's to change."""
    above = source.path.resolve().parent
    if above.name == "runs" and (above.parent / "listened.json").exists():
        return False
    if not all(map(can_write, (source.path, source.store.folder))):
        return False
    with suppress(OSError):
        (source.path / MODULES).mkdir(exist_ok=True)  # from which other users' commands see that it follows
    return can_write(source.path / MODULES)


class FolderFollower:
    """Copies the node's new commits into DIR, so that DIR ends with the final model."""

    def __init__(self, source: RunFolder) -> None:
        self.path, self._run = source.path, source.signed
        self._had_modules = (source.path / MODULES).exists()
        self.can_write = self.works = _can_follow(source)
        self._tell: Callable[[bool], None] = lambda works: None
        self._following: tuple[NodeContext, ReplicaLogs] | None = None
        self._logs: Mapping[str, Log] = {}  # as DIR has them
        self._taken: dict[str, Head] = {}  # from the node
        self._done: object = None
        self._copied: set[Blob] = set()
        self._swept = False
        self._lock = threading.Lock()

    @property
    def is_final(self) -> bool:
        """Whether DIR has the complete run."""
        return self._done is not None and all(map(is_complete, self._logs.values()))

    def tell_to(self, tell: Callable[[bool], None]) -> None:
        """Call `tell` with whether DIR follows: now, and whenever that changes."""
        self._tell = tell
        tell(self.works)
        if not self.can_write:
            logger.warning("%s is read-only to this node, so it stays as it is. `pull` gets the result.", self.path)

    def start(self, context: NodeContext, fetcher: BlobFetcher, replicas: Replicas) -> None:
        if self.can_write:
            self._following, self._done = (context, replicas.logs), None
            context.tasks.spawn(self._follow_forever(context, fetcher, replicas))

    async def _follow_forever(self, context: NodeContext, fetcher: BlobFetcher, replicas: Replicas) -> None:
        changed = replicas.changed.subscribe()
        while True:
            for blob in context.folder.manifest.common_files():  # those of a reshard that was made elsewhere
                with suppress(PeerFailed):
                    await fetcher.fetch(blob)
            self._report(context, await asyncio.to_thread(self._try, context, replicas.logs.with_state()))
            await next_change(changed)

    def finish(self) -> None:
        """Bring DIR up to date a last time, once the node has stopped."""
        if self._following:
            context, logs = self._following
            self._report(context, self._try(context, logs.with_state()))
            if not self.is_final:
                logger.info("%s has the run as far as this node had it. `dipaco-peer pull` gets the rest.", self.path)

    def leave_no_trace(self) -> None:
        """Remove the folder that we made in DIR, if the node never started."""
        if not self._following and not self._had_modules:
            with suppress(OSError):
                (self.path / MODULES).rmdir()

    def _report(self, context: NodeContext, trouble: str | None) -> None:
        if trouble:  # the heartbeat is public, so it doesn't say where DIR is
            text = f"{self.path} doesn't follow the run: {trouble}"
            public = "Its DIR doesn't follow the run. See its output, or use `pull`."
            context.notices.warn(Topic.FOLDER_NOT_FOLLOWING, text, recurring=True, public=public)
        else:
            context.notices.show(Topic.FOLDER_NOT_FOLLOWING, None)
        if self.works != (trouble is None):
            self.works = trouble is None
            self._tell(self.works)

    def _try(self, context: NodeContext, logs: Mapping[str, Log]) -> str | None:
        """Bring DIR up to date. Return why that failed, if it did."""
        with self._lock:
            try:
                if logs:
                    self._follow(context, logs)
            except (DipacoError, OSError) as error:
                self._done = None
                return explain(error)
        return None

    def _follow(self, context: NodeContext, logs: Mapping[str, Log]) -> None:
        source, folder = context.folder, RunFolder.open(self.path)
        if folder.signed != self._run:
            raise DipacoError("It holds another run now. Put the folder back, or restart on it.")
        milestones = [blob for log in logs.values() for blob in log.milestone_blobs() if source.store.has(blob)]
        wanted = [log.head for log in logs.values()], source.phase.revision, source.policy.digest, milestones
        if wanted != self._done or not all(is_stored(folder, log) for log in self._logs.values()):
            with using_blobs(self.path):
                files = source.manifest.common_files()
                if not all(folder.store.has(blob) or source.store.has(blob) for blob in files):
                    raise DipacoError("It lacks files of the run that no node in reach has. Restore them from a copy.")
                self._copy(source, folder, reversed(files))  # the index last, as with it a reshard takes effect
                try:
                    self._copy(source, folder, (blob for log in logs.values() for blob in log.head_blobs()))
                except Missing:
                    return  # the node has moved on, or is repairing it
                with suppress(Missing):
                    self._copy(source, folder, milestones)
                self._switch(context, logs)
            self._done, self._swept = wanted, False
        self._swept = self._swept or remove_if_unread(folder, lambda: self._unused(source))

    def _copy(self, source: RunFolder, folder: RunFolder, blobs: Iterable[Blob]) -> None:
        for blob in blobs:
            if not folder.store.has(blob):
                folder.store.copy_from(source.store, blob)
                self._copied.add(blob)

    def _switch(self, context: NodeContext, logs: Mapping[str, Log]) -> None:
        with changing_logs(self.path, PATIENCE_SECONDS):
            folder = RunFolder.open(self.path)
            folder.amend_in_memory(context.folder.policy.amendments)
            switch = Switch.plan(folder, logs, known=self._logs)
            left = (name for name, log in switch.theirs.items() if not switch.ours[name].has(log.head))
            given_up = frozenset(name for name in left if self._taken.get(name) == switch.ours[name].head)
            switch = replace(switch, given_up=given_up)
            if switch.ahead and switch.parted:
                raise DipacoError("It has another history, with more work. Restart `bootstrap` to serve that one.")
            switch.make(folder, context.host.clock())
            self._logs = switch.result
            self._taken |= {module: log.head for module, log in switch.taken.items()}

    def _unused(self, source: RunFolder) -> list[str]:
        """Return the states and updates that DIR can lose.

        Its own milestones stay, and ours while the node has them.
        """
        folder = RunFolder.open(self.path)
        if folder.modules.keys() != self._logs.keys() or not all(is_stored(folder, log) for log in self._logs.values()):
            return []  # another command has changed the logs since
        logs = self._logs.values()
        kept = [blob for log in logs for blob in log.kept_blobs()]
        kept += [b for log in logs for b in log.milestone_blobs() if b not in self._copied or source.store.has(b)]
        kept += [blob for manifest in folder.policy.manifests for blob in manifest.common_files()]
        self._copied.intersection_update(kept)
        sizes = {size for log in logs for size in _sizes_of(log.rules)}
        files = source.files if folder.manifest.index == source.manifest.index else [*source.files, *folder.files]
        unused = folder.store.unused([*kept, *files])
        return [name for name in unused if _is_of_a_module(folder.store.folder / name, sizes)]


def _sizes_of(rules: Rules) -> tuple[int, ...]:
    checkpoints = rules.under(rules.phase.revision, rules.phase.paths, checkpoint=True)
    return rules.state_size, *rules.sent_sizes, checkpoints.payload_size


def _is_of_a_module(file: Path, sizes: set[int]) -> bool:
    return file.suffix == UNFINISHED or file.stat().st_size in sizes
