"""Fetches what a trainer reads before it needs it: a path's token files, held-out text and frozen parameters."""

import asyncio
import logging
import math
from collections import Counter
from contextlib import suppress

from dipaco.data.batches import BatchSource, DataPosition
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
TRAINED_PER_MEASURED = 3  # tokens, at least; a forward pass costs under half as much as training
TRIES = 3  # files that fail, before a pause


class Prefetcher:
    """Downloads the files that a source asks for. It updates `absent` only in `is_ready`, so never during a step."""

    def __init__(
        self, context: NodeContext, fetcher: BlobFetcher, trainer: Trainer, path: int, batches: BatchSource
    ) -> None:
        self.batches = batches
        self.changed = Signal()  # a file has arrived, or an attempt is over
        self._context = context
        self._fetcher = fetcher
        self._trainer = trainer
        self._path = path
        self._frozen = context.folder.manifest.frozen
        self._checked: set[Blob] = set()
        self._tokens_done = 0
        self._asked_at = 0.0
        self._fetching = False
        self._arrived = False
        self._failing_since = math.inf
        self._failures = Counter[Blob]()

    def files(self) -> list[Blob]:
        """Return the files that the next steps need, the most urgent first."""
        ahead = self.batches.files_ahead(self._trainer.position(self._path), self._tokens_done)
        return [self._frozen, *ahead] if self._frozen else ahead

    def is_ready(self, tokens_done: int) -> bool:
        """Return whether the next step has all that it needs, and start to fetch what is absent."""
        self._tokens_done, self._asked_at = tokens_done, self._context.now()
        files, batches, position = set(self.files()), self.batches, self._trainer.position(self._path)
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
        return not self.lacks_frozen() and batches.is_ready(position, tokens_done)

    def lacks_frozen(self) -> bool:
        """Return whether the file of frozen parameters was absent at the last `is_ready`."""
        return self._frozen in self.batches.absent

    def has_every_length(self) -> bool:
        """Return whether a batch of any sequence length was here at the last `is_ready`."""
        return self.batches.has_every_length(self._trainer.position(self._path))

    def check_again(self) -> None:
        self._checked = set()

    def has_failed_for(self, seconds: float) -> bool:
        return self._context.now() > self._failing_since + seconds

    def _open_ahead(self, position: DataPosition) -> None:
        with suppress(Missing, Invalid, OSError):  # the step that needs the file meets the same, and deals with it
            self.batches.open_ahead(position)

    async def _fetch(self) -> None:
        """Fetch files by urgency, for as long as the volunteer keeps asking: it may have left the path."""
        context, failed = self._context, set[Blob]()
        pause = heartbeat_seconds(context.config)
        while len(failed) < TRIES and context.now() <= self._asked_at + pause:
            wanted = self.files()
            wanted.sort(key=lambda each: self._failures[each])  # or a few lost files would keep out all the others
            file = next((each for each in wanted if each not in failed and not context.folder.store.has(each)), None)
            if file is None:
                break
            try:
                await self._fetcher.fetch(file)
                self._failing_since, self._arrived = math.inf, True
                self.changed.notify()
            except PeerFailed as error:
                logger.debug("A file for training: %s", error)
                self._failing_since = min(self._failing_since, context.now())
                self._failures[file] += 1
                failed.add(file)
        if failed:
            await asyncio.sleep(pause)
        self._fetching, self._arrived = False, True  # the keeper may have fetched some
        self.changed.notify()


class HeldOutSchedule:
    """Says when to measure held-out loss. All of a path's trainers read the same rows, so they make one curve."""

    def __init__(self, context: NodeContext, fetcher: BlobFetcher, path: int) -> None:
        self._context = context
        self._fetcher = fetcher
        self._files = context.folder.phase.probes_of(path)[:MOST_PROBE_FILES]
        self._rows: Stored | None = None
        self._fetching = False
        self._rounds_since, self._tokens_then, self._steps_since = 0, -math.inf, 0

    def due(self, tokens_done: int, steps: int) -> Stored | None:
        """Ask once a round, with its steps. Returns the sequences if it is time, and they are here."""
        self._rounds_since += 1
        self._steps_since += steps
        far_on = tokens_done - self._tokens_then >= self._context.config.training.tokens_per_path / POINTS_IN_A_RUN
        if self._rows is None:
            self.fetch()
        elif (far_on and self._can_afford(self._rows, tokens_done)) or self._rounds_since >= HELD_OUT_WITHIN_ROUNDS:
            self._rounds_since, self._tokens_then, self._steps_since = 0, tokens_done, 0
            return self._rows
        return None

    def _can_afford(self, rows: Stored, tokens_done: int) -> bool:
        """A short run on a base has rounds of a few sequences, which cost no more than a measurement."""
        config = self._context.config
        is_ending = tokens_done >= config.training.tokens_per_path - config.round_tokens
        has_trained = self._steps_since * config.step_tokens >= TRAINED_PER_MEASURED * rows.size
        return not config.model.base or has_trained or is_ending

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
