"""Every reachable node relays for those that can't be dialled, its tenants.

The daemon has two relay services, and which one answers is a race at its start. One of them cuts every connection
after 128 KiB, whatever the flags say. So this file answers libp2p's circuit protocol in their place. It only copies
bytes: the two ends encrypt and authenticate between themselves, and punch holes, as with any relay.

A lease is an open stream, on which the relay and its tenant exchange empty frames. When it ends, both know.
A relay also leads to any public peer that it is connected to, for those who fail to dial that peer themselves.
"""

import asyncio
import resource
import time
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import dataclass, field

import base58

from dipaco.dht.addresses import Scope, host_of, scope_of
from dipaco.dht.daemon import DIAL_SECONDS, Daemon
from dipaco.dht.wire import Busy, Pipe, Refused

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


@dataclass(eq=False)
class _Circuit:
    source: Pipe
    used_at: float = field(default_factory=time.monotonic)
    copies: list[asyncio.Task[None]] = field(default_factory=list)

    def cut(self) -> None:
        for copy in self.copies:
            copy.cancel()


class Relay:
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

    async def _lease(self, tenant: Pipe) -> None:
        stream = tenant.framed()
        if not self._reachable or not _is_direct(tenant):
            return await stream.refuse(Refused("it is no relay"))
        if len(self._leases) >= MAX_LEASES or _has_half(tenant, self._leases, MAX_LEASES):
            return await stream.refuse(Busy())
        self._leases.append(tenant)
        try:
            while True:
                await stream.send()
                await stream.receive(0)
                await asyncio.sleep(LEASE_FRAME_SECONDS)
        finally:
            self._leases.remove(tenant)

    async def _connect(self, source: Pipe) -> None:
        """Refuses by hanging up, after which the caller's daemon goes on to the tenant's other relay."""
        if not _is_direct(source) or not self._make_room(source):
            return
        self._circuits.add(circuit := _Circuit(source))
        try:
            with suppress(OSError, EOFError, RuntimeError):  # uvloop raises RuntimeError for a closed socket
                async with asyncio.timeout(DIAL_SECONDS):
                    request = await _read_message(source)
                tenants = (each.peer for each in self._leases)
                if tenant := _named_in(request, tenants) or _named_in(request, await self._public_peers()):
                    await self._join(circuit, await self._daemon.open(tenant, STOP_PROTOCOL))
        finally:
            circuit.cut()
            self._circuits.discard(circuit)

    async def _public_peers(self) -> list[str]:
        connections = await self._daemon.direct_connections() if self._reachable else {}
        return [peer for peer, address in connections.items() if scope_of(address) == Scope.PUBLIC]

    async def _join(self, circuit: _Circuit, tenant: Pipe) -> None:
        source = circuit.source
        with closing(tenant):
            async with asyncio.timeout(DIAL_SECONDS):
                _write_message(tenant, _STOP_CONNECT + _naming(source.peer))
                if await _read_message(tenant) != _STOP_OK:
                    return
            _write_message(source, _HOP_OK)
            circuit.copies = [asyncio.create_task(_copy(circuit, *way)) for way in ((source, tenant), (tenant, source))]
            await asyncio.wait(circuit.copies, timeout=CIRCUIT_SECONDS, return_when=asyncio.FIRST_COMPLETED)

    def _make_room(self, source: Pipe) -> bool:
        """A full relay cuts the circuit that has been quiet longest. Its ends dial again when they need it."""
        rivals = self._circuits
        if _has_half(source, [each.source for each in rivals], self._max_circuits):
            rivals = {each for each in rivals if host_of(each.source.address) == host_of(source.address)}
        elif len(rivals) < self._max_circuits:
            return True
        quietest = min(rivals, key=lambda each: each.used_at)
        if time.monotonic() - quietest.used_at < QUIET_SECONDS:
            return False
        self._circuits.remove(quietest)
        quietest.cut()
        return True


def _is_direct(pipe: Pipe) -> bool:
    return bool(pipe.address) and not pipe.relayed


def _has_half(newcomer: Pipe, present: list[Pipe], limit: int) -> bool:
    """Keys cost nothing, so shares go by IP."""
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
    """Field 2, a `Peer` whose field 1 is the id."""
    return b"\x12" + _sized(b"\x0a" + _sized(base58.b58decode(peer)))


def _sized(content: bytes) -> bytes:
    """Ids have at most 44 bytes, so every length here is a varint of one byte."""
    return bytes([len(content)]) + content


def _write_message(pipe: Pipe, message: bytes) -> None:
    pipe.writer.write(_sized(message))


async def _read_message(pipe: Pipe) -> bytes:
    (length,) = await pipe.reader.readexactly(1)
    return await pipe.reader.readexactly(length)
