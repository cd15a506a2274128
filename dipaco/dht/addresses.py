"""Checks the addresses that people type."""

import ipaddress
import socket
from collections.abc import Sequence

from dipaco.dht.imports import Multiaddr
from dipaco.run.errors import DipacoError

_HOSTS = {"ip4", "ip6", "dns", "dns4", "dns6"}


def peer_of(address: str) -> str:
    """The id at the end of a peer's address."""
    names = _protocols(address)
    if len(names) < 3 or names[-1] != "p2p":
        raise DipacoError(
            f"{address!r} is not a peer's address. One looks like /ip4/203.0.113.5/tcp/41337/p2p/12D3KooW...; "
            "copy the whole line that `dipaco-peer bootstrap` printed."
        )
    return address.rstrip("/").rpartition("/")[2]


def check_own_address(flag: str, address: str, needs_port: bool) -> None:
    names = _protocols(address)
    if not names or "p2p" in names or (needs_port and address.split("/")[4] == "0"):
        port = "a port other than 0" if needs_port else "a port"
        raise DipacoError(f"{flag} can't be {address!r}. Give a host and {port}, as in /ip4/192.0.2.7/tcp/41337.")


def require_free_port(address: str) -> None:
    """The daemon would share a port with another daemon without a word, and get half of its connections."""
    _, kind, host, transport, port, *_ = address.split("/")
    if transport == "tcp":
        try:
            family = socket.AF_INET6 if kind.endswith("6") else socket.AF_INET
            with socket.socket(family) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind((host, int(port)))
        except OSError as error:
            raise DipacoError(f"Can't listen on {address}: {error.strerror}. Give other --host-maddrs.") from None


def for_others(addresses: Sequence[str]) -> list[str]:
    """Leave out loopback addresses, unless there are no others."""
    return [address for address in addresses if not _is_loopback(address)] or list(addresses)


def _is_loopback(address: str) -> bool:
    _, kind, host, *_ = address.split("/")
    return kind in ("ip4", "ip6") and ipaddress.ip_address(host).is_loopback


def _protocols(address: str) -> list[str]:
    """The protocols of an address that starts with a host and a port; none for any other text."""
    try:
        names = [protocol.name for protocol in Multiaddr(address).protocols()]
    except (ValueError, LookupError, TypeError):
        return []
    return names if len(names) >= 2 and names[0] in _HOSTS and names[1] in ("tcp", "udp") else []
