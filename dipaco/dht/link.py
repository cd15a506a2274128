"""One daemon and the DHT node on it. A restart replaces both."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from dipaco.dht.addresses import CIRCUIT, first_hop, peer_of
from dipaco.dht.daemon import DIAL_SECONDS, Daemon, Listening
from dipaco.dht.directory import HeartbeatValidator
from dipaco.dht.imports import DHTID, DHTNode, PeerID, PingRequest
from dipaco.dht.locator import KnownAddresses, Locator
from dipaco.run.errors import DipacoError


class Link:
    def __init__(self, daemon: Daemon, dht: DHTNode, reachable: bool, known: KnownAddresses) -> None:
        self.daemon = daemon
        self.dht = dht
        self.locator = Locator(daemon, dht, known)
        self.reachable = reachable  # and so a DHT server
        self.id = str(daemon.peer_id)

    @classmethod
    async def start(cls, listening: Listening, reachable: bool, known: KnownAddresses) -> "Link":
        daemon = await Daemon.start(listening, reachable)
        try:
            async with asyncio.timeout(DIAL_SECONDS):
                dht = await DHTNode.create(
                    p2p=daemon,
                    node_id=DHTID.generate(source=str(daemon.peer_id)),  # the same place in the DHT after a restart
                    client_mode=not reachable,
                    record_validator=HeartbeatValidator(),
                    num_workers=16,  # with these two, frozen peers cost a call one timeout
                    wait_timeout=2,
                    backoff_rate=1,  # a peer that comes back is heard again within seconds
                    cache_locally=False,  # heartbeats change too often to cache
                    cache_nearest=0,
                    cache_on_store=False,
                    reuse_get_requests=False,
                )
        except BaseException as error:
            await daemon.stop()
            if isinstance(error, TimeoutError):
                raise DipacoError("The network daemon started, but doesn't answer. Try again.") from None
            raise
        return cls(daemon, dht, reachable, known)

    def dht_peers(self) -> set[str]:
        return self.locator.dht_peers()

    async def enter(self, peer: str, addresses: Sequence[str], as_server: bool) -> str | None:
        """Connect to a peer, and enter the DHT through it or else through its relay. Returns its id if that worked."""
        with suppress(DipacoError):
            await self.locator.connect(peer, addresses)
            relays = [peer_of(first_hop(address)) for address in addresses if CIRCUIT in address]
            for server in dict.fromkeys([peer, *relays]):
                if await self._ping(server, as_server):
                    return peer
        return None

    async def _ping(self, server: str, as_server: bool) -> bool:
        """Not hivemind's own way in, which refuses a clock 3 s off and can't leave our name out of the ping."""
        protocol, peer = self.dht.protocol, PeerID.from_base58(server)
        request = PingRequest(peer=protocol.node_info if as_server else None)
        try:
            async with asyncio.timeout(DIAL_SECONDS):
                reply = await protocol.get_stub(peer).rpc_ping(request)
            node = DHTID.from_bytes(reply.peer.node_id)
        except Exception:  # a stranger's reply fails in hivemind and protobuf in many ways
            return False
        await protocol.update_routing_table(node, peer)
        self.dht.blacklist.register_success(peer)  # a home with one DHT server can't afford to ban it
        return True
