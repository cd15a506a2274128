"""When a volunteer measures its loss on held-out text, and on which. The figure goes out with its next contribution."""

import math
from contextlib import suppress

from dipaco.data.token_files import Stored
from dipaco.dht.wire import PeerFailed
from dipaco.peer.storage.held_out_rows import HELD_OUT_WITHIN_ROUNDS, MOST_FILES, POINTS_IN_A_RUN, held_out_rows
from dipaco.peer.swarm.node import Node
from dipaco.run.errors import Invalid, Missing


class HeldOut:
    """Every trainer of a path reads the same sequences, so their figures make one curve."""

    def __init__(self, node: Node, path: int) -> None:
        self._node = node
        self._files = node.folder.phase.probes_of(path)[:MOST_FILES]
        self._rows: Stored | None = None
        self._fetching = False
        self._rounds_since, self._tokens_then = 0, -math.inf

    def due(self, tokens_done: int) -> Stored | None:
        """Ask once a round. Returns the sequences if it is time, and they are here."""
        self._rounds_since += 1
        far_on = tokens_done - self._tokens_then >= self._node.folder.config.training.tokens_per_path / POINTS_IN_A_RUN
        if self._rows is None:
            self.fetch()
        elif far_on or self._rounds_since >= HELD_OUT_WITHIN_ROUNDS:
            self._rounds_since, self._tokens_then = 0, tokens_done
            return self._rows
        return None

    def fetch(self) -> None:
        if self._rows is None and not self._fetching:
            self._fetching = True
            self._node.spawn(self._fetch())

    async def _fetch(self) -> None:
        folder = self._node.folder
        with suppress(PeerFailed, Missing, Invalid):  # it is tried again a round later
            for file in self._files:
                await self._node.fetch(file)
            self._rows = held_out_rows(folder.store, self._files, folder.config)
        self._fetching = False
