"""Tells hosts on the open internet from private ones, for both mirrors and peers."""

import socket
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

_GLOBAL_UNICAST, _NAT64 = ip_network("2000::/3"), ip_network("64:ff9b::/96")
# Some Pythons call the first of these global. The second is Azure's service for its own machines.
_NOT_PUBLIC = (ip_network("192.0.0.0/24"), ip_network("168.63.129.16/32"))
_LOCAL_NAMES = (".local", ".lan", ".internal", ".home.arpa")


def is_public(address: str) -> bool:
    """Return whether this is an IP address on the open internet. In doubt it isn't, as this guards mirror downloads.

    An IPv6 address that stands for an IPv4 one is judged as that.
    """
    try:
        ip = ip_address(address)
    except ValueError:
        return False
    if isinstance(ip, IPv6Address):
        inner = IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour
        return is_public(str(inner)) if inner else ip in _GLOBAL_UNICAST and ip.is_global
    return ip.is_global and not ip.is_multicast and not any(ip in each for each in _NOT_PUBLIC)


def looks_public(host: str) -> bool:
    """Judge an IP address, or a name by its spelling alone. A name that passes may still lead to a private address."""
    with suppress(ValueError):
        return is_public(str(ip_address(host)))
    return "." in host and not host.endswith(_LOCAL_NAMES)


def is_on_our_network(address: str) -> bool:
    """Return whether an IPv6 address is in our /64. The machines of one home have such public addresses."""
    with suppress(OSError, ValueError), socket.socket(socket.AF_INET6, socket.SOCK_DGRAM) as probe:
        theirs = IPv6Address(address)
        probe.connect((address, 1))  # sends nothing, and picks the address that we would come from
        return not theirs.ipv4_mapped and IPv6Address(probe.getsockname()[0]).packed[:8] == theirs.packed[:8]
    return False
