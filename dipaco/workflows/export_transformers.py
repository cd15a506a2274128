"""The `transformers` export format: safetensors weights, a config and a fast tokenizer."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, TokenizersBackend
from transformers.utils.logging import disable_progress_bar


def write(model: PreTrainedModel, tokenizer: TokenizersBackend, folder: Path) -> None:
    """Write files that `from_pretrained` loads without any code of ours."""
    disable_progress_bar()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder, save_jinja_files=False)  # so no file has a name from the manifest
    _add_older_names(folder)


def _add_older_names(folder: Path) -> None:
    """Add the keys that transformers 4 and the converters for other runtimes read. Version 5 reads them too."""
    with _editing(folder / "config.json") as config:
        if rope := dict(config.get("rope_parameters") or {}):
            config["rope_theta"] = rope.pop("rope_theta")
            config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    with _editing(folder / "tokenizer_config.json") as config:
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        if others := config.pop("extra_special_tokens", None):
            config["additional_special_tokens"] = others


@contextmanager
def _editing(file: Path) -> Iterator[dict[str, Any]]:
    content = json.loads(file.read_bytes())
    yield content
    file.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")
