"""A path's LoRA adapters in peft's format, to be loaded onto the run's base."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

from safetensors.torch import save_file

from dipaco.averaging.codec import Vector
from dipaco.data.tokenizer import Tokenizer
from dipaco.export.checkpoint import trained_part
from dipaco.export.plain import write_tokenizer
from dipaco.run.errors import DipacoError
from dipaco.run.folder import RunFolder


def require_exportable(folder: RunFolder) -> None:
    if not folder.config.model.base:
        raise DipacoError("This run trains the model's own weights, so it has no adapters. Leave out --format peft.")


def write(folder: RunFolder, tokenizer: Tokenizer, weights: Iterable[Vector], out: Path) -> None:
    """It reads none of the base's files."""
    model, hub = trained_part(folder, weights), folder.manifest.base and folder.manifest.base.hub
    tensors = {
        f"base_model.model.{name.replace('.default.', '.')}": each.detach().clone()  # they share a buffer
        for slot in model.mounted
        for name, each in slot.parameters.items()
    }
    save_file(tensors, out / "adapter_model.safetensors", {"format": "pt"})
    settings = cast(Any, model.network).peft_config["default"]
    settings.task_type, settings.inference_mode = "CAUSAL_LM", True
    settings.base_model_name_or_path, settings.revision = (hub.repository, hub.commit) if hub else (None, None)
    settings.save_pretrained(out)
    write_tokenizer(tokenizer, folder.config.model.positions, out)
