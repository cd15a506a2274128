"""Relays: every reachable node relays for those that can't be dialled, which hold leases on a few relays each.

The daemon has two relay services, and which one answers is a race at its start. One of them cuts every connection
after 128 KiB, whatever the flags say. So this file answers libp2p's circuit protocol in their place. It only copies
bytes: the two ends encrypt and authenticate between themselves, and punch holes, as with any relay.

A lease is an open stream, on which the relay and its client exchange empty frames. When it ends, both know.
A relay also leads to any public peer that it is connected to, for those who fail to dial that peer themselves.
"""

import asyncio
import logging
import random
import resource
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field

import base58

from dipaco.dht.addresses import CIRCUIT, MAX_ADDRESS_CHARACTERS, Scope, host_of, scope_of
from dipaco.dht.background import early_results
from dipaco.dht.daemon import DIAL_SECONDS, Daemon
from dipaco.dht.wire import Busy, PeerFailed, Pipe, Refused, Silent, Stream
from dipaco.run.keys import short

LEASE_PROTOCOL = "dipaco-lease"
HOP_PROTOCOL = "/libp2p/circuit/relay/0.2.0/hop"
STOP_PROTOCOL = "/libp2p/circuit/relay/0.2.0/stop"
LEASE_FRAME_SECONDS = 4
MAX_LEASES = 128
MAX_CIRCUITS = 2048
CIRCUIT_SECONDS = 1800  # frees those that nobody uses, and gives hole punching another try
QUIET_SECONDS = 30
_KEEPALIVE_BYTES = 80
# The protocol's protobuf messages, without their optional fields.
_HOP_CONNECT, _HOP_OK = b"\x08\x01", b"\x08\x02\x28\x64"
_STOP_CONNECT, _STOP_OK = b"\x08\x00", b"\x08\x01\x20\x64"
logger = logging.getLogger(__name__)
WANTED = 2
ASKED_AT_ONCE = 4
ADDRESSES_PER_RELAY = 2
ANSWER_SECONDS = 4
ASK_AGAIN_SECONDS = 10


@dataclass(eq=False)
class _Circuit:
    """One relayed connection."""

    source: Pipe
    used_at: float = field(default_factory=time.monotonic)
    copies: list[asyncio.Task[None]] = field(default_factory=list)

    def close(self) -> None:
        for copy in self.copies:
            copy.cancel()


