"""Notices who comes and goes, looks for those who are missing, and checks our clock and our key against theirs."""

import asyncio
import logging
import math
from collections.abc import Callable, Coroutine, Iterable, Sequence
from itertools import chain
from statistics import median
from typing import Any

from dipaco.dht.addresses import Scope, by_peer, scope_of
from dipaco.peer.context import Host
from dipaco.peer.notices import Notices
from dipaco.peer.peer_table import PeerTable, lifetime_seconds
from dipaco.peer.rpc_client import clock_advice, clock_error, clock_tolerance, greet
from dipaco.run.errors import DipacoError
from dipaco.run.folder import RunFolder
from dipaco.run.heartbeat import Heartbeat
from dipaco.run.keys import short
from dipaco.run.signed import Signed
from dipaco.storage.state_dir import AddressBook

logger = logging.getLogger(__name__)
REDIAL_EVERY_BEATS = 5
CLOCK_EVERY_BEATS = 40
DIALS_AT_ONCE = 16
CLOCK_WITNESSES = 5


class WrongClock(DipacoError):
    """The node must stay out until its clock is right."""


class Company:
    def __init__(
        self,
        host: Host,
        folder: RunFolder,
        peer_table: PeerTable,
        notices: Notices,
        spawn: Callable[[Coroutine[Any, Any, None]], None],
        initial_peers: Sequence[str],
    ) -> None:
        self._host = host
        self._me = host.key.id
        self._run = folder.id
        self._config = folder.config
        self._peer_table = peer_table
        self._notices = notices
        self._spawn = spawn
        self._initial_peers = initial_peers
        self._book = AddressBook(folder.path)
        self._known: set[str] = set()
        self._beats = 0
        self._steady_clock = asyncio.get_running_loop().time
        self._clock_offset = self._highest_offset = self._offset()
        self._in_touch_at = host.clock()
        self._has_been_alone = False
        self._twin: Heartbeat | None = None

    async def enter(self) -> None:
        """The book takes a private address only once it may be dialled. Its public ones are still hearsay."""
        network, noted = self._host.network, chain.from_iterable(by_peer(self._book.addresses).values())
        network.trust([*self._initial_peers, *(each for each in noted if scope_of(each) < Scope.PUBLIC)])
        if not network.has_peers:
            await network.seek(self._remembered())

    def reachable(self) -> list[str]:
        """The addresses of nodes that anyone can dial, bootstrap nodes first."""
        live = self._peer_table.live
        peers = sorted((beat.role, peer) for peer, beat in live.items() if beat.reach == "direct" and peer != self._me)
        addresses = [each for _, peer in peers[:DIALS_AT_ONCE] for each in self._peer_table.addresses_of(peer)]
        return list(dict.fromkeys([*addresses, *self._remembered()]))

    def clock(self) -> float:
        """For whoever sets timers by it. A jump ahead and back between two beats would leave them in the future."""
        self._highest_offset = max(self._highest_offset, self._offset())
        return self._host.clock()

    async def mind_the_clock(self) -> None:
        """Before anything is published. A clock also seems to jump ahead when a laptop wakes."""
        offset = self._offset()
        jump, self._clock_offset = offset - self._clock_offset, offset
        set_back, self._highest_offset = self._highest_offset - offset, offset
        if set_back > clock_tolerance(self._config):
            raise WrongClock(f"This machine's clock was set back by {set_back:.0f} s, so the node starts afresh.")
        if jump > clock_tolerance(self._config):
            await self._compare_clocks(self._others())

    def mind_our_key(self, heartbeats: Iterable[Signed[Heartbeat]]) -> None:
        """A record of ours that we didn't write may be from before a crash. One that is renewed has a living writer."""
        started_ms = self._host.started_ms
        written_since_ms = started_ms + 1000 * (lifetime_seconds(self._config) + 2 * clock_tolerance(self._config))
        ours = (each.body for each in heartbeats if each.signer == self._me and each.body.stage != "gone")
        others = [beat for beat in ours if beat.started_ms != started_ms and beat.expires_ms > written_since_ms]
        if not others:
            return
        last, self._twin = self._twin, max(others, key=lambda beat: beat.expires_ms)
        if last and last.started_ms == self._twin.started_ms and last.expires_ms < self._twin.expires_ms:
            text = "Another dipaco-peer process is in this swarm with the same key"
            if self._twin.started_ms < started_ms:
                raise DipacoError(f"{text}. Each node needs its own: give another --identity-path.")
            self._notices.tell("key", f"{text}. It started later, so it should stop by itself.")

    def observe(self, crowded: bool, at_root: bool, banned: Sequence[str]) -> None:
        """After each lookup. In a crowded swarm, nodes pass in and out of sight all the time."""
        others = self._others()
        arrived, left = sorted(set(others) - self._known), sorted(self._known.difference(others, banned))
        self._mind_isolation(bool(others))
        self._known = set(others)
        for peers, verb in ((arrived, "Here now"), (left, "Gone")):
            if peers and not crowded:
                more = f" and {len(peers) - 8} more" if len(peers) > 8 else ""
                logger.info("%s: %s%s.", verb, ", ".join(map(short, peers[:8])), more)
        self._beats += 1
        routine = self._beats % CLOCK_EVERY_BEATS == 0
        if not crowded or (arrived and self._beats < CLOCK_EVERY_BEATS) or routine or self._beats == 1:
            self._book.remember(self._host.network.worth_remembering([*self._initial_peers, *self.reachable()]))
        if arrived and not crowded:
            self._spawn(self._dial([each for peer in arrived for each in self._peer_table.addresses_of(peer)]))
        if routine or (arrived and len(arrived) == len(others)):
            self._spawn(self._compare_clocks(others))
        if self._beats % REDIAL_EVERY_BEATS == 1 if at_root else routine:
            self._spawn(self._look_for_the_absent(DIALS_AT_ONCE if at_root else 1, crowded))

    def _mind_isolation(self, in_company: bool) -> None:
        now = self._host.clock()
        away = now - self._in_touch_at
        if in_company:
            if self._has_been_alone or (self._known and away > 2 * lifetime_seconds(self._config)):
                self._notices.tell(
                    "isolation",
                    f"This node was isolated for about {away:.0f} s, asleep or cut off, and is back in the swarm. "
                    "It catches up by itself.",
                )
            self._in_touch_at, self._has_been_alone = now, False
        elif self._known and self._known <= self._peer_table.departed().keys():
            logger.info("The last other node has said goodbye. We carry on.")
            self._in_touch_at = math.inf
        elif self._known or self._has_been_alone or (self._initial_peers and away > lifetime_seconds(self._config)):
            self._has_been_alone = True
            self._notices.tell(
                "isolation",
                "No other node is in sight. We carry on and keep looking for them. If they are still running, "
                "check this machine's connection: work done apart may be undone.",
            )

    async def _look_for_the_absent(self, most: int, crowded: bool) -> None:
        """A node that restarts alone forms a swarm of its own until someone from the old one pings it."""
        absent = [each for each in self._remembered() if each.rpartition("/")[2] not in self._peer_table.live]
        reached = await self._host.network.seek(self._host.random.sample(absent, min(len(absent), most)))
        if reached and not crowded:  # one that answers but has no heartbeat may disagree with us about the time
            await self._compare_clocks([*reached, *self._others()])
        for peer in reached:
            if any(each.endswith(peer) for each in self._initial_peers) and peer not in self._peer_table.live:
                await self._compare_runs(peer)

    async def _compare_runs(self, peer: str) -> None:
        try:
            theirs = await greet(self._host.network, peer)
        except DipacoError as error:
            return self._notices.tell("run", str(error))
        if theirs and theirs.id != self._run:
            text = f"Initial peer {short(peer)} now serves another run, {theirs.id[:12]}. We carry on with ours."
            self._notices.tell("run", f"{text} To join the new one, stop this node and start it again.")

    async def _dial(self, addresses: Sequence[str]) -> None:
        await self._host.network.seek(addresses[:DIALS_AT_ONCE])

    async def _compare_clocks(self, peers: Sequence[str]) -> None:
        host, tolerance = self._host, clock_tolerance(self._config)
        others = sorted(set(peers) - {self._me})
        asked = host.random.sample(others, min(len(others), CLOCK_WITNESSES))
        answers = await asyncio.gather(*(clock_error(host.network, host.clock, peer) for peer in asked))
        errors = {peer: error for peer, error in zip(asked, answers, strict=True) if error is not None}
        wrong = {peer: error for peer, error in errors.items() if abs(error) > tolerance}
        if not wrong:
            return
        usual = median(wrong.values())
        against_us = sum(abs(error - usual) <= tolerance for error in wrong.values())
        if against_us >= 2 and against_us > len(errors) / 2:
            raise WrongClock(clock_advice(usual, "the other nodes"))
        peer = min(wrong)
        text = f"The clocks of this machine and of peer {short(peer)} are {abs(wrong[peer]):.0f} s apart."
        self._notices.tell("clock", f"{text} The one that is wrong needs automatic time turned on.")

    def _others(self) -> list[str]:
        return [peer for peer in self._peer_table.live if peer != self._me]

    def _remembered(self) -> list[str]:
        return [
            each for each in dict.fromkeys([*self._initial_peers, *self._book.addresses]) if not each.endswith(self._me)
        ]

    def _offset(self) -> float:
        return self._host.clock() - self._steady_clock()
