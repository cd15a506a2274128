"""`train --synchronous`: every step sums each module's gradients over all paths through it. There is no outer step.

Every `inner_steps` steps, each module's weights go into its log as a *checkpoint* commit. First its proposer saves its
optimiser, and then one record names all of the round's files and offers. So a job resumes with all modules in step.
"""

import shutil
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field

from dipaco.averaging.anchor import Anchor, Diverged
from dipaco.averaging.codec import FLOAT32
from dipaco.averaging.contributor import PseudoGradient
from dipaco.data.batches import DataPosition
from dipaco.distributed.groups import divide, part_of
from dipaco.model.inner import InnerLoop, ModuleBuffers
from dipaco.model.memory import is_out_of_memory, training_bits
from dipaco.model.path import PathModel, Weights
from dipaco.model.schedule import learning_rate
from dipaco.run.errors import DipacoError
from dipaco.run.schema import Count, Schema, on_the_wire
from dipaco.run.token_marks import count_targets
from dipaco.training.checkpoint import data_id, read_arrays, write_arrays
from dipaco.training.rounds import Lane, Rounds, SignedContribution
from dipaco.training.trainer import MAX_LOSS, HeldOutLosses, held_out_losses


class StepRecord(Schema):
    """Names all that a round has saved. Writing it is what makes the round resumable."""

    version: Literal[1] = 1
    serial: Count = 0  # names the folder of the optimisers
    since: Count = 0
    paths: Count = 0
    data: str = ""
    positions: Annotated[dict[int, DataPosition], on_the_wire("places")] = Field(default_factory=dict)  # by lane
    offers: tuple[str, ...] = ()


