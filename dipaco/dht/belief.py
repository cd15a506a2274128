"""Which addresses a node may dial: public ones on anyone's word, and others only on the word of someone as near.

How near a peer is shows in the address that its connection comes from, which it can't choose.
"""

import asyncio
import ipaddress
import socket
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from contextlib import suppress

from dipaco.dht.addresses import CIRCUIT, Scope, by_peer, first_hop, host_of, ip_of, scope_of
from dipaco.run.heartbeat import MAX_ADDRESSES

MAX_PEERS = 4096
LOOKUP_SECONDS = 3
_FAMILIES = {"dns4": socket.AF_INET, "dns6": socket.AF_INET6}


class KnownAddresses:
    """Those that the user gave, and the private ones that a peer as near has confirmed."""

    def __init__(self) -> None:
        self._given: dict[str, list[str]] = {}
        self._confirmed: OrderedDict[str, list[str]] = OrderedDict()

    def of(self, peer: str) -> list[str]:
        return list(dict.fromkeys([*self._confirmed.get(peer, ()), *self._given.get(peer, ())]))

    def give(self, addresses: Iterable[str]) -> None:
        given = [address for each in by_peer(addresses).values() for address in each]
        for peer, news in by_peer([*given, *map(first_hop, given)]).items():
            self._given[peer] = list(dict.fromkeys([*news, *self._given.get(peer, ())]))[: 2 * MAX_ADDRESSES]

    def confirm(self, peer: str, addresses: Sequence[str]) -> None:
        if private := [each for each in addresses if scope_of(each) < Scope.PUBLIC]:
            self._confirmed.pop(peer, None)
            self._confirmed[peer] = private
            if len(self._confirmed) > MAX_PEERS:
                self._confirmed.popitem(last=False)

    def among(self, heard: Iterable[str]) -> list[str]:
        """With the public ones. A name among those is judged again when it is dialled."""
        return [
            address
            for peer, addresses in by_peer(heard).items()
            for address in addresses
            if scope_of(address) == Scope.PUBLIC or address in self.of(peer)
        ]


async def believed(addresses: Iterable[str], speaker: Scope) -> list[str]:
    """What may be dialled on the word of a peer that far away.

    Names become IPs here. The daemon would look them up again, and might get another answer.
    """
    plausible = (each for each in addresses if CIRCUIT not in each and scope_of(each) >= speaker)
    found = [address for each in await asyncio.gather(*map(_resolved, plausible)) for address in each]
    return [each for each in dict.fromkeys(found) if _nearness(each) >= speaker][:MAX_ADDRESSES]


def _nearness(address: str) -> Scope:
    """0.0.0.0 leads to this machine, and a link-local address to what serves it alone, such as a cloud's metadata."""
    ip = ip_of(host_of(address))
    return Scope.MACHINE if not ip or ip.is_unspecified or ip.is_link_local or ip.is_multicast else scope_of(address)


async def _resolved(address: str) -> list[str]:
    _, kind, host, rest = address.split("/", 3)
    if not kind.startswith("dns"):
        return [address]
    with suppress(OSError, ValueError):
        async with asyncio.timeout(LOOKUP_SECONDS):
            family = _FAMILIES.get(kind, socket.AF_UNSPEC)
            found = await asyncio.get_running_loop().getaddrinfo(host, None, family=family, type=socket.SOCK_STREAM)
        ips = (ipaddress.ip_address(place[0]) for *_, place in found)
        return [f"/ip{ip.version}/{ip}/{rest}" for ip in ips]
    return []
