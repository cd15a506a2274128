"""`pull`: saves a swarm's run as it stands. Run again, it resumes or brings the folder up to date."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import Literal

from dipaco.averaging.actions import Adopt
from dipaco.averaging.log import Log, outranks
from dipaco.averaging.rules import Rules
from dipaco.dht.transfer import UPLOADS_PER_QUEUE, Downloads
from dipaco.dht.wire import PeerFailed
from dipaco.monitoring.observer import Observer, observing
from dipaco.peer.credentials import Credentials
from dipaco.peer.peer_table import PeerTable
from dipaco.peer.rpc_client import learn_amendments
from dipaco.run.errors import DipacoError, Invalid, Missing
from dipaco.run.events import Progress
from dipaco.run.files import locked
from dipaco.run.folder import RunFolder, holds_run, require_room_for_run
from dipaco.run.heartbeat import Holding
from dipaco.run.keys import short
from dipaco.run.local_base import LocalBase
from dipaco.run.phase import Phase
from dipaco.run.store import Blob
from dipaco.storage.base_download import BaseDownload
from dipaco.storage.divergence import HealthReader
from dipaco.storage.locks import changing_logs, is_served, reading_logs, remove_if_unread, using_blobs
from dipaco.storage.logs import read_commit
from dipaco.storage.mirrors import MirrorChoices, Mirrors
from dipaco.storage.progress import NOT_KEPT, at_milestone, phase_of
from dipaco.storage.replaced import COMPLETE_LOST, Kept
from dipaco.storage.states import States
from dipaco.storage.switching import Logs, Switch

logger = logging.getLogger(__name__)
NODES_SHOWN = 4
ATTEMPTS = 4  # for the modules, whose holders drop old snapshots as the run moves on, and for each file
FILES_AT_ONCE = 4  # from a mirror
RETRY_SECONDS = 1


def warn_of_lost_forks(path: Path, peer_table: PeerTable, logs: Mapping[str, Log], lost_here: Kept | None) -> None:
    """Warn if a complete history has lost a fork, in this folder or on nodes that say so."""
    if lost_here and lost_here.complete:
        logger.warning("%s It was the one in %s, and `dipaco-peer recover %s` has it.", COMPLETE_LOST, path, path)
    # A heartbeat's notices are only text, so this sentence is part of the wire format.
    nodes = {
        peer for peer, beat in peer_table.live.items() if any(each.startswith(COMPLETE_LOST) for each in beat.notices)
    }
    for module, log in logs.items():
        nodes.update(peer for peer, holding in peer_table.holdings(module).items() if _is_rival(holding, log))
    if nodes:
        logger.warning(
            "%s This pull is of the winner. These nodes say that they have the other, for `dipaco-peer recover`: %s.",
            COMPLETE_LOST,
            ", ".join(map(short, sorted(nodes)[:NODES_SHOWN])),
        )


def _is_rival(holding: Holding, log: Log) -> bool:
    """Return whether a holder says that it has another complete log, which it has yet to give up."""
    whole, head = log.rules.config.training.tokens_per_path, holding.head
    on_ours = head.round <= log.round and log.commit_at(head.round) == head.commit
    done = all(holding.tokens_by_path.get(path, 0) >= whole for path in log.rules.shard_tokens)
    return done and not on_ours and head.digest != log.head.digest and outranks(log.head, head)


async def pull(
    path: Path,
    initial_peers: Sequence[str],
    with_data: bool,
    progress: Progress,
    credentials: Credentials,
    mirrors: MirrorChoices | None = None,
    milestone: int | Literal["all"] | None = None,
) -> RunFolder:
    """Fetch a swarm's run into a folder: as it is now, as of a `milestone`, or with "all" the kept milestones too."""
    existing = RunFolder.open(path) if holds_run(path) else None
    if existing is None:
        require_room_for_run(path)
    async with observing(initial_peers, credentials) as observer:
        if existing and existing.id != observer.run.id:
            raise DipacoError(f"{path} holds another run, which is never overwritten. Choose another folder.")
        if observer.policy.by_invitation:
            observer.network.certificate = await _certificate(observer, path, initial_peers, credentials)
        made = [each for each in (path, *path.parents) if not each.exists()]
        path.mkdir(parents=True, exist_ok=True)
        try:
            with locked(path, "Wait for it, or choose another folder."):
                folder = RunFolder(path, observer.run, discard_damaged=True)
                return await _Pull(observer, folder, progress, mirrors or MirrorChoices(), milestone).run(with_data)
        finally:
            for each in made:
                with suppress(OSError):  # it is empty only if the pull was refused
                    each.rmdir()


async def _certificate(
    observer: Observer, path: Path, initial_peers: Sequence[str], credentials: Credentials
) -> str | None:
    """Return our certificate for an invited run.

    It saves nothing, so a refusal leaves no folder, and a folder that is passed on has no invitation.
    """
    unsaved = RunFolder(path, observer.run, discard_damaged=True)
    await learn_amendments(observer.network, initial_peers, unsaved.policy.amend)
    return credentials.certificate(unsaved, observer.network.id, time.time())


