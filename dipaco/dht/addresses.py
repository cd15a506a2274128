"""Checks the addresses that people type and that peers send, and tells how far away each can be dialled from."""

import ipaddress
import re
import socket
from collections.abc import Iterable, Sequence
from contextlib import suppress
from enum import IntEnum
from functools import lru_cache

from dipaco.dht.imports import Multiaddr
from dipaco.run.errors import DipacoError
from dipaco.run.heartbeat import MAX_ADDRESSES
from dipaco.run.hosts import looks_public
from dipaco.run.tickets import without_ticket

_HOSTS = {"ip4", "ip6", "dns", "dns4", "dns6"}
MAX_ADDRESS_CHARACTERS = 400
CIRCUIT = "/p2p-circuit"
_PLACE = r"/\w+/[\w.:-]+/tcp/\d+(/wss?)?"
# One address that the daemon can't parse would fail a dial to all of that peer's, and one of QUIC might win the race.
_DIALLABLE = re.compile(rf"{_PLACE}/p2p/\w+(/p2p-circuit/p2p/\w+)?/?", re.ASCII)
_ONLY_TCP = "Nodes talk over TCP only, as hivemind's daemon cuts replies short over QUIC."
# libp2p counts these as public, and `scope_of` must agree with its daemon. Mirrors may not be there.
_UNASSIGNED = ipaddress.ip_network("192.0.0.128/27")


class Scope(IntEnum):
    MACHINE = 0
    PRIVATE = 1
    PUBLIC = 2


def peer_of(address: str) -> str:
    """Return the id at the end of a peer's address."""
    address = without_ticket(address)
    names = _protocols(address)
    if len(names) < 3 or names[-1] != "p2p":
        raise DipacoError(
            f"{address!r} is not a peer's address. One looks like /ip4/203.0.113.5/tcp/41337/p2p/12D3KooW...; "
            "copy the whole line that `dipaco-peer bootstrap` printed."
        )
    return address.rstrip("/").rpartition("/")[2]


def check_peers(addresses: Sequence[str]) -> None:
    """Check the user's initial peers. A QUIC address beside others is let pass: an older `bootstrap` printed those."""
    for address in addresses:
        peer_of(address)
    if addresses and all(_protocols(without_ticket(address))[1] == "udp" for address in addresses):
        raise DipacoError(f"{without_ticket(addresses[0])!r} can't be dialled. {_ONLY_TCP} Give its TCP address.")


def check_own_address(flag: str, address: str, needs_port: bool) -> None:
    if address.split("/")[3:4] == ["udp"]:
        raise DipacoError(f"{flag} can't be {address!r}. {_ONLY_TCP} Leave it out, or give a TCP address.")
    is_place = _protocols(address) and re.fullmatch(f"{_PLACE}/?", address, re.ASCII)
    if not is_place or (needs_port and address.split("/")[4] == "0"):
        port = "a port other than 0" if needs_port else "a port"
        raise DipacoError(f"{flag} can't be {address!r}. Give a host and {port}, as in /ip4/192.0.2.7/tcp/41337.")


def with_free_port(address: str, last_time: str | None = None) -> str:
    """Return the address to listen on. Port 0 becomes a real one, if possible the same as last time.

    The daemon would share a port with another daemon without a word, and get half of its connections.
    """
    _, kind, host, transport, port, *rest = address.split("/")
    if last_time:
        with suppress(DipacoError):
            return with_free_port(last_time)
    try:
        with socket.socket(socket.AF_INET6 if kind.endswith("6") else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, int(port)))
            return "/".join(["", kind, host, transport, str(probe.getsockname()[1]), *rest])
    except OSError as error:
        raise DipacoError(f"Can't listen on {address}: {error.strerror}. Give other --host-maddrs.") from None


def for_others(addresses: Sequence[str]) -> list[str]:
    """Leave out loopback addresses, unless there are no others."""
    return [address for address in addresses if scope_of(address) > Scope.MACHINE] or list(addresses)


def host_of(address: str) -> str:
    return address.split("/")[2]


def tcp_ports(addresses: Iterable[str]) -> list[int]:
    parts = [address.split("/") for address in addresses]
    return list(dict.fromkeys(int(each[4]) for each in parts if each[3] == "tcp"))


def ip_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Parse a host as an IP address, unwrapping an IPv4-mapped one. Return None for a name."""
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return None
    return (ip.ipv4_mapped or ip) if isinstance(ip, ipaddress.IPv6Address) else ip


@lru_cache(maxsize=4096)
def scope_of(address: str) -> Scope:
    """Return from how far away an address can be dialled. A relayed address has its relay's scope."""
    host = host_of(address)
    ip = ip_of(host)
    if host == "localhost" or (ip and ip.is_loopback):
        return Scope.MACHINE
    return Scope.PUBLIC if looks_public(host) or (ip and ip in _UNASSIGNED) else Scope.PRIVATE


def by_peer(addresses: Iterable[str]) -> dict[str, list[str]]:
    """Group addresses from an untrusted source by peer, in their order, and drop the malformed."""
    grouped: dict[str, list[str]] = {}
    for address in dict.fromkeys(map(without_ticket, addresses)):
        if len(address) <= MAX_ADDRESS_CHARACTERS and _DIALLABLE.fullmatch(address) and _protocols(address):
            grouped.setdefault(peer_of(address), []).append(address.rstrip("/"))
    return {peer: known[:MAX_ADDRESSES] for peer, known in grouped.items()}


def first_hop(address: str) -> str:
    """Return the relay's own address if this one leads through a relay, and otherwise the address itself."""
    return address.partition(CIRCUIT)[0]


def advice_for_private(addresses: Sequence[str]) -> str | None:
    """Return what to tell someone who hands out these addresses, if no stranger can dial any."""
    scope = max(map(scope_of, addresses), default=Scope.PRIVATE)
    if scope == Scope.PUBLIC:
        return None
    port = next(iter(tcp_ports(each for each in addresses if CIRCUIT not in each)), "PORT")
    where = "network" if scope == Scope.PRIVATE else "machine"
    listen = "" if scope == Scope.PRIVATE else f"--host-maddrs /ip4/0.0.0.0/tcp/{port} "
    return (
        f"This node has only private addresses, so strangers can't use its join line: it works only on this {where}. "
        f"To let them in, open TCP port {port} in your router and firewall, and start again with "
        f"{listen}--announce-maddrs /ip4/YOUR_PUBLIC_IP/tcp/{port}"
    )


@lru_cache(maxsize=4096)  # the same addresses come with every heartbeat
def _protocols(address: str) -> tuple[str, ...]:
    """Return the protocols of an address that starts with a host and a port; none for any other text."""
    try:
        names = tuple(protocol.name for protocol in Multiaddr(address).protocols())
    except (ValueError, LookupError, TypeError):
        return ()
    return names if len(names) >= 2 and names[0] in _HOSTS and names[1] in ("tcp", "udp") else ()
