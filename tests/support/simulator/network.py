"""Stands in for `dipaco.dht.network.Network`: streams over links that delay, lose, repeat and reorder."""

import asyncio
import math
from collections import Counter, deque
from dataclasses import dataclass

from dipaco.dht.daemon import DIAL_SECONDS
from dipaco.dht.network import MAX_INCOMING_STREAMS
from dipaco.dht.requests import with_certificate
from dipaco.dht.wire import IDLE_SECONDS, BrokeOff, Busy, PeerFailed, Refused, Traffic, text_frame
from dipaco.run.errors import DipacoError
from tests.support.simulator.directory import FakeDirectory

FRAME_BYTES = 5
ENVELOPE_BYTES = len('1{"request":}')


@dataclass
class Weather:
    delay: float = 0.02  # the mean, one way
    jitter: float = 0.5  # a share of it
    straggling: float = 0  # the chance that a frame takes a hundred times as long
    loss: float = 0  # the chance that a frame breaks its stream
    duplication: float = 0


class Links:
    def __init__(self, random):
        self.weather = Weather()
        self.blocked = set()  # (from, to)
        self.machines = {}  # by key
        self.replica_orders = {}
        self._random = random

    def passes(self, sender, receiver):
        if self.blocked and (sender, receiver) in self.blocked:
            return False
        return not self.weather.loss or self._random.random() >= self.weather.loss

    def delay(self):
        weather, draw = self.weather, self._random.random
        usual = weather.delay * (1 + weather.jitter * (2 * draw() - 1))
        return usual * 100 if weather.straggling and draw() < weather.straggling else usual

    def repeats(self):
        return self.weather.duplication and self._random.random() < self.weather.duplication

    def listener(self, peer):
        """The network that answers under this key. One behind NAT needs some reachable node as its relay."""
        machine = self.machines.get(peer)
        if machine is None or not machine.up:
            return None
        if machine.behind_nat and not any(each.up and not each.behind_nat for each in self.machines.values()):
            return None
        return machine.process.network


class FakeNetwork:
    trouble = certificate = None

    def __init__(self, links, process, on_request):
        self.links = links
        self.process = process
        self.machine = process.machine
        self.id = self.machine.key.id
        self.reach = "relayed" if self.machine.behind_nat else "direct"
        self.traffic = Traffic()
        self.payload_bytes = 0  # of the traffic, both ways
        self.uploaded_payload_bytes = 0
        self.bytes_by_request = Counter()  # likewise, with the replies
        self.snapshots_sent = 0
        self.largest_request = 0
        self.directory = FakeDirectory(links, self)
        self.addresses_of = None
        self.handler = None
        self.on_request = on_request
        self._answering = {}
        self._uplink_free_at = 0

    @property
    def has_peers(self):
        return self.directory.has_peers

    def admits(self, heartbeat):
        return True

    async def upkeep(self, reachable):
        if self.directory.lost:
            self.directory = FakeDirectory(self.links, self)
            await self.dial(reachable)

    async def addresses(self):
        return [self.machine.address]

    async def serve(self, handler):
        self.handler = handler

    def trust(self, addresses):
        """Every machine here has a public address."""

    def worth_remembering(self, addresses):
        return list(addresses)

    async def seek(self, addresses):
        return await self.dial(addresses)

    async def dial(self, addresses):
        peers = list(dict.fromkeys(address.rpartition("/")[2] for address in addresses))
        answers = {peer: self.links.listener(peer) for peer in peers if peer != self.id}
        reached = [other for other in answers.values() if other and self.converses_with(other)]
        silent = any(other and other not in reached for other in answers.values())
        if peers:
            await asyncio.sleep(DIAL_SECONDS if silent else min(4 * self.links.delay(), DIAL_SECONDS))
        for other in reached:
            self.directory.meet(other.directory)
        return [other.id for other in reached]

    def converses_with(self, other):
        passes, here, there = self.links.passes, self.machine, other.machine
        return self.process.alive and not other.process.frozen and passes(here, there) and passes(there, here)

    def ask(self, peer, request):
        request = with_certificate(request, self.certificate)
        self.on_request(self.process, peer, request)
        stream, size = _Reply(self, request.kind), len(text_frame(request.encode())[0]) + ENVELOPE_BYTES
        self.largest_request = max(self.largest_request, size)
        other = self.links.listener(peer) if self.process.alive else None
        if other is None or other.handler is None:
            self.process.loop.call_later(2 * self.links.delay(), stream.deliver, PeerFailed("it can't be reached"))
        elif not self.links.passes(self.machine, other.machine):
            self.process.loop.call_later(DIAL_SECONDS, stream.deliver, PeerFailed("it can't be reached"))
        else:
            arrival = self.transmit(other, size, request.kind) + 2 * self.links.delay()
            other.process.loop.call_at(arrival, other.accept, request, stream)
            if self.links.repeats():
                again = _Reply(self, request.kind)
                other.process.loop.call_at(arrival + 100 * self.links.delay(), other.accept, request, again)
        return stream

    async def call(self, peer, request, limit=0):
        return await self.ask(peer, request).receive(limit)

    def transmit(self, other, size, kind):
        """Count a frame, and return when its last byte leaves. Small frames pass between the pieces of large ones."""
        size += FRAME_BYTES
        self.traffic.frames += 1
        self.traffic.sent_bytes += size
        other.traffic.frames += 1
        other.traffic.received_bytes += size
        self.bytes_by_request[kind] += size
        other.bytes_by_request[kind] += size
        now, rate = self.process.loop.time(), self.machine.link_rate(other.machine)
        if rate == math.inf:
            return now
        if size < 1000:
            return now + size / rate
        self._uplink_free_at = max(self._uplink_free_at, now) + size / self.machine.upload_rate
        return max(self._uplink_free_at, now + size / rate)

    def accept(self, request, reply):
        if self.process.alive:
            task = self.process.loop.create_task(self._answer(request, _Answer(self, reply)))
            self._answering[task] = None
            task.add_done_callback(self._answering.pop)
        else:
            _Answer(self, reply).end(BrokeOff("it broke off"))

    def close(self):
        for task in self._answering:
            task.cancel()

    async def _answer(self, request, answer):
        try:
            if len(self._answering) > MAX_INCOMING_STREAMS:
                raise Busy
            await self.handler(answer.reply.network.id, request, answer)
        except DipacoError as error:
            self.transmit(answer.reply.network, len(str(error)), request.kind)
            answer.end(Busy("it is busy") if isinstance(error, Busy) else Refused(str(error)))
        except asyncio.CancelledError:
            answer.end(BrokeOff("it broke off"))