class _Pull:
    """One pull into a locked folder."""

    def __init__(
        self,
        observer: Observer,
        folder: RunFolder,
        progress: Progress,
        mirrors: MirrorChoices,
        milestone: int | Literal["all"] | None,
    ) -> None:
        self._milestone = milestone
        self._observer = observer
        self._folder = folder
        self._progress = progress
        self._downloads = Downloads(observer.network, folder.store)
        self._choices = mirrors
        self._mirrors = Mirrors(folder, mirrors, self._downloads)
        self._refreshing = asyncio.Lock()
        self._of_modules: list[Blob] = []

    async def run(self, with_data: bool) -> RunFolder:
        """Fetch the modules and then the files.

        The tokenizer marks a folder as whole, so it must come after the modules.
        """
        with using_blobs(self._folder.path):
            await self._retrying(self._modules_and_index, refresh_first=True)
            folder = self._folder
            await self._files(folder.files if with_data else folder.manifest.common_files())
        if folder.manifest.base:
            await self._base(LocalBase(folder))
        if not is_served(folder.path):  # or else that node clears away what is no longer needed
            remove_if_unread(folder, lambda: folder.store.unused([*folder.files, *self._of_modules]))
        return folder

    async def _retrying(self, step: Callable[[], Awaitable[None]], refresh_first: bool = False) -> None:
        for attempt in range(1, ATTEMPTS + 1):
            try:
                if refresh_first or attempt > 1:
                    async with self._refreshing:
                        await self._observer.refresh()
                    self._refuse_to_go_back()
                    self._folder.amend_in_memory(self._observer.policy.amendments)
                return await step()
            except (PeerFailed, Missing, Invalid) as error:
                if attempt == ATTEMPTS:
                    raise DipacoError(
                        f"The pull is unfinished: {str(error).rstrip('.')}. Run it again to resume."
                    ) from None
                await asyncio.sleep(RETRY_SECONDS)

    def _refuse_to_go_back(self) -> None:
        """Raise if the folder has rounds that the organiser has since rolled back."""
        theirs = Phase(self._observer.policy)
        for module in theirs.modules if theirs.since > Phase(self._folder.policy).since else ():
            with suppress(Missing):
                if Rules.of(theirs, module).is_taken_back(read_commit(self._folder.module_folder(module) / "head")):
                    raise DipacoError(
                        f"{self._folder.path} has rounds that the organiser has since taken back, and they are never "
                        "overwritten. Pull into another folder."
                    )

    async def _modules_and_index(self) -> None:
        """Fetch and check every module's state and the shard index, and then switch the folder to the swarm's logs."""
        observer, logs = self._observer, self._observer.logs
        for log in logs.values():
            self._require_shown(log)
        if isinstance(self._milestone, int):
            logs = at_milestone(logs, self._milestone)
        folder, manifest = self._folder, phase_of(logs).manifest
        plan = await asyncio.to_thread(self._plan, logs)
        was_whole = folder.store.has(manifest.tokenizer)
        if not holds_run(folder.path):
            folder.save_manifest()
        states = States(plan.folder)
        for done, (module, log) in enumerate(plan.result.items()):
            self._progress("Fetching modules", done, len(plan.result))
            try:
                await self._fetch_state(log, log.round)
            except PeerFailed as error:
                raise PeerFailed(f"{error}. {NOT_KEPT}") if isinstance(self._milestone, int) else error from None
            await asyncio.to_thread(states.check, Adopt(log, plan.ours[module]))
        self._progress("Fetching modules", len(plan.result), len(plan.result))
        await self._fetch_milestones(plan.result)
        await self._fetch(manifest.index, list(observer.peer_table.live), of_the_run=True)
        if was_whole and not all(map(folder.store.has, manifest.common_files())):  # so that it stays whole
            await self._files(manifest.common_files())
        switch, lost = await asyncio.to_thread(self._switch, logs, plan)
        self._folder = switch.folder
        self._of_modules = [
            blob for log in switch.result.values() for blob in (*log.kept_blobs(), *log.milestone_blobs())
        ]
        if switch.ahead and not is_served(folder.path):
            logger.warning("%s has rounds of %s that the swarm lacks, and keeps them.", folder.path, switch.ahead[0])
        warn_of_lost_forks(
            folder.path, observer.peer_table, switch.result if self._milestone in (None, "all") else {}, lost
        )

    def _plan(self, logs: Logs) -> Switch:
        with reading_logs(self._folder.path):
            return self._allowed(Switch.plan(self._folder, logs, latest=True))

    def _switch(self, logs: Logs, plan: Switch) -> tuple[Switch, Kept | None]:
        """Switch the logs of all modules at once, now that all their states are here."""
        with changing_logs(self._folder.path):
            switch = self._allowed(Switch.plan(self._folder, logs, known=plan.ours))
            return switch, switch.make(self._folder, time.time())

    def _allowed(self, switch: Switch) -> Switch:
        """Return the switch, unless it would lose rounds that the folder must keep."""
        undone = (switch.ours[name].entries[switch.ours[name].fork_round(log) :] for name, log in switch.theirs.items())
        if any(entry.body.lock_step for entries in undone for entry in entries):
            problem = "rounds from `train` that the swarm lacks"
        elif switch.ahead and isinstance(self._milestone, int):
            problem = "rounds after that milestone"
        elif switch.ahead and switch.parted:
            problem = f"rounds of another history, with more work than the swarm's in {switch.ahead[0]}"
        else:
            return switch
        raise DipacoError(
            f"{self._folder.path} has {problem}, and they are never overwritten. Pull into another folder."
        )

    async def _fetch_milestones(self, logs: Logs) -> None:
        """Fetch all kept milestones if they were asked for, or the best one of a run that has got worse."""
        health = HealthReader().read(logs)
        if self._milestone == "all":
            for log in logs.values():
                for round in log.milestones:
                    with suppress(PeerFailed):  # the command says which are here
                        await self._fetch_state(log, round)
        elif health.warning and self._milestone is None:
            for number in takewhile(bool, health.ranking):  # the seed model comes in any case
                with suppress(PeerFailed):
                    for log in logs.values():
                        await self._fetch_state(log, log.milestones[number - 1])
                    return

    async def _fetch_state(self, log: Log, round: int) -> None:
        for blob in log.blobs_for(round):
            await self._fetch(blob, list(self._observer.peer_table.holdings(log.rules.module)), blob == log.rules.seed)

    async def _files(self, files: Sequence[Blob]) -> None:
        waiting, done = enumerate(files), count(1)  # the common files come first in the shared order

        async def fetch(number: int, blob: Blob) -> None:
            await self._fetch(blob, self._observer.peer_table.file_holders(number), of_the_run=True)

        async def work() -> None:
            for number, blob in waiting:
                await self._retrying(partial(fetch, number, blob))
                self._progress("Fetching files", next(done), len(files))

        at_once = FILES_AT_ONCE if self._mirrors.usable else UPLOADS_PER_QUEUE  # a peer turns more away
        workers = [asyncio.ensure_future(work()) for _ in range(at_once)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.wait(workers)  # none may write once the folder is unlocked

    async def _base(self, base: LocalBase) -> None:
        """Fetch a base that is on no hub into the folder. Of one that the hub doesn't give us now, ask peers."""
        lacking = await asyncio.to_thread(base.lacking)
        if not (hub := base.pinned.hub):
            await self._base_files(base, lacking)
            await asyncio.to_thread(base.keep_in_folder)
            return
        from dipaco.run.base_hub import is_public  # only a run that names the hub pays for its client

        if lacking and not hub.gated and not await asyncio.to_thread(is_public, hub):
            try:
                await self._base_files(base, lacking)
            except DipacoError as error:
                logger.warning("All but the base model is here. %s", error)

    async def _base_files(self, base: LocalBase, lacking: list[Blob]) -> None:
        def holders(number: int) -> list[str]:
            return self._observer.peer_table.base_holders(number)

        download = BaseDownload(self._folder, base, self._observer.network, self._choices, holders)
        base.cache.require_room(lacking)
        for blob in lacking:
            fetching = asyncio.ensure_future(self._retrying(partial(download.fetch, blob)))
            try:
                while not fetching.done():
                    await asyncio.wait([fetching], timeout=RETRY_SECONDS)
                    done, size = (math.ceil(each / 1e6) for each in (base.bytes_here(), base.pinned.size))
                    self._progress("Fetching the base model, in MB", done, size)
                fetching.result()
            finally:
                fetching.cancel()

    def _require_shown(self, theirs: Log) -> None:
        """Raise unless a live holder has given us a log as good as the head that it claims."""
        module = theirs.rules.module
        holdings = self._observer.peer_table.holdings(module).values()
        if not holdings:
            raise PeerFailed(f"no live node holds {module}")
        if all(outranks(holding.head, theirs.head) for holding in holdings):
            raise PeerFailed(f"no holder of {module} gave its log")

    async def _fetch(self, blob: Blob, sources: list[str], of_the_run: bool) -> None:
        """Fetch a blob from peers, or also from mirrors if it is a file `of_the_run`."""
        with suppress(Missing):  # a damaged copy is discarded here, and so fetched again
            await asyncio.to_thread(self._folder.store.chunk_hashes, blob)
        from_peers = partial(self._downloads.fetch, blob, random.sample(sources, len(sources)))
        await (self._mirrors.fetch(blob, from_peers, bool(sources)) if of_the_run else from_peers())
