"""Finds out whether this node can be dialled, by asking other nodes to try.

The asker names only ports. A *tester* dials the IP that the request came from, over a fresh connection, and says yes
only if the asker's own key answers there.
"""

import asyncio
import random
import ssl
import time
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Annotated

import base58
from pydantic import Field, IPvAnyAddress

from dipaco.dht.addresses import Scope, host_of, scope_of, tcp_ports
from dipaco.dht.daemon import Daemon, Listening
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
TESTERS = 3
RETEST_SECONDS = 120
RETRY_SECONDS = 10
SETTLED_SECONDS = 60


class DialBack(Schema):
    ports: Ports


class DialBackReport(Schema):
    seen_at: IPvAnyAddress
    open_ports: Ports


async def request_dial_back(daemon: Daemon, tester: str, ports: Sequence[int]) -> DialBackReport | None:
    """Ask a peer to dial us at these ports. Return its report, or None if it gives no sound one."""
    request = DialBack(ports=tuple(ports[:MAX_PORTS]))
    with suppress(DipacoError, TimeoutError), closing((await daemon.open(tester, PROTOCOL)).framed()) as stream:
        async with asyncio.timeout(CONNECT_SECONDS + HANDSHAKE_SECONDS + 1):
            await stream.send(request.encode())
            report = DialBackReport.parse(await stream.receive(_MAX_MESSAGE_BYTES))
        return report if set(report.open_ports) <= set(request.ports) else None
    return None


class DialBackServer:
    """Tests other nodes' ports when they ask, up to a rate limit."""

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
            await stream.send(DialBackReport.model_validate({"seen_at": ip, "open_ports": open_ports}).encode())
            await stream.wait_for_close()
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
    """Return whether this peer's key answers at the port. A router may forward it to another node of its network."""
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
    """Return the listener's TLS certificate, which names its key. Only the asker relies on it, so it isn't verified."""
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


@dataclass(frozen=True)
class DialVerdict:
    reachable: bool
    scope: Scope  # where the testers are
    found_at: str | None = None  # the address at which they reached us


def choose_testers(connections: Mapping[str, str]) -> tuple[Scope, list[str]]:
    """Choose the farthest peers, as our own network reaches us where no stranger does. IPv4 first: all have it."""
    distances = {peer: (scope_of(address), address.startswith("/ip4/")) for peer, address in connections.items()}
    farthest = max(distances.values(), default=(Scope.MACHINE, False))
    peers = [peer for peer, distance in distances.items() if distance == farthest and distance[0] > Scope.MACHINE]
    return farthest[0], random.sample(peers, min(len(peers), TESTERS))


def judge(
    reports: Sequence[DialBackReport], scope: Scope, own: Sequence[str], announced: Sequence[str]
) -> DialVerdict | None:
    """Return the majority's verdict, or None if nothing was learnt.

    A tie is a no: a relay serves a reachable node too.
    """
    found = [
        f"/ip{each.seen_at.version}/{each.seen_at}/tcp/{each.open_ports[0]}" for each in reports if each.open_ports
    ]
    failed = [str(each.seen_at) for each in reports if not each.open_ports]
    if announced:  # a tester that saw us come from elsewhere hasn't tried what the user announced
        failed = [ip for ip in failed if ip in map(host_of, announced)]
    if scope < max(map(scope_of, own), default=scope):  # nor has a tester on our own network tried our public address
        failed = []
    if len(found) > len(failed):
        return DialVerdict(True, scope, Counter(found).most_common(1)[0][0])
    return DialVerdict(False, scope) if failed else None


def for_the_swarm(verdict: DialVerdict, own: Sequence[str], others: Sequence[str]) -> DialVerdict:
    """Turn a yes from our own network into a no, once there may be strangers in the swarm."""
    hidden = verdict.scope < Scope.PUBLIC and Scope.PUBLIC not in map(scope_of, own)
    return DialVerdict(False, verdict.scope) if hidden and Scope.PUBLIC in map(scope_of, others) else verdict


def to_announce(verdict: DialVerdict, own: Sequence[str], so_far: list[str], listening: Listening) -> list[str]:
    """Return what the daemon should announce instead of its own guess. Empty leaves it to the daemon or the user.

    An unreachable node hides its outside address: others would first dial it in vain, which spoils hole punching.
    Behind a forwarded port it is the other way round, and the daemon doesn't know where testers found it.
    """
    inside = sorted(each for each in own if scope_of(each) < Scope.PUBLIC)
    if listening.announce_addresses:
        return []
    if not verdict.found_at:
        return [] if listening.upnp else inside  # the router may yet open a port, which only the daemon would know
    if verdict.scope < Scope.PUBLIC:
        return [] if so_far == inside else so_far
    return so_far if verdict.found_at in own else [verdict.found_at, *inside]


def explain(verdict: DialVerdict, listening: Listening) -> str:
    if not verdict.reachable:
        return f"Others can't dial this node, so it uses relays. That works; for faster transfers, {remedy(listening)}."
    who = "Anyone" if verdict.scope == Scope.PUBLIC else "Nodes on this network"
    return f"{who} can dial this node at {verdict.found_at}. It relays for those that can't be dialled."


def remedy(listening: Listening) -> str:
    ports = tcp_ports([*listening.announce_addresses, *listening.host_addresses])
    if ports and ports[0] and max(map(scope_of, listening.host_addresses)) > Scope.MACHINE:
        return f"open TCP port {ports[0]} to this machine in your router and firewall"
    return "start with --host-maddrs /ip4/0.0.0.0/tcp/PORT and open that port in your router and firewall"


class Reachability:
    """The present verdict on whether this node can be dialled, and when to test again."""

    def __init__(self, now: float = 0) -> None:
        self.verdict: DialVerdict | None = None
        self.asked = False
        self._own: set[str] = set()
        self._tested_at = 0.0
        self._unsure = False
        self._started_at = now
        self._has_served = False

    def due(self, now: float, scope: Scope, own: Sequence[str]) -> bool:
        """Return whether to test now.

        That comes sooner after doubt, if farther testers have come, or if this machine has moved.
        """
        if not self.asked:
            return True
        soon = self._unsure or not self.verdict or scope > self.verdict.scope or set(own) != self._own
        return now >= self._tested_at + (RETRY_SECONDS if soon else RETEST_SECONDS)

    def record(self, now: float, verdict: DialVerdict | None, own: Sequence[str]) -> None:
        """Record a test. A node that was reached, or has long served untested, must fail twice: others depend on it."""
        self.asked, self._tested_at, self._own = True, now, set(own)
        if verdict:
            old = self.verdict
            serving = old.reachable and verdict.scope <= old.scope if old else now > self._started_at + SETTLED_SECONDS
            self._has_served |= serving
            self._unsure = serving and not verdict.reachable and not self._unsure
            if not self._unsure:
                self.verdict = verdict

    def lapsed(self, now: float) -> bool:
        """Return whether to forget a no, when there is no tester. A node that served may be the only way in."""
        demoted = self._has_served and self.verdict is not None and not self.verdict.reachable
        return demoted and now > self._tested_at + RETEST_SECONDS
