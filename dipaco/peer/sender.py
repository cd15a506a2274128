"""Encodes, signs and submits a volunteer's pseudo-gradients, and saves its optimiser, while the trainer steps on."""

import asyncio
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from dipaco.averaging.log import Log
from dipaco.peer.context import NodeContext
from dipaco.peer.replica import Replica
from dipaco.peer.tasks import BackgroundTask, TrainerThread
from dipaco.training.trainer import Trainer, Unsent

ROUNDS_BETWEEN_SAVES = 0.9  # at least; under one, so that a short round doesn't put a save off


@dataclass(frozen=True)
class Outgoing:
    """One slot's unsent work, with the log whose head it was trained from."""

    replica: Replica
    base: Log
    unsent: Unsent


class Sender:
    """Sends one batch at a time. Until a slot's work is sent, nothing else may touch that slot's anchor."""

    def __init__(self, context: NodeContext, thread: TrainerThread[Trainer]) -> None:
        self.checkpoint = context.folder.private / "trainer.safetensors"
        self.batches_sent = 0
        self._context = context
        self._thread = thread
        self._sending: BackgroundTask[None] | None = None
        self._saving: BackgroundTask[None] | None = None
        self._saved_at, self._unsaved_steps = -math.inf, 0

    def count_step(self) -> None:
        self._unsaved_steps += 1

    @property
    def is_saving(self) -> bool:
        return self._saving is not None and not self._saving.done

    async def is_free(self) -> bool:
        """Return whether it can take another batch. Raises as `flush` does."""
        if self._sending and self._sending.done:
            await self.flush()
        return self._sending is None

    async def flush(self) -> None:
        """Wait until all that it was given is sent. Raises `Diverged` if some was not fit to."""
        if sending := self._sending:
            self._sending = None
            await sending.outcome()

    async def start(self, batch: Sequence[Outgoing], last_on_path: bool) -> None:
        """Run `send` in the background, with a snapshot of the optimiser if one is due."""
        assert self._sending is None
        save = None
        if not self.is_saving and (last_on_path or self._save_is_due()):  # or copies would pile up behind a slow disk
            self._saved_at, self._unsaved_steps = self._context.now(), 0
            save = await self._thread.call(self._thread.trainer.snapshot)
        self._sending = BackgroundTask(self._context.tasks, self.send, batch, save)

    async def send(self, batch: Sequence[Outgoing], save: Callable[[Path], None] | None = None) -> None:
        """Encode, sign and submit each slot's work, then start to save the optimiser."""
        trainer = self._thread.trainer
        for each in batch:
            pseudo_gradient = await asyncio.to_thread(trainer.encode, each.unsent)
            await each.replica.submit(each.replica.contributor.sign(self._context.now(), each.base, pseudo_gradient))
            trainer.count_as_sent(each.unsent.slot)
        self.batches_sent += 1
        if save:  # only now is it known that nothing has diverged
            self._saving = BackgroundTask(self._context.tasks, self._save, save)

    async def _save(self, save: Callable[[Path], None]) -> None:
        await asyncio.to_thread(save, self.checkpoint)

    def _save_is_due(self) -> bool:
        """Return whether about a round has passed since the last save.

        The file is over twice the size of the weights.
        """
        training, seconds = self._context.config.training, self._context.now() - self._saved_at
        return max(self._unsaved_steps / training.inner_steps, seconds / training.round_seconds) >= ROUNDS_BETWEEN_SAVES
