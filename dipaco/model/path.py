"""A path is an ordinary transformers model. Its trainable parameters are views into one flat buffer for each slot.

Frozen parameters are in no slot, so no payload, state or optimiser ever sees them.
"""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from torch.nn import functional

from dipaco.model.adapters import AdaptedNetwork, read_base
from dipaco.model.memory import inference_bits
from dipaco.model.micro_batches import IGNORED, regrouped
from dipaco.model.network import build_network, evaluation_attention_for, use_attention
from dipaco.run.base_model import BaseFiles, Bits
from dipaco.run.errors import Invalid
from dipaco.run.folder import RunFolder
from dipaco.run.footprint import inferred_at_once, scored_at_once
from dipaco.run.local_base import base_paths, obtain_base
from dipaco.run.model_config import ModelConfig
from dipaco.run.token_marks import Marked, count_targets, has_marks
from dipaco.run.topology import Shapes, Topology, divide

PROBED_AT_ONCE = 2100  # tokens
COPIED_AT_ONCE = 1 << 22
logger = logging.getLogger(__name__)


def parameter_shapes(config: ModelConfig) -> Shapes:
    if config.base:
        return _shapes(AdaptedNetwork(config, torch.device("meta"), 16).network)
    with torch.device("meta"):
        return _shapes(build_network(config))


class Weights:
    """One module's parameters, as views into one flat buffer."""

    def __init__(self, slot: int, parameters: Mapping[str, torch.nn.Parameter]) -> None:
        self.slot = slot
        self.parameters = parameters
        self.buffer = torch.cat([each.detach().flatten() for each in parameters.values()])
        views = self.buffer.split([each.numel() for each in parameters.values()])
        for parameter, view in zip(parameters.values(), views, strict=True):
            parameter.data = view.view_as(parameter)

    def read(self) -> NDArray[np.float32]:
        return self.buffer.to("cpu", copy=True).numpy()

    def write(self, weights: NDArray[np.float32]) -> None:
        copy_into(self.buffer, weights)


