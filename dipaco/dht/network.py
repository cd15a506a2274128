"""How much one peer may ask of a node."""

import logging
import time
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from functools import partial
from typing import Self

from dipaco.dht.addresses import by_peer
from dipaco.dht.background import early_results
from dipaco.dht.daemon import Listening
from dipaco.dht.directory import Directory
from dipaco.dht.reachability import DialVerdict
from dipaco.dht.records import Records
from dipaco.dht.requests import LEAST_MBIT, MOST_MBIT, GetBlob, Request, with_certificate
from dipaco.dht.throttle import Throttle
from dipaco.dht.upkeep import Link, Upkeep
from dipaco.dht.wire import PROTOCOL, Busy, PeerFailed, Pipe, Silent, Stream, Traffic
from dipaco.run.errors import DipacoError
from dipaco.run.heartbeat import Heartbeat, Reach
from dipaco.run.signed import Signed

MAX_INCOMING_STREAMS = 128
MAX_STREAMS_PER_PEER = 48
MAX_STREAMS_PER_PEER_WHEN_CROWDED = 4  # once half are taken, so that a few keys can't take them all
REQUESTS_PER_SECOND = 200
REQUEST_UNIT_BYTES = 20_000  # a longer request counts as several
BURST_SECONDS = 10
MAX_PEERS = 4096
logger = logging.getLogger(__name__)
STRAGGLER_SECONDS = 2
Handler = Callable[[str, Request, Stream], Awaitable[None]]


