"""A path's trainable parameters are divided among *slots*: one for each level, a shared one and a private one.

A parameter that is in no slot is *frozen*. It is the same in every path, and comes from `Manifest.frozen`.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Literal

from pydantic import Field

from dipaco.run.model_config import ModelConfig
from dipaco.run.schema import Count, Positive, Schema

Shapes = Mapping[str, tuple[int, ...]]
Sharing = Count | Literal["shared", "private"]
"""A level's number, or else who has the same module in the slot."""


def block_of(name: str) -> int | None:
    """In every family, the one number in a parameter's name is its block's."""
    return int(found[1]) if (found := re.search(r"\.(\d+)\.", name)) else None


class Parameter(Schema):
    name: str = Field(max_length=200)
    shape: tuple[Positive, ...] = Field(max_length=4)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Slot(Schema):
    sharing: Sharing
    parameters: tuple[Parameter, ...] = Field(min_length=1)  # in the order of the module's flat buffer

    @property
    def size(self) -> int:
        return sum(parameter.size for parameter in self.parameters)

    def module(self, path: int, experts: Sequence[int]) -> str:
        if isinstance(self.sharing, int):
            return f"level{self.sharing}-expert{experts[self.sharing]}"
        return "embedding" if self.sharing == "shared" else f"private-path{path}"


def divide(model: ModelConfig, shapes: Shapes) -> tuple[Slot, ...]:
    """Assign each trainable parameter to a slot, and leave the frozen ones out.

    `shapes` is in the model's own order: the embedding, the blocks, then the head unless it is tied.
    """
    levels = model.block_levels
    slots: dict[Sharing, list[Parameter]] = {each: [] for each in range(len(model.experts))}
    slots |= {"shared": [], "private": []}
    level = 0
    for name, shape in shapes.items():
        sharing: Sharing
        if (block := block_of(name)) is not None:
            level = levels[block]
            sharing = "private" if block in model.private_blocks else level
        elif model.embedding == "frozen":
            continue
        else:
            sharing = level if model.embedding == "levels" else model.embedding
        slots[sharing].append(Parameter(name=name, shape=shape))
    return tuple(Slot(sharing=sharing, parameters=tuple(found)) for sharing, found in slots.items() if found)
