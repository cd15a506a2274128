"""Fetches a path's token files and held-out sequences ahead of the trainer."""

import asyncio
import logging
import math
from collections import Counter
from contextlib import suppress

from dipaco.data.batches import Batches, DataPosition
from dipaco.data.token_files import Stored, held_out_rows
from dipaco.dht.wire import PeerFailed
from dipaco.peer.context import NodeContext
from dipaco.peer.fetcher import BlobFetcher
from dipaco.peer.peer_table import heartbeat_seconds
from dipaco.peer.tasks import Signal
from dipaco.run.config import HELD_OUT_WITHIN_ROUNDS, MOST_PROBE_FILES, POINTS_IN_A_RUN
from dipaco.run.errors import Invalid, Missing
from dipaco.run.store import Blob
from dipaco.training.trainer import Trainer

logger = logging.getLogger(__name__)
TRIES = 3  # files that fail, before a pause


class Prefetcher:
    """`batches` learns which files are absent only in `is_ready`, so never during a step."""

    def __init__(self, context: NodeContext, fetcher: BlobFetcher, trainer: Trainer, path: int) -> None:
        folder = context.folder
        self.batches = Batches(
            folder.store, folder.phase.buckets_of(folder.index, path), folder.config, path, context.id
        )
        self.changed = Signal()  # a file has arrived, or an attempt is over
        self._context = context
        self._fetcher = fetcher
        self._trainer = trainer
        self._path = path
        self._checked: list[Blob] = []
        self._tokens_done = 0
        self._asked_at = 0.0
        self._fetching = False
        self._arrived = False
        self._failing_since = math.inf
        self._failures = Counter[Blob]()

    def files(self) -> list[Blob]:
        return self.batches.files_ahead(self._trainer.position(self._path))

    def is_ready(self, tokens_done: int) -> bool:
        """Whether the next batch is here. Starts to fetch what is absent."""
        files, batches, position = self.files(), self.batches, self._trainer.position(self._path)
        self._tokens_done, self._asked_at = tokens_done, self._context.now()
        in_doubt = files != self._checked or not batches.is_ready(position, tokens_done)
        if in_doubt or self._arrived:
            before, asked = batches.absent, files if in_doubt else batches.absent
            batches.absent = frozenset(file for file in asked if not self._context.folder.store.has(file))
            if files != self._checked or before != batches.absent:
                self._context.tasks.spawn(asyncio.to_thread(self._open_ahead, position))
            self._checked, self._arrived = files, False
        if not batches.absent:
            self._failing_since = math.inf
        elif not self._fetching:
            self._fetching = True
            self._context.tasks.spawn(self._fetch())
        return batches.is_ready(position, tokens_done)

    def has_every_length(self) -> bool:
        """As of the last `is_ready`."""
        return self.batches.has_every_length(self._trainer.position(self._path))

    def check_again(self) -> None:
        self._checked = []

    def has_failed_for(self, seconds: float) -> bool:
        return self._context.now() > self._failing_since + seconds

    def _open_ahead(self, position: DataPosition) -> None:
        with suppress(Missing, Invalid, OSError):  # the step that needs the file meets the same, and deals with it
            self.batches.open_ahead(position)

    async def _fetch(self) -> None:
        """The most urgent file first, for as long as the volunteer keeps asking: it may have left the path."""
        context, failed = self._context, set[Blob]()
        pause = heartbeat_seconds(context.config)
        while len(failed) < TRIES and context.now() <= self._asked_at + pause:
            wanted = self.batches.by_urgency(self._trainer.position(self._path), self._tokens_done)
            wanted.sort(key=lambda each: self._failures[each])  # or a few lost files would keep out all the others
            file = next((each for each in wanted if each not in failed and not context.folder.store.has(each)), None)
            if file is None:
                break
            try:
                await self._fetcher.fetch(file)
                self._failing_since, self._arrived = math.inf, True
                self.changed.notify()
            except PeerFailed as error:
                logger.debug("A token file: %s", error)
                self._failing_since = min(self._failing_since, context.now())
                self._failures[file] += 1
                failed.add(file)
        if failed:
            await asyncio.sleep(pause)
        self._fetching, self._arrived = False, True  # the keeper may have fetched some
        self.changed.notify()


class HeldOutSchedule:
    """Every trainer of a path reads the same sequences, so their figures make one curve."""

    def __init__(self, context: NodeContext, fetcher: BlobFetcher, path: int) -> None:
        self._context = context
        self._fetcher = fetcher
        self._files = context.folder.phase.probes_of(path)[:MOST_PROBE_FILES]
        self._rows: Stored | None = None
        self._fetching = False
        self._rounds_since, self._tokens_then = 0, -math.inf

    def due(self, tokens_done: int) -> Stored | None:
        """Ask once a round. Returns the sequences if it is time, and they are here."""
        self._rounds_since += 1
        far_on = tokens_done - self._tokens_then >= self._context.config.training.tokens_per_path / POINTS_IN_A_RUN
        if self._rows is None:
            self.fetch()
        elif far_on or self._rounds_since >= HELD_OUT_WITHIN_ROUNDS:
            self._rounds_since, self._tokens_then = 0, tokens_done
            return self._rows
        return None

    def fetch(self) -> None:
        if self._rows is None and not self._fetching:
            self._fetching = True
            self._context.tasks.spawn(self._fetch())

    async def _fetch(self) -> None:
        folder = self._context.folder
        with suppress(PeerFailed, Missing, Invalid):  # it is tried again a round later
            for file in self._files:
                await self._fetcher.fetch(file)
            self._rows = held_out_rows(folder.store, self._files, folder.config)
        self._fetching = False
