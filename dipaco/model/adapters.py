"""A frozen base model with peft's LoRA adapters on the linear layers of its blocks.

The network is built first, with real adapters and an empty base, since a volunteer has yet to fetch the base's files.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from dipaco.model.hub_kernels import import_bitsandbytes
from dipaco.model.quantised import FrozenLinear, Packed
from dipaco.model.warm_start import LOGIT_TOLERANCE, read_weights
from dipaco.run.base_model import Base, Bits
from dipaco.run.base_network import (
    adapted_layers,
    base_of,
    blocks_of,
    config_of,
    empty_network,
    is_causal,
    is_plain_linear,
    large_matrices,
    sizes_of,
)
from dipaco.run.errors import UPGRADE, Invalid, plain
from dipaco.run.model_config import ModelConfig
from dipaco.run.pretrained import require_adapter_packages

ALPHA = 32  # an adapter's product is scaled by this over the rank, so that one learning rate suits any rank
CHECKED_TOKENS = 4
MAX_BUFFER_VALUES = 1 << 28  # such as tables of positions, which no file bounds


def with_adapters(network: PreTrainedModel, rank: int) -> Any:
    """Put adapters in a network, and return peft's model around it. They start as no change."""
    import_bitsandbytes()
    from peft import LoraConfig, LoraModel  # an optional package

    layers = adapted_layers(network)
    transposed = any(isinstance(layer, Conv1D) for layer in layers.values())
    settings = LoraConfig(r=rank, lora_alpha=ALPHA, target_modules=list(layers), fan_in_fan_out=transposed)
    return LoraModel(network, settings, "default")


def checked_empty_base(config: ModelConfig) -> PreTrainedModel:
    """Build a manifest's base without weights, and check that it has the sizes that the manifest states."""
    base = config.base
    assert base
    if not is_causal(base.family):
        raise Invalid(f"The run's base is a {base.family} model, which this transformers doesn't have. {UPGRADE}")
    try:
        network = empty_network(base.family, base.settings)
        as_stated = base_of(network, base.family, base.settings, base.in_float16) == base
        as_stated &= all(getattr(config, name) == size for name, size in sizes_of(network).items())
    except Exception as error:  # each family fails in its own way
        raise Invalid(f"The run's base can't be built ({plain(str(error), 200)}). {UPGRADE}") from None
    if not as_stated or sum(each.numel() for each in network.buffers()) > MAX_BUFFER_VALUES:
        raise Invalid(f"The run's base doesn't have the sizes that its manifest states. {UPGRADE}")
    return network


def read_base(base: Base, files: Sequence[Path], source: str = "the run's base") -> PreTrainedModel:
    """Map the base's files into memory, in the dtype that they have. The system may drop those pages again."""
    return read_weights(config_of(base.family, base.settings), files, source)


