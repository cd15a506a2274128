"""Notices when a node's phase is over: the organiser has revised the run, or the logs say that it is time to split."""

import asyncio

from dipaco.dht.wire import PeerFailed
from dipaco.peer.node import Node
from dipaco.peer.planner import Planner
from dipaco.peer.roster import heartbeat_seconds
from dipaco.run.phase import Phase


class PhaseWatch:
    """The node trains on until it has what the next phase needs, so a change never makes it wait for others."""

    def __init__(self, node: Node) -> None:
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
        if phase.outdated and await self._has_latest_index():
            node.next_paths = phase.paths
        elif phase.splits_ahead and self._split_may_be_due():
            node.pulse.want_survey()
            if (paths := phase.paths_due(await self._planner.least_progress_shown())) > phase.paths:
                node.next_paths = paths

    def _split_may_be_due(self) -> bool:
        """Heartbeats raise the question, and signed logs settle it."""
        phase = self._phase
        claimed = any(beat.paths > phase.paths for beat in self._node.roster.live.values())
        return claimed or phase.paths_due(min(self._planner.progress())) > phase.paths

    async def _has_latest_index(self) -> bool:
        node, latest = self._node, Phase(self._phase.charter)
        marked = (peer for peer, beat in node.roster.live.items() if beat.revision >= latest.revision)
        try:
            await node.fetch(latest.manifest.index, sorted(marked))
        except PeerFailed:
            text = "The organiser has resharded the run, but no node in reach has the new shards yet, so we go on with "
            node.notices.show("resharding", f"{text}the old. A bootstrap node must serve the folder that has them.")
            return False
        node.notices.show("resharding", None)
        return True
