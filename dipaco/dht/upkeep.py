"""One daemon and the DHT node on it. A restart replaces both.

A node counts as reachable until testers say otherwise, since the first node of a swarm has none.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import starmap, zip_longest
from math import inf

from dipaco.dht import locator
from dipaco.dht import reachability as dialback
from dipaco.dht.addresses import CIRCUIT, Scope, by_peer, first_hop, peer_of, scope_of, tcp_ports, with_free_port
from dipaco.dht.background import Background, early_results
from dipaco.dht.daemon import DIAL_SECONDS, Daemon, Listening
from dipaco.dht.imports import DHTID, DHTNode
from dipaco.dht.locator import KnownAddresses, Locator
from dipaco.dht.reachability import (
    DialVerdict,
    Reachability,
    choose_testers,
    explain,
    for_the_swarm,
    judge,
    remedy,
    to_announce,
)
from dipaco.dht.relay import WANTED, Leases, Relay
from dipaco.dht.servers import NoRecords, Servers
from dipaco.run.errors import DipacoError, plain
from dipaco.run.heartbeat import Reach

logger = logging.getLogger(__name__)
LONGEST_WAIT_SECONDS = 10
CONTACT_SECONDS = 3
REDIAL_SECONDS = 8
MAX_CANDIDATE_ADDRESSES = 1024
MAX_DIALS = 64
ENOUGH_DHT_PEERS = 20


class Link:
    """One daemon and the DHT node on it. A restart replaces both."""

    def __init__(self, daemon: Daemon, dht: DHTNode, reachable: bool, known: KnownAddresses) -> None:
        self.daemon = daemon
        self.dht = dht
        self.servers = Servers(daemon, dht)
        self.locator = Locator(daemon, dht, self.servers, known)
        self.reachable = reachable  # and so a DHT server
        self.id = str(daemon.peer_id)

    @classmethod
    async def start(cls, listening: Listening, reachable: bool, known: KnownAddresses) -> "Link":
        daemon = await Daemon.start(listening, reachable)
        try:
            async with asyncio.timeout(DIAL_SECONDS):
                dht = await DHTNode.create(
                    p2p=daemon,
                    node_id=DHTID.generate(source=str(daemon.peer_id)),  # the same position in the DHT after a restart
                    client_mode=not reachable,
                    record_validator=NoRecords(),
                    num_workers=16,  # with these two, frozen peers cost a call one timeout
                    wait_timeout=2,
                    backoff_rate=1,  # a peer that comes back is heard again within seconds
                )
        except BaseException as error:
            await daemon.stop()
            if isinstance(error, TimeoutError):
                raise DipacoError("The network daemon started, but doesn't answer. Try again.") from None
            raise
        return cls(daemon, dht, reachable, known)

    def dht_peers(self) -> set[str]:
        return self.servers.known()

    async def enter(self, peer: str, addresses: Sequence[str], as_server: bool) -> str | None:
        """Connect to a peer, and enter the DHT through it or else through its relay. Return its id if that worked."""
        with suppress(DipacoError):
            await self.locator.connect(peer, addresses)
            relays = [peer_of(first_hop(address)) for address in addresses if CIRCUIT in address]
            for server in dict.fromkeys([peer, *relays]):
                if await self.servers.enter(server, as_server):
                    return peer
        return None


class Upkeep:
    """Owns the `Link`, and restarts it when the daemon dies or our reachability changes."""

    link: Link

    def __init__(self, listening: Listening, on_start: Callable[[Link], Awaitable[None]]) -> None:
        self.known = KnownAddresses()
        self._listening = listening
        self._on_start = on_start
        self._hosts: list[str] = []  # with real ports in place of 0
        self._announced: list[str] = []  # by our own verdict, not by the user
        self._dial_back = dialback.DialBackServer()
        self._reachability = Reachability(time.monotonic())
        self._candidates: dict[str, list[str]] = {}
        self._background = Background()
        self._round: asyncio.Task[None] | None = None
        self._start_failure = ""

    async def start(self) -> None:
        self._hosts = list(starmap(with_free_port, zip_longest(self._listening.host_addresses, self._hosts)))
        announce = self._listening.announce_addresses or self._announced
        verdict = self._reachability.verdict
        listening = replace(self._listening, host_addresses=self._hosts, announce_addresses=announce)
        link = await Link.start(listening, bool(self._hosts) and (not verdict or verdict.reachable), self.known)
        try:
            if self._hosts:
                await link.daemon.accept(dialback.PROTOCOL, self._dial_back.answer)
                await link.daemon.accept(locator.PROTOCOL, link.locator.answer)
                await Relay(link.daemon, link.reachable).start()
            await self._on_start(link)
        except BaseException:
            await link.daemon.stop()
            raise
        self.link, self._leases = link, Leases(link.daemon)
        self._dialled_at: dict[str, float] = {}

    async def stop(self) -> None:
        try:
            await self._background.cancel()
        finally:
            await self.link.daemon.stop()

    async def tend(self, reachable: Sequence[str]) -> None:
        """Start a round of upkeep, and wait for it only if the next heartbeat depends on it."""
        self._candidates = by_peer(map(first_hop, reachable[:MAX_CANDIDATE_ADDRESSES]))
        self._candidates.pop(self.link.id, None)
        if not self._round or self._round.done():
            self._round = self._background.spawn(self._tend(first=not self._round))
        unsettled = self._hosts and (not self._reachability.asked or self.reach == "none")
        if unsettled or not self.link.daemon.running or not self.link.dht_peers():
            await asyncio.wait([self._round], timeout=LONGEST_WAIT_SECONDS)

    @property
    def reach(self) -> Reach:
        if not self.link.daemon.running:
            return "none"
        return "direct" if self.link.reachable else "relayed" if self._leases.active else "none"

    @property
    def verdict(self) -> DialVerdict | None:
        return self._reachability.verdict

    @property
    def trouble(self) -> str | None:
        if not self.link.daemon.running and self._start_failure:
            return f"The network daemon is down ({self._start_failure}); if this lasts, start dipaco-peer again."
        if self.reach == "none" and self._hosts and self.link.daemon.running:
            return f"Nobody can dial this node and no reachable node relays for it, so {remedy(self._listening)}."
        return None

    async def addresses(self) -> list[str]:
        if self.reach == "direct":
            own = sorted(await self.link.daemon.own_addresses(), key=scope_of, reverse=True)
            return [f"{address}/p2p/{self.link.id}" for address in own]
        return [address for each in self._leases.active.values() for address in each if self.reach == "relayed"]

    def enter(self, peer: str, addresses: Sequence[str]) -> asyncio.Task[str | None]:
        """Dial a peer in the background. An untested node stays out of its routing table, or would be handed keys."""
        as_server = self._reachability.asked or max(map(scope_of, addresses)) == Scope.MACHINE
        return self.link.daemon.background.spawn(self.link.enter(peer, addresses, as_server))

    async def _tend(self, first: bool) -> None:
        if not self.link.daemon.running:
            if not await self._restart():
                return
            logger.warning("The network daemon had died, and was started again.")
        elif self.link.dht_peers():
            await self._rejoin(wait=False)
        else:  # wait only where an answer is likely, or where a verdict is worth it
            public = any(scope_of(each) == Scope.PUBLIC for known in self._candidates.values() for each in known)
            await self._rejoin(wait=(first and public) or bool(await self._connected()))
        if self._hosts:
            await self._test()
            if not self.link.reachable and len(self._leases.active) < WANTED:
                await self._find_relays()

    async def _restart(self) -> bool:
        await self.link.daemon.stop()
        try:
            await self.start()
        except DipacoError as error:
            self._start_failure = plain(str(error), 180)
            return False
        self._start_failure = ""
        await self._rejoin(wait=True)
        return True

    async def _rejoin(self, wait: bool) -> None:
        """Dial candidates that our DHT node lacks.

        A node that restarted alone is apart until one of its swarm pings it.
        """
        now, known = time.monotonic(), self.link.dht_peers()
        self._dialled_at = {peer: self._dialled_at.get(peer, -inf) for peer in self._candidates if peer not in known}
        due = [peer for peer, at in self._dialled_at.items() if now >= at + REDIAL_SECONDS]
        chosen = sorted(due, key=self._dialled_at.__getitem__)[:MAX_DIALS] if len(known) < ENOUGH_DHT_PEERS else []
        self._dialled_at.update(dict.fromkeys(chosen, now))
        dials = [self.enter(peer, self._candidates[peer]) for peer in chosen]
        if wait:
            with suppress(TimeoutError):
                async with asyncio.timeout(CONTACT_SECONDS):
                    await early_results(dials, grace_seconds=0.2)

    async def _connected(self) -> dict[str, str]:
        connections = await self.link.daemon.direct_connections() if self._candidates else {}
        return {peer: connections[peer] for peer in self._candidates if peer in connections}

    async def _test(self) -> None:
        """Test our reachability if that is due, and restart the daemon if it must then announce something else."""
        scope, testers = choose_testers(await self._connected())
        if not testers and self.reach == "none" and self._reachability.lapsed(time.monotonic()):
            self._reachability, self._announced = Reachability(time.monotonic()), []
            await self._restart()
        own = await self.link.daemon.own_addresses() if testers else []
        ports = tcp_ports([*self._listening.announce_addresses, *self._hosts, *own])  # `own` has those from UPnP
        if not (testers and ports and self._reachability.due(time.monotonic(), scope, own)):
            return
        daemon = self.link.daemon
        asking = [daemon.background.spawn(dialback.request_dial_back(daemon, each, ports)) for each in testers]
        finding = judge(await early_results(asking, grace_seconds=1), scope, own, self._listening.announce_addresses)
        if finding and not self._listening.announce_addresses:
            finding = for_the_swarm(finding, own, [each for known in self._candidates.values() for each in known])
        before = self._reachability.verdict
        self._reachability.record(time.monotonic(), finding, own)
        if verdict := self._reachability.verdict:
            if verdict != before:
                logger.info("%s", explain(verdict, self._listening))
            announced = to_announce(verdict, own, self._announced, self._listening)
            if (verdict.reachable, announced) != (self.link.reachable, self._announced):
                self._announced = announced
                await self._restart()

    async def _find_relays(self) -> None:
        """Take leases on relays. One on our own network is of no use to strangers."""
        scope = self._reachability.verdict.scope if self._reachability.verdict else Scope.MACHINE
        offers = {}
        for peer, connected_at in (await self._connected()).items():
            usable = [address for address in self._candidates[peer] if scope_of(address) >= scope]
            if usable:  # first the address that is known to work
                offers[peer] = sorted(usable, key=lambda address: not address.startswith(f"{connected_at}/"))
        await self._leases.top_up(offers)
