"""How a volunteer or a bootstrap node gets onto the network and finds its run."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace

from dipaco.dht.daemon import Listening
from dipaco.dht.network import Network
from dipaco.dht.wire import PeerFailed
from dipaco.peer.credentials import Credentials
from dipaco.peer.handle import NodeHandle
from dipaco.peer.host import Host
from dipaco.peer.resources import ResourceLimits, Workload
from dipaco.peer.rpc_client import learn_amendments, meet
from dipaco.run.folder import RunFolder
from dipaco.run.manifest import Manifest
from dipaco.run.policy import Policy
from dipaco.run.signed import Signed
from dipaco.storage.logs import move_on
from dipaco.storage.mirrors import MirrorChoices
from dipaco.storage.state_dir import StateDir

logger = logging.getLogger(__name__)
LONGEST_RETRY_SECONDS = 30


@dataclass(frozen=True)
class NodeOptions:
    state: StateDir
    listening: Listening
    initial_peers: Sequence[str]
    keep_bytes: int
    credentials: Credentials = field(default_factory=Credentials)
    limits: ResourceLimits = field(default_factory=ResourceLimits)
    mirrors: MirrorChoices = field(default_factory=MirrorChoices)
    handle: NodeHandle = field(default_factory=NodeHandle)


@asynccontextmanager
async def entering(options: NodeOptions) -> AsyncIterator[Host]:
    with options.state.claimed() as key:
        addresses = options.state.with_lasting_ports(options.listening.host_addresses)
        async with Network(replace(options.listening, host_addresses=addresses)) as network:
            yield Host(key, network)


async def settle_in(host: Host, options: NodeOptions, run: Signed[Manifest], work: Workload) -> tuple[RunFolder, int]:
    """Check that this is a run that the user wants. Returns its folder, and the bytes to keep for others."""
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
            return await meet(host.network, options.initial_peers, host.clock)
        except PeerFailed as error:
            if run := options.state.run_with(options.initial_peers):
                logger.warning("%s Going on from the state folder, and with the nodes that we met before.", error)
                return run
            logger.warning("%s Trying again in %s s.", error, pause)
        await asyncio.sleep(pause)
        await host.network.upkeep(options.initial_peers)
        pause = min(2 * pause, LONGEST_RETRY_SECONDS)
