"""Reads a swarm without taking part in it: no lasting key, no open port, no record on the DHT."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from dipaco.averaging.log import Log
from dipaco.averaging.rules import Rules
from dipaco.dht.addresses import peer_of
from dipaco.dht.daemon import Listening
from dipaco.dht.network import Network
from dipaco.peer.contact import fetch_best_log, meet
from dipaco.peer.roster import Roster
from dipaco.peer.status import Status, build_status
from dipaco.run.manifest import Manifest
from dipaco.run.signed import Signed

PARALLEL_LOGS = 8


class Observer:
    def __init__(self, network: Network, run: Signed[Manifest], initial_peers: Sequence[str]) -> None:
        self.network = network
        self.run = run
        self.roster = Roster()
        self.logs = {module: Log(Rules.of(run, module)) for module in run.body.topology.modules()}
        self._initial_peers = initial_peers
        network.addresses_of = lambda peer: self.roster.live[peer].addresses if peer in self.roster.live else ()
        self._turns = asyncio.Semaphore(PARALLEL_LOGS)

    async def refresh(self) -> Status:
        await self.network.upkeep(self._initial_peers)
        heartbeats = await self.network.directory.heartbeats(self.run.id)
        if not heartbeats:
            await self.network.dial(self._initial_peers)
            heartbeats = await self.network.directory.heartbeats(self.run.id)
        self.roster.update(time.time(), heartbeats)
        await asyncio.gather(*map(self._follow, self.logs))
        return build_status(self.run, self.logs, self.roster, time.time())

    async def _follow(self, module: str) -> None:
        async with self._turns:
            self.logs[module] = await fetch_best_log(self.network, self.roster, self.logs[module])


@asynccontextmanager
async def observing(initial_peers: Sequence[str]) -> AsyncIterator[Observer]:
    for address in initial_peers:
        peer_of(address)
    async with Network(Listening()) as network:
        yield Observer(network, await meet(network, initial_peers), initial_peers)
