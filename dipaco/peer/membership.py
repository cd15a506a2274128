"""Swarm membership: looks up other nodes' heartbeats, notices who comes and goes, and redials those who are missing.

In a swarm that outgrows one cell, a node sees the whole run only in a *survey*, which reads the root of every tree.
Each level of the tree of nodes has four times the nodes of the one above, and surveys a quarter as often.
"""

import asyncio
import logging
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain

from dipaco.averaging.reputation import Reputation
from dipaco.dht.addresses import Scope, by_peer, for_others, scope_of
from dipaco.peer.context import NodeContext
from dipaco.peer.peer_table import PeerTable, heartbeat_seconds, lifetime_seconds
from dipaco.peer.placement import Placement
from dipaco.peer.rpc_client import clock_tolerance, fetch_manifest
from dipaco.peer.tasks import Signal
from dipaco.run.cells import FAN_OUT, MAX_DEPTH, NODES, Cell
from dipaco.run.errors import DipacoError
from dipaco.run.events import Topic
from dipaco.run.heartbeat import MAX_ADDRESSES, Heartbeat
from dipaco.run.keys import short
from dipaco.run.signed import Signed
from dipaco.storage.state_dir import AddressBook

logger = logging.getLogger(__name__)
SURVEY_EVERY_BEATS = 3
REDIAL_EVERY_BEATS = 5
CLOCK_EVERY_BEATS = 40
DIALS_AT_ONCE = 16


