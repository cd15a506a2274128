"""A node's heartbeat loop: read the cells around it, take its seats, and publish."""

import asyncio
import math
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, Protocol

from dipaco.averaging.reputation import Reputation
from dipaco.peer.context import Host
from dipaco.peer.gossip import Gossip
from dipaco.peer.membership import Company
from dipaco.peer.peer_table import PeerTable, heartbeat_seconds, lifetime_seconds
from dipaco.peer.placement import Placement
from dipaco.peer.tasks import at_most
from dipaco.run.cells import FAN_OUT, MAX_DEPTH, NODES, Cell
from dipaco.run.folder import RunFolder
from dipaco.run.heartbeat import Heartbeat
from dipaco.run.signed import Signed, sign

SURVEY_EVERY_BEATS = 3


class Beating(Protocol):
    folder: RunFolder
    peer_table: PeerTable
    placement: Placement
    reputation: Reputation
    company: Company
    gossip: Gossip
    sought: set[str]
    """Modules that it wants to hold, once it finds a holder."""

    def topics(self) -> Mapping[str, int]:
        """The trees that it sits in, and its priority in each."""

    def describe(self, expires_ms: int) -> Heartbeat: ...

    def see(self) -> None:
        """The peer table has changed."""

    async def keep_up_network(self) -> None: ...

    def spawn(self, work: Coroutine[Any, Any, None]) -> None: ...


class HeartbeatLoop:
    """In a crowded swarm a node sees the whole run only in a *survey*, which reads the root of every tree.

    Each level of the tree of nodes has four times the nodes of the one above, and surveys a quarter as often.
    """

    def __init__(self, host: Host, node: Beating) -> None:
        self._host = host
        self._node = node
        self._clock: Callable[[], float] = host.clock
        self._interval = heartbeat_seconds(node.folder.config)
        self._lifetime = lifetime_seconds(node.folder.config)
        self._roots = [Cell(topic) for topic in (NODES, *node.folder.topology.modules())]
        self._news: Signed[Heartbeat] | None = None
        self._wake = asyncio.Event()
        self._written: list[Cell] = []
        self._expires_ms = 0
        self._surveyed_at = -math.inf
        self._survey_wanted = True

    @property
    def sees_the_run(self) -> bool:
        """Whether the peer table shows the best head of every module that has a holder."""
        return (
            not self._node.placement.crowded or self._clock() < self._surveyed_at + self._lifetime - 2 * self._interval
        )

    def want_survey(self) -> None:
        self._survey_wanted = True

    def publish_soon(self) -> None:
        """Let our own view, and soon everyone's, show a change."""
        self._news = self._sign()
        self._node.see()
        self._wake.set()

    async def run(self) -> None:
        loop, beat_at = asyncio.get_running_loop(), asyncio.get_running_loop().time()
        while True:
            await at_most(max(0, beat_at + self._interval - loop.time()), self._wake.wait())
            beat_at = loop.time()
            await self._node.keep_up_network()
            await self.beat()

    async def beat(self) -> None:
        """News goes out before the lookup, so that of two who choose at once, one sees the other.

        Otherwise the lookup comes first, so that it shows any other process that publishes under our key.
        """
        node = self._node
        self._wake.clear()
        await node.company.mind_the_clock()
        news, self._news = self._news, None
        if news:
            await self.publish(news)
        moved = await self._look_around()
        if moved or not news:
            await node.company.mind_the_clock()
            node.spawn(self.publish(self._sign()))
        node.company.observe(
            node.placement.crowded, at_root=not node.placement.depth(NODES), banned=node.reputation.banned()
        )
        node.see()

    async def publish(self, heartbeat: Signed[Heartbeat] | None = None) -> None:
        """Also to the cells that we have just left, so that nobody there waits for us."""
        heartbeat = heartbeat or self._sign()
        cells = self._node.placement.cells_to_write(heartbeat.body.holdings)
        left = [cell for cell in self._written if cell.topic == NODES or cell.topic in heartbeat.body.holdings]
        self._written = cells
        await self._host.network.directory.publish(heartbeat, list(dict.fromkeys([*cells, *left])))

    async def read(self, cells: Sequence[Cell]) -> bool:
        """Returns whether it found anybody. A lookup that fails finds nobody."""
        heartbeats = await self._host.network.directory.heartbeats(self._node.folder.id, cells)
        self._node.company.mind_our_key(heartbeats)
        others = [each for each in heartbeats if each.signer != self._host.key.id]
        self._node.gossip.read(others)
        self._node.peer_table.update(self._clock(), others)
        if self._expires_ms and self._host.key.id not in self._node.peer_table.live:
            self._sign()  # a slow lookup outlasted our own record, and we would take ourselves for absent
        return bool(others)

    async def _look_around(self) -> bool:
        """Returns whether we changed seats."""
        node, moved = self._node, False
        for _ in range(MAX_DEPTH + 1):
            topics, crowded = node.topics(), node.placement.crowded
            surveying = crowded and self._survey_is_due()
            cells = node.placement.cells_to_read(topic for topic in topics if topic != NODES)
            extra = self._roots if surveying else [Cell(module) for module in sorted(node.sought) if crowded]
            found = await self.read(list(dict.fromkeys([*cells, *extra])))
            if surveying and found:
                self._surveyed_at, self._survey_wanted = self._clock(), False
            stepped = node.placement.move(topics)
            moved |= stepped
            if not stepped and crowded == node.placement.crowded:
                break
        return moved

    def _survey_is_due(self) -> bool:
        if self._clock() < self._surveyed_at + SURVEY_EVERY_BEATS * self._interval:
            return False
        one_in = SURVEY_EVERY_BEATS * FAN_OUT ** self._node.placement.depth(NODES)
        return self._survey_wanted or self._host.random.randrange(one_in) == 0

    def _sign(self) -> Signed[Heartbeat]:
        # The DHT replaces a record only with one that expires later.
        self._expires_ms = max(self._expires_ms + 1, int((self._clock() + self._lifetime) * 1000))
        heartbeat = sign(self._host.key, self._node.describe(self._expires_ms))
        self._node.peer_table.update(self._clock(), [heartbeat])
        return heartbeat