class PathModel:
    """Holds one path at a time. To change path, write other weights into its slots, or mount other `Weights`."""

    def __init__(
        self, config: ModelConfig, topology: Topology, device: torch.device, seed: int = 0, bits: Bits | None = None
    ) -> None:
        """A base is held in `bits`. The default leaves no room for training."""
        self.bits = bits or inference_bits(config, device)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.adapted = AdaptedNetwork(config, device, self.bits) if config.base else None
            self.network = self.adapted.network if self.adapted else build_network(config)
        listed = [(each.name, each.shape) for slot in topology.slots for each in slot.parameters]
        expected = [
            (each.name, each.shape) for slot in divide(config, _shapes(self.network)) for each in slot.parameters
        ]
        if sorted(listed) != sorted(expected):
            raise Invalid("The run's table of parameters doesn't fit this version's model. Upgrade dipaco-peer.")
        if not self.adapted:
            torch.nn.Module.to(self.network, device)
        use_attention(self.network, evaluation_attention_for(device))
        self.config = config
        self.device = device
        self._probed_at_once = inferred_at_once(config, PROBED_AT_ONCE)
        self._base_losses: dict[bytes, float] = {}
        self._lacks_frozen = bool(config.frozen_parameters)
        named = {name: each for name, each in self.network.named_parameters() if not each.is_meta}
        self.mounted = [
            Weights(number, {each.name: named[each.name] for each in slot.parameters})
            for number, slot in enumerate(topology.slots)
        ]
        trainable = dict(listed)
        self.frozen = {name: each.requires_grad_(False) for name, each in named.items() if name not in trainable}
        uses = defaultdict(list)
        for name, parameter in self.network.named_parameters(remove_duplicate=False):
            owner, _, attribute = name.rpartition(".")
            uses[parameter].append((self.network.get_submodule(owner), attribute))
        self._uses = {name: uses[parameter] for name, parameter in named.items()}

    @classmethod
    def of_run(cls, folder: RunFolder, device: torch.device, bits: Bits | None = None) -> "PathModel":
        """Build a run's model with its frozen parameters loaded. The slots have yet to be written."""
        model = cls(folder.config.model, folder.topology, device, bits=bits)
        obtain_base(folder)
        model.load_frozen(folder)
        return model

    def encode_frozen(self) -> bytes:
        return safetensors.torch.save({name: each.detach().cpu() for name, each in self.frozen.items()})

    def load_base(self, pinned: BaseFiles | None, source: str = "the run's base") -> None:
        """Read the base from the cache, if there is one to read. Raises `Missing` if a file is absent or damaged."""
        if pinned and self._lacks_frozen:
            assert self.adapted and self.config.base
            if self.bits < 16:
                logger.info("Holding the base in %d bits, which gives slightly higher losses than 16.", self.bits)
            self.adapted.load(read_base(self.config.base, base_paths(pinned), source))
            self._lacks_frozen = False

    def load_frozen(self, folder: RunFolder) -> None:
        """Read the run's frozen parameters, once. Raises `Missing` if their file is absent or damaged."""
        self.load_base(folder.manifest.base)
        if (blob := folder.manifest.frozen) is None or not self._lacks_frozen:
            return
        folder.store.chunk_hashes(blob)  # checks the file against its id
        try:
            with safe_open(folder.store.path(blob), "pt") as file:
                for name, parameter in self.frozen.items():
                    stored = file.get_tensor(name)
                    if (stored.shape, stored.dtype) != (parameter.shape, parameter.dtype):
                        raise SafetensorError(name)
                    parameter.copy_(stored)
        except SafetensorError:
            raise Invalid(f"{folder.store.path(blob)} doesn't hold the frozen parameters of this run's model") from None
        self._lacks_frozen = False

    def read(self, slot: int) -> NDArray[np.float32]:
        return self.mounted[slot].read()

    def write(self, slot: int, weights: NDArray[np.float32]) -> None:
        self.mounted[slot].write(weights)

    def blank(self, slot: int) -> Weights:
        """Allocate zeroed weights for another module of the slot."""
        like = self.mounted[slot].parameters
        return Weights(slot, {name: torch.nn.Parameter(torch.zeros_like(each)) for name, each in like.items()})

    def mount(self, modules: Iterable[Weights]) -> None:
        """Make the network compute with these modules' parameters, without copying them."""
        for weights in (each for each in modules if each is not self.mounted[each.slot]):
            self.mounted[weights.slot] = weights
            for name, parameter in weights.parameters.items():
                for owner, attribute in self._uses[name]:
                    setattr(owner, attribute, parameter)

    def tensor(self, tokens: NDArray[np.int64 | np.float32]) -> torch.Tensor:
        if self.device.type == "cuda":  # from pinned memory, the copy needn't wait for the step before
            return torch.from_numpy(tokens).pin_memory().to(self.device, non_blocking=True)
        return torch.from_numpy(tokens).to(self.device)

    @torch.no_grad()
    def losses(self, sequences: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return each sequence's mean loss. It is in float32 on any device, as probes read small differences."""
        if has_marks(sequences):
            return self._losses_of_conversations(sequences)
        parts = self.tensor(sequences).split(max(1, self._probed_at_once // sequences.shape[1]))
        means = [self.token_losses(part[:, :-1], part[:, 1:]).mean(1) for part in parts]
        return torch.cat(means).cpu().numpy().astype(np.float64)

    def _losses_of_conversations(self, rows: Marked) -> NDArray[np.float64]:
        """Return each row's summed loss over the targets of an average row, so their mean is that of all targets."""
        sums = np.zeros(len(rows))
        for inputs, targets, numbers in regrouped(rows, self._probed_at_once, self.device):
            np.add.at(sums, numbers, self.token_losses(self.tensor(inputs), self.tensor(targets)).sum(1).cpu().numpy())
        return sums * len(rows) / count_targets(rows)

    def base_loss(self, sequences: NDArray[np.int64]) -> float:
        """Return the mean loss of the base without its adapters. That never changes, so it is computed once."""
        assert self.adapted
        if (name := hashlib.sha256(sequences.tobytes()).digest()) not in self._base_losses:
            with self.adapted.without_adapters():
                self._base_losses[name] = float(self.losses(sequences).mean())
        return self._base_losses[name]

    @torch.no_grad()
    def token_losses(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Return the loss of each target, and 0 where it is `IGNORED`. Logits are made in chunks."""
        counted, at_once = targets != IGNORED, scored_at_once(self.config)
        pieces = zip(self.hidden_states(inputs)[counted].split(at_once), targets[counted].split(at_once), strict=True)
        losses = torch.zeros(targets.shape, device=targets.device)
        if counted.any():
            losses[counted] = torch.cat(
                [
                    functional.cross_entropy(self.logits(states).float(), wanted, reduction="none")
                    for states, wanted in pieces
                ]
            )
        return losses

    def hidden_states(self, inputs: torch.Tensor) -> torch.Tensor:
        if self.adapted:
            return self.adapted.hidden_states(inputs)
        states: torch.Tensor = self.network.base_model(input_ids=inputs).last_hidden_state
        return states

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        """Return the logits of some of `hidden_states`, which are shaped (tokens, width)."""
        logits: torch.Tensor = (self.adapted.logits if self.adapted else self.network.get_output_embeddings())(states)
        return logits


def copy_into(buffer: torch.Tensor, values: NDArray[np.float32]) -> None:
    """torch won't view a read-only array, so such a one is copied twice. Pieces keep that copy small."""
    for start in range(0, len(buffer), COPIED_AT_ONCE):
        piece = np.require(values[start : start + COPIED_AT_ONCE], requirements=["WRITEABLE"])
        buffer[start : start + COPIED_AT_ONCE].copy_(torch.from_numpy(piece))


def _shapes(network: torch.nn.Module) -> Shapes:
    """Return the shapes of all parameters but a base's."""
    return {name: tuple(each.shape) for name, each in network.named_parameters() if each.requires_grad}