class Membership:
    def __init__(self, context: NodeContext, reputation: Reputation, initial_peers: Sequence[str]) -> None:
        self.initial_peers = initial_peers
        self.peer_table = PeerTable(context.folder.phase, self._admits, context.id)
        self.placement = Placement(context.id, context.config, self.peer_table)
        self.addresses: tuple[str, ...] = ()  # ours, as others may dial them
        self.found = asyncio.Queue[Sequence[Signed[Heartbeat]]]()  # by each lookup, admitted or not; for `Gossip`
        self.keeps_surveying = False  # as often as it may
        self.reviewed = Signal()  # once a beat
        self._context = context
        self._network = context.host.network
        self._reputation = reputation
        self._interval, self._lifetime = heartbeat_seconds(context.config), lifetime_seconds(context.config)
        self._book = AddressBook(context.folder.path)
        self._surveyed_at = -math.inf
        self._survey_wanted = True
        self._known: set[str] = set()
        self._beats = 0
        self._in_touch_at = context.now()
        self._has_been_alone = False
        self._duplicate: Heartbeat | None = None

    async def enter(self) -> None:
        """Dial the initial peers and those remembered. The book has only such private addresses as may be dialled."""
        network, noted = self._network, chain.from_iterable(by_peer(self._book.addresses).values())
        network.addresses_of = self.peer_table.addresses_of
        if not self._context.folder.policy.is_open:
            network.certificate, network.admits = self._context.certificate, self._may_store
        network.trust([*self.initial_peers, *(each for each in noted if scope_of(each) < Scope.PUBLIC)])
        if not network.has_peers:
            await network.seek(self._remembered())
        await self.keep_up_network()

    async def keep_up_network(self) -> None:
        await self._network.upkeep(self.reachable())
        self.addresses = tuple(for_others(await self._network.addresses())[:MAX_ADDRESSES])

    def others(self) -> list[str]:
        return [peer for peer in self.peer_table.live if peer != self._context.id]

    def reachable(self) -> list[str]:
        """Return the addresses of nodes that anyone can dial, bootstrap nodes first."""
        live = self.peer_table.live
        peers = sorted((live[peer].role, peer) for peer in self.others() if live[peer].reach == "direct")
        addresses = [each for _, peer in peers[:DIALS_AT_ONCE] for each in self.peer_table.addresses_of(peer)]
        return list(dict.fromkeys([*addresses, *self._remembered()]))

    @property
    def sees_the_run(self) -> bool:
        """Whether the peer table shows the best head of every module that has a holder."""
        fresh_until = self._surveyed_at + self._lifetime - 2 * self._interval
        return not self.placement.crowded or self._context.now() < fresh_until

    def request_survey(self) -> None:
        self._survey_wanted = True

    async def look_up(self, cells: Sequence[Cell]) -> bool:
        """Read these cells into the peer table. Return whether anybody was found; a lookup that fails finds nobody."""
        heartbeats = await self._network.directory.heartbeats(self._context.folder.id, cells)
        self._check_for_duplicate_key(heartbeats)
        others = [each for each in heartbeats if each.signer != self._context.id]
        self.found.put_nowait(others)
        self.peer_table.update(self._context.now(), others)
        return bool(others)

    async def update_placement(self, priorities: Mapping[str, int], sought: Collection[str]) -> bool:
        """Read the cells around ours in each of these trees, and move to where we belong. Return whether we moved.

        `sought` names modules that the node would hold once it finds a holder.
        """
        placement, moved = self.placement, False
        for _ in range(MAX_DEPTH + 1):
            crowded = placement.crowded
            surveying = crowded and self._survey_is_due()
            cells = placement.cells_to_read(topic for topic in priorities if topic != NODES)
            roots = (NODES, *self._context.folder.modules) if surveying else sorted(sought) if crowded else ()
            found = await self.look_up(list(dict.fromkeys([*cells, *map(Cell, roots)])))
            if surveying and found:
                self._surveyed_at, self._survey_wanted = self._context.now(), False
            stepped = placement.move(priorities)
            moved |= stepped
            if not stepped and crowded == placement.crowded:
                break
        return moved

    def review(self) -> None:
        """Once a beat: report arrivals and departures, dial newcomers, and now and then look for the absent."""
        others, tasks = self.others(), self._context.tasks
        crowded, at_root = self.placement.crowded, not self.placement.depth(NODES)
        arrived = sorted(set(others) - self._known)
        left = sorted(self._known.difference(others, self._reputation.banned()))
        self._report_isolation(bool(others))
        self._known = set(others)
        for peers, verb in ((arrived, "Here now"), (left, "Gone")):
            if peers and not crowded:  # in a crowded swarm, nodes pass in and out of sight all the time
                more = f" and {len(peers) - 8} more" if len(peers) > 8 else ""
                logger.info("%s: %s%s.", verb, ", ".join(map(short, peers[:8])), more)
        self._beats += 1
        routine = self._beats % CLOCK_EVERY_BEATS == 0
        if not crowded or (arrived and self._beats < CLOCK_EVERY_BEATS) or routine or self._beats == 1:
            self._book.remember(self._network.worth_remembering([*self.initial_peers, *self.reachable()]))
        if arrived and not crowded:
            tasks.spawn(self._dial([each for peer in arrived for each in self.peer_table.addresses_of(peer)]))
        if routine or (arrived and len(arrived) == len(others)):
            tasks.spawn(self._context.clock.compare_with(others))
        if self._beats % REDIAL_EVERY_BEATS == 1 if at_root else routine:
            tasks.spawn(self._redial_the_absent(DIALS_AT_ONCE if at_root else 1, crowded))
        self.reviewed.notify()

    def _admits(self, heartbeat: Signed[Heartbeat]) -> bool:
        """Return whether this heartbeat's signer may enter the peer table."""
        signer = heartbeat.signer
        return signer == self._context.id or not self._reputation.refusal(signer, heartbeat.body.certificate)

    def _may_store(self, heartbeat: Signed[Heartbeat]) -> bool:
        """Return whether our DHT node stores this record. Others read it too, so our own bans don't count."""
        return not self._reputation.admission_refusal(heartbeat.signer, heartbeat.body.certificate)

    def _survey_is_due(self) -> bool:
        if self._context.now() < self._surveyed_at + SURVEY_EVERY_BEATS * self._interval:
            return False
        one_in = SURVEY_EVERY_BEATS * FAN_OUT ** self.placement.depth(NODES)
        return self._survey_wanted or self.keeps_surveying or self._context.host.random.randrange(one_in) == 0

    def _check_for_duplicate_key(self, heartbeats: Iterable[Signed[Heartbeat]]) -> None:
        """Stop, or warn, if another process runs under our key.

        A record of ours that we didn't write may be from before a crash. One that is renewed has a living writer.
        """
        context, started_ms = self._context, self._context.host.started_ms
        written_since_ms = started_ms + 1000 * (self._lifetime + 2 * clock_tolerance(context.config))
        ours = (each.body for each in heartbeats if each.signer == context.id and each.body.stage != "gone")
        others = [beat for beat in ours if beat.started_ms != started_ms and beat.expires_ms > written_since_ms]
        if not others:
            return
        last, self._duplicate = self._duplicate, max(others, key=lambda beat: beat.expires_ms)
        if last and last.started_ms == self._duplicate.started_ms and last.expires_ms < self._duplicate.expires_ms:
            text = "Another dipaco-peer process is in this swarm with the same key"
            if self._duplicate.started_ms < started_ms:
                raise DipacoError(f"{text}. Each node needs its own: give another --identity-path.")
            context.notices.warn(Topic.DUPLICATE_KEY, f"{text}. It started later, so it should stop by itself.")

    def _report_isolation(self, sees_others: bool) -> None:
        now, notices = self._context.now(), self._context.notices
        away = now - self._in_touch_at
        if sees_others:
            if self._has_been_alone or (self._known and away > 2 * self._lifetime):
                notices.warn(
                    Topic.ISOLATED,
                    f"This node was isolated for about {away:.0f} s, asleep or cut off, and is back in the swarm. "
                    "It catches up by itself.",
                )
            self._in_touch_at, self._has_been_alone = now, False
        elif self._known and self._known <= self.peer_table.departed().keys():
            logger.info("The last other node has said goodbye. We carry on.")
            self._in_touch_at = math.inf
        elif self._known or self._has_been_alone or (self.initial_peers and away > self._lifetime):
            self._has_been_alone = True
            notices.warn(
                Topic.ISOLATED,
                "No other node is in sight. We carry on and keep looking for them. If they are still running, "
                "check this machine's connection: work done apart may be undone.",
            )

    async def _redial_the_absent(self, most: int, crowded: bool) -> None:
        """Dial remembered nodes that are out of sight. One that restarted alone is apart until somebody pings it."""
        absent = [each for each in self._remembered() if each.rpartition("/")[2] not in self.peer_table.live]
        reached = await self._network.seek(self._context.host.random.sample(absent, min(len(absent), most)))
        if reached and not crowded:  # one that answers but has no heartbeat may disagree with us about the time
            await self._context.clock.compare_with([*reached, *self.others()])
        for peer in reached:
            if any(each.endswith(peer) for each in self.initial_peers) and peer not in self.peer_table.live:
                await self._compare_runs(peer)

    async def _compare_runs(self, peer: str) -> None:
        notices = self._context.notices
        try:
            theirs = await fetch_manifest(self._network, peer)
        except DipacoError as error:
            return notices.warn(Topic.OTHER_RUN, str(error))
        if theirs and theirs.id != self._context.folder.id:
            text = f"Initial peer {short(peer)} now serves another run, {theirs.id[:12]}. We carry on with ours."
            notices.warn(Topic.OTHER_RUN, f"{text} To join the new one, stop this node and start it again.")

    async def _dial(self, addresses: Sequence[str]) -> None:
        await self._network.seek(addresses[:DIALS_AT_ONCE])

    def _remembered(self) -> list[str]:
        known = dict.fromkeys([*self.initial_peers, *self._book.addresses])
        return [each for each in known if not each.endswith(self._context.id)]
