"""Data parallelism: several ranks train one path as one trainer. The leader has the run, and broadcasts each step."""

import logging
import time
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from dipaco.distributed.collectives import Communicator
from dipaco.distributed.groups import DataParallelGroup, Speeds, divide, part_of
from dipaco.model.base_sharing import share_base
from dipaco.model.inner import Arrays, Batch, InnerLoop, ModuleBuffers, Route
from dipaco.model.memory import training_bits
from dipaco.model.path import PathModel
from dipaco.run.base_model import BaseFiles
from dipaco.run.config import Config
from dipaco.run.schema import Count, Schema
from dipaco.run.token_marks import count_targets
from dipaco.run.topology import Topology

logger = logging.getLogger(__name__)
TIMED_EVERY = 8  # steps; timing one makes the processor wait for the card
TIMED_AT_FIRST = 5


class GroupSetup(Schema):
    """What a follower needs to build the leader's model."""

    config: Config
    topology: Topology
    repeatable: bool
    base: BaseFiles | None = None


class StepCommand(Schema):
    """One step. The batch follows, and whatever the leader has changed since the last."""

    rate: float
    shares: tuple[Count, ...]
    length: Count
    timed: bool
    config: Config | None
    slots: tuple[Count, ...]
    state: bool


class _RankLoop(InnerLoop):
    """One rank's inner loop. It trains on its share of each batch, and all-reduces the gradients."""

    def __init__(self, model: PathModel, setup: GroupSetup, dp_group: DataParallelGroup) -> None:
        self._dp_group = dp_group
        self._base = setup.base
        self._speeds = Speeds(dp_group.comm.size)
        self._timed, self._speed = False, 0.0
        self._unshared = list(model.frozen.values())  # only the leader has their file, by its first step
        super().__init__(model, setup.config, setup.repeatable, modules=ModuleBuffers.of_slots(model, dp_group.group))

    def execute(self, command: StepCommand, sequences: NDArray[np.int64]) -> torch.Tensor:
        comm, devices = self._dp_group.comm, Communicator(self._dp_group.group)
        comm.broadcast(torch.from_numpy(sequences))
        if self._base:  # only the leader is sure to have its files, by its first step
            share_base(self._base, comm)
            self._model.load_base(self._base)  # each rank in the bits that suit its own card
            self._base = None
        while self._unshared:
            devices.broadcast(self._unshared.pop())
        for buffer in [self._model.mounted[slot].buffer for slot in command.slots]:
            devices.broadcast(buffer)
        for buffer in self._state().values() if command.state else ():
            devices.broadcast(buffer)
        self._timed, ours = command.timed, sequences[part_of(command.shares, comm.rank)]
        losses = self.step_paths([list(self._modules.weights)], [ours], command.rate)
        if command.timed:
            self._speeds.note(comm.gather(self._speed))
        return devices.all_reduce(losses)[0] / count_targets(sequences)

    def _add_gradients(self, routes: Sequence[Route], batches: Sequence[Batch], weight: torch.Tensor) -> torch.Tensor:
        """Time this part of a step: it alone depends on the share, and it waits for no other rank."""
        if not self._timed:
            return super()._add_gradients(routes, batches, weight)
        weight.item()  # waits for the device
        began, losses = time.perf_counter(), super()._add_gradients(routes, batches, weight)
        losses.item()
        self._speed = len(batches[0]) * (batches[0].shape[1] - 1) / (time.perf_counter() - began)
        return losses


class Leader(_RankLoop):
    """The first rank's loop. It divides each batch: equally in a repeatable job, and otherwise by speed."""

    def __init__(self, model: PathModel, setup: GroupSetup, dp_group: DataParallelGroup) -> None:
        dp_group.comm.broadcast_json(setup.model_dump_json())
        self._written = set(range(len(model.mounted)))
        self._steps = 0
        super().__init__(model, setup, dp_group)

    def follow(self, config: Config) -> None:
        super().follow(config)
        self._new_config: Config | None = config

    def write(self, slot: int, weights: NDArray[np.float32]) -> None:
        super().write(slot, weights)
        self._written.add(slot)

    def clear_momentum(self, slot: int) -> None:
        super().clear_momentum(slot)
        self._new_state = True

    def restore_state(self, arrays: Arrays, module: str | None = None) -> None:
        super().restore_state(arrays, module)
        self._new_state = True

    def step(self, sequences: NDArray[np.int64], learning_rate: float) -> torch.Tensor:
        timed = not self._repeatable and (self._steps < TIMED_AT_FIRST or self._steps % TIMED_EVERY == 0)
        speeds = self._speeds.now()
        if timed and self._steps == TIMED_EVERY:
            shares = ", ".join(f"{each / sum(speeds):.0%}" for each in speeds)
            logger.info("The devices share each batch by their speeds: %s.", shares)
        command = StepCommand(
            rate=learning_rate,
            shares=tuple(divide(len(sequences), speeds, least=int(timed))),
            length=sequences.shape[1],
            timed=timed,
            config=self._new_config,
            slots=tuple(sorted(self._written)),
            state=self._new_state,
        )
        self._dp_group.comm.broadcast_json(command.model_dump_json())
        self._written, self._new_config, self._new_state, self._steps = set(), None, False, self._steps + 1
        return self.execute(command, np.ascontiguousarray(sequences))


class Follower:
    def __init__(self, dp_group: DataParallelGroup, device: torch.device) -> None:
        self._comm = dp_group.comm
        setup = GroupSetup.parse(dp_group.comm.broadcast_json())
        model = PathModel(setup.config.model, setup.topology, device, bits=training_bits(setup.config, device))
        self._member = _RankLoop(model, setup, dp_group)

    def run(self) -> None:
        """Execute the leader's commands until it calls `release_followers`."""
        while text := self._comm.broadcast_json():
            command = StepCommand.parse(text)
            if command.config:
                self._member.follow(command.config)
            self._member.execute(command, np.empty((sum(command.shares), command.length), np.int64))


def release_followers(dp_group: DataParallelGroup) -> None:
    dp_group.comm.broadcast_json(None)
