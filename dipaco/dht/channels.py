"""Streams that stay open for many small calls.

Opening a stream takes over a kilobyte of packets. And each direction of a channel is one deflate stream, so whatever a
message has in common with earlier ones costs next to nothing.
"""

import asyncio
import time
import zlib
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from dipaco.dht.daemon import Daemon
from dipaco.dht.wire import PeerFailed, Pipe, Stream, Traffic, inflate
from dipaco.run.errors import DipacoError

ANSWER_SECONDS = 2
KEPT_SECONDS = 70  # over two of the slowest heartbeats
MAX_CHANNELS = 256  # that we open, and that others do. Each takes about 200 KB
_MEMORY_LEVEL = 5


class Channel:
    """One end of a stream. Like the rest of the DHT it is outside the owner's caps, which leave room for it."""

    def __init__(self, pipe: Pipe) -> None:
        self.stream = Stream(pipe.reader, pipe.writer, Traffic())
        self._deflater = zlib.compressobj(memLevel=_MEMORY_LEVEL)
        self._inflater = zlib.decompressobj()

    async def send(self, content: bytes) -> None:
        await self.stream.send(self._deflater.compress(content) + self._deflater.flush(zlib.Z_SYNC_FLUSH))

    async def receive(self, limit: int) -> bytes:
        return inflate(await self.stream.receive(limit, patience=2 * KEPT_SECONDS), limit, self._inflater)


@dataclass
class _Callee:
    channel: Channel | None = None
    called_at: float = 0
    failures: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    def hang_up(self) -> None:
        if self.channel:
            self.channel.stream.close()
        self.channel = None


class Caller:
    """Makes calls under one protocol, with a channel to each peer that it has lately called."""

    def __init__(self, daemon: Daemon, protocol: str) -> None:
        self._daemon = daemon
        self._protocol = protocol
        self._callees: OrderedDict[str, _Callee] = OrderedDict()
        daemon.on_stop.callback(self._hang_up)

    async def call(self, peer: str, request: bytes, limit: int) -> bytes:
        """Return a reply of at most `limit` bytes, or raise `PeerFailed`. Calls to one peer take turns."""
        callee = self._callee(peer)
        failures = callee.failures
        async with callee.turn:
            if callee.failures > failures:  # or each in the queue would wait for a frozen peer afresh
                raise PeerFailed("it has just failed")
            try:
                async with asyncio.timeout(ANSWER_SECONDS):
                    if callee.channel:
                        with suppress(PeerFailed):  # the peer may have closed it, or started again
                            return await self._exchange(callee, callee.channel, request, limit)
                    callee.channel = Channel(await self._daemon.open(peer, self._protocol))
                    return await self._exchange(callee, callee.channel, request, limit)
            except (TimeoutError, PeerFailed):
                callee.failures += 1
                raise PeerFailed("it gave no answer") from None

    async def _exchange(self, callee: _Callee, channel: Channel, request: bytes, limit: int) -> bytes:
        try:
            await channel.send(request)
            return await channel.receive(limit)
        except BaseException:  # a late reply would be taken for the next one
            callee.hang_up()
            raise

    def _hang_up(self) -> None:
        for callee in self._callees.values():
            callee.hang_up()

    def _callee(self, peer: str) -> _Callee:
        now, callees = time.monotonic(), self._callees
        callee = callees.setdefault(peer, _Callee())
        callees.move_to_end(peer)
        callee.called_at = now
        while not (oldest := next(iter(callees.values()))).turn.locked() and (
            len(callees) > MAX_CHANNELS or now > oldest.called_at + KEPT_SECONDS
        ):
            callees.popitem(last=False)[1].hang_up()
        return callee


class Answerer:
    """Answers calls, on one channel for each peer. When it has too many, it closes the one that was longest idle."""

    def __init__(self, answer: Callable[[str, bytes], bytes], limit: int) -> None:
        self._answer = answer
        self._limit = limit
        self._channels: OrderedDict[str, Channel] = OrderedDict()

    async def serve(self, pipe: Pipe) -> None:
        channels, peer = self._channels, pipe.peer
        if peer in channels or len(channels) >= MAX_CHANNELS:
            channels.pop(peer if peer in channels else next(iter(channels))).stream.close()
        channel = channels[peer] = Channel(pipe)
        try:
            while (request := await channel.receive(self._limit)) and channels.get(peer) is channel:
                channels.move_to_end(peer)
                await channel.send(self._answer(peer, request))
        except DipacoError as error:
            await channel.stream.refuse(error)
            await channel.stream.wait_for_close()
        finally:
            if channels.get(peer) is channel:
                del channels[peer]