class AdaptedNetwork:
    """Computes in float32, or as autocast says, from a base that is held in `bits`."""

    def __init__(self, config: ModelConfig, device: torch.device, bits: Bits) -> None:
        assert config.adapter_rank
        require_adapter_packages()
        self.network = network = checked_empty_base(config)
        self.trunk = network.get_decoder()
        self.blocks = list(blocks_of(network))
        self._device, self._bits = device, bits
        self._layers = dict(network.named_modules())  # under their names in the base's files
        self._large = {(layer, name) for layer, name, _ in large_matrices(network)}
        self._head = network.get_output_embeddings()
        self._output: Any = None  # the class of the trunk's result
        with torch.device("meta"):
            with_adapters(network, config.adapter_rank)
        for name, layer in network.named_modules():
            if name.endswith(("lora_A.default", "lora_B.default")) and device.type != "meta":
                assert isinstance(layer, nn.Linear)
                layer.to_empty(device="cpu")  # so that the seed gives the same adapters on any device
                layer.reset_parameters() if "lora_A" in name else nn.init.zeros_(layer.weight)
                layer.to(device)

    def load(self, base: PreTrainedModel) -> None:
        """Take the weights of `read_base`, a layer at a time."""
        names = {layer: name for name, layer in self.network.named_modules()}
        on_device: dict[torch.Tensor, torch.Tensor] = {}  # a tied head and embedding stay one tensor
        for name, loaded in base.requires_grad_(False).named_modules():
            layer, home = self._layers[name], self._device
            if isinstance(layer, nn.Embedding):
                home = self._load_embedding(layer, loaded.weight, on_device)
            elif is_plain_linear(layer) and (layer is self._head or (layer, "weight") in self._large):
                self.network.set_submodule(names[layer], self._frozen_linear(layer, loaded, on_device))
            else:
                self._load_other(layer, loaded)
            for key, buffer in loaded.named_buffers(recurse=False):
                setattr(layer, key, _widened(buffer).to(home))

    @contextmanager
    def without_adapters(self) -> Iterator[None]:
        """Compute with the base alone. peft's own switch would also change which parameters get gradients."""
        scalings: list[Any] = [layer.scaling for layer in self.network.modules() if hasattr(layer, "lora_A")]
        usual = [dict(each) for each in scalings]
        for each in scalings:
            each["default"] = 0
        try:
            yield
        finally:
            for each, before in zip(scalings, usual, strict=True):
                each.update(before)

    def bypass_peft(self) -> None:
        """Apply the adapters directly from now on. On one token, peft's checks take longer than their products."""
        layers: list[Any] = [layer for layer in self.network.modules() if hasattr(layer, "lora_A")]
        for layer in layers:
            parts = layer.base_layer, layer.lora_A["default"], layer.lora_B["default"], layer.scaling
            layer.forward = partial(_adapted_outputs, *parts)

    def hidden_states(self, inputs: torch.Tensor) -> torch.Tensor:
        output = self.trunk(input_ids=inputs)
        self._output = type(output)
        states: torch.Tensor = output.last_hidden_state
        return states

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        """Run the network with these states as its trunk's result, since many families cap or scale their logits."""
        self.trunk.forward = lambda *_, **__: self._output(last_hidden_state=states[None])
        try:
            inputs = torch.zeros((1, len(states)), dtype=torch.int64, device=states.device)
            logits: torch.Tensor = self.network(input_ids=inputs).logits[0]
        finally:
            del self.trunk.forward
        return logits

    @torch.no_grad()
    def check_causal(self, vocabulary: int) -> None:
        """Raise ValueError unless a few tokens show a causal model."""
        tokens = torch.linspace(0, vocabulary - 1, CHECKED_TOKENS, device=self._device).long().repeat(2, 1)
        tokens[1, -1] //= 2
        logits = self.logits(self.hidden_states(tokens).flatten(0, 1)).view(2, CHECKED_TOKENS, -1)
        if not logits.isfinite().all():
            raise ValueError("it gives numbers that aren't finite")
        if (logits[0, :-1] - logits[1, :-1]).abs().max() > LOGIT_TOLERANCE * logits.abs().max():
            raise ValueError("its tokens see those after them")

    def _load_embedding(
        self, layer: nn.Embedding, weight: torch.Tensor, on_device: dict[torch.Tensor, torch.Tensor]
    ) -> torch.device:
        """Keep it in 16 bits, and return where. A card with a quantised base has no room, and a look-up is cheap."""
        home = self._device if self._bits == 16 else torch.device("cpu")
        layer.weight = nn.Parameter(on_device.setdefault(weight, in_16_bits(weight).to(home)), requires_grad=False)
        layer.register_forward_pre_hook(
            lambda _, *inputs: tree_map_only(torch.Tensor, lambda each: each.to(home), inputs), with_kwargs=True
        )
        layer.register_forward_hook(lambda _, __, output: output.to(self._device, torch.float32))
        return home

    def _frozen_linear(
        self, layer: nn.Module, loaded: Any, on_device: dict[torch.Tensor, torch.Tensor]
    ) -> FrozenLinear:
        frozen = FrozenLinear(8 if layer is self._head and self._bits == 4 else self._bits)  # 4 would cost it much
        weight = in_16_bits(on_device.get(loaded.weight, loaded.weight))
        frozen.packed.hold(weight.T if isinstance(layer, Conv1D) else weight, self._device)
        frozen.bias = None if loaded.bias is None else loaded.bias.to(self._device, torch.float32)
        return frozen

    def _load_other(self, layer: nn.Module, loaded: nn.Module) -> None:
        for name, weight in loaded.named_parameters(recurse=False):
            if (layer, name) in self._large:
                packed = Packed(self._bits)
                packed.hold(in_16_bits(weight), self._device)
                setattr(layer, name, nn.Parameter(torch.empty(0, device=self._device), requires_grad=False))
                parametrize.register_parametrization(layer, name, packed, unsafe=True)
            else:
                setattr(layer, name, nn.Parameter(_widened(weight).to(self._device), requires_grad=False))


def _adapted_outputs(
    base: nn.Module, down: nn.Linear, up: nn.Linear, scaling: dict[str, float], inputs: torch.Tensor
) -> torch.Tensor:
    change = functional.linear(functional.linear(inputs, down.weight), up.weight)
    return torch.add(base(inputs), change, alpha=scaling["default"])


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


def in_16_bits(weight: torch.Tensor) -> torch.Tensor:
    return weight.detach().to(torch.float16 if weight.dtype == torch.float32 else weight.dtype)
