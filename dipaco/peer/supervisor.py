"""Keeps a node in its run. At a new phase, a full disk or a wrong clock it says why, and starts it again from disk."""

import asyncio
import errno
import logging
from dataclasses import replace
from typing import Protocol

from dipaco.averaging.reputation import Reputation
from dipaco.dht.addresses import peer_of
from dipaco.peer.clock import ClockMonitor, WrongClock
from dipaco.peer.context import NodeContext, Presence
from dipaco.peer.heartbeat import NotAdmitted
from dipaco.peer.host import Host
from dipaco.peer.node import Node
from dipaco.peer.notices import Notices
from dipaco.peer.peer_table import heartbeat_seconds
from dipaco.peer.phase_monitor import PhaseOver
from dipaco.peer.probing import Prober
from dipaco.peer.startup import NodeOptions
from dipaco.peer.tasks import Tasks, TrainerThread
from dipaco.run.errors import first_cause
from dipaco.run.events import Event, Topic
from dipaco.run.folder import RunFolder
from dipaco.run.phase import describe_changes
from dipaco.storage.logs import move_on

logger = logging.getLogger(__name__)
FIRST_PAUSE_BEATS = 2
LONGEST_PAUSE_BEATS = 16


class Role(Protocol):
    """What makes a node a volunteer or a bootstrap node. It outlasts restarts."""

    presence: Presence  # as each node starts with it

    @property
    def trainer_thread(self) -> TrainerThread[Prober] | None:
        """The trainer that runs loss probes, if there is one."""

    def prepare_for(self, folder: RunFolder) -> None:
        """Called on a worker thread before each later phase."""

    async def run(self, node: Node) -> None:
        """Do the role's work on a started node. The node stops for good when this returns."""


async def supervise(host: Host, folder: RunFolder, options: NodeOptions, role: Role) -> None:
    """Run nodes, one after the other, until the role is done or an error can't be waited out."""
    notices, reputation, next_paths = Notices(folder, host.clock), None, None
    loop, pause, peers = asyncio.get_running_loop(), FIRST_PAUSE_BEATS, options.initial_peers
    certificate = options.credentials.certificate(folder, host.key.id, host.clock())
    options.credentials.keep(folder)
    while True:
        started, trouble = loop.time(), None
        try:
            if next_paths:
                folder, next_paths = await asyncio.to_thread(_enter_next_phase, folder, next_paths, role), None
                notices.follow(folder)
            reputation = reputation or Reputation(host.key.id, folder.policy, host.clock(), map(peer_of, peers))
            async with asyncio.TaskGroup() as group:
                clock = ClockMonitor(host, folder.config, notices)
                context = NodeContext(host, folder, certificate, clock, notices, Tasks(group))
                node = Node(context, replace(role.presence), reputation, peers, options.mirrors, role.trainer_thread)
                options.handle.node = node
                try:
                    await node.start()
                    return await role.run(node)
                finally:
                    await node.stop()
        except Exception as error:
            cause = first_cause(error)
            if isinstance(cause, NotAdmitted):  # an organiser's own node gets a new certificate, and others stop here
                certificate = options.credentials.certificate(folder, host.key.id, host.clock())
            if isinstance(cause, PhaseOver):
                next_paths = cause.paths
            elif (trouble := _passing_trouble(cause, folder)) is None:
                raise
        if (task := asyncio.current_task()) and task.cancelling():
            raise asyncio.CancelledError  # a task group drops a Ctrl-C that comes together with an error
        if trouble is None:
            continue
        (topic, text), interval, reputation = trouble, heartbeat_seconds(folder.config), None
        if loop.time() - started > LONGEST_PAUSE_BEATS * interval:
            pause = FIRST_PAUSE_BEATS
        Event(topic).log(logger, f"{text} Trying again in {pause * interval:.0f} s.", logging.WARNING)
        for _ in range(pause):
            notices.show(Topic.ABSENT, text)
            await node.heartbeat.say_goodbye()  # again and again, so that `status` shows why
            await asyncio.sleep(interval)
        notices.show(Topic.ABSENT, f"This node was out for a while. {text}")
        pause = min(2 * pause, LONGEST_PAUSE_BEATS)


def _enter_next_phase(folder: RunFolder, paths: int, role: Role) -> RunFolder:
    after = move_on(folder, paths)
    role.prepare_for(after)
    if after.phase.revision != folder.phase.revision:
        Event(Topic.NEW_PHASE).log(logger, f"The organiser has signed revision {after.phase.revision}.")
    for change in describe_changes(folder.phase, after.phase):
        Event(Topic.NEW_PHASE).log(logger, change)
    return after


def _passing_trouble(cause: BaseException, folder: RunFolder) -> tuple[Topic, str] | None:
    """Return what to tell the user, if starting again later may help."""
    if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
        logger.debug("No room in %s: %s", folder.path, cause)
        remedy = "Free some space for the state folder, or lower --keep-gb."
        return Topic.DISK_FULL, f"The disk is full. All that is stored is whole. {remedy}"
    if isinstance(cause, NotAdmitted):
        return Topic.NOT_ADMITTED, "The organiser's key or the run's ticket has changed, so this node starts afresh."
    return (cause.topic, str(cause)) if isinstance(cause, WrongClock) else None
