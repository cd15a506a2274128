"""Reads a swarm without taking part in it: no lasting key, no open port, no record on the DHT."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress

from dipaco.averaging.log import Log
from dipaco.averaging.rules import Rules
from dipaco.dht.addresses import check_peers, peer_of
from dipaco.dht.daemon import Listening
from dipaco.dht.network import Network
from dipaco.dht.wire import PeerFailed
from dipaco.monitoring.history import History
from dipaco.monitoring.status import Status, build_status
from dipaco.peer.credentials import Credentials
from dipaco.peer.peer_table import PeerTable, revision_in_use
from dipaco.peer.rpc_client import discover_run, fetch_best_log, learn_amendments
from dipaco.run.cells import NODES, Cell
from dipaco.run.heartbeat import Heartbeat
from dipaco.run.manifest import Manifest
from dipaco.run.phase import Phase
from dipaco.run.policy import Policy
from dipaco.run.signed import Signed
from dipaco.storage.progress import deepest_split, paths_due

PARALLEL_LOGS = 8
MAX_NODES = 20_000
RETRY_SECONDS = (1, 5)  # libp2p won't dial an address again within five seconds


class Observer:
    """Follows a swarm's amendments, heartbeats and logs."""

    def __init__(
        self,
        network: Network,
        run: Signed[Manifest],
        initial_peers: Sequence[str],
        clock: Callable[[], float] = time.time,
        credentials: Credentials | None = None,
    ) -> None:
        self.network = network
        self.run = run
        self.policy = Policy(run)
        self.phase = Phase(self.policy, Phase(self.policy).sizes[0])
        self.peer_table = PeerTable(self.phase, self._admits)
        self.logs = {module: Log(Rules.of(self.phase, module)) for module in self.phase.modules}
        self.history = History()
        self._credentials = (credentials or Credentials()).with_tickets_in(initial_peers)
        self._initial_peers = initial_peers
        self._initial_ids = set(map(peer_of, initial_peers))
        self._clock = clock
        self._parallel_logs = asyncio.Semaphore(PARALLEL_LOGS)
        network.addresses_of = lambda peer: self.peer_table.addresses_of(peer)

    async def authenticate(self) -> None:
        """Learn the amendments, and show our pass if the run takes a ticket. Raise if ours is missing or replaced."""
        await learn_amendments(self.network, self._initial_peers, self.policy.amend)
        if shown := self._credentials.pass_for(self.policy, self.network.id):
            self.network.certificate = shown

    async def refresh(self) -> Status:
        """Read the swarm again, following any revision or split, and return its status."""
        await self.network.upkeep(self._initial_peers)
        await self.authenticate()
        if not await self._read_everyone():
            await self.network.dial(self._initial_peers)
            await self._read_everyone()
        if (revision := revision_in_use(self.policy, self.peer_table.live.values())) > self.phase.revision:
            latest = Phase(self.policy, revision=revision)
            self._enter(self.phase.paths if latest.since == self.phase.since else latest.first_paths, revision)
            self.peer_table = PeerTable(self.phase, self._admits)
            await self._read_everyone()
        self.peer_table.expel()
        await asyncio.gather(*map(self._follow, self.logs))
        while (paths := self._paths_due()) != self.phase.paths:
            self._enter(paths, self.phase.revision)
            await asyncio.gather(*map(self._follow, self.logs))
        return build_status(self.logs, self.peer_table, self._clock(), self.history)

    def _paths_due(self) -> int:
        return paths_due(self.logs, deepest_split(self.phase, self.logs, self.peer_table.live, self._initial_ids))

    def _enter(self, paths: int, revision: int) -> None:
        """Move to another phase. Each module's log starts from that of its counterpart in the last one."""
        before, logs, self.phase = self.phase, self.logs, Phase(self.policy, paths, revision)
        self.logs = {
            module: Log(Rules.of(self.phase, module)).following(logs[self.phase.module_in(before, module)].entries)
            for module in self.phase.modules
        }

    def _admits(self, heartbeat: Signed[Heartbeat]) -> bool:
        """Return whether to count a node. An observer can't probe, so it bans whom the user's initial peers ban."""
        if self.policy.refusal(heartbeat.signer, heartbeat.body.certificate, int(self._clock() * 1000)):
            return False
        initial_ids = (self.peer_table.live[peer] for peer in self._initial_ids if peer in self.peer_table.live)
        return all(beat.doubts.get(heartbeat.signer, "suspect") == "suspect" for beat in initial_ids)

    async def _read_everyone(self) -> bool:
        """Read the heartbeats of the whole tree of nodes, and return whether there were any."""
        cells, found = [Cell(NODES)], False
        while cells and len(self.peer_table.live) < MAX_NODES:
            heartbeats = await self.network.directory.heartbeats(self.run.id, cells)
            self.peer_table.update(self._clock(), heartbeats)
            found |= bool(heartbeats)
            cells = [child for cell in cells if self.peer_table.members(cell) for child in cell.children]
        return found

    async def _follow(self, module: str) -> None:
        async with self._parallel_logs:
            self.logs[module] = await fetch_best_log(self.network, self.peer_table, self.logs[module])


@asynccontextmanager
async def observing(initial_peers: Sequence[str], credentials: Credentials | None = None) -> AsyncIterator[Observer]:
    check_peers(initial_peers)
    credentials = (credentials or Credentials()).with_tickets_in(initial_peers)
    async with Network(Listening()) as network:
        run = await _meet_with_retries(network, initial_peers)
        credentials.require_run(run.id)
        observer = Observer(network, run, initial_peers, credentials=credentials)
        await observer.authenticate()
        yield observer


async def _meet_with_retries(network: Network, initial_peers: Sequence[str]) -> Signed[Manifest]:
    for pause in RETRY_SECONDS:
        with suppress(PeerFailed):
            return await discover_run(network, initial_peers)
        await asyncio.sleep(pause)
    return await discover_run(network, initial_peers)
