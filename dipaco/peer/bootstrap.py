"""`bootstrap`: a node that keeps the whole run and trains nothing. It has no say that a volunteer lacks."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress

from dipaco.dht.wire import PeerFailed
from dipaco.peer.context import Host
from dipaco.peer.folder_follower import FolderFollower
from dipaco.peer.folder_import import import_files, import_logs, import_run, worth_a_copy
from dipaco.peer.health_monitor import check_health, ending_of
from dipaco.peer.keeper import Keeper
from dipaco.peer.node import Node, Presence
from dipaco.peer.peer_table import heartbeat_seconds
from dipaco.peer.progress import Planner
from dipaco.peer.rpc_client import meet
from dipaco.peer.startup import NodeOptions, entering, settle_in, wait_for_run
from dipaco.peer.supervisor import take_part
from dipaco.run.errors import DipacoError, Invalid, Missing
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
Ready = Callable[[RunFolder, list[str]], None]


async def bootstrap(options: NodeOptions, source: RunFolder | None, ready: Ready) -> None:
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

        async with entering(options) as host:
            try:
                await serve_run(host, options, source, announce, follower)
            finally:
                if follower:
                    follower.finish()


async def serve_run(
    host: Host, options: NodeOptions, source: RunFolder | None, ready: Ready, follower: FolderFollower | None = None
) -> None:
    """Until it is stopped. The node works on a copy of `source` in its state folder; only a follower writes there."""
    folder, keep_bytes = await settle_in(host, options, await _find_run(host, options, source), "keeping")

    def take_from_source(take: Callable[[RunFolder, Logs], RunFolder]) -> RunFolder:
        assert source
        if not follower:
            return take(source, load_logs(source))
        with using_blobs(source.path):  # another node may be following into it
            return take(*at_one_moment(source.path, lambda now: (now, load_logs(now))))

    if source:
        start = folder
        folder = await asyncio.to_thread(
            take_from_source, lambda now, logs: import_run(now, logs, start, keep_bytes, host.clock())
        )
    announced = False

    def prepare_for(amended: RunFolder) -> None:
        options.allowance.room_to_keep(amended.policy, "keeping")
        if source:
            import_files(source, amended, keep_bytes)
        if source and amended.phase.since:  # `amend` has left the state to go back to there
            with suppress(DipacoError, FileNotFoundError):
                take_from_source(lambda now, logs: import_logs(now, logs, amended, host.clock(), split=False))

    async def keep(node: Node) -> None:
        nonlocal announced
        founded = {blob.id for blob in node.folder.files} if source else set()  # kept whatever the budget
        founded.update(node.folder.modules if follower and follower.can_write else ())
        Keeper(node, lambda: founded).start()
        if source:
            node.spawn(_restore_forever(source, node))
            node.spawn(_pass_on_amendments(source, node))
        logger.info("Serving run %s from %s.", folder.id[:12], folder.path)
        if not announced:
            announced = True
            options.state.note_join_addresses(folder.id, node.addresses)
            ready(folder, list(node.addresses))
        if follower:
            follower.start(node)
        node.spawn(_tell_when_complete(node, follower))
        while True:
            node.mind_the_phase()
            node.changed.clear()
            await node.changed.wait()
            if follower:
                follower.wake()

    presence = Presence("bootstrap", keep_bytes, activity="keeping the run")
    await take_part(host, folder, presence, options, keep, prepare_for)


async def _tell_when_complete(node: Node, follower: FolderFollower | None) -> None:
    planner = Planner(node)
    while not await planner.is_complete() or (follower and follower.works and not follower.is_final):
        await asyncio.sleep(heartbeat_seconds(node.folder.config))
    await check_health(node)
    saved = f" {follower.path} has its final model." if follower and follower.works else ""
    logger.info("The run %s.%s This node keeps serving it for `dipaco-peer pull`.", ending_of(node), saved)


async def _find_run(host: Host, options: NodeOptions, source: RunFolder | None) -> Signed[Manifest]:
    if source is None and options.initial_peers:
        return await wait_for_run(host, options)
    run = source.signed if source else options.state.last_run()
    if run is None:
        raise DipacoError(f"{options.state.path} holds no run yet. Give the DIR of a run, or --initial-peers.")
    if source and options.initial_peers:
        with suppress(PeerFailed):  # the node keeps dialling them
            if (theirs := await meet(host.network, options.initial_peers, host.clock)) != run:
                raise DipacoError(
                    f"{source.path} holds run {run.id[:12]}, but the initial peers are in run {theirs.id[:12]}. "
                    "Leave out one or the other."
                )
    return run


async def _restore_forever(source: RunFolder, node: Node) -> None:
    """A copy that was damaged may have been the swarm's only one."""
    store, copied = node.folder.store, worth_a_copy(node.folder, node.presence.keep_bytes)

    def restore(blob: Blob) -> None:
        if blob.id in copied:
            store.copy_from(source.store, blob)
        else:
            source.store.chunk_hashes(blob)  # the last link may have gone because the file itself is damaged
            store.link_to(source.store, blob)

    while True:
        await asyncio.sleep(node.folder.config.training.round_seconds)
        lacking = await asyncio.to_thread(_names_in, source) - store.names()
        for blob in node.folder.files:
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


async def _pass_on_amendments(source: RunFolder, node: Node) -> None:
    while True:
        await asyncio.sleep(heartbeat_seconds(node.folder.config))
        try:
            node.gossip.amend(_amendments_in(source))
        except (Missing, Invalid) as error:
            node.notices.tell("amendments", f"An amendment can't be passed on: {error}. Restore it, or delete it.")
        if not node.folder.store.has(index := node.folder.policy.manifests[-1].index):
            with suppress(Missing, OSError):  # the other new files follow when the node moves on
                await asyncio.to_thread(node.folder.store.copy_from, source.store, index)
