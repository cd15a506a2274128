"""Connects to a peer, at those of its addresses that may be dialled. Every address that the daemon gets passes here.

How near a peer is shows in the address that its connection comes from, which it can't choose.

hivemind's DHT names peers without addresses, and counts on the daemon's own DHT to find them. That one dials whatever
any stranger tells it, so it is off. Instead a node asks a peer where another is, and that peer asks the other.
"""

import asyncio
import ipaddress
import math
import random
import socket
import time
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Hashable, Iterable, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any, TypeVar

from pydantic import Field

from dipaco.dht.addresses import CIRCUIT, Scope, by_peer, first_hop, host_of, ip_of, scope_of
from dipaco.dht.background import early_results
from dipaco.dht.daemon import Daemon
from dipaco.dht.imports import DHTID, DHTNode
from dipaco.dht.servers import Servers
from dipaco.dht.wire import Busy, PeerFailed, Pipe
from dipaco.run.errors import DipacoError
from dipaco.run.heartbeat import MAX_ADDRESSES, MAX_LINE, Line
from dipaco.run.schema import Advisory, PeerId

MAX_PEERS = 4096
LOOKUP_SECONDS = 3
_FAMILIES = {"dns4": socket.AF_INET, "dns6": socket.AF_INET6}
PROTOCOL = "dipaco-locate"
ANSWER_SECONDS = 2
DETOUR_SECONDS = 3
SOON_SECONDS, AGAIN_SECONDS, LATER_SECONDS = 1, 10, 30  # for which an answer is used again
NEIGHBOURS_ASKED = 8
DETOURS = 2
MAX_ANSWERING = 64
MAX_REMEMBERED = 4096
_MAX_MESSAGE_BYTES = (MAX_ADDRESSES + 1) * MAX_LINE
Result = TypeVar("Result")


class KnownAddresses:
    """The addresses that need no check: those that the user gave, and private ones that a peer as near confirmed."""

    def __init__(self) -> None:
        self._given: dict[str, list[str]] = {}
        self._confirmed: OrderedDict[str, list[str]] = OrderedDict()

    def of(self, peer: str) -> list[str]:
        return list(dict.fromkeys([*self._confirmed.get(peer, ()), *self._given.get(peer, ())]))

    def give(self, addresses: Iterable[str]) -> None:
        given = [address for each in by_peer(addresses).values() for address in each]
        for peer, news in by_peer([*given, *map(first_hop, given)]).items():
            self._given[peer] = list(dict.fromkeys([*news, *self._given.get(peer, ())]))[: 2 * MAX_ADDRESSES]

    def confirm(self, peer: str, addresses: Sequence[str]) -> None:
        if private := [each for each in addresses if scope_of(each) < Scope.PUBLIC]:
            self._confirmed.pop(peer, None)
            self._confirmed[peer] = private
            if len(self._confirmed) > MAX_PEERS:
                self._confirmed.popitem(last=False)

    def among(self, heard: Iterable[str]) -> list[str]:
        """Return those of these addresses that are known or public. A host name is judged again when it is dialled."""
        return [
            address
            for peer, addresses in by_peer(heard).items()
            for address in addresses
            if scope_of(address) == Scope.PUBLIC or address in self.of(peer)
        ]


async def believed(addresses: Iterable[str], speaker: Scope) -> list[str]:
    """Return the addresses that may be dialled on the word of a peer that far away.

    Names become IPs here. The daemon would look them up again, and might get another answer.
    """
    plausible = (each for each in addresses if CIRCUIT not in each and scope_of(each) >= speaker)
    found = [address for each in await asyncio.gather(*map(_resolved, plausible)) for address in each]
    return [each for each in dict.fromkeys(found) if _nearness(each) >= speaker][:MAX_ADDRESSES]


def _nearness(address: str) -> Scope:
    """Return an address's scope. 0.0.0.0 and link-local ones, such as a cloud's metadata, count as this machine."""
    ip = ip_of(host_of(address))
    return Scope.MACHINE if not ip or ip.is_unspecified or ip.is_link_local or ip.is_multicast else scope_of(address)


