"""What volunteers and bootstrap nodes have in common: they beat, hold modules, and serve."""

import asyncio
import logging
import random
import time
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, dataclass
from itertools import count
from typing import Any, Literal

from dipaco.averaging.rules import PATIENCE_ROUNDS
from dipaco.dht.addresses import for_others
from dipaco.dht.network import Network
from dipaco.dht.transfer import Downloads
from dipaco.dht.wire import PeerFailed
from dipaco.peer.held import HeldModule, Services
from dipaco.peer.logbook import has_log, load_or_set_aside
from dipaco.peer.roster import Roster, heartbeat_seconds, lifetime_seconds
from dipaco.peer.serving import Server
from dipaco.peer.state_dir import AddressBook
from dipaco.peer.states import States
from dipaco.peer.waiting import at_most
from dipaco.run.errors import Missing
from dipaco.run.folder import RunFolder
from dipaco.run.keys import Key, short
from dipaco.run.messages import MAX_ADDRESSES, Heartbeat
from dipaco.run.signed import Signed, sign
from dipaco.run.store import Blob

logger = logging.getLogger(__name__)
REDIAL_EVERY_BEATS = 5
DIALS_PER_BEAT = 16
GOODBYE_SECONDS = 1.5


@dataclass
class Presence:
    """What a node's heartbeat says, besides what it has."""

    role: Literal["volunteer", "bootstrap"]
    keeps: bool
    stage: Literal["running", "complete", "gone"] = "running"
    path: int | None = None
    path_since_ms: int = 0
    activity: str = "starting"
    device: str = ""
    tokens_per_second: int = 0


