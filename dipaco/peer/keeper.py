"""Takes on, and lets go of, what a node keeps for others, and looks after its disk."""

import asyncio
import logging
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from itertools import compress

from dipaco.averaging.log import outranks
from dipaco.averaging.rules import Rules
from dipaco.dht.wire import PeerFailed
from dipaco.peer.duties import Spare, duties_of, has_room, items_of, to_release, within_budget
from dipaco.peer.health_monitor import watch_health
from dipaco.peer.milestone_keeper import MilestoneKeeper
from dipaco.peer.node import Node
from dipaco.peer.peer_table import heartbeat_seconds, lifetime_seconds
from dipaco.peer.placement import capacity_of
from dipaco.peer.resources import room_for
from dipaco.run.cells import NODES, Cell
from dipaco.run.errors import Missing
from dipaco.run.files import UNFINISHED
from dipaco.run.folder import RunFolder
from dipaco.run.store import Blob
from dipaco.storage.logs import remove_log

logger = logging.getLogger(__name__)
LEAST_SWEEP_SECONDS = 10
REVIEW_EVERY_BEATS = 2


def sizes_of(folder: RunFolder) -> dict[str, int]:
    """All that there is to keep, in the order in which a bootstrap node spends its budget."""
    modules = {module: room_for(Rules.of(folder.phase, module)) for module in folder.modules}
    return modules | {blob.id: blob.size for blob in folder.files}


