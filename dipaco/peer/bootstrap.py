"""`bootstrap`: a node that keeps the whole run and trains nothing. It has no authority that a volunteer lacks."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress

from dipaco.dht.background import Background
from dipaco.dht.wire import PeerFailed
from dipaco.peer.bootstrap_folder import FolderFollower, import_files, import_logs, import_run, worth_a_copy
from dipaco.peer.context import NodeContext, Presence
from dipaco.peer.gossip import Gossip
from dipaco.peer.host import Host
from dipaco.peer.keeper import sizes_of
from dipaco.peer.membership import Membership
from dipaco.peer.node import Node
from dipaco.peer.peer_table import heartbeat_seconds
from dipaco.peer.progress import HealthMonitor, RunProgress
from dipaco.peer.rpc_client import discover_run
from dipaco.peer.supervisor import NodeOptions, open_host, open_run, supervise, wait_for_run
from dipaco.peer.tasks import next_change
from dipaco.run.errors import DipacoError, Invalid, Missing
from dipaco.run.events import Event, Topic
from dipaco.run.folder import RunFolder
from dipaco.run.manifest import Manifest
from dipaco.run.policy import Amendment
from dipaco.run.signed import Signed
from dipaco.run.store import Blob
from dipaco.storage.locks import at_one_moment, serving, using_blobs
from dipaco.storage.logs import load_logs
from dipaco.storage.state_dir import noting
from dipaco.storage.switching import Logs

logger = logging.getLogger(__name__)
LOOK_SECONDS = 1
ShowJoinLine = Callable[[RunFolder, list[str]], None]
Ready = Callable[[RunFolder, list[str]], None]


@asynccontextmanager
async def showing_join_line(options: NodeOptions, show: ShowJoinLine) -> AsyncIterator[ShowJoinLine]:
    """Yield what to call, with the node's bare addresses, once it serves.

    That shows the join line and keeps it current.
    """
    line, background = _JoinLine(options, show), Background()

    def start(folder: RunFolder, addresses: list[str]) -> None:
        line.hand_out(folder, addresses)
        if folder.policy.by_ticket:
            background.spawn(line.keep_current())

    try:
        yield start
    finally:
        await background.cancel()


class _JoinLine:
    """The addresses that a bootstrap node hands out. They end in the run's ticket, so they change when that does."""

    def __init__(self, options: NodeOptions, show: ShowJoinLine) -> None:
        self._credentials = options.credentials
        self._handle = options.handle
        self._show = show
        self._shown: str | None = None  # tickets, by their public halves
        self._missed: str | None = None

    async def keep_current(self) -> None:
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            node = self._handle.node
            if node and node.membership.addresses and node.context.folder.policy.ticket != self._shown:
                self.hand_out(node.context.folder, list(node.membership.addresses))

    def hand_out(self, folder: RunFolder, addresses: list[str]) -> None:
        present = folder.policy.ticket
        ticket = self._credentials.with_tickets_of(folder).best_ticket(folder.policy)
        if not folder.policy.by_ticket:
            self._show(folder, addresses)
        elif ticket and ticket.key.id == present:
            self._credentials.keep(folder)
            lead = "The organiser has replaced the ticket. The new" if self._shown else "The next"
            logger.info("%s line lets anyone join and read the run's text, so send it privately.", lead)
            self._shown = present
            self._show(folder, ticket.added_to(addresses))
        elif present != self._missed:
            self._missed = present
            logger.warning(
                "The organiser has replaced the ticket, and this node hasn't got the new one. It goes on serving, "
                "also to those who have. For a line of its own, start it with the new address as --initial-peers."
            )


async def bootstrap(options: NodeOptions, source: RunFolder | None, ready: Ready) -> None:
    """Run a bootstrap node until it is stopped. `ready` gets its folder and addresses once it serves."""
    with ExitStack() as stack:
        follower = None
        if source:
            stack.enter_context(serving(source.path))
            follower = FolderFollower(source)
            stack.callback(follower.leave_no_trace)

        def announce(folder: RunFolder, addresses: list[str]) -> None:
            note = stack.enter_context(
                noting(folder.id, options.state.path, source.path if source else None, addresses)
            )
            if follower:
                follower.tell_to(note)
            else:
                note(False)
            ready(folder, addresses)

        async with open_host(options) as host:
            try:
                await serve_run(host, options, source, announce, follower)
            finally:
                if follower:
                    follower.finish()


async def serve_run(
    host: Host, options: NodeOptions, source: RunFolder | None, ready: Ready, follower: FolderFollower | None = None
) -> None:
    """Serve until stopped. The node works on a copy of `source` in its state folder; only a follower writes there."""
    folder, keep_bytes = await open_run(host, options, await _find_run(host, options, source), "keeping")
    role = BootstrapRole(host, options, keep_bytes, source, follower, ready)
    await supervise(host, await asyncio.to_thread(role.import_source, folder) if source else folder, options, role)


