"""One trainer's model, optimiser and unsent work. The swarm and `train` drive the same one."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from dipaco.averaging.anchor import Anchor, Diverged
from dipaco.averaging.codec import CODECS, Vector
from dipaco.averaging.contributor import PseudoGradient
from dipaco.data.batches import BatchSource, DataPosition
from dipaco.data.token_files import Stored
from dipaco.distributed.groups import DataParallelGroup
from dipaco.model.data_parallel import GroupSetup, Leader
from dipaco.model.inner import InnerLoop
from dipaco.model.memory import training_bits
from dipaco.model.path import PathModel
from dipaco.model.schedule import learning_rate
from dipaco.run.folder import RunFolder
from dipaco.run.phase import Phase
from dipaco.training.checkpoint import Checkpoint, data_id, read_arrays, write_arrays
from dipaco.training.loss_trend import LossTrend

HeldOutLosses = tuple[float | None, float | None]
MAX_LOSS = 1e6
GPU_STEPS_PER_CHECK = 8  # reading the loss makes the processor wait for the GPU


@dataclass
class SlotState:
    """One slot's module, the anchor that its pseudo-gradient is measured from, and its unsent steps."""

    module: str | None = None
    anchor: Anchor | None = None
    shared: Vector | None = None  # the state that it last applied
    saved_residual: Vector | None = None
    steps: int = 0
    loss: torch.Tensor | float = 0.0
    private: bool = False  # some of those steps were on a volunteer's own text
    steps_in_flight: int = 0  # copied out by `take_unsent`, and not sent yet


@dataclass(frozen=True)
class Unsent:
    """A slot's work, copied out of the model."""

    slot: int
    path: int
    steps: int
    loss: float | None
    weights: Vector
    anchor: Anchor
    held_out_loss: float | None
    base_loss: float | None
    worsening: bool