class Quotas:
    """Limits one peer's open streams and its rate of requests. Each refusal is `Busy`, before the request is read."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._streams: Counter[str] = Counter()
        self._paid_until: OrderedDict[str, float] = OrderedDict()

    @contextmanager
    def stream(self, peer: str) -> Iterator[None]:
        taken = self._streams.total()
        share = MAX_STREAMS_PER_PEER if 2 * taken < MAX_INCOMING_STREAMS else MAX_STREAMS_PER_PEER_WHEN_CROWDED
        if taken >= MAX_INCOMING_STREAMS or self._streams[peer] >= share:
            raise Busy
        self._streams[peer] += 1
        try:
            yield
        finally:
            self._streams -= Counter([peer])

    def charge(self, peer: str, size: int) -> None:
        now = self._clock()
        paid_until = max(now, self._paid_until.get(peer, now)) + (1 + size // REQUEST_UNIT_BYTES) / REQUESTS_PER_SECOND
        if paid_until > now + BURST_SECONDS:
            raise Busy
        self._paid_until[peer] = paid_until
        self._paid_until.move_to_end(peer)
        if len(self._paid_until) > MAX_PEERS:
            self._paid_until.popitem(last=False)


class Network:
    """Sends and serves requests, and has the `directory` of heartbeats. No call hangs: each has a time limit."""

    def __init__(self, listening: Listening) -> None:
        self._upkeep = Upkeep(listening, self._take_over)
        self._caps = listening.caps
        self._downloading = 0
        self._handler: Handler | None = None
        self._quotas = Quotas(time.monotonic)
        self.certificate: str | None = None  # shown with every request
        self.admits: Callable[[Signed[Heartbeat]], bool] = lambda heartbeat: True  # to our share of the DHT
        self.traffic = Traffic()
        self.reach: Reach = "direct" if listening.host_addresses else "none"
        self.trouble: str | None = None  # one sentence, with the remedy
        self.addresses_of: Callable[[str], Sequence[str]] = lambda peer: ()  # as its latest heartbeat gives them

    async def __aenter__(self) -> Self:
        await self._upkeep.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._upkeep.stop()

    @property
    def has_peers(self) -> bool:
        return bool(self._upkeep.link.dht_peers())

    @property
    def received_bytes(self) -> int:
        """The bytes received, counted as they come. `traffic` counts whole frames."""
        return self._caps.download.passed_bytes

    @property
    def verdict(self) -> DialVerdict | None:
        """Whether other nodes could dial this one. None until some have tried."""
        return self._upkeep.verdict

    async def upkeep(self, reachable: Sequence[str]) -> None:
        """Keep the node on the network. Call it often, with public nodes' addresses, the most dependable first."""
        await self._upkeep.tend(reachable)
        self.reach, before, self.trouble = self._upkeep.reach, self.trouble, self._upkeep.trouble
        if self.trouble and self.trouble != before:
            logger.warning("%s", self.trouble)

    async def addresses(self) -> list[str]:
        """Return what others should dial, the most public first, and bring `reach` up to date."""
        self.reach = self._upkeep.reach
        return await self._upkeep.addresses()

    def trust(self, addresses: Iterable[str]) -> None:
        """Allow dialling these addresses even if they are private, as the user gave them."""
        self._upkeep.known.give(addresses)

    def worth_remembering(self, addresses: Iterable[str]) -> list[str]:
        """Return these addresses, without the private ones that are only a stranger's word."""
        return self._upkeep.known.among(addresses)

    async def dial(self, addresses: Sequence[str]) -> list[str]:
        """Trust these addresses and `seek` them. It is only for those that the user gave."""
        self.trust(addresses)
        return await self.seek(addresses)

    async def seek(self, addresses: Iterable[str]) -> list[str]:
        """Dial all at once, and enter the DHT through those that answer. Return their ids."""
        dials = [self._upkeep.enter(peer, known) for peer, known in by_peer(addresses).items()]
        return await early_results(dials, STRAGGLER_SECONDS)

    @asynccontextmanager
    async def ask(self, peer: str, request: Request) -> AsyncIterator[Stream]:
        """Send a request, and yield the stream of its reply."""
        daemon, locator = self._upkeep.link.daemon, self._upkeep.link.locator
        if addresses := by_peer(self.addresses_of(peer)).get(peer):
            await locator.connect(peer, addresses)
        with closing(await daemon.open(peer, PROTOCOL)) as pipe:
            stream = pipe.framed(self.traffic)
            try:
                with self._paced(request) as paced:
                    await stream.send_request(with_certificate(paced, self.certificate))
                    yield stream
            except Silent:
                if pipe.relayed:  # the relay may have vanished; the next request can then take the other one
                    await daemon.disconnect(peer)
                raise

    @contextmanager
    def _paced(self, request: Request) -> Iterator[Request]:
        """Ask the sender to keep to our cap.

        Reading slowly isn't enough: the daemon buffers megabytes at full speed.
        """
        if not isinstance(request, GetBlob) or (cap := self._caps.download.mbit) > MOST_MBIT:
            yield request
            return
        self._downloading += 1
        try:
            yield request.model_copy(update={"mbit": max(LEAST_MBIT, cap / self._downloading)})
        finally:
            self._downloading -= 1

    async def call(self, peer: str, request: Request, limit: int = 0) -> bytes:
        """Send a request, and return its one frame of reply, of at most `limit` bytes."""
        async with self.ask(peer, request) as stream:
            return await stream.receive(limit)

    async def serve(self, handler: Handler) -> None:
        """Pass requests to the handler, which sends the reply. A `DipacoError` that it raises is sent as a refusal."""
        self._handler = handler
        with suppress(PeerFailed):  # the daemon is dead, and the next one will serve
            await self._upkeep.link.daemon.accept(PROTOCOL, self._answer)

    async def _take_over(self, link: Link) -> None:
        """Serve on a daemon that has just started."""
        if self._handler:
            await link.daemon.accept(PROTOCOL, self._answer)
        records = Records(lambda heartbeat: self.admits(heartbeat))
        directory = Directory(link.daemon, link.servers, records, Quotas(time.monotonic).charge)
        if link.reachable:
            await directory.serve()
        self.id, self.directory = link.id, directory

    async def _answer(self, pipe: Pipe) -> None:
        stream = pipe.framed(self.traffic)
        try:
            with self._quotas.stream(pipe.peer):
                await self._reply(pipe.peer, stream)
                await stream.wait_for_close()
        except Busy as error:  # closed at once, as no quota would bound such streams
            await stream.refuse(error)

    async def _reply(self, peer: str, stream: Stream) -> None:
        assert self._handler
        try:
            request = await stream.receive_request(partial(self._quotas.charge, peer))
            if isinstance(request, GetBlob) and request.mbit:
                stream.pace = Throttle(request.mbit)
            await self._handler(peer, request, stream)
        except DipacoError as error:
            await stream.refuse(error)
            if isinstance(error, Silent):  # it has had its time
                stream.close()
