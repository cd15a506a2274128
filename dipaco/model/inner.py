"""The inner loop: optimiser steps on one path, or on several at once. Its state is never sent to a swarm."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from dipaco.distributed.collectives import OptionalGroup
from dipaco.distributed.reducer import ModuleReplicas, Reducer
from dipaco.model.accumulator import Accumulator, CudaGraphs, cuda_graphs_pay, tokens_before_compiling
from dipaco.model.device import precision_for
from dipaco.model.optimiser import Optimiser, Tables
from dipaco.model.path import PathModel, Weights, copy_into
from dipaco.run.config import Config
from dipaco.run.token_marks import Marked, count_targets, has_marks

Arrays = Mapping[str, NDArray[np.float32]]
Route = Sequence[str]
"""A path's modules."""
Batch = torch.Tensor | Marked
"""Rows with marks stay on the host, where they are regrouped."""

FIRST_LOSS_SCALE = 2.0**16
LOSS_SCALE_GROWTH = 2 ** (1 / 1000)


@dataclass(frozen=True)
class ModuleBuffers:
    """The modules that a loop trains, and the ranks that hold each of them too."""

    weights: Mapping[str, Weights]
    groups: Mapping[str, OptionalGroup]
    everyone: OptionalGroup

    @classmethod
    def of_slots(cls, model: PathModel, group: OptionalGroup = None) -> "ModuleBuffers":
        """Return the modules that are in the model's slots, named by the slots' numbers."""
        weights = {str(each.slot): each for each in model.mounted}
        return cls(weights, dict.fromkeys(weights, group), group)


