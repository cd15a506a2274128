"""Builds a path's `transformers` model from the run's settings, and from nothing else."""

from typing import Any

import transformers
from transformers import LlamaForCausalLM, PreTrainedModel

from dipaco.run.architecture import FAMILIES, Architecture, FamilyName
from dipaco.run.model_config import ModelConfig

# By name, so that only a run of that family pays for the import.
_OTHER_CLASSES: dict[FamilyName, str] = {
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
}


def build_network(config: ModelConfig) -> PreTrainedModel:
    """It has no dropout: training must repeat, and probes read small differences."""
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
