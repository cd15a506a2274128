"""How a volunteer or a bootstrap node gets onto the network and finds its run."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace

from dipaco.dht.addresses import require_free_port
from dipaco.dht.daemon import Listening
from dipaco.dht.network import Network
from dipaco.dht.wire import PeerFailed
from dipaco.peer.contact import meet
from dipaco.peer.host import Host
from dipaco.peer.state_dir import StateDir
from dipaco.run.errors import DipacoError
from dipaco.run.files import write_atomically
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
        addresses = [_with_lasting_port(each, options.state) for each in options.listening.host_addresses]
        async with Network(replace(options.listening, host_addresses=addresses)) as network:
            yield Host(key, network)


def _with_lasting_port(address: str, state: StateDir) -> str:
    """Port 0 means any, and the one that we had last time lets those who remember us find us again."""
    if not address.endswith("/tcp/0"):
        return address
    file = state.path / "port"
    with suppress(OSError, ValueError, OverflowError, DipacoError):
        require_free_port(again := address.removesuffix("0") + str(int(file.read_bytes())))
        return again
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    write_atomically(file, b"%d\n" % port)
    return address.removesuffix("0") + str(port)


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