async def _resolved(address: str) -> list[str]:
    _, kind, host, rest = address.split("/", 3)
    if not kind.startswith("dns"):
        return [address]
    with suppress(OSError, ValueError):
        async with asyncio.timeout(LOOKUP_SECONDS):
            family = _FAMILIES.get(kind, socket.AF_UNSPEC)
            found = await asyncio.get_running_loop().getaddrinfo(host, None, family=family, type=socket.SOCK_STREAM)
        ips = (ipaddress.ip_address(socket_address[0]) for *_, socket_address in found)
        return [f"/ip{ip.version}/{ip}/{rest}" for ip in ips]
    return []


class LocateRequest(Advisory):
    peer: PeerId


class LocateReply(Advisory):
    addresses: tuple[Line, ...] = Field(max_length=MAX_ADDRESSES)


class Locator:
    """Finds and dials peers, and tells others where the peers that we are connected to are."""

    def __init__(self, daemon: Daemon, dht: DHTNode, servers: Servers, known: KnownAddresses) -> None:
        self._daemon = daemon
        self._dht = dht
        self._servers = servers
        self._known = known
        self._me = str(daemon.peer_id)
        self._recent: dict[Hashable, tuple[float, asyncio.Task[Any]]] = {}
        self._answering = 0
        daemon.introduce = self._introduce

    async def connect(self, peer: str, heard: Sequence[str]) -> None:
        """Connect to a peer, unless there is a connection already. The addresses in `heard` are untrusted."""
        public = [each for each in heard if scope_of(each) == Scope.PUBLIC]
        private = by_peer(first_hop(each) for each in heard if each not in public)
        for hop, addresses in private.items():
            if set(addresses).isdisjoint(self._known.of(hop)):
                seconds = LATER_SECONDS if public else SOON_SECONDS
                await self._shared(tuple(addresses), seconds, partial(self._ask_neighbours, hop, not public))
        try:
            await self._daemon.connect(peer, await self._dialable(peer, heard))
        except PeerFailed:
            detour = any(CIRCUIT not in each for each in public)
            if not (detour and await self._shared(("detour", peer), AGAIN_SECONDS, partial(self._detour, peer))):
                raise

    async def answer(self, pipe: Pipe) -> None:
        """Answer a `LocateRequest`."""
        stream = pipe.framed()
        self._answering += 1
        try:
            if self._answering > MAX_ANSWERING:
                raise Busy
            peer = LocateRequest.parse(await stream.receive(_MAX_MESSAGE_BYTES)).peer
            await stream.send(LocateReply(addresses=tuple((await self._addresses_of(peer))[:MAX_ADDRESSES])).encode())
            await stream.wait_for_close()
        except DipacoError as error:
            await stream.refuse(error)
        finally:
            self._answering -= 1

    async def _addresses_of(self, peer: str) -> list[str]:
        if peer == self._me:
            own = sorted(await self._daemon.own_addresses(), key=scope_of, reverse=True)
            return [f"{address}/p2p/{peer}" for address in own]
        if peer in self._servers.known() or peer in await self._connections():
            return await self._shared((peer, peer), SOON_SECONDS, partial(self._ask, peer, peer)) or []
        return []

    async def _ask(self, speaker: str, peer: str) -> list[str]:
        """Ask `speaker` where a peer is, and return what we believe of the answer.

        Each node on the way filters it likewise, so no address gains trust by being passed on.
        """
        with suppress(DipacoError, TimeoutError):
            async with asyncio.timeout(ANSWER_SECONDS):
                with closing(await self._daemon.open(speaker, PROTOCOL)) as pipe:
                    stream = pipe.framed()
                    await stream.send(LocateRequest(peer=peer).encode())
                    told = LocateReply.parse(await stream.receive(_MAX_MESSAGE_BYTES)).addresses
            distance = Scope.PUBLIC if pipe.relayed or not pipe.address else scope_of(pipe.address)
            self._known.confirm(peer, addresses := await believed(by_peer(told).get(peer, ()), distance))
            return addresses
        return []

    async def _introduce(self, peer: str, referrer: str) -> bool:
        """Connect to a peer that the DHT has named. If the DHT's call times out, this goes on and serves the next."""

        async def introduce() -> bool:
            with suppress(PeerFailed, ValueError):  # ValueError: an id of another kind of key
                if addresses := await self._ask(referrer, peer):
                    await self._daemon.connect(peer, addresses)
                    return True
            return False

        return bool(await self._shared(("introduce", peer), SOON_SECONDS, introduce))

    async def _ask_neighbours(self, peer: str, search: bool) -> None:
        """Ask the peers on our own network to confirm a peer's private addresses."""
        connections, servers = await self._daemon.direct_connections(), self._servers.known()
        near = [each for each, address in connections.items() if scope_of(address) < Scope.PUBLIC]
        if peer in connections:
            near = [peer] if peer in near else []
        random.shuffle(near)
        asked = sorted(near, key=lambda each: each not in servers)[:NEIGHBOURS_ASKED]
        asking = [self._daemon.background.spawn(self._ask(each, peer)) for each in asked]
        if not await early_results(asking, grace_seconds=0) and search and len(near) > len(asked):
            with suppress(TimeoutError):  # on a large network: the lookup ends at the peer, and is introduced to it
                async with asyncio.timeout(ANSWER_SECONDS):
                    await self._dht.find_nearest_nodes([DHTID.generate(source=peer)])
            if peer in await self._daemon.direct_connections():
                await self._ask(peer, peer)

    async def _dialable(self, peer: str, heard: Sequence[str]) -> list[str]:
        """Return the peer's addresses that may be dialled, direct or through a relay."""
        addresses: list[str] = []
        hops: dict[str, list[str]] = {peer: [], **by_peer(map(first_hop, heard))}
        for hop, told in hops.items():
            known = self._known.of(hop)
            unknown = tuple(each for each in told if each not in known and scope_of(each) == Scope.PUBLIC)
            public = (
                await self._shared(unknown, LATER_SECONDS, partial(believed, unknown, Scope.PUBLIC)) if unknown else []
            )
            found = [*known, *(public or ())]
            addresses += found if hop == peer else [_through(each, peer) for each in found if CIRCUIT not in each]
        return list(dict.fromkeys(addresses))

    async def _detour(self, peer: str) -> bool:
        """Try a public peer through relays. Its router may let in only those who tested it, or be our own."""
        connections = await self._connections()
        relays = [
            f"{connections[each]}/p2p/{each}"
            for each in self._servers.known() & connections.keys() - {peer}
            if scope_of(connections[each]) == Scope.PUBLIC
        ]
        circuits = [_through(each, peer) for each in random.sample(relays, min(len(relays), DETOURS))]
        with suppress(PeerFailed, TimeoutError):
            async with asyncio.timeout(DETOUR_SECONDS):
                await self._daemon.connect(peer, circuits)
                return True
        return False

    async def _connections(self) -> dict[str, str]:
        return await self._shared("connections", 0, self._daemon.direct_connections) or {}

    async def _shared(
        self, key: Hashable, seconds: float, work: Callable[[], Coroutine[Any, Any, Result]]
    ) -> Result | None:
        """Run `work` once for all who ask while it runs, or within `seconds` of its start.

        None if the daemon stopped.
        """
        now = time.monotonic()
        until, task = self._recent.get(key, (-math.inf, None))
        if task is None or (task.done() and now >= until):
            self._recent.pop(key, None)
            self._recent[key] = now + seconds, (task := self._daemon.background.spawn(work()))
            if len(self._recent) > MAX_REMEMBERED:
                del self._recent[next(iter(self._recent))]
        if not task.done():
            await asyncio.wait([task])
        result: Result | None = None if task.cancelled() or task.exception() else task.result()
        return result


def _through(relay: str, peer: str) -> str:
    return f"{relay}{CIRCUIT}/p2p/{peer}"
