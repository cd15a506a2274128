"""Checkpoint files: a trainer's optimiser state, error feedback and data positions, which the logs don't have."""

import errno
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from dipaco.averaging.codec import Vector
from dipaco.data.batches import DataPosition
from dipaco.run.errors import Invalid
from dipaco.run.files import replacing
from dipaco.run.phase import Phase
from dipaco.run.schema import Schema, on_the_wire

CheckpointHeader = TypeVar("CheckpointHeader", bound=Schema)


class Checkpoint(Schema):
    """Stored beside the optimiser's tensors and the residuals. Weights are not: they come from the logs."""

    version: Literal[1] = 1
    data: str = ""  # the `data_id` that the positions refer to
    since: int = 0  # the revision that last took the run back
    modules: tuple[str | None, ...]
    positions: Annotated[dict[int, DataPosition], on_the_wire("places")]  # in each path's data
    offers: tuple[str, ...] = ()  # signed contributions that must be saved in the same write


def data_id(phase: Phase) -> str:
    """Identify the shards that paths read. A reshard or a split changes it, and voids saved positions."""
    return f"{phase.manifest.index.id}/{phase.paths}"


def write_arrays(file: Path, header: Schema, arrays: Mapping[str, Vector]) -> None:
    with replacing(file) as scratch:
        try:
            save_file(dict(arrays), scratch, {"dipaco": header.encode().decode()})
        except SafetensorError as error:
            code = next((code for code in (errno.ENOSPC, errno.EDQUOT) if f"os error {code}" in str(error)), None)
            raise OSError(code or errno.EIO, os.strerror(code) if code else str(error), str(file)) from None


def read_arrays(file: Path, kind: type[CheckpointHeader]) -> tuple[CheckpointHeader, dict[str, Vector]]:
    try:
        with safe_open(file, "numpy") as saved:
            header = kind.parse((saved.metadata() or {}).get("dipaco", ""))
            return header, {name: saved.get_tensor(name) for name in saved.keys()}  # noqa: SIM118 (not a dict)
    except (SafetensorError, Invalid):
        raise Invalid(f"{file} is damaged. Delete it to go on with a fresh optimiser.") from None
