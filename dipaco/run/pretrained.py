"""Finds the files of the model that `model.init_from` names, and the settings that it brings."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from dipaco.run.architecture import FAMILIES, Architecture
from dipaco.run.auto_settings import fine_tuning_rate
from dipaco.run.errors import DipacoError, plain
from dipaco.run.installer import installer
from dipaco.run.model_config import ROUTING_TOKENS, separates_embedding_and_head

CONFIG = "config.json"
SETTINGS = (CONFIG, "generation_config.json", "adapter_config.json")
TOKENIZER = (
    *SETTINGS,
    *("tokenizer*.json", "tekken.json", "*.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "additional_chat_templates/*.jinja"),
)
WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
MAX_SETTINGS_BYTES = 32_000_000
_LFS_POINTER = b"version https://git-lfs"
# The presets' rates are for random weights, and would undo what the source has learned.
FINE_TUNING = {"seed_model.steps": 0, "training.optimizer": "adamw", "outer.learning_rate": 1.0, "outer.momentum": 0.0}
RATE_FOR_EVERY_WEIGHT = 0.1  # times that for adapters
_CHOICES = "Give model.init_from a folder or a name on the hub, of a causal language model in safetensors."
_HEAD_OR_EMBEDDING = re.compile(r"(^|\.)((?P<head>lm_head)|embed_tokens|wte)\.weight$")


def local_path(name: str) -> Path:
    """Expand a leading ~. Unlike `Path.expanduser`, this doesn't raise for a user who doesn't exist."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def is_folder(source: str) -> bool:
    return local_path(source).is_dir()


@dataclass(frozen=True)
class ModelFiles:
    """A Hugging Face model's files, in a local folder or in the hub's cache."""

    source: str
    folder: Path  # for a model on the hub, in the client's cache
    commit: str | None = None  # of a model on the hub

    @classmethod
    def fetch(cls, source: str, patterns: Sequence[str], commit: str | None = None) -> "ModelFiles":
        """Find a model's folder, or download those of its files that match.

        This isn't left to `transformers`, which takes a failed download for a file that the model lacks.
        """
        found = cls(source, local_path(source)) if is_folder(source) else _download(source, patterns, commit)
        for file in sorted(found.folder.iterdir()):
            if file.is_file() and any(fnmatch(file.name, pattern) for pattern in patterns):
                refuse_pointer(file)
        return found

    def settings(self, name: str) -> dict[str, Any]:
        """Read one of the model's JSON files, without the defaults that `transformers` adds. It is empty if absent."""
        if not (file := self.folder / name).is_file():
            return {}
        if file.stat().st_size > MAX_SETTINGS_BYTES:
            raise ValueError(f"its {name} is over the limit of {MAX_SETTINGS_BYTES:,} bytes")
        try:
            return dict(json.loads(file.read_bytes()))
        except (ValueError, TypeError) as error:
            raise ValueError(f"its {name} is not a JSON object: {error}") from None

    def weights(self) -> list[Path]:
        """Fetch the safetensors files, check that each is whole, and return their paths."""
        from safetensors import SafetensorError, safe_open

        index = self.fetch(self.source, [WEIGHTS, WEIGHTS_INDEX], self.commit).settings(WEIGHTS_INDEX)
        names = [WEIGHTS] if (self.folder / WEIGHTS).is_file() else sorted(set(index.get("weight_map", {}).values()))
        if not names:
            raise DipacoError(
                f"{plain(self.source, 1000)} has no {WEIGHTS}, and weights in a pickle are never read, as it can run "
                "code. If you trust them, load them with transformers and call `save_pretrained`."
            )
        self.fetch(self.source, names, self.commit)
        for name in names:
            try:
                safe_open(self.folder / name, "numpy")
            except (SafetensorError, FileNotFoundError):
                raise DipacoError(
                    f"{plain(str(self.folder / name), 1000)} is missing, cut short or damaged. "
                    "Delete what there is of it, and fetch it again."
                ) from None
        return [self.folder / name for name in names]


