"""Builds a base model without its weights, and finds the layers that get adapters. It imports torch."""

import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from dipaco.run.base_model import Base, architecture_settings

LEAST_PACKED = 1 << 8  # values in a matrix; the smaller ones are few, and stay in float32
LEAST_ADAPTED = 4  # inputs or outputs; a narrower layer is a gate
USUAL_POSITIONS = 2048  # for a family without a limit
# A state-space block reads these layers' weights itself, so it would pass an adapter by.
_READ_DIRECTLY = ("mixer.out_proj", "mixer.dt_proj", "mamba.out_proj", "mamba.dt_proj")


def is_causal(family: str) -> bool:
    """Return whether transformers has its own causal language model of that family."""
    return family in CONFIG_MAPPING and CONFIG_MAPPING[family] in MODEL_FOR_CAUSAL_LM_MAPPING


def config_of(family: str, settings: str) -> PreTrainedConfig:
    config: PreTrainedConfig = CONFIG_MAPPING[family].from_dict(json.loads(settings))
    config.get_text_config().use_cache = False
    return config


def class_of(config: PreTrainedConfig) -> Any:
    return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def empty_network(family: str, settings: str) -> PreTrainedModel:
    """Build the model on the meta device, where it takes no memory. It has no dropout, so that training repeats."""
    config = config_of(family, settings)
    with torch.device("meta"):
        network: PreTrainedModel = class_of(config)(config)
    network.requires_grad_(False).eval()
    return network


def blocks_of(network: PreTrainedModel) -> nn.ModuleList:
    """Return the text decoder's blocks. A model that also reads images has other lists of layers."""
    lists = (each for each in network.get_decoder().modules() if isinstance(each, nn.ModuleList))
    return max(lists, key=lambda blocks: sum(each.numel() for each in blocks.parameters()))


def is_plain_linear(layer: nn.Module) -> bool:
    return type(layer).forward in (nn.Linear.forward, Conv1D.forward)


def adapted_layers(network: PreTrainedModel) -> dict[str, Any]:
    """Return the blocks' linear layers, by name."""
    inside = set(blocks_of(network).modules())
    return {
        name: layer
        for name, layer in network.named_modules()
        if layer in inside
        and (is_plain_linear(layer) or (isinstance(layer, nn.Linear) and type(layer).__name__.endswith("Linear")))
        and min(layer.get_parameter("weight").shape) >= LEAST_ADAPTED
        and not name.endswith(_READ_DIRECTLY)
    }


def large_matrices(network: PreTrainedModel) -> Iterator[tuple[nn.Module, str, nn.Parameter]]:
    """Yield each of the blocks' weights that is worth quantising, with its layer and its name there."""
    for layer in blocks_of(network).modules():
        for name, weight in layer.named_parameters(recurse=False):
            if not isinstance(layer, nn.Embedding | nn.Conv1d) and weight.ndim > 1 and weight.numel() >= LEAST_PACKED:
                yield layer, name, weight


def describe(found: PreTrainedConfig) -> tuple[Base, dict[str, Any]]:
    """Return the base that a model's config describes, and the sizes that go in `ModelConfig`."""
    every = json.loads(json.dumps(found.to_dict(), default=str))
    settings = json.dumps(architecture_settings(every), sort_keys=True, separators=(",", ":"))
    network = empty_network(found.model_type, settings)
    return base_of(network, found.model_type, settings, found.dtype == torch.float16), sizes_of(network)


def base_of(network: PreTrainedModel, family: str, settings: str, in_float16: bool) -> Base:
    text, matrices = network.config.get_text_config(), list(large_matrices(network))
    positions = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", 0)
    return Base(
        family=family,
        settings=settings,
        positions=positions if positions > 0 else USUAL_POSITIONS,
        parameters=sum(each.numel() for each in network.parameters()),
        packed=sum(weight.numel() for _, _, weight in matrices),
        adapted=sum(sum(layer.weight.shape) for layer in adapted_layers(network).values()),
        regular=all(is_plain_linear(layer) for layer, _, _ in matrices),
        in_float16=in_float16,
    )


def sizes_of(network: PreTrainedModel) -> dict[str, Any]:
    text, head = network.config.get_text_config(), network.get_output_embeddings()
    return {
        "blocks": len(blocks_of(network)),
        "width": text.hidden_size,
        "heads": getattr(text, "num_attention_heads", 1),
        "mlp_width": max(
            min(16 * text.hidden_size, max(layer.weight.shape)) for layer in adapted_layers(network).values()
        ),
        "vocabulary": len(head.weight),
        "tie_embeddings": head.weight is network.get_input_embeddings().weight,
    }