class Trainer:
    """Takes inner steps on one path, turns each slot's work into a pseudo-gradient, and applies merged states."""

    def __init__(
        self,
        folder: RunFolder,
        device: torch.device,
        repeatable: bool = True,
        dp_group: DataParallelGroup | None = None,
        most_ram_bytes: float = math.inf,
    ) -> None:
        self._folder = folder
        self._config = folder.config
        self._device = device
        bits = training_bits(folder.config, device, most_ram_bytes)
        self._model = PathModel(folder.config.model, folder.topology, device, bits=bits)
        if dp_group:
            setup = GroupSetup(
                config=folder.config, topology=folder.topology, repeatable=repeatable, base=folder.manifest.base
            )
            self._inner: InnerLoop = Leader(self._model, setup, dp_group)
        else:
            self._inner = InnerLoop(self._model, folder.config, repeatable)
        self._check_every = 1 if device.type == "cpu" else GPU_STEPS_PER_CHECK
        self.reset()

    def reset(self) -> None:
        self._inner.restore_state({})
        self._slots = [SlotState() for _ in self._folder.topology.slots]
        self._positions: dict[int, DataPosition] = {}
        self._trends = defaultdict[tuple[int, bool], LossTrend](LossTrend)  # by path, and by whose text it is
        self._worsening = False
        self._probing = threading.Lock()  # while the model has other weights than ours
        self.recent_loss: float | None = None
        self.at_rest = False  # its driver has stopped between two calls, with no work half sent

    @property
    def phase(self) -> Phase:
        return self._folder.phase

    def follow(self, folder: RunFolder) -> int | None:
        """Move to the folder's phase. Return the path to go on with, if it was at rest and its work still fits."""
        before = self._folder.phase
        self._folder, self._config = folder, folder.config
        self._inner.follow(folder.config)
        if data_id(before) != data_id(folder.phase):
            self._positions = {}
        rested, self.at_rest = self.at_rest, False
        fits = before.since == folder.phase.since and all(slot.anchor for slot in self._slots)
        return self._path if rested and fits else None

    def position(self, path: int) -> DataPosition:
        return self._positions.get(path) or DataPosition()

    def unsent_steps(self, slot: int) -> int:
        return self._slots[slot].steps + self._slots[slot].steps_in_flight

    def is_in_flight(self, slot: int) -> bool:
        return self._slots[slot].steps_in_flight > 0

    def enter(self, path: int, batches: BatchSource, states: Sequence[Vector]) -> None:
        """Move to a path, with all work sent. A module that stays keeps its residual and optimiser state."""
        self._model.load_frozen(self._folder)  # a volunteer builds its model before it can fetch their files
        self._path, self._batches = path, batches
        for index, module in enumerate(self._folder.topology.paths[path].modules):
            if self._slots[index].module != module:
                self._inner.clear_momentum(index)
                self._slots[index] = SlotState(module)
            if self._slots[index].anchor is None:
                self.start_over(index, states[index], self._slots[index].saved_residual)
            else:
                self.apply(index, states[index])

    def step(self, tokens_done: int) -> None:
        """Take one inner step, at the path's progress in tokens. Raises `Diverged` if the loss isn't finite."""
        rate = learning_rate(self._config, tokens_done, self._config.training.tokens_per_path)
        private = self._batches.is_private()
        batch, position = self._batches.take(self.position(self._path), tokens_done)
        loss = self._inner.step(batch, rate)
        self._positions[self._path] = position
        for slot in self._slots:
            slot.steps, slot.loss, slot.private = slot.steps + 1, slot.loss + loss, slot.private or private
        if position.steps % self._check_every == 0:
            if not math.isfinite(loss):
                raise Diverged
            self.recent_loss = float(loss)
            if self._config.data.allow_local:
                (trend := self._trends[self._path, private]).add(self.recent_loss)
                self._worsening = trend.worsening

    def pseudo_gradient(self, index: int) -> PseudoGradient:
        """Store a slot's unsent work as a payload. Raises `Diverged` if it is not fit to send."""
        work = self.encode(self.take_unsent(index))
        self.count_as_sent(index)
        return work

    def take_unsent(self, index: int, held_out: Stored | None = None) -> Unsent:
        """Copy a slot's weights out, so that steps can go on. Apply no state to it until `count_as_sent`."""
        slot = self._slots[index]
        loss = float(slot.loss) / slot.steps
        if not 0 <= loss <= MAX_LOSS:
            raise Diverged
        measured = (None, None) if held_out is None else held_out_losses(self._model, held_out)
        with self._probing:
            weights = self._model.read(index)
        told, anchor = None if slot.private else loss, self._anchor(index)
        unsent = Unsent(index, self._path, slot.steps, told, weights, anchor, *measured, self._worsening)
        slot.steps_in_flight, slot.steps, slot.loss, slot.private = slot.steps, 0, 0.0, False
        return unsent

    def encode(self, unsent: Unsent) -> PseudoGradient:
        """Store the work as a payload. That doesn't touch the model, so another thread may do it during a step."""
        payload, norm = unsent.anchor.pseudo_gradient(unsent.weights, unsent.steps / self._config.training.inner_steps)
        blob = self._folder.store.put(payload)
        return PseudoGradient(
            unsent.path, unsent.steps, unsent.loss, blob, norm, unsent.held_out_loss, unsent.base_loss, unsent.worsening
        )

    def count_as_sent(self, index: int) -> None:
        self._slots[index].steps_in_flight = 0

    def apply(self, index: int, state: Vector) -> None:
        """Move a slot to a merged state, and keep its unsent work on top."""
        self._inner.write(index, self._anchor(index).apply(self._model.read(index), state))
        self._slots[index].shared = state

    def start_over(self, index: int, state: Vector, residual: Vector | None = None) -> None:
        """Take a state as it is, dropping the slot's unsent work."""
        self._inner.write(index, state)
        anchor = Anchor(state, CODECS[self._config.outer.payload], residual)
        self._slots[index] = SlotState(self._slots[index].module, anchor, shared=state)

    def has_module(self, module: str) -> bool:
        slots = self._slots
        return all(slot.shared is not None for slot in slots) and any(slot.module == module for slot in slots)

    def gains(self, module: str, base: Vector, change: Vector, rows: Stored) -> NDArray[np.float64] | None:
        """Return the fall in each row's loss from a change to one of our modules."""
        losses = self.losses_around(module, base, change, rows)
        return None if losses is None else losses[0] - losses[1]

    def losses_around(self, module: str, base: Vector, change: Vector, rows: Stored) -> NDArray[np.float64] | None:
        """Return each row's loss half a change before a state and half a change after it, and restore our weights."""
        if not self.has_module(module):
            return None
        model, probed = self._model, self._folder.modules[module]
        ours, losses = [model.read(index) for index in range(len(self._slots))], []
        with self._probing:
            try:
                for index, slot in enumerate(self._slots):
                    if index != probed and slot.shared is not None:
                        model.write(index, slot.shared)
                for side in (-0.5, 0.5):
                    model.write(probed, base + change * np.float32(side))
                    losses.append(model.losses(rows.astype(np.int64)))
            finally:
                for index, weights in enumerate(ours):
                    model.write(index, weights)
        return np.stack(losses)

    def clear_momentum(self, index: int) -> None:
        self._inner.clear_momentum(index)

    def clear_residual(self, index: int) -> None:
        self._anchor(index).clear_residual()

    def roll_back(self) -> None:
        """Drop everything but the position in the data, so that the same batches don't come again."""
        positions = self._positions
        self.reset()
        self._positions = positions

    def save(self, file: Path, offers: Sequence[str] = ()) -> None:
        self._saver(self._inner.export_state(), offers)(file)

    def snapshot(self) -> Callable[[Path], None]:
        """Return a `save` that another thread may do during a step. It writes the residuals as they are by then."""
        arrays = self._inner.export_state()
        if self._device.type == "cpu":  # elsewhere they are copies already
            arrays = {name: array.copy() for name, array in arrays.items()}
        return self._saver(arrays, ())

    def _saver(self, optimiser: Mapping[str, Vector], offers: Sequence[str]) -> Callable[[Path], None]:
        modules, positions = tuple(slot.module for slot in self._slots), dict(self._positions)
        data, since = data_id(self._folder.phase), self._folder.phase.since
        checkpoint = Checkpoint(data=data, since=since, modules=modules, positions=positions, offers=tuple(offers))
        return partial(_write, checkpoint, optimiser, [slot.anchor for slot in self._slots])

    def restore(self, file: Path) -> tuple[str, ...]:
        """Load a checkpoint, or start afresh if there is none. Return the contributions that were saved with it."""
        self.reset()
        if not file.exists():
            return ()
        checkpoint, arrays = read_arrays(file, Checkpoint)
        if checkpoint.data == data_id(self._folder.phase):
            self._positions = dict(checkpoint.positions)
        if checkpoint.since != self._folder.phase.since:  # as after any divergence, it goes on with other batches
            return ()
        self._slots = [
            SlotState(module, saved_residual=arrays.pop(f"residual/{index}", None))
            for index, module in enumerate(checkpoint.modules)
        ]
        self._inner.restore_state(arrays)
        return checkpoint.offers

    def _anchor(self, index: int) -> Anchor:
        anchor = self._slots[index].anchor
        assert anchor, "enter a path first"
        return anchor


def held_out_losses(model: PathModel, rows: Stored) -> HeldOutLosses:
    """Return the model's mean loss, and that of its base alone if it has one. A loss that can't be sent is None."""
    sequences = rows.astype(np.int64)
    losses = float(model.losses(sequences).mean()), model.base_loss(sequences) if model.adapted else math.nan
    own, base = (each if 0 <= each <= MAX_LOSS else None for each in losses)
    return own, base


def _write(checkpoint: Checkpoint, optimiser: Mapping[str, Vector], anchors: list[Anchor | None], file: Path) -> None:
    residuals = {f"residual/{index}": anchor.residual for index, anchor in enumerate(anchors) if anchor}
    write_arrays(file, checkpoint, {**optimiser, **residuals})
