"""Builds a path's `transformers` model from the run's settings alone, with attention for unpadded sequences.

Training's sequences are never padded. transformers builds no mask for its kernels, and so doesn't wait for the GPU to
learn whether it needs one.
"""

from typing import Any

import torch
import transformers
from transformers import AttentionInterface, AttentionMaskInterface, LlamaForCausalLM, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from dipaco.model.gpu_inventory import gpu_of
from dipaco.run.architecture import FAMILIES, Architecture, FamilyName
from dipaco.run.footprint import LONGEST_WRITTEN_OUT
from dipaco.run.model_config import ModelConfig

# By name, so that only a run of that family pays for the import.
_OTHER_CLASSES: dict[FamilyName, str] = {
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
}


def attention_for(device: torch.device, precision: torch.dtype, longest: int) -> str:
    """Choose training's attention. On a CPU, the fused backward pass is several times slower in bfloat16."""
    if device.type == "cuda" and not gpu_of(device).has_flash_attention(precision):
        return "dipaco_ungrouped"
    if device.type != "cpu" or precision == torch.float32:
        return "dipaco_fused"
    return "dipaco_written_out" if longest <= LONGEST_WRITTEN_OUT else "dipaco_float32"


def masked(attention: str) -> str:
    """Return the nearest attention that takes transformers' masks, which a base with a sliding window needs."""
    return {"dipaco_fused": "sdpa", "dipaco_ungrouped": "dipaco_ungrouped_masked"}.get(
        attention, "dipaco_float32_masked"
    )


def use_attention(network: PreTrainedModel, attention: str) -> str:
    """Switch to an attention, and return the one before. A family that has only its own keeps that."""
    config = network.config.get_text_config()
    before: str = config._attn_implementation
    if before != "eager" and network._can_set_attn_implementation():
        config._attn_implementation = attention
    return before


def evaluation_attention_for(device: torch.device) -> str:
    """Choose evaluation's attention. It is in float32, for which no GPU has flash attention."""
    return "dipaco_ungrouped_masked" if device.type == "cuda" else "sdpa"


def keeps_scores(device: torch.device, precision: torch.dtype, longest: int, head_width: int) -> bool:
    """Return whether training keeps the whole matrix of attention scores."""
    if device.type == "cuda":
        return not gpu_of(device).fuses_attention(precision, head_width)
    return device.type == "mps" or attention_for(device, precision, longest) == "dipaco_written_out"


def _ungrouped(
    _module: torch.nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *rest: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """Repeat grouped keys and values first, or torch would choose its math kernel over the memory-efficient one."""
    no_groups: Any = None  # transformers reads their number from the module
    return sdpa_attention_forward(no_groups, query, *_for_each_head(query, key, value), *rest, **options)


def _for_each_head(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if (sharers := query.shape[1] // key.shape[1]) > 1:
        return key.repeat_interleave(sharers, 1), value.repeat_interleave(sharers, 1)
    return key, value


def _in_float32(
    module: torch.nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *rest: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    with torch.autocast("cpu", enabled=False):
        return sdpa_attention_forward(module, query.float(), key.float(), value.float(), *rest, **options)


def _written_out(
    _module: torch.nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    key, value = _for_each_head(query, key, value)
    scores = (query @ key.mT).float() * (options.get("scaling") or query.shape[-1] ** -0.5)
    positions = torch.arange(query.shape[2], device=query.device)
    weights = scores.masked_fill(positions[:, None] < positions, -torch.inf).softmax(-1)
    return (weights @ value).transpose(1, 2), None


AttentionInterface.register("dipaco_fused", sdpa_attention_forward)
AttentionInterface.register("dipaco_ungrouped", _ungrouped)
AttentionInterface.register("dipaco_ungrouped_masked", _ungrouped)
AttentionMaskInterface.register("dipaco_ungrouped_masked", sdpa_mask)
AttentionInterface.register("dipaco_float32", _in_float32)
AttentionInterface.register("dipaco_float32_masked", _in_float32)
AttentionMaskInterface.register("dipaco_float32_masked", sdpa_mask)
AttentionInterface.register("dipaco_written_out", _written_out)


def build_network(config: ModelConfig) -> PreTrainedModel:
    """Build the model without dropout: training must repeat, and probes read small differences."""
    settings: dict[str, Any] = {
        "vocab_size": config.vocabulary,
        "hidden_size": config.width,
        "num_hidden_layers": config.blocks,
        "num_attention_heads": config.heads,
        "max_position_embeddings": config.positions,
        "tie_word_embeddings": config.tie_embeddings,
        "use_cache": False,
    }
    kind: Any = LlamaForCausalLM
    if source := config.architecture:
        settings |= _settings_of(source, config.mlp_width)
        if source.family in _OTHER_CLASSES:
            kind = getattr(transformers, _OTHER_CLASSES[source.family])
    else:
        settings["intermediate_size"] = config.mlp_width
    network: PreTrainedModel = kind(kind.config_class.from_dict(settings))
    return network


def _settings_of(source: Architecture, mlp_width: int) -> dict[str, Any]:
    if source.rope is None:
        return {
            "n_inner": mlp_width,
            "activation_function": source.activation,
            "layer_norm_epsilon": source.norm_epsilon,
            **dict.fromkeys(["embd_pdrop", "attn_pdrop", "resid_pdrop"], 0.0),
        }
    return {
        "intermediate_size": mlp_width,
        "num_key_value_heads": source.key_value_heads,
        "head_dim": source.head_width,
        "hidden_act": source.activation,
        "rms_norm_eps": source.norm_epsilon,
        "rope_parameters": source.rope.model_dump(exclude_none=True),
        "sliding_window": None,
        **{bias: getattr(source, bias) for bias in FAMILIES[source.family].optional_biases},
    }
