"""The cache of base models' files, which all of a user's runs share."""

from collections.abc import Sequence
from pathlib import Path

import platformdirs

from dipaco.run.base_model import BaseFiles
from dipaco.run.store import Store


def base_cache() -> Store:
    return Store(platformdirs.user_cache_path("dipaco") / "bases")


def pin_base(files: Sequence[Path]) -> BaseFiles:
    """Put a model's safetensors files in the cache, and return their hashes."""
    return BaseFiles(weights=tuple(map(base_cache().put_file, files)))


def base_paths(pinned: BaseFiles) -> list[Path]:
    """Return the base's files, checked against their hashes. Raises `Missing` if one is absent or damaged."""
    cache = base_cache()
    for blob in pinned.weights:
        cache.chunk_hashes(blob)
    return [cache.path(blob) for blob in pinned.weights]