class _Reply:
    """The asker's end of a stream."""

    def __init__(self, network, kind):
        self.network = network
        self.kind = kind  # of its request
        self.busy_until = 0  # while bytes flow, the idle timer doesn't run
        self._frames = deque()
        self._waiter = None

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exception):
        pass

    def deliver(self, frame):
        self._frames.append(frame)
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def receive(self, limit):
        if not self._frames:
            loop = self.network.process.loop
            self._waiter = loop.create_future()
            self._timer = loop.call_later(IDLE_SECONDS, self._time_out)
            try:
                await self._waiter
            finally:
                self._timer.cancel()
        frame = self._frames.popleft()
        if isinstance(frame, Exception):
            raise frame
        if len(frame) > limit:
            raise PeerFailed("it sent more than the limit")
        return frame

    def _time_out(self):
        loop = self.network.process.loop
        if loop.time() < self.busy_until:
            self._timer = loop.call_at(self.busy_until + IDLE_SECONDS, self._time_out)
        else:
            self.deliver(PeerFailed(f"it was silent for {IDLE_SECONDS} s"))


class _Answer:
    """The other end. Frames arrive in order, and none after one that is lost."""

    def __init__(self, network, reply):
        self.reply = reply
        self._network = network
        self._arrival = 0
        self._broken = False

    async def send_text(self, text):
        await self.send(text, len(text_frame(text)[0]))

    async def send(self, content=b"", size=None):
        network, asker = self._network, self.reply.network
        sent_at = self.reply.busy_until = network.transmit(asker, size or len(content), self.reply.kind)
        if content[:4] in (b"DPCU", b"DPCS"):
            network.payload_bytes += len(content)
            network.uploaded_payload_bytes += len(content)
            asker.payload_bytes += len(content)
            network.snapshots_sent += content[:8] == b"DPCS\1\0\2\0"  # with momentum, so no seed
        if sent_at > network.process.loop.time():
            await asyncio.sleep(sent_at - network.process.loop.time())
        self.end(content if network.process.alive else BrokeOff("it broke off"))

    def end(self, frame):
        links, asker = self._network.links, self.reply.network
        self._broken |= not links.passes(self._network.machine, asker.machine)
        if not self._broken:
            self._arrival = max(self._arrival, asker.process.loop.time() + links.delay())
            asker.process.loop.call_at(self._arrival, self.reply.deliver, frame)
