"""Starts a node and keeps it in its run.

It gets onto the network and finds the run. At a new phase, a full disk or a wrong clock it says why, and starts the
node again from disk.
"""

import asyncio
import errno
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Protocol

from dipaco.averaging.reputation import Reputation
from dipaco.dht.addresses import peer_of
from dipaco.dht.daemon import Listening
from dipaco.dht.network import Network
from dipaco.dht.wire import PeerFailed
from dipaco.peer.clock import ClockMonitor, WrongClock
from dipaco.peer.context import NodeContext, Presence
from dipaco.peer.credentials import Credentials
from dipaco.peer.handle import NodeHandle
from dipaco.peer.heartbeat import NotAdmitted
from dipaco.peer.host import Host
from dipaco.peer.node import Node
from dipaco.peer.notices import Notices
from dipaco.peer.peer_table import heartbeat_seconds
from dipaco.peer.phase_monitor import PhaseOver
from dipaco.peer.resources import ResourceLimits, Workload
from dipaco.peer.rpc_client import discover_run, learn_amendments
from dipaco.peer.tasks import Tasks, TrainerThread
from dipaco.peer.validator import Prober
from dipaco.run.errors import first_cause
from dipaco.run.events import Event, Topic
from dipaco.run.folder import RunFolder
from dipaco.run.manifest import Manifest
from dipaco.run.phase import describe_changes
from dipaco.run.policy import Policy
from dipaco.run.signed import Signed
from dipaco.storage.logs import move_on
from dipaco.storage.mirrors import MirrorChoices
from dipaco.storage.state_dir import StateDir

logger = logging.getLogger(__name__)
LONGEST_RETRY_SECONDS = 30
FIRST_PAUSE_BEATS = 2
LONGEST_PAUSE_BEATS = 16


@dataclass(frozen=True)
class NodeOptions:
    """What the user chose for a volunteer or a bootstrap node."""

    state: StateDir
    listening: Listening
    initial_peers: Sequence[str]
    keep_bytes: int
    credentials: Credentials = field(default_factory=Credentials)
    limits: ResourceLimits = field(default_factory=ResourceLimits)
    mirrors: MirrorChoices = field(default_factory=MirrorChoices)
    handle: NodeHandle = field(default_factory=NodeHandle)


@asynccontextmanager
async def open_host(options: NodeOptions) -> AsyncIterator[Host]:
    """Lock the state folder, and start the network daemon under its key."""
    with options.state.claimed() as key:
        addresses = options.state.with_lasting_ports(options.listening.host_addresses)
        async with Network(replace(options.listening, host_addresses=addresses)) as network:
            yield Host(key, network)


async def open_run(host: Host, options: NodeOptions, run: Signed[Manifest], work: Workload) -> tuple[RunFolder, int]:
    """Check that this is a run that the user wants. Return its folder, and the bytes to keep for others."""
    options.credentials.require_run(run.id)
    room = options.limits.room_to_keep(Policy(run), work)
    folder = options.state.enter(run)
    await learn_amendments(host.network, options.initial_peers, folder.amend)
    return move_on(folder), int(min(options.keep_bytes, room))


async def wait_for_run(host: Host, options: NodeOptions) -> Signed[Manifest]:
    """Ask the initial peers until one answers. A node that has been with them before needs no answer."""
    pause, options.handle.activity = 1, "looking for the swarm"
    while True:
        try:
            return await discover_run(host.network, options.initial_peers, host.clock)
        except PeerFailed as error:
            if run := options.state.run_with(options.initial_peers):
                logger.warning("%s Going on from the state folder, and with the nodes that we met before.", error)
                return run
            logger.warning("%s Trying again in %s s.", error, pause)
        await asyncio.sleep(pause)
        await host.network.upkeep(options.initial_peers)
        pause = min(2 * pause, LONGEST_RETRY_SECONDS)


class NodeRole(Protocol):
    """What makes a node a volunteer or a bootstrap node. It outlasts restarts."""

    presence: Presence  # as each node starts with it

    @property
    def trainer_thread(self) -> TrainerThread[Prober] | None:
        """The trainer that runs loss probes, if there is one."""

    def prepare_for(self, folder: RunFolder) -> None:
        """Get ready for a later phase. It is called on a worker thread."""

    async def run(self, node: Node) -> None:
        """Do the role's work on a started node. The node stops for good when this returns."""


async def supervise(host: Host, folder: RunFolder, options: NodeOptions, role: NodeRole) -> None:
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


def _enter_next_phase(folder: RunFolder, paths: int, role: NodeRole) -> RunFolder:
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
