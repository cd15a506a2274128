"""Gradient accumulation: forward and backward passes over micro-batches, compiled or replayed as CUDA graphs."""

import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import platformdirs
import torch
from torch._dynamo.exc import TorchDynamoException
from torch._inductor.runtime.cache_dir_utils import default_cache_dir
from torch.nn import functional
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from dipaco.distributed.reducer import Reducer
from dipaco.model.device import from_environment, precision_for
from dipaco.model.gpu_inventory import gpu_of
from dipaco.model.memory import fits_for, is_out_of_memory, no_room
from dipaco.model.micro_batches import IGNORED, regrouped
from dipaco.model.network import attention_for, masked, use_attention
from dipaco.model.path import PathModel
from dipaco.run.config import Config
from dipaco.run.errors import DipacoError, plain
from dipaco.run.footprint import scored_at_once
from dipaco.run.token_marks import Marked

# Compiling saves passes over activations. After so many, it has earned its cost with an empty cache.
ACTIVATIONS_TO_BREAK_EVEN = {"cpu": 2e10, "cuda": 1e12}
TIMES_AS_MANY_IN_FLOAT32 = 5  # there are no conversions to save, and the products take longer
SHARE_BEFORE_A_VOLUNTEER_COMPILES = 0.1
MOST_TOKENS_TIMES_PARAMETERS = 1 << 36  # in a step; with more, the launches hide behind the arithmetic
MOST_ACTIVATIONS = 1 << 27  # a CUDA graph keeps its memory to itself
CPU_TOKENS_SCORED_AT_ONCE = 256  # their logits stay in the cache, and the products are still at full speed

Step = Callable[[torch.Tensor], torch.Tensor]
Pair = tuple[torch.Tensor, torch.Tensor]
logger = logging.getLogger(__name__)


def tokens_before_compiling(config: Config, device: torch.device, tokens: int, repeatable: bool) -> float:
    """Return when to compile in a job of `tokens`. A volunteer waits: it may leave soon, and wants a first step."""
    if (wish := from_environment("DIPACO_COMPILE", ("always", "never"))) is not None:
        return 0 if wish == "always" else math.inf
    break_even = ACTIVATIONS_TO_BREAK_EVEN.get(device.type, math.inf) / config.model.token_activations
    if precision_for(config.model, device) == torch.float32:
        break_even *= TIMES_AS_MANY_IN_FLOAT32
    if tokens < break_even or (device.type == "cuda" and not gpu_of(device).has_triton):
        return math.inf
    return 0 if repeatable else SHARE_BEFORE_A_VOLUNTEER_COMPILES * break_even


def compile_for_any_batch(function: Callable[..., Any], dimensions: int) -> Callable[..., Any]:
    """Compile a function once for every size of its tensors' first `dimensions`."""
    # torch's own place is among the temporary files, which a reboot clears.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(platformdirs.user_cache_path("dipaco") / "compiled")
    # No worker processes, each with its own torch, and no kernel chosen by a timing if that could change a sum.
    options: dict[str, Any] = {"compile_threads": 1, "deterministic": True}
    compiled = torch.compile(function, fullgraph=True, dynamic=False, options=options)

    def call(*arguments: Any, **named: Any) -> Any:
        for tensor in tree_leaves((arguments, named)):
            if isinstance(tensor, torch.Tensor):
                for dimension in range(min(dimensions, tensor.ndim)):
                    torch._dynamo.maybe_mark_dynamic(tensor, dimension)
        return compiled(*arguments, **named)

    return call


def cuda_graphs_pay(config: Config, device: torch.device) -> bool:
    return (
        device.type == "cuda"
        and not config.model.base  # its code may wait for the GPU
        and config.step_tokens * config.model.path_parameters <= MOST_TOKENS_TIMES_PARAMETERS
        and config.step_tokens * config.model.token_activations <= MOST_ACTIVATIONS
    )


class CudaGraphs:
    """Captures a step as one CUDA graph for each shape of batch. They run in turn, so they share a memory pool."""

    def __init__(self) -> None:
        self._recorded: dict[torch.Size, tuple[torch.cuda.CUDAGraph, torch.Tensor, torch.Tensor]] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def run(self, step: Step, batch: torch.Tensor) -> torch.Tensor:
        with torch.cuda.device(batch.device):
            if batch.shape in self._recorded:
                graph, given, loss = self._recorded[batch.shape]
                given.copy_(batch)
                graph.replay()
                return loss.clone()
            first_loss = step(batch)  # loads the kernels, which can't happen during a capture
            graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
            with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
                loss = step(batch)
            self._recorded[batch.shape] = graph, batch, loss
            return first_loss