class BootstrapRole:
    """What a bootstrap node adds to a `Node`: it imports its DIR, keeps that up to date, and says when the run ends."""

    trainer_thread = None

    def __init__(
        self,
        host: Host,
        options: NodeOptions,
        keep_bytes: int,
        source: RunFolder | None,
        follower: FolderFollower | None,
        ready: Ready,
    ) -> None:
        self.presence = Presence("bootstrap", keep_bytes, activity="keeping the run")
        self._clock = host.clock
        self._options = options
        self._source = source
        self._follower = follower
        self._ready: Ready | None = ready
        self._founded: set[str] = set()

    def import_source(self, folder: RunFolder) -> RunFolder:
        with self._reading_source() as (source, logs):
            return import_run(source, logs, folder, self.presence.keep_bytes, self._clock())

    def prepare_for(self, folder: RunFolder) -> None:
        self._options.limits.room_to_keep(folder.policy, "keeping")
        if self._source:
            import_files(self._source, folder, self.presence.keep_bytes)
        if self._source and folder.phase.since:  # `amend` has left the state to go back to there
            with suppress(DipacoError, FileNotFoundError), self._reading_source() as (source, logs):
                import_logs(source, logs, folder, self._clock(), split=False)

    def in_use(self) -> set[str]:
        """Return what a node with a DIR keeps whatever its budget."""
        return self._founded

    async def run(self, node: Node) -> None:
        context, folder, follower = node.context, node.context.folder, self._follower
        self._founded = {blob.id for blob in folder.files} if self._source else set()
        self._founded.update(folder.modules if follower and follower.can_write else ())
        node.keeper.start(self)
        if base := node.fetcher.base:
            base.start_for_others(self._source, self.presence.keep_bytes, sum(sizes_of(folder).values()))
        if self._source:
            context.tasks.spawn(_restore_forever(self._source, folder, self.presence.keep_bytes))
            context.tasks.spawn(_pass_on_amendments(self._source, context, node.gossip))
        logger.info("Serving run %s from %s.", folder.id[:12], folder.path)
        if ready := self._ready:
            self._ready = None
            self._options.state.note_join_addresses(folder.id, node.membership.addresses)
            ready(folder, list(node.membership.addresses))
        if follower:
            follower.start(context, node.fetcher, node.replicas)
        context.tasks.spawn(self._tell_when_complete(node.membership, node.progress, node.health))
        await node.phase.ended.subscribe().wait()
        node.phase.raise_if_over()

    @contextmanager
    def _reading_source(self) -> Iterator[tuple[RunFolder, Logs]]:
        assert self._source
        if not self._follower:
            yield self._source, load_logs(self._source)
            return
        with using_blobs(self._source.path):  # another node may be following into it
            yield at_one_moment(self._source.path, lambda now: (now, load_logs(now)))

    async def _tell_when_complete(self, membership: Membership, progress: RunProgress, health: HealthMonitor) -> None:
        follower, beat = self._follower, membership.reviewed.subscribe()
        while not await progress.is_complete() or (follower and follower.works and not follower.is_final):
            beat.clear()  # on a slow link a check outlasts a beat, and checks without a pause would fill the link
            await next_change(beat)
        await health.check_at_the_end()
        saved = f" {follower.path} has its final model." if follower and follower.works else ""
        text = f"The run {health.ending()}.{saved} This node keeps serving it for `dipaco-peer pull`."
        Event(Topic.COMPLETE).log(logger, text)


async def _find_run(host: Host, options: NodeOptions, source: RunFolder | None) -> Signed[Manifest]:
    if source is None and options.initial_peers:
        return await wait_for_run(host, options)
    run = source.signed if source else options.state.last_run()
    if run is None:
        raise DipacoError(f"{options.state.path} holds no run yet. Give the DIR of a run, or --initial-peers.")
    if source and options.initial_peers:
        with suppress(PeerFailed):  # the node keeps dialling them
            if (theirs := await discover_run(host.network, options.initial_peers, host.clock)) != run:
                raise DipacoError(
                    f"{source.path} holds run {run.id[:12]}, but the initial peers are in run {theirs.id[:12]}. "
                    "Leave out one or the other."
                )
    return run


async def _restore_forever(source: RunFolder, folder: RunFolder, keep_bytes: int) -> None:
    """Copy lost files from DIR again. A copy that was damaged may have been the swarm's only one."""
    store, copied = folder.store, worth_a_copy(folder, keep_bytes)

    def restore(blob: Blob) -> None:
        if blob.id in copied:
            store.copy_from(source.store, blob)
        else:
            source.store.chunk_hashes(blob)  # the last link may have gone because the file itself is damaged
            store.link_to(source.store, blob)

    while True:
        await asyncio.sleep(folder.config.training.round_seconds)
        lacking = await asyncio.to_thread(_names_in, source) - store.names()
        for blob in folder.files:
            if blob.id in lacking:
                with suppress(Missing):
                    await asyncio.to_thread(restore, blob)


def _names_in(source: RunFolder) -> set[str]:
    with suppress(OSError):  # its disk may be gone
        return source.store.names()
    return set()


def _amendments_in(source: RunFolder) -> list[Signed[Amendment]]:
    with suppress(OSError):
        return source.stored_amendments()
    return []


async def _pass_on_amendments(source: RunFolder, context: NodeContext, gossip: Gossip) -> None:
    """Spread the amendments that `amend` saves in DIR."""
    while True:
        await asyncio.sleep(heartbeat_seconds(context.folder.config))
        try:
            gossip.amend(_amendments_in(source))
        except (Missing, Invalid) as error:
            text = f"An amendment can't be passed on: {error}. Restore it, or delete it."
            context.notices.warn(Topic.BAD_AMENDMENT, text)
        if not context.folder.store.has(index := context.folder.policy.manifests[-1].index):
            with suppress(Missing, OSError):  # the other new files follow when the node moves on
                await asyncio.to_thread(context.folder.store.copy_from, source.store, index)