class Node:
    def __init__(self, key: Key, folder: RunFolder, network: Network, presence: Presence) -> None:
        self.id = key.id
        self.folder = folder
        self.network = network
        self.presence = presence
        self.roster = Roster()
        self.modules: dict[str, HeldModule] = {}
        self.states = States(folder)
        self.changed = asyncio.Event()  # the roster, or a held module's head
        self.file_numbers: dict[Blob, int] = {}
        self._key = key
        self.downloads = Downloads(network, folder.store)
        self._services = Services(key, folder, network, self.states, self.fetch, self.spawn, self.changed)
        self._book = AddressBook(folder.path)
        self._tasks: set[asyncio.Task[None]] = set()
        self._beat_now = asyncio.Event()
        self._last_held_at = dict.fromkeys(folder.topology.modules(), time.time())
        self._addresses: list[str] = []
        self._expires_ms = 0
        self._known: set[str] = set()

    @asynccontextmanager
    async def running(self, initial_peers: Sequence[str]) -> AsyncIterator[None]:
        """Take part for as long as the block lasts, then say goodbye."""
        self._initial_peers = initial_peers
        async with asyncio.TaskGroup() as self._group:
            try:
                await self._start()
                yield
            finally:
                for task in self._tasks:
                    task.cancel()
                self.presence.stage = "gone"
                await at_most(GOODBYE_SECONDS, self.network.directory.publish(self._heartbeat()))

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Run beside the node. If it fails, so does the node."""
        with suppress(RuntimeError):  # the group is already stopping
            if self.presence.stage != "gone":
                task = self._group.create_task(work)
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
                return
        work.close()

    def hold(self, module: str) -> HeldModule:
        if module not in self.modules:
            self.modules[module] = HeldModule(self._services, load_or_set_aside(self.folder, module))
            self.modules[module].see(self.roster)
        return self.modules[module]

    def can_hold(self, module: str) -> bool:
        """A module that nobody holds starts again from the seed, but only after its holders had time to return."""
        waited = time.time() - self._last_held_at[module]
        patience = PATIENCE_ROUNDS * self.folder.config.training.round_seconds
        return module in self.modules or bool(self.roster.holdings(module)) or waited > patience

    async def fetch(self, blob: Blob, sources: Sequence[str] = ()) -> None:
        holders = self.roster.file_holders(self.file_numbers[blob]) if blob in self.file_numbers else []
        random.shuffle(holders)
        await self.downloads.fetch(blob, [peer for peer in dict.fromkeys([*sources, *holders]) if peer != self.id])

    def publish_soon(self) -> None:
        """Let our own view, and soon everyone's, show a change of presence."""
        self._see([self._heartbeat()])
        self._beat_now.set()

    def _reachable(self) -> list[str]:
        others = [beat for peer, beat in self.roster.live.items() if peer != self.id and beat.reach == "direct"]
        live = [each for beat in sorted(others, key=lambda beat: beat.role) for each in beat.addresses]
        return list(dict.fromkeys([*live, *self._initial_peers, *self._book.addresses]))

    async def _start(self) -> None:
        self.network.addresses_of = lambda peer: self.roster.live[peer].addresses if peer in self.roster.live else ()
        await self.network.upkeep(self._reachable())
        self._addresses = for_others(await self.network.addresses())[:MAX_ADDRESSES]
        await self.network.serve(Server(self.folder, self.modules, self.file_numbers))
        for module in self.folder.topology.modules():
            log = load_or_set_aside(self.folder, module)
            if has_log(self.folder, module):
                self.modules[module] = HeldModule(self._services, log)
        if not self.network.has_peers:
            await self.network.dial(self._book.addresses)
        await self._read_index()
        store = self.folder.store
        store.remove(blob.id for blob in self.folder.files if not store.has(blob))  # one cut short is no copy
        await self._beat()
        self.spawn(self._beat_forever())
        self.spawn(self._tick_forever())

    async def _read_index(self) -> None:
        while not self.file_numbers:
            try:
                self.file_numbers.update({blob: number for number, blob in enumerate(self.folder.files)})
            except Missing:
                self.roster.update(time.time(), await self.network.directory.heartbeats(self.folder.id))
                try:
                    await self.fetch(self.folder.manifest.index, list(self.roster.live))
                except PeerFailed as error:
                    logger.info("Waiting for the run's index: %s", error)
                    await asyncio.sleep(heartbeat_seconds(self.folder.config))
                    await self.network.dial(self._initial_peers)

    async def _beat_forever(self) -> None:
        for beats in count():
            if beats % REDIAL_EVERY_BEATS == 0:
                self._look_for_the_absent()
            await at_most(heartbeat_seconds(self.folder.config), self._beat_now.wait())
            await self.network.upkeep(self._reachable())
            await self._beat()

    async def _beat(self) -> None:
        self._beat_now.clear()
        self._addresses = for_others(await self.network.addresses())[:MAX_ADDRESSES]
        await self.network.directory.publish(self._heartbeat())
        self._see([*await self.network.directory.heartbeats(self.folder.id), self._heartbeat()])
        self._note_arrivals_and_departures()

    async def _tick_forever(self) -> None:
        while True:
            await asyncio.sleep(min(max(self.folder.config.training.round_seconds / 100, 0.05), 1))
            for held in self.modules.values():
                held.poll()

    def _heartbeat(self) -> Signed[Heartbeat]:
        # The DHT replaces a record only with one that expires later.
        self._expires_ms = max(self._expires_ms + 1, int((time.time() + lifetime_seconds(self.folder.config)) * 1000))
        stored = self.folder.store.names()
        bits = "".join("01"[blob.id in stored] for blob in reversed(self.file_numbers))
        heartbeat = Heartbeat(
            run=self.folder.id,
            expires_ms=self._expires_ms,
            addresses=tuple(self._addresses),
            reach=self.network.reach,
            holdings={module: held.holding() for module, held in self.modules.items() if held.advertised},
            files=f"{int(bits or '0', 2):x}",
            **asdict(self.presence),
        )
        return sign(self._key, heartbeat)

    def _see(self, heartbeats: list[Signed[Heartbeat]]) -> None:
        now = time.time()
        self.roster.update(now, heartbeats)
        held_somewhere = {module for beat in self.roster.live.values() for module in beat.holdings}
        self._last_held_at.update(dict.fromkeys(held_somewhere & self._last_held_at.keys(), now))
        for held in self.modules.values():
            held.see(self.roster)
        self.changed.set()

    def _note_arrivals_and_departures(self) -> None:
        others = self.roster.live.keys() - {self.id}
        arrived, left = others - self._known, self._known - others
        self._known = others
        for peers, verb in ((arrived, "Here now"), (left, "Gone")):
            if peers:
                names = ", ".join(map(short, sorted(peers)[:8]))
                logger.info("%s: %s%s.", verb, names, f" and {len(peers) - 8} more" if len(peers) > 8 else "")
        if left and not others:
            logger.info("No other node is in sight. We carry on, and keep looking for them.")
        addresses = [each for peer in arrived for each in self.roster.live[peer].addresses if each.endswith(peer)]
        self._book.remember([*self._initial_peers, *addresses])
        if addresses:
            self.spawn(self._dial(addresses[:DIALS_PER_BEAT]))

    def _look_for_the_absent(self) -> None:
        """A node that restarts alone forms a swarm of its own until someone from the old one pings it."""
        absent = [each for each in self._book.addresses if each.rpartition("/")[2] not in self.roster.live]
        if absent:
            self.spawn(self._dial(random.sample(absent, min(len(absent), DIALS_PER_BEAT))))

    async def _dial(self, addresses: Sequence[str]) -> None:
        await self.network.dial(addresses)
