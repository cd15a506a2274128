"""How a volunteer or a bootstrap node gets onto the network and finds its run."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from dipaco.dht.daemon import Listening
from dipaco.dht.network import Network
from dipaco.dht.wire import PeerFailed
from dipaco.peer.contact import meet
from dipaco.peer.state_dir import StateDir
from dipaco.run.keys import Key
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
async def entering(options: NodeOptions) -> AsyncIterator[tuple[Key, Network]]:
    with options.state.claimed() as key:
        async with Network(options.listening) as network:
            yield key, network


async def wait_for_run(network: Network, options: NodeOptions) -> Signed[Manifest]:
    """Try the initial peers, then the nodes that we met through them before, until one answers."""
    pause = 1
    while True:
        failures = []
        for addresses in filter(None, [options.initial_peers, options.state.remembered_with(options.initial_peers)]):
            try:
                return await meet(network, addresses)
            except PeerFailed as error:
                failures.append(error)
        logger.warning("%s Trying again in %s s.", failures[0], pause)
        await asyncio.sleep(pause)
        await network.restart_if_dead()
        pause = min(2 * pause, LONGEST_RETRY_SECONDS)
