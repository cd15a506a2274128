"""Which modules and files a node keeps for others, and which it may let go of: pure functions of who is in sight."""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Protocol

from dipaco.averaging.log import Log, outranks
from dipaco.averaging.rules import Rules
from dipaco.dht.wire import PeerFailed
from dipaco.peer.context import NodeContext, Presence
from dipaco.peer.fetcher import BlobFetcher
from dipaco.peer.gossip import Gossip
from dipaco.peer.membership import Membership
from dipaco.peer.outdated import LOOK_SECONDS, OutdatedBlobs
from dipaco.peer.peer_table import heartbeat_seconds, lifetime_seconds
from dipaco.peer.placement import capacity_of
from dipaco.peer.progress import HealthMonitor
from dipaco.peer.replicas import Replicas
from dipaco.peer.resources import room_for
from dipaco.run.cells import NODES, Cell, cell_on_route
from dipaco.run.errors import Missing
from dipaco.run.events import Topic
from dipaco.run.files import UNFINISHED
from dipaco.run.folder import RunFolder
from dipaco.run.schema import hash_of
from dipaco.run.store import Blob

COPIES = 3
logger = logging.getLogger(__name__)
LEAST_SWEEP_SECONDS = 10
REVIEW_EVERY_BEATS = 2
MILESTONE_TRIES = 3  # for a blob that was missed; trainers drop theirs within sixteen commits


def items_of(cell: Cell, sizes: Mapping[str, int], able_children: Collection[Cell]) -> dict[str, int]:
    """Return the items that a cell keeps. An item belongs to the deepest cell on its route that has enough room."""
    if not cell.depth and not able_children:
        return dict(sizes)
    return {
        item: size
        for item, size in sizes.items()
        if cell_on_route(NODES, item, cell.depth) == cell
        and cell_on_route(NODES, item, cell.depth + 1) not in able_children
    }


def has_room(sizes: Collection[int], budgets: Collection[int]) -> bool:
    """Return whether keepers with these budgets can surely give each item all its copies."""
    total, largest = sum(sizes), max(sizes, default=0)
    return sum(total if budget >= total else max(0, budget - largest) for budget in budgets) >= COPIES * total


def duties_of(me: str, sizes: Mapping[str, int], budgets: Mapping[str, int], covered: Collection[str]) -> set[str]:
    """Return our share, when a cell's volunteers divide its items by rendezvous hash, each within its budget.

    Every item gets a copy before any gets another. Those that bootstrap nodes have `covered` need one less, however
    many those nodes are, since one person may run them all.
    """
    room, ours = dict(budgets), set()
    rankings = {item: sorted(budgets, key=lambda peer: hash_of(item, peer)) for item in sizes}
    for copy in range(COPIES):
        for item, ranking in rankings.items():
            if copy or item not in covered:
                keeper = next((peer for peer in ranking if room[peer] >= sizes[item]), None)
                if keeper:
                    ranking.remove(keeper)
                    room[keeper] -= sizes[item]
                if keeper == me:
                    ours.add(item)
    return ours


def within_budget(sizes: Mapping[str, int], budget: int) -> list[str]:
    """Return as many items as fit, in the order given. A bootstrap node keeps these."""
    chosen = []
    for item, size in sizes.items():
        if size <= budget:
            chosen.append(item)
            budget -= size
    return chosen


@dataclass(frozen=True)
class Spare:
    """An item that we may be able to drop: a mirror has it, or our heartbeats have long since stopped promising it."""

    name: str
    size: int
    bound_copies: int  # at least as good as ours
    costs_traffic: bool
    mirrored: bool = False


def to_release(spares: Collection[Spare], excess_bytes: int) -> list[str]:
    """Return the spares to drop. The last copy never goes: those we rely on are bound, so they don't rely on us."""
    released = []
    for spare in sorted(spares, key=lambda spare: (not spare.mirrored, -spare.bound_copies, spare.name)):
        elsewhere = spare.mirrored or spare.bound_copies
        if (spare.costs_traffic and spare.bound_copies >= COPIES) or (excess_bytes > 0 and elsewhere):
            released.append(spare.name)
            excess_bytes -= spare.size
    return released


class UsesItems(Protocol):
    def in_use(self) -> Collection[str]:
        """Return the modules and files that training needs, or DIR brought. No budget counts them."""