class Synchronous(Rounds):
    checkpoints = True
    _inner: InnerLoop | None = None
    _model: PathModel
    _weights: dict[str, Weights]

    @property
    def _record_file(self) -> Path:
        return self._folder.private / "synchronous.safetensors"

    def _optimisers(self, serial: int) -> Path:
        return self._folder.private / "synchronous" / str(serial)

    def _set_up(self) -> None:
        record = read_arrays(self._record_file, StepRecord)[0] if self._record_file.exists() else StepRecord()
        self._serial = record.serial
        self._positions = dict(record.positions) if record.data == data_id(self._folder.phase) else {}
        if offers := self._outstanding(record.offers):
            self._commit_round(
                offers, [lane for lane in self._lanes if any(each.body.lane == lane.number for each in offers)]
            )
        self._world.comm.barrier()
        inner, phase = self._build_loop(), self._folder.phase
        if record.since == phase.since and record.paths in phase.sizes:
            before = phase.other(phase.revision, record.paths)
            for module in self._weights:
                file = self._optimisers(record.serial) / f"{phase.module_in(before, module)}.safetensors"
                inner.restore_state(read_arrays(file, StepRecord)[1] if file.exists() else {}, module)

    def _build_loop(self) -> InnerLoop:
        folder, world = self._folder, self._world
        if self._inner:
            self._inner.close()
            del self._inner, self._model, self._weights
        groups = {module: world.group(ranks) for module, ranks in self._placement.holders_of.items()}
        everyone = world.group(range(world.size))
        ours = [module for module, ranks in self._placement.holders_of.items() if world.rank in ranks]
        try:
            model = self._model = PathModel.of_run(folder, self._device, training_bits(folder.config, self._device))
            self._weights = {module: model.blank(folder.modules[module]) for module in ours}
            model.mount(self._weights.values())
            self._inner = InnerLoop(model, folder.config, modules=ModuleBuffers(self._weights, groups, everyone))
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise DipacoError(
                f"The {len(ours)} modules of this rank's paths don't fit on {self._device} together, as --synchronous "
                "needs. Start more ranks, or train without it."
            ) from None
        return self._inner

    def _next_among(self, unfinished: list[Lane]) -> list[Lane]:
        """All paths have one learning rate, so one that has more lanes than its share of the work skips rounds."""
        lanes = super()._next_among(unfinished)
        if not self._folder.phase.tree:
            return lanes
        level = min(self.tokens_merged(lane) + self._advances[lane.path] for lane in lanes)
        return [lane for lane in lanes if self.tokens_merged(lane) < level]

    def _train_round(self, lanes: list[Lane]) -> list[SignedContribution]:
        comm = self._world.comm
        steps = min(len(self._steps_of(lane)) for lane in lanes)
        losses = dict.fromkeys(lanes, 0.0)
        for theirs in comm.gather(self._take_steps(lanes, steps)):
            for number, loss, position in theirs:
                losses[self._lanes[number - 1]] += loss / (steps * self._folder.config.step_tokens)
                self._positions[number] = DataPosition.parse(position)
        held_out = {number: loss for theirs in comm.gather(self._measure(lanes)) for number, loss in theirs}
        self._serial += 1
        proposing = [module for module, proposer in self._placement.proposer_of.items() if proposer == comm.rank]
        offers = self._all_gather(
            [offer for module in proposing for offer in self._save(module, losses, held_out, steps)]
        )
        if comm.rank == 0:
            self._write_record(offers)
        comm.barrier()
        return offers

    def _take_steps(self, lanes: list[Lane], steps: int) -> list[tuple[int, float, str]]:
        """Return the number, summed loss and data position of each of our lanes."""
        assert self._inner
        config, rank = self._folder.config, self._world.rank
        for module, weights in self._weights.items():
            weights.write(self._weights_of(module))
        ours = {lane: self._batches_of(lane) for lane in self._placement.lanes_on(rank, lanes)}
        positions = {lane: self._positions.get(lane.number, DataPosition()) for lane in ours}
        schedule, losses = [self._steps_of(lane) for lane in lanes], torch.zeros(len(ours), device=self._device)
        for step in range(steps):
            parts, scales = [], []
            for lane, batches in ours.items():
                self._count_batch()
                batch, positions[lane] = batches.take(positions[lane], self._steps_of(lane)[step])
                scales.append(config.step_tokens / count_targets(batch))  # 1, but for conversations
                dp_group = self._placement.ranks_of[lane]
                parts.append(batch[part_of(divide(len(batch), [1] * len(dp_group)), dp_group.index(rank))])
            progress = sum(each[step] for each in schedule) // len(lanes)  # a module's holders need one rate
            rate = learning_rate(config, progress, config.training.tokens_per_path)
            summed = self._inner.step_paths([lane.modules for lane in ours], parts, rate)
            losses += summed * self._model.tensor(np.array(scales, np.float32))
        return [
            (lane.number, loss, positions[lane].model_dump_json())
            for lane, loss in zip(ours, losses.tolist(), strict=True)
        ]

    def _measure(self, lanes: list[Lane]) -> list[tuple[int, HeldOutLosses]]:
        """Return the held-out loss of each lane that this rank leads, if it is due."""
        found, mounted = [], self._model.mounted[:]
        for lane in (each for each in lanes if self._placement.ranks_of[each][0] == self._world.rank):
            if (rows := self._held_out_due(lane)) is not None:
                self._model.mount(self._weights[module] for module in lane.modules)
                found.append((lane.number, held_out_losses(self._model, rows)))
        self._model.mount(mounted)
        return found

    def _save(
        self, module: str, losses: dict[Lane, float], held_out: dict[int, HeldOutLosses], steps: int
    ) -> list[SignedContribution]:
        """Save a module's optimiser, and sign its change once for each lane, so each path gets its tokens and loss."""
        assert self._inner
        ours = {lane: loss for lane, loss in losses.items() if module in lane.modules}
        try:
            payload, norm = Anchor(self._weights_of(module), FLOAT32).pseudo_gradient(self._weights[module].read())
        except Diverged:
            raise self._divergence(module) from None
        if not all(0 <= loss <= MAX_LOSS for loss in ours.values()):
            raise self._divergence(module)
        file = self._optimisers(self._serial) / f"{module}.safetensors"
        write_arrays(file, StepRecord(serial=self._serial), self._inner.export_state(module))
        blob = self._folder.store.put(payload)
        measured = {} if self._folder.modules[module] else held_out  # it travels with the first slot
        return [
            self._sign(lane, module, PseudoGradient(lane.path, steps, loss, blob, norm, *measured.get(lane.number, ())))
            for lane, loss in ours.items()
        ]

    def _write_record(self, offers: list[SignedContribution]) -> None:
        phase, texts = self._folder.phase, tuple(each.text for each in offers)
        record = StepRecord(
            serial=self._serial,
            since=phase.since,
            paths=phase.paths,
            data=data_id(phase),
            positions=self._positions,
            offers=texts,
        )
        write_arrays(self._record_file, record, {})
        current = self._optimisers(self._serial)
        for older in set(current.parent.iterdir()) - {current}:
            shutil.rmtree(older, ignore_errors=True)
