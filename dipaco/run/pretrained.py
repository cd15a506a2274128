"""The settings that `model.init_from` brings. Only the organiser reads its source; peers get the seed's weights."""

import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from pydantic import ValidationError

from dipaco.run.architecture import FAMILIES, Architecture
from dipaco.run.errors import DipacoError, plain
from dipaco.run.model_config import ROUTING_TOKENS, separates_embedding_and_head
from dipaco.run.model_files import CONFIG, SETTINGS, WEIGHTS, WEIGHTS_INDEX, ModelFiles, explaining

# The presets' rates are for random weights, and would undo what the source has learned.
FINE_TUNING = {"seed_model.steps": 0, "training.optimizer": "adamw", "training.learning_rate": 1e-4}
_CHOICES = f"Give model.init_from a folder or a name on the hub, of a {', '.join(FAMILIES)} model in safetensors."
_HEAD_OR_EMBEDDING = re.compile(r"(^|\.)((?P<head>lm_head)|embed_tokens|wte)\.weight$")


def settings_from(source: str, preset: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """To lie over the preset, and under what the organiser gave."""
    found = _read_config(source)
    architecture = _architecture_of(source, found)
    fixed = {
        "model.blocks": found.num_hidden_layers,
        "model.width": found.hidden_size,
        "model.heads": found.num_attention_heads,
        "model.mlp_width": (found.n_inner or 4 * found.hidden_size)
        if architecture.rope is None
        else found.intermediate_size,
        "model.vocabulary": found.vocab_size,
        "data.tokenizer": source,
    }
    for key, value in fixed.items():
        if given.get(key, value) != value:
            raise DipacoError(
                f"{key} can't be set with model.init_from, which brings its own ({plain(str(value))}). Leave it out."
            )
    if given.get("model.tie_embeddings") and (not found.tie_word_embeddings or has_own_head(source)):
        raise DipacoError(
            f"model.tie_embeddings can't be true: {plain(source)} has a head of its own, which would be lost. "
            "Leave it out."
        )
    chosen = {**preset, **given}
    separated = separates_embedding_and_head(chosen.get("model.embedding", "levels"), chosen["model.experts"])
    return {
        **FINE_TUNING,
        **fixed,
        "model.context": min(preset["model.context"], _longest_context(source, architecture.positions)),
        "model.tie_embeddings": bool(found.tie_word_embeddings) and not separated,
        "model.architecture": architecture.model_dump(),
    }


def reading(source: str) -> AbstractContextManager[None]:
    return explaining("model", source, _CHOICES)


def has_own_head(source: str) -> bool:
    """Whether the files hold a head that differs from the embedding, whatever the config says. It fetches them."""
    from safetensors import safe_open

    with reading(source):
        found = {}
        for file in ModelFiles.fetch(source, SETTINGS).weights():
            with safe_open(file, "pt") as tensors:
                for name in tensors.keys():  # noqa: SIM118 (it is no mapping)
                    if match := _HEAD_OR_EMBEDDING.search(name):
                        found["head" if match["head"] else "embedding"] = tensors.get_tensor(name)
        return len(found) == 2 and not found["head"].equal(found["embedding"])


def _read_config(source: str) -> Any:
    from transformers import AutoConfig  # takes seconds, which only a warm start should pay

    with reading(source):
        files = ModelFiles.fetch(source, SETTINGS)
        _require_whole_model(files)
        found = AutoConfig.from_pretrained(files.folder, trust_remote_code=False)
    if found.model_type not in FAMILIES:
        raise DipacoError(f"{plain(source, 1000)} is a {plain(found.model_type)} model. {_CHOICES}")
    if getattr(found, "quantization_config", None):
        raise DipacoError(
            f"{plain(source, 1000)} is quantised, so it can't be trained. Give the model it was made from."
        )
    return found


def _require_whole_model(files: ModelFiles) -> None:
    source, adapter = plain(files.source, 1000), files.settings("adapter_config.json")
    if adapter:  # a merged model's folder may have kept that file
        ModelFiles.fetch(files.source, [WEIGHTS, WEIGHTS_INDEX], files.commit)
    if adapter and not any((files.folder / name).is_file() for name in (WEIGHTS, WEIGHTS_INDEX)):
        base = plain(str(adapter.get("base_model_name_or_path") or "its base model"))
        raise DipacoError(
            f"{source} is an adapter for {base}, and not a whole model. Merge it first, with peft's "
            "`merge_and_unload`, then save the result and its tokenizer with `save_pretrained`, and give that folder."
        )
    if not (files.folder / CONFIG).is_file():
        raise DipacoError(
            f"{source} has no {CONFIG}. Give a folder that `save_pretrained` wrote, such as a trainer's checkpoint-N. "
            "For a GGUF or ONNX file, give the model that it was made from."
        )


def _architecture_of(source: str, found: Any) -> Architecture:
    family, heads = FAMILIES[found.model_type], found.num_attention_heads
    # Within a sliding window attention is the ordinary kind, so a run stays within it.
    window = getattr(found, "sliding_window", None) or found.max_position_embeddings
    described = {
        "family": found.model_type,
        "positions": min(found.max_position_embeddings, window),
        "key_value_heads": getattr(found, "num_key_value_heads", heads),
        "head_width": getattr(found, "head_dim", None) or found.hidden_size // max(1, heads),
        **{bias: getattr(found, bias) for bias in family.optional_biases},
    }
    if family.classic:
        described |= {"activation": found.activation_function, "norm_epsilon": found.layer_norm_epsilon}
    else:
        rope = {key: value for key, value in found.rope_parameters.items() if key != "type"}  # rope_type's old name
        described |= {"activation": found.hidden_act, "norm_epsilon": found.rms_norm_eps, "rope": rope}
    try:
        return Architecture.model_validate(described)
    except ValidationError as error:
        first = error.errors()[0]
        what = plain(f"{'.'.join(map(str, first['loc']))} is {first['input']!r}: {first['msg']}")
        raise DipacoError(f"A run can't start from {plain(source, 1000)} ({what}). Choose another model.") from None


def _longest_context(source: str, positions: int) -> int:
    """A power of two if possible, which length buckets fill."""
    if positions <= ROUTING_TOKENS:
        raise DipacoError(
            f"{plain(source, 1000)} attends to {positions} tokens, and a run needs over {ROUTING_TOKENS}. "
            "Choose another model."
        )
    return positions if positions < 2 * ROUTING_TOKENS else 1 << positions.bit_length() - 1
