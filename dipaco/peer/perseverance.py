"""Keeps a node in its run through a full disk or a wrong clock: it leaves, says why, and starts again from disk."""

import asyncio
import errno
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace

from dipaco.peer.company import WrongClock
from dipaco.peer.entry import NodeOptions
from dipaco.peer.host import Host
from dipaco.peer.node import Node, Presence, ShutOut
from dipaco.peer.notices import Notices
from dipaco.peer.roster import heartbeat_seconds
from dipaco.run.errors import first_cause
from dipaco.run.folder import RunFolder

logger = logging.getLogger(__name__)
FIRST_PAUSE_BEATS = 2
LONGEST_PAUSE_BEATS = 16


async def take_part(
    host: Host,
    folder: RunFolder,
    presence: Presence,
    options: NodeOptions,
    work: Callable[[Node], Awaitable[None]],
) -> None:
    """Until `work` returns."""
    notices, interval = Notices(folder, host.clock), heartbeat_seconds(folder.config)
    loop, pause = asyncio.get_running_loop(), FIRST_PAUSE_BEATS
    card = options.credentials.card(folder, host.key.id, host.clock())
    options.credentials.keep_ticket(folder)
    while True:
        node = Node(host, folder, replace(presence), notices, options.initial_peers, card, options.mirrors)
        started = loop.time()
        try:
            async with node.running():
                return await work(node)
        except Exception as error:
            if isinstance(first_cause(error), ShutOut):  # an organiser's own node gets a new card, and others stop here
                card = options.credentials.card(folder, host.key.id, host.clock())
            if (trouble := _passing_trouble(first_cause(error), folder)) is None:
                raise
        if (task := asyncio.current_task()) and task.cancelling():
            raise asyncio.CancelledError  # a task group drops a Ctrl-C that comes together with an error
        if loop.time() - started > LONGEST_PAUSE_BEATS * interval:
            pause = FIRST_PAUSE_BEATS
        logger.warning("%s Trying again in %.0f s.", trouble, pause * interval)
        for _ in range(pause):
            notices.show("absence", trouble)
            await node.say_goodbye()  # again and again, so that `status` shows why
            await asyncio.sleep(interval)
        notices.show("absence", f"This node was out for a while. {trouble}")
        pause = min(2 * pause, LONGEST_PAUSE_BEATS)


def _passing_trouble(cause: BaseException, folder: RunFolder) -> str | None:
    if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
        logger.debug("No room in %s: %s", folder.path, cause)
        return (
            "The disk is full. All that is stored is whole. Free some space for the state folder, or lower --keep-gb."
        )
    if isinstance(cause, ShutOut):
        return "The organiser's key has changed, so this node starts afresh."
    return str(cause) if isinstance(cause, WrongClock) else None