def sizes_of(folder: RunFolder) -> dict[str, int]:
    """Return all that there is to keep, in the order in which a bootstrap node spends its budget."""
    modules = {module: room_for(Rules.of(folder.phase, module)) for module in folder.modules}
    return modules | {blob.id: blob.size for blob in folder.files}


class Keeper:
    """Keeps this node's share of the run's *items*, its modules and files.

    Its heartbeat says that it is *bound* to them.
    """

    def __init__(
        self,
        context: NodeContext,
        presence: Presence,
        membership: Membership,
        fetcher: BlobFetcher,
        replicas: Replicas,
        gossip: Gossip,
        health: HealthMonitor,
    ) -> None:
        self.bound: set[str] = set()  # the modules and files that the node must not let go of
        self.sought: set[str] = set()  # of those modules, the ones that it has found no holder of
        self._context, self._folder = context, context.folder
        self._budget_bytes = presence.keep_bytes
        self._is_volunteer = presence.role == "volunteer"  # a bootstrap node is there for when mirrors fail
        self._peer_table, self._placement = membership.peer_table, membership.placement
        self._fetcher, self._mirrors = fetcher, fetcher.mirrors
        self._replicas = replicas
        self._gossip = gossip
        self._health = health
        self._members: object = None
        self._duties: set[str] = set()
        self._spare_since: dict[str, float] = {}
        self._copying = False

    @cached_property
    def _files(self) -> dict[str, Blob]:
        return {blob.id: blob for blob in self._folder.files}

    @cached_property
    def _token_files(self) -> set[str]:
        return self._files.keys() - {blob.id for blob in self._folder.manifest.common_files()}

    @cached_property
    def _sizes(self) -> dict[str, int]:
        return sizes_of(self._folder)

    def start(self, user: UsesItems, spare_bytes: float = math.inf) -> None:
        """`spare_bytes` is the disk that the user allows beyond the run's needs and the budget."""
        tasks = self._context.tasks
        if not self._is_volunteer:
            tasks.spawn(self._fetch_milestones_forever())
        tasks.spawn(self._review_forever(user))
        tasks.spawn(self._sweep_forever(user))
        if spare_bytes < math.inf:
            tasks.spawn(self._trim_forever(OutdatedBlobs(self._folder.store, spare_bytes)))

    async def _review_forever(self, user: UsesItems) -> None:
        context, store = self._context, self._folder.store
        while True:
            await self._find_duties()
            for replica in self._replicas.values():
                replica.check_disk()
            while store.discarded:
                text = (
                    f"File {store.discarded.popleft()[:12]} was damaged on disk, and is fetched again if it is needed."
                )
                context.notices.warn(Topic.DAMAGE, f"{text} If this keeps happening, check the disk.")
            self._take_on(user.in_use())
            await self._let_go(user.in_use())
            await asyncio.sleep(REVIEW_EVERY_BEATS * heartbeat_seconds(context.config))
            # Only now, so that training's first files have the link to themselves, and often make a check needless.
            for check in self._mirrors.checks(self._any_token_file, for_proof=self._is_volunteer):
                context.tasks.spawn(check)

    def _any_token_file(self) -> Blob:
        return self._context.host.random.choice(self._folder.index.files())

    async def _find_duties(self) -> None:
        """Work out our share again, if the nodes around us or their budgets have changed."""
        cell = self._placement.cell(NODES)
        below = {child: self._budgets_in(child, "volunteer") for child in cell.children}
        budgets = self._budgets_in(cell, "volunteer")
        lasting = max(self._budgets_in(cell, "bootstrap").values(), default=0)
        # Volunteers leave a token file to a mirror and a bootstrap node together, never to a mirror alone.
        relieved = self._is_volunteer and self._mirrors.serve_everyone
        mirrored = self._peer_table.files_kept_by(self._budgets_in(cell, "bootstrap")) if relieved else 0

        def is_able(child: Cell, sizes: dict[str, int]) -> bool:
            """Return whether a child cell can keep its items. A full one may have more below it, which we can't see."""
            full = len(below[child]) >= capacity_of(NODES, self._folder.config)
            return full or (bool(below[child]) and has_room(items_of(child, sizes, ()).values(), below[child].values()))

        def duties() -> set[str]:
            if not self._is_volunteer:
                return set(within_budget(self._sizes, self._budget_bytes))
            covered = set(within_budget(self._sizes, lasting))
            safe = self._token_files.intersection(compress(self._files, map(int, reversed(f"{mirrored:b}"))))
            sizes = {name: size for name, size in self._sizes.items() if name not in safe}
            able = {child for child in below if is_able(child, sizes)}
            return duties_of(self._context.id, items_of(cell, sizes, able), budgets, covered)

        if (members := (cell, below, budgets, lasting, mirrored)) != self._members:
            self._members, self._duties = members, await asyncio.to_thread(duties)

    def _budgets_in(self, cell: Cell, role: str) -> dict[str, int]:
        members = ((peer, self._peer_table.live[peer]) for peer in self._peer_table.members(cell))
        return {peer: beat.keep_bytes for peer, beat in members if beat.role == role and beat.keep_bytes}

    def _take_on(self, in_use: Collection[str]) -> None:
        """Hold the modules that we are bound to, and start to fetch the files that we lack."""
        self.bound = self._duties | set(in_use)
        for module in self._folder.modules:
            if module in self.bound and self._peer_table.holdings(module):
                self._replicas.hold(module)
        self.sought = self.bound.intersection(self._folder.modules).difference(self._replicas)
        if not self._copying and (lacking := self._duties & self._files.keys() - self._folder.store.names()):
            self._copying = True
            self._context.tasks.spawn(self._copy(sorted(lacking)))

    async def _copy(self, names: list[str]) -> None:
        self._context.host.random.shuffle(names)  # so that keepers soon have something to give each other
        for name in names:
            if name in self._duties:
                try:
                    await self._fetcher.fetch(self._files[name])
                except PeerFailed as error:
                    logger.debug("Couldn't copy a file to keep: %s", error)
        self._copying = False

    async def _let_go(self, in_use: Collection[str]) -> None:
        """Drop the items that we aren't bound to and that are safe elsewhere."""
        context, replicas, now = self._context, self._replicas, self._context.now()
        needed = {self._folder.manifest.index.id, *in_use}
        needed.update(log.rules.seed.id for log in replicas.logs if not log.older_snapshot_round)
        extra = {*replicas, *self._files.keys() & self._folder.store.names()} - needed
        self._spare_since = {name: self._spare_since.get(name, now) for name in extra - self.bound}
        # By then no heartbeat that calls us bound to it is still believed, even on a slow clock.
        unbound_by = now - 2 * lifetime_seconds(context.config)
        names = sorted(name for name, since in self._spare_since.items() if since < unbound_by)
        excess = sum(self._sizes[name] for name in extra) - self._budget_bytes
        excess += sum(kept.size for kept in replicas.logs.replaced.kept)
        mirrored = self._on_a_mirror(self._spare_since)  # nobody needs us for these, so they go without the wait
        files = [name for name in sorted({*names, *mirrored}) if name in self._files and excess > 0]
        modules = [name for name in names if name in replicas and replicas[name].idle]
        released = to_release([self._spare(name, name in mirrored) for name in (*modules, *files)], excess)
        for name in released:
            if name in replicas:
                replicas.release(name)
            else:
                self._folder.store.remove([name])
        if excess <= 0 or not (modules or files) or released:
            context.notices.show(Topic.OVER_BUDGET, None)
        elif files and self._placement.crowded:
            await self._fetcher.look_up_keepers(context.host.random.choice(files))
        else:
            text = "This node keeps more than --keep-gb, because no other node in sight has room for its copies."
            context.notices.warn(Topic.OVER_BUDGET, f"{text} A bootstrap node with a larger disk would relieve it.")

    def _on_a_mirror(self, names: Iterable[str]) -> set[str]:
        if not self._is_volunteer or not self._mirrors.proven:
            return set()
        return self._token_files.intersection(names) - self._mirrors.failed_files

    def _spare(self, name: str, mirrored: bool) -> Spare:
        if name in self._files:
            number = self._fetcher.file_numbers[name]
            bound = (peer for peer, beat in self._peer_table.live.items() if int(beat.bound_files, 16) >> number & 1)
            return Spare(name, self._sizes[name], self._copies_among(bound), costs_traffic=False, mirrored=mirrored)
        head, holdings = self._replicas[name].log.head, self._peer_table.holdings(name)
        bound = (peer for peer, holding in holdings.items() if holding.bound and not outranks(head, holding.head))
        return Spare(name, self._sizes[name], self._copies_among(bound), costs_traffic=True)

    def _copies_among(self, peers: Iterable[str]) -> int:
        """Count other nodes' copies. All bootstrap nodes together count as one."""
        live = self._peer_table.live
        return len({None if live[peer].role == "bootstrap" else peer for peer in peers if peer != self._context.id})

    def _abandoned(self, in_use: Collection[str]) -> set[str]:
        """Return the broken downloads of token files that nothing will resume. No budget counts them."""
        unfinished = {name.removesuffix(UNFINISHED) for name in self._folder.store.names() if UNFINISHED in name}
        return {name + UNFINISHED for name in (unfinished & self._token_files) - self._duties - set(in_use)}

    def _blobs_of_modules(self) -> list[Blob]:
        return [blob for each in self._replicas.values() for blob in each.blobs_in_use()]

    def _blobs_in_use(self) -> list[Blob]:
        return [*self._folder.files, *self._blobs_of_modules(), *self._gossip.blobs_in_use(), *self._milestone_blobs()]

    async def _trim_forever(self, outdated: OutdatedBlobs) -> None:
        while True:
            outdated.trim(self._blobs_of_modules(), lambda: [blob.id for blob in self._blobs_in_use()])
            await asyncio.sleep(LOOK_SECONDS)

    async def _sweep_forever(self, user: UsesItems) -> None:
        """Delete each blob that was unused at two sweeps, so never one between being stored and being named.

        Each sweep also reads one blob that hasn't had its turn, so that damage is found while other copies last.
        """
        context, store, replaced = self._context, self._folder.store, self._replicas.logs.replaced
        unused, read = set[str](), set[str]()
        while True:
            in_use = self._blobs_in_use()
            before, unused = unused, store.unused(in_use) | self._abandoned(user.in_use())
            unused -= self._fetcher.downloads.under_way()
            store.remove(sorted(unused & before))
            await asyncio.sleep(max(LEAST_SWEEP_SECONDS, context.config.training.round_seconds))
            if replaced.kept:
                await asyncio.to_thread(replaced.prune, context.now(), self._budget_bytes)
            await asyncio.to_thread(store.discard_cut_short, self._folder.files)
            unread = [blob for blob in in_use if blob.id not in read]
            blob, read = context.host.random.choice(unread or in_use), read if unread else set()
            read = {each.id for each in in_use if each.id in read} | {blob.id}
            with suppress(Missing):
                await asyncio.to_thread(store.chunk_hashes, blob)

    async def _fetch_milestones_forever(self) -> None:
        tries = Counter[Blob]()
        while True:
            await asyncio.sleep(self._context.config.training.round_seconds)
            for blob, module in self._milestone_blobs().items():
                if tries[blob] < MILESTONE_TRIES and not self._folder.store.has(blob):
                    tries[blob] += 1
                    with suppress(PeerFailed):
                        await self._fetcher.fetch(blob, list(self._peer_table.holdings(module)))

    def _milestone_blobs(self) -> dict[Blob, str]:
        """Return what a bootstrap node keeps of milestones, each blob with a module whose holders may have it.

        That is the best milestone, and then the latest ones in what is left of its budget.
        """
        logs = [] if self._is_volunteer else list(self._replicas.logs)
        wanted, room = dict[Blob, str](), self._budget_bytes - sum(self._sizes.values())
        if (base := self._folder.manifest.base) and not base.gated and base.size <= room:
            room -= base.size
        for number in self._essential_milestones(logs):
            wanted |= _blobs_at(logs, number)
        for number in range(max((len(log.milestones) for log in logs), default=0), 0, -1):
            more = _blobs_at(logs, number)
            if sum(blob.size for blob in wanted | more) > room:
                break
            wanted |= more
        return wanted

    def _essential_milestones(self, logs: list[Log]) -> list[int]:
        """Return the best, the best that is whole here, and the next, which may turn out better."""

        def is_whole(number: int) -> bool:
            return all(map(self._folder.store.has, _blobs_at(logs, number)))

        if len(logs) < len(self._folder.modules):
            return []
        if self._health.latest is None:  # until it has been read, nothing that is here may go
            return list(filter(is_whole, range(1, min(len(log.milestones) for log in logs) + 2)))
        ranking = self._health.latest.ranking
        return [ranking[0], next(filter(is_whole, ranking)), len(ranking)]


def _blobs_at(logs: list[Log], number: int) -> dict[Blob, str]:
    """Return a milestone's blobs, for the modules that have passed it. The seed is a file of the run."""
    passed = (log for log in logs if 0 < number <= len(log.milestones))
    return {blob: log.rules.module for log in passed for blob in log.blobs_for(log.milestones[number - 1])}