def refuse_pointer(file: Path) -> None:
    """Raise if a file is a Git LFS pointer."""
    with file.open("rb") as opened:
        if opened.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise DipacoError(
                f"{plain(str(file), 1000)} is a Git LFS pointer, and not the file itself. Install Git LFS and run "
                "`git lfs pull` in that clone, or give the model's name on the hub."
            )


@contextmanager
def explaining(kind: str, source: str, choices: str) -> Iterator[None]:
    """Turn the libraries' many kinds of failure into one `DipacoError`. `kind` is "model", "tokenizer" or the like."""
    try:
        yield
    except DipacoError:
        raise
    except Exception as error:  # `tokenizers` raises the bare class
        raise DipacoError(f"The {kind} {plain(source, 1000)} {_problem(error, choices)}") from None


def _download(source: str, patterns: Sequence[str], commit: str | None) -> ModelFiles:
    from huggingface_hub import HfApi, snapshot_download  # only a run that names a model pays for the import
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    from dipaco.run.hub import LoggedProgress, wait_out_rate_limits

    if source.startswith(("/", ".", "~")) or Path(source).exists():
        raise ValueError("it is not a folder")
    name, _, revision = source.partition("@")
    wait_out_rate_limits()
    commit = commit or HfApi().resolve_revision(name, revision=revision or None).resolved
    disable_progress_bars()
    folder = Path(snapshot_download(name, revision=commit, allow_patterns=list(patterns), tqdm_class=LoggedProgress))
    folder.mkdir(parents=True, exist_ok=True)  # there is none if no file matched
    return ModelFiles(source, folder, commit)


def _problem(error: Exception, choices: str) -> str:
    from huggingface_hub import errors

    from dipaco.run.hub import LOG_IN, causes, connection_problem

    for cause in causes(error):
        if isinstance(cause, errors.GatedRepoError):
            return f"is gated. Accept its terms on its page on the hub, then {LOG_IN}"
        if isinstance(cause, errors.RepositoryNotFoundError):
            return f"is neither a folder nor on the hub. Check its name or, if it is private, {LOG_IN}"
        if isinstance(cause, errors.RevisionNotFoundError):
            return "names a revision that the model doesn't have. Give a branch, a tag or a commit after the @."
    first_line = plain(str(error).strip().partition("\n")[0], 200)
    return connection_problem(error) or f"can't be loaded ({first_line}). {choices}"


def settings_from(
    source: str, preset: Mapping[str, Any], given: Mapping[str, Any], fetch_weights: bool
) -> dict[str, Any]:
    """Return the settings that a pretrained model brings. They override the preset, and `given` overrides them."""
    with_weights = fetch_weights or is_folder(source)
    found, chosen = _read_config(source, with_weights), {**preset, **given}
    if chosen.get("model.adapter_rank"):
        fixed, positions, others = _for_adapters(source, found, preset)
    else:
        fixed, positions, others = _for_every_weight(source, found, chosen, given, with_weights)
    fixed["data.tokenizer"] = source
    for key, value in fixed.items():
        if given.get(key, value) != value:
            raise DipacoError(
                f"{key} can't be set with model.init_from, which brings its own ({plain(str(value))}). Leave it out."
            )
    return {**others, **fixed, "model.context": min(preset["model.context"], _longest_context(source, positions))}


def _for_every_weight(
    source: str, found: Any, chosen: Mapping[str, Any], given: Mapping[str, Any], with_weights: bool
) -> tuple[dict[str, Any], int, dict[str, Any]]:
    """Return the settings that can't be changed, the model's positions, and the other settings."""
    if found.model_type not in FAMILIES:
        raise DipacoError(
            f"{plain(source, 1000)} is a {plain(found.model_type)} model, and a run trains every weight only of "
            f"{', '.join(FAMILIES)}. For any other causal language model, train adapters with --config finetune."
        )
    architecture = _architecture_of(source, found)
    fixed = {
        "model.blocks": found.num_hidden_layers,
        "model.width": found.hidden_size,
        "model.heads": found.num_attention_heads,
        "model.mlp_width": (found.n_inner or 4 * found.hidden_size)
        if architecture.rope is None
        else found.intermediate_size,
        "model.vocabulary": found.vocab_size,
    }
    if given.get("model.tie_embeddings") and (not found.tie_word_embeddings or (with_weights and has_own_head(source))):
        raise DipacoError(
            f"model.tie_embeddings can't be true: {plain(source)} has a head of its own, which would be lost. "
            "Leave it out."
        )
    separated = separates_embedding_and_head(chosen.get("model.embedding", "levels"), chosen["model.experts"])
    tied = bool(found.tie_word_embeddings) and not separated
    others = {**FINE_TUNING, "model.tie_embeddings": tied, "model.architecture": architecture.model_dump()}
    others["training.learning_rate"] = fine_tuning_rate(found.hidden_size, RATE_FOR_EVERY_WEIGHT)
    return fixed, architecture.positions, others


