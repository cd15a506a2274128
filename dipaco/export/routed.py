"""The whole model in the `transformers` format: each expert once, the router, and modeling_dipaco.py."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dipaco.averaging.codec import Vector
from dipaco.data.tokenizer import Tokenizer
from dipaco.export.checkpoint import Checkpoint, Tensors
from dipaco.export.plain import settings_of, write_json, write_tokenizer, write_weights
from dipaco.export.turns import around_turns
from dipaco.model.adapters import ALPHA
from dipaco.routing.router import Router
from dipaco.routing.scoring import REMEMBERED_TOKENS
from dipaco.run.errors import DipacoError
from dipaco.run.folder import RunFolder
from dipaco.run.model_config import ROUTING_TOKENS
from dipaco.run.pretrained import CONFIG

MODELING = "modeling_dipaco"
MOST_IN_32_BITS = 1_000_000_000  # parameters. A small base loads in float32, as 16 bits can move its perplexity by 1%


@dataclass(frozen=True)
class Experts:
    """The experts of all paths, by names that are the same where paths share one."""

    paths: Sequence[Sequence[str]]  # each has a name for each slot
    seed: Sequence[str]  # the seed model's, which some routers run
    read: Mapping[str, Callable[[], Vector]]


def require_exportable(folder: RunFolder) -> None:
    if folder.manifest.config.router.features == "encoder":
        raise DipacoError(
            "This run's router is a text encoder, which an exported model can't carry. Export one path with --path, "
            "or first give the run another router with `dipaco-peer reshard DIR --set router.features=documents`."
        )


def write(
    folder: RunFolder, tokenizer: Tokenizer, router: Router, path_of_shard: Sequence[int], experts: Experts, out: Path
) -> None:
    """Write files that `from_pretrained` loads with `trust_remote_code`, where dipaco isn't installed."""
    model, slots = folder.config.model, folder.topology.slots
    default = int(np.bincount(path_of_shard, [shard.tokens for shard in folder.manifest.shards]).argmax())
    checkpoint = Checkpoint(folder, tokenizer, (experts.read[name]() for name in experts.paths[default]))
    used = [*experts.paths, *([experts.seed] if folder.manifest.config.router.reads_model else [])]
    in_network = () if model.base else experts.paths[default]
    sizes = {name: slot.size for each in used for name, slot in zip(each, slots, strict=True) if name not in in_network}
    chat, spellings = _chat(tokenizer, model.vocabulary)

    def tensors() -> Tensors:
        yield "router.centroids", torch.tensor(router.centroids).view(torch.int32)
        yield "router.biases", torch.tensor(router.biases).view(torch.int32)
        if chat:
            yield "router.spellings", torch.frombuffer(bytearray(spellings), dtype=torch.uint8)
        for name, tensor in checkpoint.tensors(with_adapters=False):
            yield f"network.{name}", tensor
        for name in sizes:
            yield f"experts.{name}", torch.tensor(experts.read[name]())

    write_weights(tensors(), out)
    network = settings_of(checkpoint.network.config)
    config = {
        "model_type": "dipaco",
        "architectures": ["DiPaCoForCausalLM"],
        "auto_map": {"AutoConfig": f"{MODELING}.DiPaCoConfig", "AutoModelForCausalLM": f"{MODELING}.DiPaCoForCausalLM"},
        "dtype": "float32" if model.path_parameters <= MOST_IN_32_BITS else network["dtype"],
        "vocab_size": model.vocabulary,
        "max_position_embeddings": model.context,
        "path_positions": model.positions,
        "network": _without_dtypes(network),
        "adapter_scale": model.adapter_rank and ALPHA / model.adapter_rank,
        "slots": [[(each.name, each.shape) for each in slot.parameters] for slot in slots],
        "experts": sizes,
        "paths": experts.paths,
        "path_names": [path.name for path in folder.topology.paths],
        "default_path": default,
        "router": _routing(folder, experts) | {"width": router.centroids.shape[1], "paths": path_of_shard},
        "chat": chat,
    }
    write_json(out / CONFIG, config)
    checkpoint.network.generation_config.save_pretrained(out)
    write_tokenizer(tokenizer, model.positions, out)
    (out / f"{MODELING}.py").write_bytes(files("dipaco.export").joinpath(f"{MODELING}.py").read_bytes())


def _routing(folder: RunFolder, experts: Experts) -> dict[str, Any]:
    config = folder.manifest.config
    reads = {"first_tokens": ROUTING_TOKENS, "remembered_tokens": REMEMBERED_TOKENS * config.router.reads_all}
    if config.router.kind == "random":
        return reads | {"features": "hash", "seed": config.seed}
    if config.router.reads_model:
        return reads | {"features": config.router.features, "experts": experts.seed}
    return reads | {"features": "tokens"}


def _chat(tokenizer: Tokenizer, vocabulary: int) -> tuple[dict[str, Any] | None, bytes]:
    """Return how to find the user's first words among tokens, and each token's text. Neither has white space."""
    if not (around := around_turns(tokenizer)):
        return None, b""
    header, trailer = map(_unspaced, tokenizer.chat.template.around_question)
    if not header or not trailer:
        return None, b""
    spelled = tokenizer.for_export().decode_batch([[each] for each in range(vocabulary)], skip_special_tokens=False)
    spellings = " ".join(map(_unspaced, spelled)).encode()
    marker = "" if tokenizer.start_of_document is None else _unspaced(spelled[tokenizer.start_of_document])
    openings = around.to_user, around.to_system, around.with_tools
    lines = {_unspaced(each.lstrip().partition("\n")[0]) for each in openings}
    return {
        "starts": sorted({marker * count + line for line in lines for count in range(3)}),  # both may add a marker
        "header": header,
        "trailer": trailer,
        "start_token_id": tokenizer.start_of_document,
        "spelling_bytes": len(spellings),
    }, spellings


def _unspaced(text: str) -> str:
    return "".join(text.split())


def _without_dtypes(settings: dict[str, Any]) -> dict[str, Any]:
    """So that the network takes the dtype that the whole model is loaded in."""
    return {
        key: _without_dtypes(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key != "dtype"
    }
