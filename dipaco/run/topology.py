"""The table of paths and modules. A path fills each slot with one module."""

import itertools
from collections.abc import Sequence
from operator import add
from typing import Self

from pydantic import Field, model_validator

from dipaco.run.config import Config
from dipaco.run.model_config import MAX_PATHS
from dipaco.run.schema import Count, Name, Schema
from dipaco.run.slots import Shapes, Slot, divide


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


def build_topology(config: Config, shapes: Shapes) -> Topology:
    """After the last split."""
    return topology_of(divide(config.model, shapes), config.shapes)


def topology_of(slots: tuple[Slot, ...], shapes: Sequence[Sequence[int]]) -> Topology:
    """After the splits that lead to the last of these shapes."""
    paths = enumerate(path_experts(shapes))
    entries = (PathEntry(experts=each, modules=tuple(slot.module(n, each) for slot in slots)) for n, each in paths)
    return Topology(slots=slots, paths=tuple(entries))


def path_experts(shapes: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
    """A split only adds paths and experts. So when there were N paths, path P's ancestor was path P % N."""
    before: Sequence[int] = (1,) * len(shapes[0])
    paths = [(0,) * len(before)]
    for shape in shapes:
        offsets = itertools.product(*(range(0, new, old) for old, new in zip(before, shape, strict=True)))
        paths, before = [tuple(map(add, path, offset)) for offset in offsets for path in paths], shape
    return paths
