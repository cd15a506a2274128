"""How a volunteer or a bootstrap node gets onto the network and finds its run."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from dipaco.dht.daemon import Listening
from dipaco.dht.network import Network
from dipaco.dht.wire import PeerFailed
from dipaco.peer.contact import meet
from dipaco.peer.host import Host
from dipaco.peer.state_dir import StateDir
from dipaco.run.manifest import Manifest
from dipaco.run.signed import Signed

logger = logging.getLogger(__name__)
LONGEST_RETRY_SECONDS = 30


@dataclass(frozen=True)
class NodeOptions:
    state: StateDir
    listening: Listening
    initial_peers: Sequence[str]
    keep_bytes: int


@asynccontextmanager
async def entering(options: NodeOptions) -> AsyncIterator[Host]:
    with options.state.claimed() as key:
        addresses = options.state.with_lasting_ports(options.listening.host_addresses)
        async with Network(replace(options.listening, host_addresses=addresses)) as network:
            yield Host(key, network)


async def wait_for_run(host: Host, options: NodeOptions) -> Signed[Manifest]:
    """Ask the initial peers until one answers. A node that has been with them before needs no answer."""
    pause = 1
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
