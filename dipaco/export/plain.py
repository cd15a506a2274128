"""One path in the `transformers` format: safetensors weights, a config and a fast tokenizer."""

import json
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import PreTrainedConfig
from transformers.core_model_loading import revert_weight_conversion

from dipaco.data.tokenizer import Tokenizer
from dipaco.export.checkpoint import Checkpoint, Tensors, plain_tokenizer
from dipaco.run.folder import RunFolder
from dipaco.run.pretrained import CONFIG, WEIGHTS, WEIGHTS_INDEX
from dipaco.run.topology import block_of

SHARD_BYTES = 1_000_000_000  # a file ends with the tensor that reaches this. One file's tensors are in memory at once


def write(folder: RunFolder, tokenizer: Tokenizer, checkpoint: Checkpoint, out: Path) -> None:
    """Write files that `from_pretrained` loads without any code of ours."""
    write_weights(_as_the_family_stores_them(checkpoint), out)
    write_json(out / CONFIG, settings_of(checkpoint.network.config))
    checkpoint.network.generation_config.save_pretrained(out)
    write_tokenizer(tokenizer, folder.config.model.positions, out)


def write_weights(tensors: Tensors, out: Path) -> None:
    shards: list[list[str]] = []
    total = 0
    while shard := _next_shard(tensors):
        save_file(shard, out / str(len(shards)), {"format": "pt"})
        shards.append(list(shard))
        total += sum(each.nbytes for each in shard.values())
        shard.clear()  # before the next is made
    files: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else WEIGHTS
        (out / str(number)).rename(out / file)
        files |= dict.fromkeys(names, file)
    if len(shards) > 1:
        write_json(out / WEIGHTS_INDEX, {"metadata": {"total_size": total}, "weight_map": files})


def write_tokenizer(tokenizer: Tokenizer, positions: int, out: Path) -> None:
    # Without files for the templates, so that none has a name from the manifest.
    plain_tokenizer(tokenizer, positions).save_pretrained(out, save_jinja_files=False)
    config = json.loads((out / "tokenizer_config.json").read_bytes())
    config["tokenizer_class"] = "PreTrainedTokenizerFast"  # these names are the ones that transformers 4 reads too
    if others := config.pop("extra_special_tokens", None):
        config["additional_special_tokens"] = others
    write_json(out / "tokenizer_config.json", config)


def settings_of(config: PreTrainedConfig) -> dict[str, Any]:
    """Return a config.json, with the keys that transformers 4 and the converters for other runtimes read."""
    settings: dict[str, Any] = json.loads(config.to_json_string())
    if "rope_theta" in (rope := dict(settings.get("rope_parameters") or {})):
        settings["rope_theta"] = rope.pop("rope_theta")
        settings["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    return settings


def write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _next_shard(tensors: Tensors) -> dict[str, torch.Tensor]:
    shard, size = {}, 0
    for name, tensor in tensors:
        shard[name] = tensor.contiguous()
        if (size := size + tensor.nbytes) >= SHARD_BYTES:
            break
    return shard


def _as_the_family_stores_them(checkpoint: Checkpoint) -> Iterator[tuple[str, torch.Tensor]]:
    """Undo what transformers renames, joins or splits as it loads, which is never across blocks."""
    for _, block in groupby(checkpoint.tensors(), lambda each: block_of(each[0])):
        yield from revert_weight_conversion(checkpoint.network, dict(block)).items()