class Keeper:
    def __init__(self, node: Node, in_use: Callable[[], Collection[str]] = tuple) -> None:
        """`in_use` names what training needs, or a founder brought. That doesn't count against the budget."""
        self._node = node
        self._in_use = in_use
        folder = node.folder
        self._files = {blob.id: blob for blob in folder.files}
        self._sizes = sizes_of(folder)
        self._is_volunteer = node.presence.role == "volunteer"  # a bootstrap node is there for when mirrors fail
        self._token_files = self._files.keys() - {blob.id for blob in folder.manifest.base_files()}
        self._members: object = None
        self._duties: set[str] = set()
        self._spare_since: dict[str, float] = {}
        self._copying = False
        self._milestones = MilestoneKeeper(node, node.presence.keep_bytes - sum(self._sizes.values()))

    def start(self) -> None:
        self._node.spawn(self._milestones.complete_forever())
        self._node.spawn(watch_health(self._node))
        self._node.spawn(self._review_forever())
        self._node.spawn(self._sweep_forever())

    async def _review_forever(self) -> None:
        node = self._node
        while True:
            await self._find_duties()
            for held in node.modules.values():
                held.check_disk()
            while node.folder.store.discarded:
                name = node.folder.store.discarded.popleft()
                text = f"File {name[:12]} was damaged on disk, and is fetched again if it is needed."
                node.notices.tell("damage", f"{text} If this keeps happening, check the disk.")
            self._take_on()
            await self._let_go()
            await asyncio.sleep(REVIEW_EVERY_BEATS * heartbeat_seconds(node.folder.config))
            # Only now, so that training's first files have the line to themselves, and often make a check needless.
            for check in node.mirrors.checks(self._any_token_file, for_proof=self._is_volunteer):
                node.spawn(check)

    def _any_token_file(self) -> Blob:
        return self._node.host.random.choice(self._node.folder.index.files())

    async def _find_duties(self) -> None:
        node, cell = self._node, self._node.placement.cell(NODES)
        below = {child: self._budgets_in(child, "volunteer") for child in cell.children}
        budgets = self._budgets_in(cell, "volunteer")
        lasting = max(self._budgets_in(cell, "bootstrap").values(), default=0)
        # Volunteers leave a token file to a mirror and a bootstrap node together, never to a mirror alone.
        relieved = self._is_volunteer and node.mirrors.serve_everyone
        mirrored = node.peer_table.files_kept_by(self._budgets_in(cell, "bootstrap")) if relieved else 0

        def is_able(child: Cell, sizes: dict[str, int]) -> bool:
            """A full cell may have more below it, which we can't see."""
            full = len(below[child]) >= capacity_of(NODES, node.folder.config)
            return full or (bool(below[child]) and has_room(items_of(child, sizes, ()).values(), below[child].values()))

        def duties() -> set[str]:
            if node.presence.role == "bootstrap":
                return set(within_budget(self._sizes, node.presence.keep_bytes))
            covered = set(within_budget(self._sizes, lasting))
            safe = self._token_files.intersection(compress(self._files, map(int, reversed(f"{mirrored:b}"))))
            sizes = {name: size for name, size in self._sizes.items() if name not in safe}
            able = {child for child in below if is_able(child, sizes)}
            return duties_of(node.id, items_of(cell, sizes, able), budgets, covered)

        if (members := (cell, below, budgets, lasting, mirrored)) != self._members:
            self._members, self._duties = members, await asyncio.to_thread(duties)

    def _budgets_in(self, cell: Cell, role: str) -> dict[str, int]:
        members = ((peer, self._node.peer_table.live[peer]) for peer in self._node.peer_table.members(cell))
        return {peer: beat.keep_bytes for peer, beat in members if beat.role == role and beat.keep_bytes}

    def _take_on(self) -> None:
        node = self._node
        node.bound = self._duties | set(self._in_use())
        for module in node.folder.modules:
            if module in node.bound and node.peer_table.holdings(module):
                node.hold(module)
        node.sought = node.bound & node.folder.modules.keys() - node.modules.keys()
        if not self._copying and (lacking := self._duties & self._files.keys() - node.folder.store.names()):
            self._copying = True
            node.spawn(self._copy(sorted(lacking)))

    async def _copy(self, names: list[str]) -> None:
        self._node.host.random.shuffle(names)  # so that keepers soon have something to give each other
        for name in names:
            if name in self._duties:
                try:
                    await self._node.fetch(self._files[name])
                except PeerFailed as error:
                    logger.debug("Couldn't copy a file to keep: %s", error)
        self._copying = False

    async def _let_go(self) -> None:
        node, now = self._node, self._node.host.clock()
        needed = {node.folder.manifest.index.id, *self._in_use()}
        needed.update(
            held.holder.log.rules.seed.id for held in node.modules.values() if not held.holder.log.older_snapshot_round
        )
        extra = {*node.modules, *self._files.keys() & node.folder.store.names()} - needed
        self._spare_since = {name: self._spare_since.get(name, now) for name in extra - node.bound}
        # By then no heartbeat that calls us bound to it is still believed, even on a slow clock.
        unbound_by = now - 2 * lifetime_seconds(node.folder.config)
        names = sorted(name for name, since in self._spare_since.items() if since < unbound_by)
        excess = sum(self._sizes[name] for name in extra) - node.presence.keep_bytes
        excess += sum(kept.size for kept in node.replaced.kept)
        mirrored = self._on_a_mirror(self._spare_since)  # nobody needs us for these, so they go without the wait
        files = [name for name in sorted({*names, *mirrored}) if name in self._files and excess > 0]
        modules = [name for name in names if name in node.modules and node.modules[name].idle]
        released = to_release([self._spare(name, name in mirrored) for name in (*modules, *files)], excess)
        for name in released:
            self._release(name)
        if excess > 0 and (modules or files) and not released:
            if files and node.placement.crowded:
                await node.look_for_keepers(node.host.random.choice(files))
            else:
                text = "This node keeps more than --keep-gb, because no other node in sight has room for its copies."
                node.notices.tell("budget", f"{text} A bootstrap node with a larger disk would relieve it.")
        else:
            node.notices.show("budget", None)

    def _on_a_mirror(self, names: Iterable[str]) -> set[str]:
        mirrors = self._node.mirrors
        if not self._is_volunteer or not mirrors.proven:
            return set()
        return self._token_files.intersection(names) - mirrors.failed_files

    def _spare(self, name: str, mirrored: bool) -> Spare:
        node = self._node
        if name in self._files:
            number = node.file_numbers[name]
            bound = (peer for peer, beat in node.peer_table.live.items() if int(beat.bound_files, 16) >> number & 1)
            return Spare(name, self._sizes[name], self._copies_among(bound), costs_traffic=False, mirrored=mirrored)
        head, holdings = node.modules[name].holder.log.head, node.peer_table.holdings(name)
        bound = (peer for peer, holding in holdings.items() if holding.bound and not outranks(head, holding.head))
        return Spare(name, self._sizes[name], self._copies_among(bound), costs_traffic=True)

    def _copies_among(self, peers: Iterable[str]) -> int:
        live = self._node.peer_table.live
        return len({None if live[peer].role == "bootstrap" else peer for peer in peers if peer != self._node.id})

    def _release(self, name: str) -> None:
        node = self._node
        if held := node.modules.pop(name, None):
            held.stop()
            remove_log(node.folder, name)
            held.outbox.clear()
        else:
            node.folder.store.remove([name])

    def _abandoned(self) -> set[str]:
        """Broken downloads of token files that nothing will resume. No budget counts them."""
        unfinished = {name.removesuffix(UNFINISHED) for name in self._node.folder.store.names() if UNFINISHED in name}
        return {name + UNFINISHED for name in (unfinished & self._token_files) - self._duties - set(self._in_use())}

    async def _sweep_forever(self) -> None:
        """A blob goes once it has been unused at two sweeps, so never between being stored and being named.

        Each sweep also reads one blob that hasn't had its turn, so that damage is found while other copies last.
        """
        node, store = self._node, self._node.folder.store
        unused, read = set[str](), set[str]()
        while True:
            in_use = [*node.folder.files, *(blob for held in node.modules.values() for blob in held.blobs_in_use())]
            in_use += [*node.gossip.blobs_in_use(), *self._milestones.blobs_in_use()]
            before, unused = unused, (store.unused(in_use) | self._abandoned()) - node.downloads.under_way()
            store.remove(sorted(unused & before))
            await asyncio.sleep(max(LEAST_SWEEP_SECONDS, node.folder.config.training.round_seconds))
            if node.replaced.kept:
                await asyncio.to_thread(node.replaced.prune, node.host.clock(), node.presence.keep_bytes)
            await asyncio.to_thread(store.discard_cut_short, node.folder.files)
            unread = [blob for blob in in_use if blob.id not in read]
            blob, read = node.host.random.choice(unread or in_use), read if unread else set()
            read = {each.id for each in in_use if each.id in read} | {blob.id}
            with suppress(Missing):
                await asyncio.to_thread(store.chunk_hashes, blob)
