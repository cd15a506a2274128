"""A node learns whether it can be dialled by asking others, its witnesses, to try.

The asker names only ports. A witness dials the IP that the request came from, over a fresh connection, and says yes
only if the asker's own key answers there.
"""

import asyncio
import ssl
import time
from collections import deque
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Annotated

import base58
from pydantic import Field, IPvAnyAddress

from dipaco.dht.addresses import host_of
from dipaco.dht.daemon import Daemon
from dipaco.dht.wire import Busy, Pipe, Refused
from dipaco.run.errors import DipacoError
from dipaco.run.schema import Schema

PROTOCOL = "dipaco-dial-back"
MAX_PORTS = 4
PER_MINUTE, PER_IP_AND_MINUTE = 300, 30
CONNECT_SECONDS = 2.5  # long enough for one lost packet
HANDSHAKE_SECONDS = 5
_MAX_MESSAGE_BYTES = 256
_MAX_HANDSHAKE_READS = 16
_CHOOSE_TLS = b"\x13/multistream/1.0.0\n\x0b/tls/1.0.0\n"  # a libp2p listener agrees by repeating it
Ports = Annotated[tuple[Annotated[int, Field(ge=1, le=65_535)], ...], Field(max_length=MAX_PORTS)]


class DialBack(Schema):
    ports: Ports


class Report(Schema):
    seen_at: IPvAnyAddress
    open_ports: Ports


async def ask_witness(daemon: Daemon, witness: str, ports: Sequence[int]) -> Report | None:
    request = DialBack(ports=tuple(ports[:MAX_PORTS]))
    with suppress(DipacoError, TimeoutError), closing((await daemon.open(witness, PROTOCOL)).framed()) as stream:
        async with asyncio.timeout(CONNECT_SECONDS + HANDSHAKE_SECONDS + 1):
            await stream.send(request.encode())
            report = Report.parse(await stream.receive(_MAX_MESSAGE_BYTES))
        return report if set(report.open_ports) <= set(request.ports) else None
    return None


class Witness:
    def __init__(self) -> None:
        self._recent: deque[tuple[float, str]] = deque()

    async def answer(self, pipe: Pipe) -> None:
        stream = pipe.framed()
        try:
            if pipe.relayed or not pipe.address:
                raise Refused("it can't see your address through a relay")
            ip = host_of(pipe.address)
            self._count(ip)
            ports = DialBack.parse(await stream.receive(_MAX_MESSAGE_BYTES)).ports
            answers = await asyncio.gather(*(_answers_as(pipe.peer, ip, port) for port in ports))
            open_ports = tuple(port for port, answered in zip(ports, answers, strict=True) if answered)
            await stream.send(Report.model_validate({"seen_at": ip, "open_ports": open_ports}).encode())
        except DipacoError as error:
            await stream.refuse(error)

    def _count(self, ip: str) -> None:
        now = time.monotonic()
        while self._recent and self._recent[0][0] < now - 60:
            self._recent.popleft()
        if len(self._recent) >= PER_MINUTE or sum(each == ip for _, each in self._recent) >= PER_IP_AND_MINUTE:
            raise Busy
        self._recent.append((now, ip))


async def _answers_as(peer: str, ip: str, port: int) -> bool:
    """A bare connection would prove too little: a router may forward the port to another node in the house."""
    with suppress(OSError, EOFError, RuntimeError):
        async with asyncio.timeout(CONNECT_SECONDS):
            reader, writer = await asyncio.open_connection(ip, port)
        with closing(writer):
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                writer.write(_CHOOSE_TLS)
                if await reader.readexactly(len(_CHOOSE_TLS)) == _CHOOSE_TLS:
                    public_key = base58.b58decode(peer)[2:]  # an Ed25519 id is two bytes and the key
                    return public_key in await _certificate(reader, writer)
    return False


async def _certificate(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bytes:
    """libp2p's certificates name their node's key. Only the asker relies on the answer, so nothing is verified."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    session = context.wrap_bio(incoming, outgoing)  # not start_tls: the listener hangs up on us before that returns
    for _ in range(_MAX_HANDSHAKE_READS):
        with suppress(ssl.SSLWantReadError):
            session.do_handshake()
            return session.getpeercert(binary_form=True) or b""
        writer.write(outgoing.read())
        incoming.write(await reader.read(4096))
    return b""