def _for_adapters(source: str, found: Any, preset: Mapping[str, Any]) -> tuple[dict[str, Any], int, dict[str, Any]]:
    require_adapter_packages()
    from dipaco.run.base_network import describe, is_causal  # imports torch

    if not is_causal(found.model_type) or found.is_encoder_decoder:
        raise DipacoError(f"{plain(source, 1000)} is a {plain(found.model_type)} model. {_CHOICES}")
    with reading(source):
        base, sizes = describe(found)
    fixed = {f"model.{name}": size for name, size in sizes.items()} | {"model.embedding": "frozen"}
    tuning = {**FINE_TUNING, "training.learning_rate": fine_tuning_rate(sizes["width"])}
    others = {} if "model.adapter_rank" in preset else tuning
    return fixed, base.positions, {**others, "model.base": base.model_dump()}


def require_adapter_packages() -> None:
    if not all(map(find_spec, ("peft", "bitsandbytes"))):
        raise DipacoError(
            "This run trains adapters, which needs peft and bitsandbytes. Install them with: "
            f"{installer()} peft bitsandbytes"
        )


def reading(source: str) -> AbstractContextManager[None]:
    """Explain any failure to read this model."""
    return explaining("model", source, _CHOICES)


def weight_files(source: str) -> list[Path]:
    """Fetch a model's safetensors files, and return their paths."""
    with reading(source):
        return ModelFiles.fetch(source, SETTINGS).weights()


def has_own_head(source: str) -> bool:
    """Fetch the weights, and return whether their head differs from the embedding, whatever the config says."""
    from safetensors import safe_open

    with reading(source):
        found = {}
        for file in weight_files(source):
            with safe_open(file, "pt") as tensors:
                for name in tensors.keys():  # noqa: SIM118 (it is no mapping)
                    if match := _HEAD_OR_EMBEDDING.search(name):
                        found["head" if match["head"] else "embedding"] = tensors.get_tensor(name)
        return len(found) == 2 and not found["head"].equal(found["embedding"])


def _read_config(source: str, with_weights: bool) -> Any:
    from transformers import AutoConfig  # takes seconds, which only a warm start should pay

    with reading(source):
        files = ModelFiles.fetch(source, SETTINGS)
        _require_whole_model(files, with_weights)
        found = AutoConfig.from_pretrained(files.folder, trust_remote_code=False)
    if getattr(found, "quantization_config", None):
        raise DipacoError(
            f"{plain(source, 1000)} is quantised, so it can't be trained. Give the model it was made from."
        )
    return found


def _require_whole_model(files: ModelFiles, with_weights: bool) -> None:
    """Raise if the files are only an adapter, or have no config."""
    source, adapter = plain(files.source, 1000), files.settings("adapter_config.json")
    if not with_weights and (files.folder / CONFIG).is_file():
        return
    if adapter and with_weights:  # a merged model's folder may have kept that file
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
    """Return the longest context within a model's positions: if possible a power of two, as length buckets need."""
    if positions <= ROUTING_TOKENS:
        raise DipacoError(
            f"{plain(source, 1000)} attends to {positions} tokens, and a run needs over {ROUTING_TOKENS}. "
            "Choose another model."
        )
    return positions if positions < 2 * ROUTING_TOKENS else 1 << positions.bit_length() - 1
