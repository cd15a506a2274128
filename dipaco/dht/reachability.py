"""When to ask witnesses, whom to ask, and what their reports add up to. No sockets and no clock."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dipaco.dht.addresses import Scope, host_of, scope_of, tcp_ports
from dipaco.dht.daemon import Listening
from dipaco.dht.dialback import Report

WITNESSES = 3
RETEST_SECONDS = 120
RETRY_SECONDS = 10
SETTLED_SECONDS = 60


@dataclass(frozen=True)
class Verdict:
    reachable: bool
    scope: Scope  # where the witnesses stood
    found_at: str | None = None  # the address at which they reached us


def choose_witnesses(connections: Mapping[str, str]) -> tuple[Scope, list[str]]:
    """The farthest away: a housemate reaches us even where no stranger does. IPv4 first, which everyone has."""
    distances = {peer: (scope_of(address), address.startswith("/ip4/")) for peer, address in connections.items()}
    farthest = max(distances.values(), default=(Scope.MACHINE, False))
    peers = [peer for peer, distance in distances.items() if distance == farthest and distance[0] > Scope.MACHINE]
    return farthest[0], random.sample(peers, min(len(peers), WITNESSES))


def judge(reports: Sequence[Report], scope: Scope, own: Sequence[str], announced: Sequence[str]) -> Verdict | None:
    """The majority decides, and a tie is a no: a relay serves a reachable node too. None if nothing was learnt."""
    found = [
        f"/ip{each.seen_at.version}/{each.seen_at}/tcp/{each.open_ports[0]}" for each in reports if each.open_ports
    ]
    failed = [str(each.seen_at) for each in reports if not each.open_ports]
    if announced:  # a witness that saw us come from elsewhere hasn't tried what the user announced
        failed = [ip for ip in failed if ip in map(host_of, announced)]
    if scope < max(map(scope_of, own), default=scope):  # nor has a housemate tried our public address
        failed = []
    if len(found) > len(failed):
        return Verdict(True, scope, Counter(found).most_common(1)[0][0])
    return Verdict(False, scope) if failed else None


def for_the_swarm(verdict: Verdict, own: Sequence[str], others: Sequence[str]) -> Verdict:
    """That housemates reach us is not enough, once strangers may be in the swarm."""
    hidden = verdict.scope < Scope.PUBLIC and Scope.PUBLIC not in map(scope_of, own)
    return Verdict(False, verdict.scope) if hidden and Scope.PUBLIC in map(scope_of, others) else verdict


def to_announce(verdict: Verdict, own: Sequence[str], so_far: list[str], listening: Listening) -> list[str]:
    """What the daemon should tell other daemons in place of its own guess. Empty leaves it to the daemon or the user.

    An unreachable node hides its outside address: others would first dial it in vain, which spoils hole punching.
    Behind a forwarded port it is the other way round, and the daemon doesn't know where witnesses found it.
    """
    inside = sorted(each for each in own if scope_of(each) < Scope.PUBLIC)
    if listening.announce_addresses:
        return []
    if not verdict.found_at:
        return [] if listening.upnp else inside  # the router may yet open a port, which only the daemon would know
    if verdict.scope < Scope.PUBLIC:
        return [] if so_far == inside else so_far
    return so_far if verdict.found_at in own else [verdict.found_at, *inside]


def explain(verdict: Verdict, listening: Listening) -> str:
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
    def __init__(self, now: float = 0) -> None:
        self.verdict: Verdict | None = None
        self.asked = False
        self._own: set[str] = set()
        self._tested_at = 0.0
        self._unsure = False
        self._started_at = now
        self._has_served = False

    def due(self, now: float, scope: Scope, own: Sequence[str]) -> bool:
        """Sooner if the last test left doubt, if witnesses farther away have come, or if this machine has moved."""
        if not self.asked:
            return True
        soon = self._unsure or not self.verdict or scope > self.verdict.scope or set(own) != self._own
        return now >= self._tested_at + (RETRY_SECONDS if soon else RETEST_SECONDS)

    def record(self, now: float, verdict: Verdict | None, own: Sequence[str]) -> None:
        """A node that was reached, or has long served untested, must fail twice running: others depend on it."""
        self.asked, self._tested_at, self._own = True, now, set(own)
        if verdict:
            old = self.verdict
            serving = old.reachable and verdict.scope <= old.scope if old else now > self._started_at + SETTLED_SECONDS
            self._has_served |= serving
            self._unsure = serving and not verdict.reachable and not self._unsure
            if not self._unsure:
                self.verdict = verdict

    def lapsed(self, now: float) -> bool:
        """Ask when there is no witness. A node that served may be the only way in, and its last witness was wrong."""
        unseated = self._has_served and self.verdict is not None and not self.verdict.reachable
        return unseated and now > self._tested_at + RETEST_SECONDS
