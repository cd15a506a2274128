"""One path as an ordinary model, whose tensors are made one at a time so that a large base is never all in memory."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import safe_open
from transformers import GenerationConfig, PreTrainedModel, TokenizersBackend

from dipaco.averaging.codec import Vector
from dipaco.data.tokenizer import Tokenizer
from dipaco.model.adapters import in_16_bits
from dipaco.model.path import PathModel
from dipaco.model.warm_start import from_tensors
from dipaco.run.base_network import adapted_layers, config_of
from dipaco.run.folder import RunFolder
from dipaco.run.local_base import base_paths, obtain_base
from dipaco.run.markers import Markers

Tensors = Iterator[tuple[str, torch.Tensor]]


def trained_part(folder: RunFolder, weights: Iterable[Vector]) -> PathModel:
    """Return a path with these weights in its slots, and without its frozen parameters or its base."""
    model = PathModel(folder.config.model, folder.topology, torch.device("cpu"), bits=16)
    for slot, each in enumerate(weights):
        model.write(slot, each)
    return model


class Checkpoint:
    """`network` has the config and the shapes. Read the weights from `tensors`, which adds any adapters to them."""

    def __init__(self, folder: RunFolder, tokenizer: Tokenizer, weights: Iterable[Vector]) -> None:
        model = trained_part(folder, weights)
        self.network = model.network
        self._adapters: dict[str, Any] = {}  # by the name of the weight that each adds to
        self._stored: dict[int, tuple[Path, str, torch.Tensor]] = {}  # by their addresses
        self._has_base = bool(model.adapted)
        if (base := folder.config.model.base) and folder.manifest.base:
            obtain_base(folder)
            files = base_paths(folder.manifest.base)
            mapped = [(file, *each) for file in files for each in safetensors.torch.load_file(file).items()]
            self._stored = {tensor.data_ptr(): (file, name, tensor) for file, name, tensor in mapped}
            tensors = {name: tensor for _, name, tensor in mapped}
            self.network = from_tensors(config_of(base.family, base.settings), tensors, "the run's base")
            self._adapters = {
                f"{name}.weight": model.network.get_submodule(name) for name in adapted_layers(self.network)
            }
        else:
            model.load_frozen(folder)
        self._narrows = self._has_base and self.network.dtype == torch.float32
        self.dtype = torch.float16 if self._narrows else self.network.dtype
        _prepare_for_inference(self.network, tokenizer, self.dtype)

    def shapes(self) -> dict[str, torch.Size]:
        return {name: each.shape for name, each in self._untied().items()}

    def tensors(self, with_adapters: bool = True) -> Tensors:
        for name, each in self._untied().items():
            tensor = self._mapped_anew(each.detach())
            if self._narrows and isinstance(each, torch.nn.Parameter):
                tensor = in_16_bits(tensor)
            if with_adapters and name in self._adapters:
                with torch.no_grad():
                    tensor = self._adapters[name].get_delta_weight("default").add_(tensor).to(tensor.dtype)
            yield name, tensor

    def in_memory(self) -> PreTrainedModel:
        """Return the model itself. That uses this object up."""
        held = self._untied()
        for name, tensor in self.tensors():
            held[name].data = tensor
        return self.network

    def _untied(self) -> dict[str, torch.Tensor]:
        """Return the state without the second name of a tied weight."""
        first: dict[torch.Tensor, str] = {}
        for name, each in self.network.state_dict(keep_vars=True).items():
            first.setdefault(each, name)
        return {name: each for each, name in first.items()}

    def _mapped_anew(self, tensor: torch.Tensor) -> torch.Tensor:
        """Map a base's tensor by itself, so that its pages leave memory with it. The network's stay unread."""
        if found := self._stored.get(tensor.data_ptr()):
            file, name, stored = found
            if (stored.shape, stored.stride()) == (tensor.shape, tensor.stride()):
                with safe_open(file, "pt") as opened:
                    tensor = opened.get_tensor(name)
        return tensor


def _prepare_for_inference(network: PreTrainedModel, tokenizer: Tokenizer, dtype: torch.dtype) -> None:
    roles, stops = _roles(tokenizer), tokenizer.stops
    starts = tokenizer.start_of_document, (tokenizer.markers or Markers()).bos_token_id, roles.get("bos_token")
    ids = {
        "bos_token_id": next((each for each in starts if each is not None), tokenizer.end_of_document),
        "eos_token_id": stops if len(stops) > 1 else stops[0],
    }
    network.config.update({"use_cache": True, "dtype": dtype, "architectures": [type(network).__name__], **ids})
    network.generation_config = GenerationConfig.from_dict(
        {"use_cache": True, "pad_token_id": roles["pad_token"], **ids}
    )
    network.eval()


def _roles(tokenizer: Tokenizer) -> dict[str, int]:
    given = {str(role): token for role, token in (tokenizer.markers or Markers()).roles.items()}
    return {"eos_token": tokenizer.end_of_document, "pad_token": tokenizer.end_of_document} | given


def plain_tokenizer(tokenizer: Tokenizer, positions: int) -> TokenizersBackend:
    """Return a `transformers` tokenizer that gives the same ids as in training."""
    inner, markers = tokenizer.for_export(), tokenizer.markers or Markers()
    templates = markers.chat_templates
    return TokenizersBackend(
        tokenizer_object=inner,
        **{role: inner.id_to_token(token) for role, token in _roles(tokenizer).items()},
        extra_special_tokens=[inner.id_to_token(token) for token in markers.others],
        chat_template=templates["default"] if templates.keys() == {"default"} else dict(templates) or None,
        model_max_length=positions,
        model_input_names=["input_ids", "attention_mask"],  # transformers 4 would add token types
        split_special_tokens=tokenizer.splits_special_tokens,
        clean_up_tokenization_spaces=False,
    )