class Passes:
    """The forward and backward pass over one micro-batch."""

    def __init__(self, model: PathModel, precision: torch.dtype, longest: int, reducer: Reducer) -> None:
        self._reducer = reducer
        self._model = model
        self._blocks: list[torch.nn.Module] = [
            each for each in model.network.modules() if isinstance(each, GradientCheckpointingLayer)
        ]
        self._attention = attention_for(model.device, precision, longest)
        if model.adapted:
            self._blocks, self._attention = model.adapted.blocks, masked(self._attention)
        self._scored_at_once = scored_at_once(model.config)
        if model.device.type == "cpu" and not model.adapted:
            self._scored_at_once = min(self._scored_at_once, CPU_TOKENS_SCORED_AT_ONCE)
        self._precision = precision
        mixed = precision != torch.float32
        self._autocast = partial(torch.autocast, model.device.type, precision if mixed else None, mixed, False)
        self.use_compiler(False)

    def use_compiler(self, compiled: bool) -> None:
        """Turn compilation on or off. The blocks share one, so its cost doesn't grow with the depth."""
        self.compiled = compiled
        self._run_block: Callable[..., Any] = compile_for_any_batch(_run_block, 2) if compiled else _run_block
        self._cross_entropy: Callable[..., Pair] = (
            compile_for_any_batch(cross_entropy, 1) if compiled else cross_entropy
        )

    def add_gradients(
        self,
        inputs: torch.Tensor,
        targets: torch.Tensor,
        weight: torch.Tensor,
        recompute: bool,
        counted: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Add the gradients of the summed loss times `weight`, and return that sum. Logits are made in chunks.

        With `counted`, they are made only for the targets at those flat indices.
        """
        model = self._model
        with self._training(recompute):
            with self._autocast():
                states = model.hidden_states(inputs).flatten(0, 1)
            if counted is not None:
                states, targets = states.index_select(0, counted), targets.flatten()[counted]
            count = -(-len(states) // self._scored_at_once)
            pieces = zip(states.detach().tensor_split(count), targets.flatten().tensor_split(count), strict=True)
            through_head = self._through_adapted_head if model.adapted else self._through_linear_head
            losses, gradients = zip(*through_head(pieces, weight), strict=True)
            self._reducer.done_with(
                () if model.config.tie_embeddings else model.network.get_output_embeddings().parameters()
            )
            states.backward(gradients[0] if count == 1 else torch.cat(gradients))
        return torch.stack(losses).sum()

    @torch.no_grad()
    def _through_linear_head(self, pieces: Iterable[Pair], weight: torch.Tensor) -> list[Pair]:
        """Return the loss and the states' gradient for each piece of states and targets, and add the head's gradient.

        Autograd would keep four tensors of the logits' size, and make one of the head's size for every piece.
        """
        head, results = self._model.network.get_output_embeddings().weight, []
        matrix = head.to(self._precision)
        for states, targets in pieces:
            inputs = states.to(self._precision)
            loss, gradient = self._cross_entropy(inputs @ matrix.T, targets.contiguous(), weight)
            if head.requires_grad and matrix is head:
                head.grad.addmm_(gradient.T, inputs)
            elif head.requires_grad:
                head.grad.add_(gradient.T @ inputs)
            results.append((loss, (gradient @ matrix).to(states.dtype)))
        return results

    def _through_adapted_head(self, pieces: Iterable[Pair], weight: torch.Tensor) -> list[Pair]:
        """Do the same by autograd, as a base's own code makes its logits."""
        results = list[Any]()
        for states, targets in pieces:
            with self._autocast():
                logits = self._model.logits(states.requires_grad_())
                loss = functional.cross_entropy(logits.float(), targets, reduction="sum")
            del logits
            with self._reducer.no_sync():
                loss.backward(weight)
            results.append((loss.detach(), states.grad))
        return results

    @contextmanager
    def _training(self, recompute: bool) -> Iterator[None]:
        """Put in training's attention and block wrappers for a while. Otherwise the network is an ordinary one."""
        run = self._run_block
        if recompute:
            run = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
        usual = use_attention(self._model.network, self._attention)
        for block in self._blocks:
            block.forward = partial(run, block)
        try:
            yield
        finally:
            use_attention(self._model.network, usual)
            for block in self._blocks:
                del block.forward


def _run_block(block: torch.nn.Module, *arguments: Any, **named: Any) -> Any:
    return type(block).forward(block, *arguments, **named)


def cross_entropy(logits: torch.Tensor, targets: torch.Tensor, weight: torch.Tensor) -> Pair:
    """Return the summed loss, and the logits' gradient of that times `weight`."""
    chosen, chances = targets[:, None], logits.softmax(1, torch.float32)
    # The largest chance can't underflow, as the target's may.
    loss = (logits.amax(1).float() - logits.gather(1, chosen)[:, 0] - chances.amax(1).log()).sum()
    if logits.is_cpu and not torch.compiler.is_compiling():
        chances.scatter_add_(1, chosen, chances.new_full(chosen.shape, -1))
    else:  # a scatter can't be fused, and a GPU's repeatable one sorts
        chances.sub_((torch.arange(logits.shape[1], device=logits.device) == chosen).float())
    return loss, chances.mul_(weight).to(logits.dtype)


class Accumulator:
    """Splits a batch into micro-batches that fit the device, and makes them smaller if memory runs out."""

    def __init__(self, model: PathModel, config: Config, precision: torch.dtype, reducer: Reducer) -> None:
        self._model = model
        self._config = config
        self._reducer = reducer
        self.fits = fits_for(config, model.device)  # the first is in use
        self.passes = Passes(model, precision, config.buckets[-1], reducer)
        self.can_compile = not config.model.base or config.model.base.regular  # others differ from block to block

    def add(self, batch: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """Add the gradients of the summed loss times `weight`, and return that sum."""
        loss, parts = torch.zeros((), device=batch.device), self._micro_batches(batch)
        for part in parts:
            with nullcontext() if part is parts[-1] else self._reducer.no_sync():
                loss += self.passes.add_gradients(part[:, :-1], part[:, 1:], weight, self.fits[0].recompute)
        return loss

    def add_conversations(self, rows: Marked, weight: torch.Tensor) -> torch.Tensor:
        """Do what `add` does, for rows with marks."""
        loss, fit = torch.zeros((), device=weight.device), self.fits[0]
        parts = regrouped(rows, fit.tokens, weight.device)
        for part in parts:
            arrays = part.inputs, part.targets, np.flatnonzero(part.targets != IGNORED)
            inputs, targets, counted = map(self._model.tensor, arrays)
            with nullcontext() if part is parts[-1] else self._reducer.no_sync():
                loss += self.passes.add_gradients(inputs, targets, weight, fit.recompute, counted)
        return loss

    def use_compiler(self, wanted: bool, config: Config) -> None:
        """Compile on blank batches: kernels suit their first shape, which mustn't depend on where a run resumes."""
        self.passes.use_compiler(wanted)
        if wanted:
            logger.info("Compiling the model. That takes about a minute the first time, and seconds after that.")
            for length in reversed(config.buckets):
                blank = self._model.tensor(np.zeros((config.step_tokens // length, length + 1), np.int64))
                with self._reducer.no_sync():
                    self.add(self._micro_batches(blank)[0], torch.zeros((), device=blank.device))

    def recover_from(self, error: RuntimeError | OSError) -> None:
        """Prepare to try the step again, with less memory or uncompiled. Raises if neither can help."""
        device = self._model.device
        if is_out_of_memory(error):
            if self._reducer.has_sent:
                raise DipacoError(
                    f"{device} ran out of memory late in a step that other ranks share. Close other programs that "
                    "use it, and run the same command again."
                ) from None
            if len(self.fits) == 1:
                raise no_room(self._config, device) from None
            del self.fits[0]
            logger.warning("%s ran out of memory. Going on with %s.", device, self.fits[0])
        elif self.passes.compiled and not self._reducer.has_sent and isinstance(error, TorchDynamoException | OSError):
            self.can_compile = False
            logger.warning(
                "Training goes on uncompiled, and so more slowly: %s. The compiler needs %s. "
                "DIPACO_COMPILE=never skips the attempt.",
                plain(" ".join(str(error).strip().partition("\n\n")[0].split())),
                "g++ or clang++" if device.type == "cpu" else "gcc, Python's headers and a card from 2018 on",
            )
        else:
            raise error

    def _micro_batches(self, batch: torch.Tensor) -> tuple[torch.Tensor, ...]:
        at_once = max(1, self.fits[0].tokens // (batch.shape[1] - 1))
        return batch.tensor_split(-(-len(batch) // at_once)) if len(batch) else ()