class InnerLoop:
    def __init__(
        self,
        model: PathModel,
        config: Config,
        repeatable: bool = True,
        tokens: int | None = None,
        modules: ModuleBuffers | None = None,
    ) -> None:
        """`tokens` is the length of the job, if it isn't the whole run."""
        self._model = model
        self._repeatable = repeatable
        self._tokens = tokens
        self._modules = modules = modules or ModuleBuffers.of_slots(model)
        precision = precision_for(model.config, model.device)
        self._reducer = Reducer(_replicas_of(model, modules), modules.everyone)
        self._accumulator = Accumulator(model, config, precision, self._reducer)
        tables = _tables_of(model)
        self._optimisers = {
            name: Optimiser(each.parameters, tables, config, precision) for name, each in modules.weights.items()
        }
        self._scales_loss = any(self._reducer.everyone.gather(precision == torch.float16))
        self._loss_scale = torch.empty((), device=model.device)
        self._rate = torch.zeros((), device=model.device)
        self._tokens_done = 0
        self._has_reduced = False  # other ranks have this step's sums, so it can't be tried again
        self.fits = self._accumulator.fits
        self.restore_state({})
        self.follow(config)

    @property
    def compiled(self) -> bool:
        return self._accumulator.passes.compiled

    def follow(self, config: Config) -> None:
        """Switch to settings that the organiser has changed."""
        self._config, device = config, self._model.device
        tokens = self._tokens or config.whole_tokens
        self._compile_after = tokens_before_compiling(config, device, tokens, self._repeatable)
        self._reset_cuda_graphs()

    def step(self, sequences: NDArray[np.int64], learning_rate: float) -> torch.Tensor:
        """Train on one batch. The mean loss stays on the device, so that a step needn't wait for it."""
        return self.step_paths([list(self._modules.weights)], [sequences], learning_rate)[0] / count_targets(sequences)

    def step_paths(self, routes: Sequence[Route], batches: Sequence[NDArray[np.int64]], rate: float) -> torch.Tensor:
        """Take one step on a batch for each path, summed with other ranks'. Return each of our summed losses."""
        while True:
            try:
                wanted = self._accumulator.can_compile and self._tokens_done >= self._compile_after
                if self.compiled != wanted:
                    self._reset_cuda_graphs()
                    self._accumulator.use_compiler(wanted, self._config)
                ready: list[Batch] = [each if has_marks(each) else self._model.tensor(each) for each in batches]
                self._rate.fill_(rate)
                if self._graphs and len(ready) == 1 and isinstance(ready[0], torch.Tensor):
                    losses = self._graphs.run(partial(self._step, routes), ready[0])
                else:
                    losses = self._step(routes, *ready)
            except (RuntimeError, OSError) as error:
                if self._has_reduced:
                    raise
                self._accumulator.recover_from(error)
                self._reset_cuda_graphs()
            else:
                self._tokens_done += self._config.step_tokens
                return losses

    def write(self, slot: int, weights: NDArray[np.float32]) -> None:
        """Replace a slot's weights, and keep its optimiser state."""
        self._model.write(slot, weights)

    def clear_momentum(self, slot: int) -> None:
        """Clear a slot's momentum, because another module has moved into it.

        The old one's momentum points nowhere useful, but sibling experts have gradients of a similar size. So AdamW
        keeps its second moments, and its first steps are not the oversized ones of a fresh start.
        """
        self._optimisers[str(slot)].state["momenta"].zero_()

    def export_state(self, module: str | None = None) -> Arrays:
        return {name: buffer.cpu().numpy() for name, buffer in self._state(module).items()}

    def restore_state(self, arrays: Arrays, module: str | None = None) -> None:
        """Replace all state, or one module's. Without arrays of our shapes, that is a fresh start."""
        state = self._state(module)
        if all(name in arrays and arrays[name].shape == buffer.shape for name, buffer in state.items()):
            for name, buffer in state.items():
                copy_into(buffer, arrays[name])
        else:
            torch._foreach_zero_(list(state.values()))
            self._loss_scale.fill_(FIRST_LOSS_SCALE if self._scales_loss else 1)

    def close(self) -> None:
        self._reducer.close()

    def _state(self, module: str | None = None) -> dict[str, torch.Tensor]:
        """Return the optimisers' buffers, named by slot, as the names of modules change in a split."""
        state = {"loss_scale": self._loss_scale.view(1)}
        for name in [module] if module else self._optimisers:
            slot = self._modules.weights[name].slot
            state |= {f"{kind}/{slot}": buffer for kind, buffer in self._optimisers[name].state.items()}
        return state

    def _step(self, routes: Sequence[Route], *batches: Batch) -> torch.Tensor:
        reducer, rate, overflowed = self._reducer, self._rate, None
        weight = self._loss_scale / self._config.step_tokens
        losses = self._add_gradients(routes, batches, weight)
        self._has_reduced = self._modules.everyone is not None
        reducer.finish(weight)
        is_finite = reducer.clip(self._config.training.clip_norm).isfinite()
        if self._scales_loss:  # a step that overflows moves no weight
            reducer.zero_what_overflowed()
            self._loss_scale.mul_(torch.where(is_finite, LOSS_SCALE_GROWTH, 0.5)).clamp_(min=1)
            rate, overflowed = rate * is_finite, (~is_finite).float()
        for optimiser in self._optimisers.values():
            optimiser.step(rate, self._config, overflowed)
        self._has_reduced = False
        return losses

    def _add_gradients(self, routes: Sequence[Route], batches: Sequence[Batch], weight: torch.Tensor) -> torch.Tensor:
        reducer, weights, losses = self._reducer, self._modules.weights, [torch.zeros(0, device=weight.device)]
        reducer.clear()
        for route, batch in zip(routes, batches, strict=True):
            self._model.mount(weights[name] for name in route)
            reducer.count(batch[:, 1:].numel() if isinstance(batch, torch.Tensor) else count_targets(batch), route)
            with nullcontext() if batch is batches[-1] else reducer.no_sync():
                reducer.done_with(each for name in weights.keys() - route for each in weights[name].parameters.values())
                if isinstance(batch, torch.Tensor):
                    losses.append(self._accumulator.add(batch, weight).view(1))
                else:
                    losses.append(self._accumulator.add_conversations(batch, weight).view(1))
        return torch.cat(losses)

    def _reset_cuda_graphs(self) -> None:
        one_path_alone = self._modules.everyone is None and len(self._modules.weights) == len(self._model.mounted)
        self._graphs = CudaGraphs() if one_path_alone and cuda_graphs_pay(self._config, self._model.device) else None


def _tables_of(model: PathModel) -> Tables:
    if model.adapted:
        return Tables()
    names = {parameter: name for name, parameter in model.network.named_parameters()}
    layers = model.network.get_input_embeddings(), model.network.get_output_embeddings()
    return Tables(*(names[each.get_parameter("weight")] for each in layers))


def _replicas_of(model: PathModel, modules: ModuleBuffers) -> dict[torch.Tensor, ModuleReplicas]:
    return {
        weights.parameters[name]: ModuleReplicas(module, modules.groups[module])
        for name, _ in model.network.named_parameters()
        for module, weights in modules.weights.items()
        if name in weights.parameters
    }
