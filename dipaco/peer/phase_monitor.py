"""Notices when a node's phase is over: the organiser has revised the run, or the logs say that it is time to split."""

import asyncio
from collections.abc import Sequence

from dipaco.dht.addresses import peer_of
from dipaco.dht.wire import PeerFailed
from dipaco.peer.node import Node
from dipaco.peer.peer_table import heartbeat_seconds
from dipaco.peer.progress import Planner
from dipaco.run.phase import Phase
from dipaco.storage.progress import least_progress


class PhaseWatch:
    """The node trains on until it has what the next phase needs, so a change never makes it wait for others."""

    def __init__(self, node: Node, initial_peers: Sequence[str]) -> None:
        self._initial_ids = set(map(peer_of, initial_peers))  # the user chose them
        self._node = node
        self._phase = node.folder.phase
        self._planner = Planner(node)

    async def start(self) -> None:
        """A newcomer is in the first phase, and should fetch no module for that one if it is long over."""
        await self._look()
        self._node.mind_the_phase()
        self._node.spawn(self._watch())

    async def _watch(self) -> None:
        while self._node.next_paths is None:
            await asyncio.sleep(heartbeat_seconds(self._phase.config))
            await self._look()
        self._node.changed.set()

    async def _look(self) -> None:
        node, phase = self._node, self._phase
        if phase.outdated and await self._can_train_a_later_revision():
            node.next_paths = phase.paths
        elif phase.splits_ahead and await self._split_is_due():
            node.next_paths = phase.splits_ahead[0][1]

    async def _split_is_due(self) -> bool:
        """Heartbeats raise the question, and signed logs settle it.

        A log's headers alone could be made up. So ours count, which we have recomputed, unless we are left behind.
        """
        node, phase = self._node, self._phase
        tokens, others = phase.splits_ahead[0][0], node.peer_table.live.keys() - {node.id}
        ahead = {peer for peer in others if node.peer_table.live[peer].paths > phase.paths}
        if 2 * len(ahead) <= len(others) and ahead.isdisjoint(self._initial_ids):
            ours = {module: held.holder.log for module, held in node.modules.items() if held.advertised}
            if not ours or least_progress(ours) < tokens:
                return False
        node.heartbeat.want_survey()
        return min(self._planner.progress()) >= tokens and await self._planner.least_progress_shown() >= tokens

    async def _can_train_a_later_revision(self) -> bool:
        node, latest = self._node, Phase(self._phase.policy)
        marked = (peer for peer, beat in node.peer_table.live.items() if beat.revision >= latest.revision)
        try:
            await node.fetch(latest.manifest.index, sorted(marked))
        except PeerFailed:
            text = "The organiser has resharded the run, but no node in reach has the new shards yet, so we go on with "
            node.notices.show("resharding", f"{text}the old. A bootstrap node must serve the folder that has them.")
            node.revision_out_of_reach = latest.revision
            between = latest.policy.manifests[self._phase.revision + 1 :]
            return any(node.folder.store.has(each.index) for each in between)
        node.notices.show("resharding", None)
        node.revision_out_of_reach = 0
        return True
