"""Which DHT servers store a key: the five whose ids are nearest to it, by Kademlia's distance.

A full lookup asks twenty nodes for twenty names each, which is too dear for every heartbeat. So a node goes by its own
routing table. Whoever deals with it about a key names any nearer server, and it pings that one.
"""

import asyncio
import heapq
import math
import time
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import NamedTuple

from dipaco.dht.daemon import DIAL_SECONDS, Daemon
from dipaco.dht.imports import DHTID, DHTNode, DHTRecord, PeerID, PingRequest, RecordValidatorBase
from dipaco.run.keys import is_key_id

REPLICAS = 5
ABSENT_SECONDS = 5  # after a failure; a peer that comes back is heard again soon
CHECK_AGAIN_SECONDS = 10
MAX_CHECKS, MAX_CHECKS_PER_REFERRER = 512, 64  # within that time
LOOK_AGAIN_SECONDS = 10
REFRESH_SECONDS = 600
_is_key_id = lru_cache(maxsize=8192)(is_key_id)


@lru_cache(maxsize=8192)
def position_of(name: str) -> int:
    """Return where a key or a peer's id lies in the DHT. A peer can't choose it but by trying keys."""
    return int(DHTID.generate(source=name))


class NoRecords(RecordValidatorBase):  # type: ignore[misc]
    """Keeps hivemind's own storage empty, which has no limits. `records.py` takes its place."""

    def validate(self, record: DHTRecord) -> bool:
        return False


class _Check(NamedTuple):
    at: float
    referrer: str
    ping: asyncio.Task[None]


class Servers:
    """The DHT servers that a node knows, which are those in hivemind's routing table."""

    def __init__(self, daemon: Daemon, dht: DHTNode) -> None:
        self.me = str(daemon.peer_id)
        self._daemon = daemon
        self._dht = dht
        self._failed_at: dict[str, float] = {}
        self._checks: dict[str, _Check] = {}
        self._lookup: asyncio.Task[object] | None = None
        self._looked_at = -math.inf
        self._known_then = 0
        self._has_news = False

    def known(self) -> set[str]:
        return set(map(str, self._dht.protocol.routing_table.peer_id_to_uid))

    def nearest(self, keys: Iterable[str], also: Collection[str] = ()) -> dict[str, list[str]]:
        """Return the servers for each key, among ourselves, those that we know, and those in `also`."""
        now, ours = time.monotonic(), () if self._dht.protocol.client_mode else (self.me,)
        self._failed_at = {peer: at for peer, at in self._failed_at.items() if now < at + ABSENT_SECONDS}
        peers = self.known().union(also).difference(self._failed_at, [self.me]).union(ours)
        by_position = {position_of(peer): peer for peer in peers if _is_key_id(peer)}
        return {
            key: [by_position[each] for each in heapq.nsmallest(REPLICAS, by_position, key=position_of(key).__xor__)]
            for key in keys
        }

    async def enter(self, peer: str, as_server: bool) -> bool:
        """Add a server that was dialled by its address. It may be the way to a part of the swarm that is new to us."""
        is_new = peer not in self.known()
        answered = await self._ping(peer, as_server)
        self._has_news |= is_new and answered
        return answered

    def check(self, peers: Iterable[str], referrer: str) -> list[asyncio.Task[None]]:
        """Ping peers in the background, so as to add the living and drop the dead. `referrer` knows where they are.

        Return the pings that are worth waiting for, which leaves out those of peers that were lately silent.
        """
        now, known, awaited = time.monotonic(), self.known(), []
        self._checks = {peer: each for peer, each in self._checks.items() if now < each.at + CHECK_AGAIN_SECONDS}
        share = MAX_CHECKS_PER_REFERRER - sum(each.referrer == referrer for each in self._checks.values())
        for peer in peers:
            if peer not in self._checks and peer != self.me and share > 0 and len(self._checks) < MAX_CHECKS:
                if peer not in known:
                    self._daemon.note_referrals([PeerID.from_base58(peer).to_bytes()], PeerID.from_base58(referrer))
                self._checks[peer] = _Check(now, referrer, self._daemon.background.spawn(self._check(peer)))
                share -= 1
            if peer in self._checks and peer not in self._failed_at:
                awaited.append(self._checks[peer].ping)
        return awaited

    async def drop(self, peer: str) -> None:
        """Forget a server that has failed. More may have gone with it, and a lookup finds them all in one wait."""
        self._has_news |= peer in self.known()
        self._failed_at[peer] = time.monotonic()
        await self._dht.protocol.update_routing_table(None, PeerID.from_base58(peer), responded=False)

    def refresh(self) -> None:
        """Look up our own id in the background, if that is due. So we and the nodes near us learn of each other."""
        known, waited = len(self.known()), time.monotonic() - self._looked_at
        is_due = self._has_news or known > 2 * self._known_then or waited > REFRESH_SECONDS
        if known and is_due and waited > LOOK_AGAIN_SECONDS and (not self._lookup or self._lookup.done()):
            self._looked_at, self._has_news = time.monotonic(), False
            self._lookup = self._daemon.background.spawn(self._look_up())

    async def _look_up(self) -> None:
        await self._dht.find_nearest_nodes([self._dht.node_id])
        self._known_then = len(self.known())

    async def _check(self, peer: str) -> None:
        if not await self._ping(peer, as_server=True):
            await self.drop(peer)

    async def _ping(self, server: str, as_server: bool) -> bool:
        """Add a server to our routing table. hivemind's own ping refuses a clock 3 s off, and always names us."""
        protocol, peer = self._dht.protocol, PeerID.from_base58(server)
        request = PingRequest(peer=protocol.node_info if as_server else None)
        try:
            async with asyncio.timeout(DIAL_SECONDS):
                reply = await protocol.get_stub(peer).rpc_ping(request)
            node = DHTID.from_bytes(reply.peer.node_id)
        except Exception:  # a stranger's reply fails in hivemind and protobuf in many ways
            return False
        await protocol.update_routing_table(node, peer)
        self._dht.blacklist.register_success(peer)  # a home with one DHT server can't afford to ban it
        self._failed_at.pop(server, None)
        return True
