"""Fetches a path's token files and held-out sequences ahead of the trainer."""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from dipaco.data.batches import Batches, DataPosition
from dipaco.data.token_files import Stored, held_out_rows
from dipaco.dht.wire import PeerFailed
from dipaco.peer.node import Node
from dipaco.peer.peer_table import heartbeat_seconds
from dipaco.run.errors import Invalid, Missing
from dipaco.run.held_out import HELD_OUT_WITHIN_ROUNDS, MOST_FILES, POINTS_IN_A_RUN
from dipaco.run.store import Blob

logger = logging.getLogger(__name__)
TRIES = 3  # files that fail, before a pause


class Prefetcher:
    """`batches` learns which files are absent only in `is_ready`, so never during a step."""

    def __init__(self, node: Node, path: int, place: Callable[[], DataPosition]) -> None:
        folder = node.folder
        self.batches = Batches(folder.store, folder.phase.buckets_of(folder.index, path), folder.config, path, node.id)
        self._node = node
        self._place = place
        self._checked: list[Blob] = []
        self._tokens_done = 0
        self._asked_at = 0.0
        self._fetching = False
        self._arrived = False
        self._failing_since = math.inf
        self._failures = Counter[Blob]()

    def files(self) -> list[Blob]:
        return self.batches.files_ahead(self._place())

    def is_ready(self, tokens_done: int) -> bool:
        """Whether the next batch is here. Starts to fetch what is absent."""
        files, batches, place = self.files(), self.batches, self._place()
        self._tokens_done, self._asked_at = tokens_done, self._node.host.clock()
        in_doubt = files != self._checked or not batches.is_ready(place, tokens_done)
        if in_doubt or self._arrived:
            before, asked = batches.absent, files if in_doubt else batches.absent
            batches.absent = frozenset(file for file in asked if not self._node.folder.store.has(file))
            if files != self._checked or before != batches.absent:
                self._node.spawn(asyncio.to_thread(self._open_ahead, place))
            self._checked, self._arrived = files, False
        if not batches.absent:
            self._failing_since = math.inf
        elif not self._fetching:
            self._fetching = True
            self._node.spawn(self._fetch())
        return batches.is_ready(place, tokens_done)

    def has_every_length(self) -> bool:
        """As of the last `is_ready`."""
        return self.batches.has_every_length(self._place())

    def check_again(self) -> None:
        self._checked = []

    def has_failed_for(self, seconds: float) -> bool:
        return self._node.host.clock() > self._failing_since + seconds

    def _open_ahead(self, place: DataPosition) -> None:
        with suppress(Missing, Invalid, OSError):  # the step that needs the file meets the same, and deals with it
            self.batches.open_ahead(place)

    async def _fetch(self) -> None:
        """The most urgent file first, for as long as the volunteer keeps asking: it may have left the path."""
        node, failed = self._node, set[Blob]()
        pause = heartbeat_seconds(node.folder.config)
        while len(failed) < TRIES and node.host.clock() <= self._asked_at + pause:
            wanted = self.batches.by_urgency(self._place(), self._tokens_done)
            wanted.sort(key=lambda each: self._failures[each])  # or a few lost files would keep out all the others
            file = next((each for each in wanted if each not in failed and not node.folder.store.has(each)), None)
            if file is None:
                break
            try:
                await node.fetch(file)
                self._failing_since, self._arrived = math.inf, True
                node.changed.set()
            except PeerFailed as error:
                logger.debug("A token file: %s", error)
                self._failing_since = min(self._failing_since, node.host.clock())
                self._failures[file] += 1
                failed.add(file)
        if failed:
            await asyncio.sleep(pause)
        self._fetching, self._arrived = False, True  # the keeper may have fetched some
        node.changed.set()


class HeldOutSchedule:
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