class Relay:
    """The serving side: grants leases, and copies bytes between a caller and the peer that it names."""

    def __init__(self, daemon: Daemon, reachable: bool) -> None:
        self._daemon = daemon
        self._reachable = reachable
        self._leases: list[Pipe] = []
        self._circuits: set[_Circuit] = set()
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]  # a circuit takes two; the node needs the rest
        self._max_circuits = min(MAX_CIRCUITS, descriptors // 4 if descriptors > 0 else MAX_CIRCUITS)

    async def start(self) -> None:
        await self._daemon.accept(LEASE_PROTOCOL, self._lease)
        await self._daemon.accept(HOP_PROTOCOL, self._connect)

    async def _lease(self, client: Pipe) -> None:
        stream = client.framed()
        if not self._reachable or not _is_direct(client):
            return await stream.refuse(Refused("it is no relay"))
        if len(self._leases) >= MAX_LEASES or _has_half(client, self._leases, MAX_LEASES):
            return await stream.refuse(Busy())
        self._leases.append(client)
        try:
            while True:
                await stream.send()
                await stream.receive(0)
                await asyncio.sleep(LEASE_FRAME_SECONDS)
        finally:
            self._leases.remove(client)

    async def _connect(self, source: Pipe) -> None:
        """Open a circuit for a caller. It refuses by hanging up, and the caller then tries the client's other relay."""
        if not _is_direct(source) or not self._make_room(source):
            return
        self._circuits.add(circuit := _Circuit(source))
        try:
            with suppress(OSError, EOFError, RuntimeError):  # uvloop raises RuntimeError for a closed socket
                async with asyncio.timeout(DIAL_SECONDS):
                    request = await _read_message(source)
                clients = (each.peer for each in self._leases)
                if client := _named_in(request, clients) or _named_in(request, await self._public_peers()):
                    await self._join(circuit, await self._daemon.open(client, STOP_PROTOCOL))
        finally:
            circuit.close()
            self._circuits.discard(circuit)

    async def _public_peers(self) -> list[str]:
        connections = await self._daemon.direct_connections() if self._reachable else {}
        return [peer for peer, address in connections.items() if scope_of(address) == Scope.PUBLIC]

    async def _join(self, circuit: _Circuit, client: Pipe) -> None:
        source = circuit.source
        with closing(client):
            async with asyncio.timeout(DIAL_SECONDS):
                _write_message(client, _STOP_CONNECT + _naming(source.peer))
                if await _read_message(client) != _STOP_OK:
                    return
            _write_message(source, _HOP_OK)
            circuit.copies = [asyncio.create_task(_copy(circuit, *way)) for way in ((source, client), (client, source))]
            await asyncio.wait(circuit.copies, timeout=CIRCUIT_SECONDS, return_when=asyncio.FIRST_COMPLETED)

    def _make_room(self, source: Pipe) -> bool:
        """Return whether another circuit fits. A full relay closes the one quiet longest, whose ends can dial again."""
        rivals = self._circuits
        if _has_half(source, [each.source for each in rivals], self._max_circuits):
            rivals = {each for each in rivals if host_of(each.source.address) == host_of(source.address)}
        elif len(rivals) < self._max_circuits:
            return True
        quietest = min(rivals, key=lambda each: each.used_at)
        if time.monotonic() - quietest.used_at < QUIET_SECONDS:
            return False
        self._circuits.remove(quietest)
        quietest.close()
        return True


def _is_direct(pipe: Pipe) -> bool:
    return bool(pipe.address) and not pipe.relayed


def _has_half(newcomer: Pipe, present: list[Pipe], limit: int) -> bool:
    """Return whether the newcomer's IP has half of the limit already. Keys cost nothing, so shares go by IP."""
    return 2 * sum(host_of(each.address) == host_of(newcomer.address) for each in present) >= limit


async def _copy(circuit: _Circuit, source: Pipe, target: Pipe) -> None:
    upload, download = target.caps.upload, source.caps.download
    with suppress(OSError, RuntimeError):
        while piece := await source.reader.read(min(upload.piece_bytes, download.piece_bytes)):
            await download.admit(len(piece))
            await upload.admit(len(piece))
            if len(piece) > _KEEPALIVE_BYTES:
                circuit.used_at = time.monotonic()
            target.writer.write(piece)
            await target.writer.drain()


def _named_in(request: bytes, peers: Iterable[str]) -> str | None:
    return next((peer for peer in peers if request == _HOP_CONNECT + _naming(peer)), None)


def _naming(peer: str) -> bytes:
    """Encode protobuf field 2, a `Peer` whose field 1 is the id."""
    return b"\x12" + _sized(b"\x0a" + _sized(base58.b58decode(peer)))


def _sized(content: bytes) -> bytes:
    """Prefix the length. Ids have at most 44 bytes, so every length here is a varint of one byte."""
    return bytes([len(content)]) + content


def _write_message(pipe: Pipe, message: bytes) -> None:
    pipe.writer.write(_sized(message))


async def _read_message(pipe: Pipe) -> bytes:
    (length,) = await pipe.reader.readexactly(1)
    return await pipe.reader.readexactly(length)


class Leases:
    """The client side: takes and keeps leases on relays, for a node that can't be dialled."""

    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._asked_at: dict[str, float] = {}
        self.active: dict[str, list[str]] = {}  # each relay, and our addresses through it

    async def top_up(self, candidates: Mapping[str, Sequence[str]]) -> None:
        """Ask the most dependable candidate, and others at random to spread the load. Keep the quickest to agree."""
        now = time.monotonic()
        self._asked_at = {peer: at for peer, at in self._asked_at.items() if now < at + ASK_AGAIN_SECONDS}
        free = [peer for peer in candidates if peer not in self.active and peer not in self._asked_at]
        if free and len(self.active) < WANTED:
            asked = [free[0], *random.sample(free[1:], min(len(free), ASKED_AT_ONCE) - 1)]
            self._asked_at.update(dict.fromkeys(asked, now))
            asking = [self._daemon.background.spawn(self._take(peer, candidates[peer])) for peer in asked]
            await early_results(asking, grace_seconds=0.2)

    async def _take(self, relay: str, addresses: Sequence[str]) -> bool:
        stream = None
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                stream = (await self._daemon.open(relay, LEASE_PROTOCOL)).framed()
                await stream.receive(0)
            if len(self.active) < WANTED and relay not in self.active and (ours := self._through(addresses)):
                self.active[relay] = ours
                self._daemon.background.spawn(self._keep(relay, stream))
                stream = None
                logger.info("Peer %s relays for this node.", short(relay))
                return True
        except (PeerFailed, TimeoutError):
            pass
        finally:
            if stream:
                stream.close()
        return False

    async def _keep(self, relay: str, stream: Stream) -> None:
        with closing(stream):
            try:
                while True:
                    await stream.send()
                    await stream.receive(0)
            except PeerFailed as error:
                logger.info("Peer %s no longer relays for this node (%s). Looking for another.", short(relay), error)
                if isinstance(error, Silent):  # or every connection through it would hang for as long again
                    await self._daemon.disconnect(relay)
            finally:
                del self.active[relay]

    def _through(self, addresses: Sequence[str]) -> list[str]:
        """Return our addresses through a relay that has these."""
        widest = max(map(scope_of, addresses))
        ours = [
            f"{address}{CIRCUIT}/p2p/{self._daemon.peer_id}" for address in addresses if scope_of(address) == widest
        ]
        return [address for address in ours if len(address) <= MAX_ADDRESS_CHARACTERS][:ADDRESSES_PER_RELAY]
