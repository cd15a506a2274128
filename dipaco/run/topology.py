"""The table of slots, paths and modules.

A path's trainable parameters are divided among *slots*: one for each level, a shared one and a private one. A path
fills each slot with one module. A parameter in no slot is *frozen*: all paths take it from `Manifest.frozen`
or `Manifest.base`.
"""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from operator import add
from typing import Literal, Self

from pydantic import Field, model_validator

from dipaco.run.config import Config
from dipaco.run.model_config import MAX_PATHS, ModelConfig
from dipaco.run.schema import Count, Name, Positive, Schema

Shapes = Mapping[str, tuple[int, ...]]
Sharing = Count | Literal["shared", "private"]
"""A level's number, or else who has the same module in the slot."""


def block_of(name: str) -> int | None:
    """Return the number of a parameter's block. In every family, that is the first number in its name."""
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


class PathEntry(Schema):
    experts: tuple[Count, ...]
    modules: tuple[Name, ...]  # one for each slot

    @property
    def name(self) -> str:
        return ",".join(map(str, self.experts))


class Topology(Schema):
    slots: tuple[Slot, ...] = Field(min_length=1)
    paths: tuple[PathEntry, ...] = Field(min_length=1, max_length=MAX_PATHS)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if any(len(path.modules) != len(self.slots) for path in self.paths):
            raise ValueError("a path must fill every slot")
        slot_of = self.modules()
        if any(slot_of[module] != slot for path in self.paths for slot, module in enumerate(path.modules)):
            raise ValueError("a module must lie in one slot")
        return self

    def modules(self) -> dict[str, int]:
        """Return each module's slot, in the order of the slots."""
        return {path.modules[slot]: slot for slot in range(len(self.slots)) for path in self.paths}

    def paths_through(self, module: str) -> list[int]:
        return [index for index, path in enumerate(self.paths) if module in path.modules]


def build_topology(config: Config, shapes: Shapes) -> Topology:
    """Return the topology that a run has after its last split."""
    return topology_of(divide(config.model, shapes), config.shapes)


def topology_of(slots: tuple[Slot, ...], shapes: Sequence[Sequence[int]]) -> Topology:
    """Return the topology after the splits that lead to the last of these shapes."""
    paths = enumerate(path_experts(shapes))
    entries = (PathEntry(experts=each, modules=tuple(slot.module(n, each) for slot in slots)) for n, each in paths)
    return Topology(slots=slots, paths=tuple(entries))


def path_experts(shapes: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
    """Return each path's experts. A split only adds paths, so among N earlier paths, P's ancestor is P % N."""
    if len(shapes[0]) == 1:  # the only case in which a `Tree` gives other ancestors, and any number of paths
        return [(expert,) for expert in range(shapes[-1][0])]
    before: Sequence[int] = (1,) * len(shapes[0])
    paths = [(0,) * len(before)]
    for shape in shapes:
        offsets = itertools.product(*(range(0, new, old) for old, new in zip(before, shape, strict=True)))
        paths, before = [tuple(map(add, path, offset)) for offset in offsets for path in paths], shape
    return paths
