"""Takes on, and lets go of, what a node keeps for others, and clears its disk of what nobody needs."""

import asyncio
import logging
from collections.abc import Callable, Collection

from dipaco.averaging.log import beats
from dipaco.averaging.rules import SNAPSHOT_EVERY_COMMITS, STALE_AFTER_COMMITS, Rules
from dipaco.averaging.state import state_size
from dipaco.dht.wire import PeerFailed
from dipaco.peer.keeping import keepers_of, within_budget
from dipaco.peer.logbook import remove_log
from dipaco.peer.node import Node
from dipaco.peer.roster import heartbeat_seconds

logger = logging.getLogger(__name__)
LEAST_SWEEP_SECONDS = 10


class Keeper:
    def __init__(self, node: Node, budget: int, in_training: Callable[[], Collection[str]] = tuple) -> None:
        self._node = node
        self._budget = budget
        self._in_training = in_training
        folder = node.folder
        self._files = {blob.id: blob for blob in folder.files}
        modules = {module: _room_for(Rules.of(folder.signed, module)) for module in folder.topology.modules()}
        self._sizes = modules | {blob.id: blob.size for blob in folder.files}
        self._members: tuple[list[str], bool] | None = None
        self._duties: set[str] = set()

    def start(self) -> None:
        for work in (self._follow_duties(), self._copy_files(), self._sweep()):
            self._node.spawn(work)

    async def _follow_duties(self) -> None:
        node = self._node
        while True:
            volunteers = [peer for peer, beat in node.roster.live.items() if beat.role == "volunteer" and beat.keeps]
            members = (volunteers, bool(node.roster.bootstrap_nodes()))
            if members != self._members:
                self._members, self._duties = members, await asyncio.to_thread(self._duties_among, *members)
            for module in node.folder.topology.modules():
                if module in node.modules:
                    node.modules[module].check_disk()
                if module in self._duties and node.roster.holdings(module):
                    node.hold(module)
                elif module in node.modules and self._can_release(module, keepers_of(module, *members)):
                    del node.modules[module]
                    remove_log(node.folder, module)
                    (node.folder.private / "outbox" / module).unlink(missing_ok=True)
            await asyncio.sleep(heartbeat_seconds(node.folder.config) / 2)

    def _duties_among(self, volunteers: list[str], has_bootstrap: bool) -> set[str]:
        node = self._node
        ours = {
            item: size
            for item, size in self._sizes.items()
            if node.presence.role == "bootstrap" or node.id in keepers_of(item, volunteers, has_bootstrap)
        }
        return set(within_budget(ours, self._budget))

    def _can_release(self, module: str, keepers: list[str]) -> bool:
        """Only once every one of its keepers has all that we have."""
        node = self._node
        held, holdings = node.modules[module], node.roster.holdings(module)
        if node.presence.role == "bootstrap" or module in self._in_training() or not held.idle:
            return False
        relief = [*keepers, *node.roster.bootstrap_nodes()[:1]]
        return (
            bool(relief)
            and node.id not in relief
            and all(peer in holdings and not beats(held.holder.log.head, holdings[peer].head) for peer in relief)
        )

    async def _copy_files(self) -> None:
        node = self._node
        while True:
            for name in sorted(self._duties & self._files.keys() - node.folder.store.names()):
                if name in self._duties:
                    try:
                        await node.fetch(self._files[name])
                    except PeerFailed as error:
                        logger.debug("Couldn't copy a file to keep: %s", error)
            await asyncio.sleep(heartbeat_seconds(node.folder.config) / 2)

    async def _sweep(self) -> None:
        """A blob goes once it has been unused at two sweeps, so never between being stored and being named."""
        node, store = self._node, self._node.folder.store
        unused: set[str] = set()
        pause = max(LEAST_SWEEP_SECONDS, node.folder.config.training.round_seconds)
        while True:
            before = unused
            in_use = (blob for held in node.modules.values() for blob in held.holder.blobs_in_use())
            unused = store.unused([*node.folder.files, *node.downloads.under_way(), *in_use])
            store.remove(unused & before)
            await asyncio.sleep(pause)


def _room_for(rules: Rules) -> int:
    """Two snapshots, the updates since the older, and a few contributions for each recent commit."""
    return 2 * state_size(rules.size) + (2 * SNAPSHOT_EVERY_COMMITS + 2 * STALE_AFTER_COMMITS) * rules.payload_size
