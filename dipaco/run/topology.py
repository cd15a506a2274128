"""The table of paths, modules and parameters.

A path's parameters are divided among *slots*: one for each level, and one for the embedding and head where those
lie outside the levels. A path fills each slot with one module.
"""

import itertools
import math
import re
from collections.abc import Mapping
from typing import Self

from pydantic import Field, model_validator

from dipaco.run.config import MAX_PATHS, ModelConfig
from dipaco.run.schema import Count, Name, Positive, Schema

Shapes = Mapping[str, tuple[int, ...]]


class Parameter(Schema):
    name: str = Field(max_length=200)
    shape: tuple[Positive, ...] = Field(max_length=4)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Slot(Schema):
    parameters: tuple[Parameter, ...] = Field(min_length=1)  # in the order of the module's flat buffer

    @property
    def size(self) -> int:
        return sum(parameter.size for parameter in self.parameters)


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
        """Each module's slot, in the order of the slots."""
        return {path.modules[slot]: slot for slot in range(len(self.slots)) for path in self.paths}

    def paths_through(self, module: str) -> list[int]:
        return [index for index, path in enumerate(self.paths) if module in path.modules]


def build_topology(model: ModelConfig, shapes: Shapes) -> Topology:
    """Divide a path's parameters, given in the model's own order, into levels of equal depth."""
    levels = len(model.experts)
    slots: list[list[Parameter]] = [[] for _ in range(levels + (model.embedding != "levels"))]
    level = 0
    for name, shape in shapes.items():
        block = re.search(r"\.(\d+)\.", name)
        if block:
            level = int(block[1]) * levels // model.blocks
        slots[level if block or model.embedding == "levels" else levels].append(Parameter(name=name, shape=shape))
    paths = []
    for index, experts in enumerate(itertools.product(*map(range, model.experts))):
        outside = {"levels": [], "shared": ["embedding"], "private": [f"embedding-path{index}"]}[model.embedding]
        modules = [f"level{level}-expert{expert}" for level, expert in enumerate(experts)]
        paths.append(PathEntry(experts=experts, modules=(*modules, *outside)))
    return Topology(slots=tuple(Slot(parameters=tuple(slot)) for slot in slots), paths=tuple(paths))
