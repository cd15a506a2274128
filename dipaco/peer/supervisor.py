"""Keeps a node in its run. At a new phase, a full disk or a wrong clock it says why, and starts again from disk."""

import asyncio
import errno
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace

from dipaco.peer.context import Host
from dipaco.peer.membership import WrongClock
from dipaco.peer.node import Node, PhaseOver, Presence, ShutOut
from dipaco.peer.notices import Notices
from dipaco.peer.peer_table import heartbeat_seconds
from dipaco.peer.phase_monitor import PhaseWatch
from dipaco.peer.startup import NodeOptions
from dipaco.run.errors import first_cause
from dipaco.run.folder import RunFolder
from dipaco.run.phase import describe_changes
from dipaco.storage.logs import move_on

logger = logging.getLogger(__name__)
FIRST_PAUSE_BEATS = 2
LONGEST_PAUSE_BEATS = 16


async def take_part(
    host: Host,
    folder: RunFolder,
    presence: Presence,
    options: NodeOptions,
    work: Callable[[Node], Awaitable[None]],
    prepare_for: Callable[[RunFolder], object] = lambda folder: None,
) -> None:
    """Until `work` returns. `prepare_for` is called, on another thread, before each later phase."""
    notices, reputation, next_paths = Notices(folder, host.clock), None, None
    loop, pause = asyncio.get_running_loop(), FIRST_PAUSE_BEATS
    certificate = options.credentials.certificate(folder, host.key.id, host.clock())
    options.credentials.keep(folder)
    while True:
        started, trouble = loop.time(), None
        try:
            if next_paths:
                folder, next_paths = await asyncio.to_thread(_enter_next_phase, folder, next_paths, prepare_for), None
                notices.follow(folder)
            node = Node(
                host,
                folder,
                replace(presence),
                notices,
                options.initial_peers,
                certificate,
                options.mirrors,
                reputation,
            )
            options.watch.node = node
            async with node.running():
                await PhaseWatch(node, options.initial_peers).start()
                return await work(node)
        except Exception as error:
            cause, reputation = first_cause(error), None
            if isinstance(cause, ShutOut):  # an organiser's own node gets a new certificate, and others stop here
                certificate = options.credentials.certificate(folder, host.key.id, host.clock())
            if isinstance(cause, PhaseOver):
                reputation, next_paths = node.reputation, cause.paths
            elif (trouble := _passing_trouble(cause, folder)) is None:
                raise
        if (task := asyncio.current_task()) and task.cancelling():
            raise asyncio.CancelledError  # a task group drops a Ctrl-C that comes together with an error
        if trouble is None:
            continue
        interval = heartbeat_seconds(folder.config)
        if loop.time() - started > LONGEST_PAUSE_BEATS * interval:
            pause = FIRST_PAUSE_BEATS
        logger.warning("%s Trying again in %.0f s.", trouble, pause * interval)
        for _ in range(pause):
            notices.show("absence", trouble)
            await node.say_goodbye()  # again and again, so that `status` shows why
            await asyncio.sleep(interval)
        notices.show("absence", f"This node was out for a while. {trouble}")
        pause = min(2 * pause, LONGEST_PAUSE_BEATS)


def _enter_next_phase(folder: RunFolder, paths: int, prepare_for: Callable[[RunFolder], object]) -> RunFolder:
    after = move_on(folder, paths)
    prepare_for(after)
    if after.phase.revision != folder.phase.revision:
        logger.info("The organiser has signed revision %s.", after.phase.revision)
    for change in describe_changes(folder.phase, after.phase):
        logger.info("%s", change)
    return after


def _passing_trouble(cause: BaseException, folder: RunFolder) -> str | None:
    if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
        logger.debug("No room in %s: %s", folder.path, cause)
        return (
            "The disk is full. All that is stored is whole. Free some space for the state folder, or lower --keep-gb."
        )
    if isinstance(cause, ShutOut):
        return "The organiser's key or the run's ticket has changed, so this node starts afresh."
    return str(cause) if isinstance(cause, WrongClock) else None
