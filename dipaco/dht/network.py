"""One node's connection to the swarm: a libp2p daemon and a DHT node, on the caller's event loop."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, Self

from dipaco.dht.addresses import peer_of
from dipaco.dht.daemon import Daemon, Listening
from dipaco.dht.directory import Directory
from dipaco.dht.imports import ControlFailure, DHTNode, P2PDaemonError, PeerID
from dipaco.dht.records import HeartbeatValidator
from dipaco.dht.requests import Request
from dipaco.dht.wire import MAX_REASON_BYTES, PROTOCOL, Busy, PeerFailed, Status, Stream, Traffic
from dipaco.run.errors import DipacoError
from dipaco.run.heartbeat import Reach

logger = logging.getLogger(__name__)
DIAL_SECONDS = 8
MAX_INCOMING_STREAMS = 128
Handler = Callable[[str, Request, Stream], Awaitable[None]]
_NETWORK_ERRORS = (OSError, EOFError, ControlFailure, P2PDaemonError)


class Network:
    """No call hangs: each has a time limit."""

    def __init__(self, listening: Listening) -> None:
        self._listening = listening
        self._handler: Handler | None = None
        self._incoming = 0
        self.traffic = Traffic()
        self.reach: Reach = "direct"
        self.trouble: str | None = None
        self.addresses_of: Callable[[str], Sequence[str]] = lambda peer: ()  # as its latest heartbeat gives them

    async def __aenter__(self) -> Self:
        self._daemon = await Daemon.start(self._listening)
        self.id = str(self._daemon.peer_id)
        try:
            self._dht = await DHTNode.create(
                p2p=self._daemon,
                client_mode=not self._listening.host_addresses,
                record_validator=HeartbeatValidator(),
                num_workers=16,  # with these two, frozen peers cost a call one timeout
                wait_timeout=2,
                backoff_rate=1,  # a peer that comes back is heard again within seconds
                cache_locally=False,  # heartbeats change too often to cache
                cache_nearest=0,
                cache_on_store=False,
                reuse_get_requests=False,
            )
            self.directory = Directory(self._dht)
            if self._handler:
                await self.serve(self._handler)
        except BaseException:
            await self._daemon.stop()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._daemon.stop()

    @property
    def has_peers(self) -> bool:
        return bool(self._dht.protocol.routing_table.uid_to_peer_id)

    async def upkeep(self, reachable: Sequence[str]) -> None:
        """Call it often, with the addresses of nodes that anyone can dial, the most dependable first."""
        if not self._daemon.running:
            await self._daemon.stop()
            await self.__aenter__()
            logger.warning("The network daemon had died, and was started again.")
            await self.dial(reachable)

    async def addresses(self) -> list[str]:
        with suppress(*_NETWORK_ERRORS):
            async with asyncio.timeout(DIAL_SECONDS):
                await self._daemon.get_visible_maddrs(latest=True)
        return [str(address) for address in await self._daemon.get_visible_maddrs()]

    async def dial(self, addresses: Iterable[str]) -> list[str]:
        """Dial all at once and enter the DHT through those that answer. Returns their ids."""
        reached = await asyncio.gather(*map(self._dial, dict.fromkeys(addresses)))
        return list(dict.fromkeys(filter(None, reached)))

    @asynccontextmanager
    async def ask(self, peer: str, request: Request) -> AsyncIterator[Stream]:
        try:
            async with asyncio.timeout(DIAL_SECONDS):
                _, reader, writer = await self._daemon.call_binary_stream_handler(PeerID.from_base58(peer), PROTOCOL)
        except _NETWORK_ERRORS:
            raise PeerFailed("it can't be reached") from None
        stream = Stream(reader, writer, self.traffic)
        try:
            await stream.send_request(request)
            yield stream
        finally:
            stream.close()

    async def call(self, peer: str, request: Request, limit: int = 0) -> bytes:
        async with self.ask(peer, request) as stream:
            return await stream.receive(limit)

    async def serve(self, handler: Handler) -> None:
        """The handler sends the reply. Raising `Busy` or any other `DipacoError` refuses, with its words."""
        self._handler = handler
        await self._daemon.add_binary_stream_handler(PROTOCOL, self._answer)

    async def _dial(self, address: str) -> str | None:
        with suppress(DipacoError, *_NETWORK_ERRORS):
            peer = peer_of(address)
            async with asyncio.timeout(DIAL_SECONDS):
                await self._daemon.connect(address)
                if node := await self._dht.protocol.call_ping(PeerID.from_base58(peer)):
                    await self._dht.protocol.update_routing_table(node, PeerID.from_base58(peer))
                    return peer
        return None

    async def _answer(self, info: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        assert self._handler
        stream = Stream(reader, writer, self.traffic)
        self._incoming += 1
        try:
            if self._incoming > MAX_INCOMING_STREAMS:
                raise Busy
            await self._handler(str(info.peer_id), await stream.receive_request(), stream)
        except DipacoError as error:
            status = Status.BUSY if isinstance(error, Busy) else Status.REFUSED
            with suppress(PeerFailed):
                await stream.send(str(error).encode()[:MAX_REASON_BYTES], status)
        finally:
            self._incoming -= 1
            stream.close()
