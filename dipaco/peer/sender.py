"""Encodes, signs and sends a volunteer's work, and saves its optimiser, while the trainer takes its next steps."""

import asyncio
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dipaco.averaging.log import Log
from dipaco.peer.node import Node
from dipaco.peer.replica import Replica
from dipaco.peer.tasks import BackgroundTask
from dipaco.training.trainer import Trainer, Unsent

ROUNDS_BETWEEN_SAVES = 0.9  # at least; under one, so that a short round doesn't put a save off


@dataclass(frozen=True)
class Parcel:
    held: Replica
    base: Log
    unsent: Unsent


class Sender:
    """It has one delivery at a time. Until a slot's work is sent, nothing else may touch that slot's anchor."""

    def __init__(self, node: Node, trainer: Trainer, thread: Executor) -> None:
        self.checkpoint = node.folder.private / "trainer.safetensors"
        self.deliveries = 0
        self._node = node
        self._trainer = trainer
        self._thread = thread
        self._delivery: BackgroundTask[None] | None = None
        self._saving: BackgroundTask[None] | None = None
        self._saved_at, self._unsaved_steps = -math.inf, 0

    def count_step(self) -> None:
        self._unsaved_steps += 1

    @property
    def is_saving(self) -> bool:
        return self._saving is not None and not self._saving.done

    async def is_free(self) -> bool:
        """Raises as `settle` does."""
        if self._delivery and self._delivery.done:
            await self.settle()
        return self._delivery is None

    async def settle(self) -> None:
        """Wait until all that it was given is sent. Raises `Diverged` if some was not fit to."""
        if delivery := self._delivery:
            self._delivery = None
            await delivery.outcome()

    async def deliver(self, parcels: Sequence[Parcel], last_on_path: bool) -> None:
        assert self._delivery is None
        save = None
        if not self.is_saving and (last_on_path or self._save_is_due()):  # or copies would pile up behind a slow disk
            self._saved_at, self._unsaved_steps = self._node.host.clock(), 0
            save = await asyncio.get_running_loop().run_in_executor(self._thread, self._trainer.snapshot)
        self._delivery = BackgroundTask(self._node.spawn, partial(self.send, parcels, save))

    def _save_is_due(self) -> bool:
        """About once a round, however many modules there are: the file is over twice the size of the weights."""
        training = self._node.folder.config.training
        seconds = self._node.host.clock() - self._saved_at
        rounds = max(self._unsaved_steps / training.inner_steps, seconds / training.round_seconds)
        return rounds >= ROUNDS_BETWEEN_SAVES

    async def send(self, parcels: Sequence[Parcel], save: Callable[[Path], None] | None = None) -> None:
        for parcel in parcels:
            work = await asyncio.to_thread(self._trainer.pack, parcel.unsent)
            await parcel.held.contribute(parcel.base, work)
            self._trainer.count_as_sent(parcel.unsent.slot)
        self.deliveries += 1
        if save:  # only now is it known that nothing has diverged
            self._saving = BackgroundTask(self._node.spawn, partial(asyncio.to_thread, save, self.checkpoint))
