"""The settings that `model.init_from` brings. Only the organiser reads its source; peers get the seed's weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from dipaco.run.architecture import FAMILIES, Architecture
from dipaco.run.errors import DipacoError, plain
from dipaco.run.model_config import ROUTING_TOKENS, separates_embedding_and_head

# The presets' rates are for random weights, and would undo what the source has learned.
FINE_TUNING = {"seed_model.steps": 0, "training.optimizer": "adamw", "training.learning_rate": 1e-4}
_CHOICES = f"Give model.init_from a folder or a name on the hub, of a {', '.join(FAMILIES)} model in safetensors."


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
    if given.get("model.tie_embeddings") and not found.tie_word_embeddings:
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


def is_folder(source: str) -> bool:
    return Path(source).expanduser().is_dir()


@contextmanager
def reading(source: str) -> Iterator[dict[str, Any]]:
    """Yields the arguments of a `from_pretrained`, and turns its many kinds of failure into one message."""
    if is_folder(source):
        name, revision = str(Path(source).expanduser()), ""
    elif source.startswith(("/", ".", "~")) or Path(source).exists():
        raise DipacoError(f"{plain(source, 1000)} is not a folder. {_CHOICES}")
    else:
        name, _, revision = source.partition("@")
    try:
        yield {"pretrained_model_name_or_path": name, "revision": revision or "main", "trust_remote_code": False}
    except Exception as error:
        cause = plain(str(error).strip().partition("\n")[0], 200)
        raise DipacoError(f"The model {plain(source, 1000)} can't be loaded ({cause}). {_CHOICES}") from None


def _read_config(source: str) -> Any:
    from transformers import AutoConfig  # takes seconds, which only a warm start should pay

    with reading(source) as arguments:
        found = AutoConfig.from_pretrained(**arguments)
    if found.model_type not in FAMILIES:
        raise DipacoError(f"{plain(source, 1000)} is a {plain(found.model_type)} model. {_CHOICES}")
    if getattr(found, "quantization_config", None):
        raise DipacoError(
            f"{plain(source, 1000)} is quantised, so it can't be trained. Give the model it was made from."
        )
    return found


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
