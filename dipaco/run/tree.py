"""What `init` has found for a run that chooses its own shape: nested clusters, or why it stays one path."""

from collections.abc import Sequence
from typing import Literal, Self

from pydantic import Field, model_validator

from dipaco.run.schema import Count, Positive, Schema

MAX_TREE_PATHS = 32
MAX_TREE_SHARES = 1024
Finding = Literal["pending", "splits", "alike", "short", "few rounds", "uneven", "own text"]


class Tree(Schema):
    """With N paths, shards 0 to N - 1 have one each, and a later shard lies in the path of its parent."""

    finding: Finding = "pending"
    parents: tuple[Count, ...] = Field(default=(0,), min_length=1, max_length=MAX_TREE_PATHS)  # each is an earlier one
    sizes: tuple[Positive, ...] = Field(default=(1,), max_length=MAX_TREE_PATHS)  # numbers of paths that would pay
    # For each of `sizes`, the volunteers that each path needs.
    needs: tuple[tuple[Positive, ...], ...] = Field(default=((1,),), max_length=MAX_TREE_PATHS)
    shares: tuple[Positive, ...] = (1,)  # of the work, once every shard has a path. Until then it goes by `needs`
    ordered: Positive = 1  # paths that the organiser has asked for with `grow`, whoever has come

    def ancestor(self, path: int, paths: int) -> int:
        while path >= paths:
            path = self.parents[path]
        return path

    def size_for(self, volunteers: int) -> int:
        """Return the most paths that so many volunteers are enough for."""
        return max(size for size in self.sizes if size == 1 or sum(self.needs_of(size)) <= volunteers)

    def needs_of(self, size: int) -> Sequence[int]:
        return self.needs[self.sizes.index(size)]

    def shares_of(self, size: int) -> Sequence[int]:
        return self.shares if size == self.sizes[-1] else self.needs_of(size)

    @property
    def least_crowd(self) -> int:
        """The fewest volunteers for any split."""
        return min(sum(self.needs_of(size)) for size in self.sizes[1:])

    @model_validator(mode="after")
    def _check(self) -> Self:
        count, sizes = len(self.parents), list(self.sizes)
        if any(parent >= max(1, shard) for shard, parent in enumerate(self.parents)):
            raise ValueError("a shard must be split from an earlier one")
        if sizes != sorted({1, *sizes, count}) or sizes[-1] != count or self.ordered not in sizes:
            raise ValueError("a run's numbers of paths must rise from one to that of its shards")
        if list(map(len, self.needs)) != sizes:
            raise ValueError("each path must need some volunteers")
        if len(self.shares) != count or max(map(sum, (self.shares, *self.needs))) > MAX_TREE_SHARES:
            raise ValueError(f"each shard must have a share of the work, of at most {MAX_TREE_SHARES:,} in all")
        if (count > 1) != (self.finding == "splits"):
            raise ValueError("only a run that splits has several shards")
        return self


def apportion(weights: Sequence[int], total: int) -> list[int]:
    """Divide a whole number in proportion to the weights, by Sainte-Laguë's method, with one at least for each."""
    parts = [1] * len(weights)
    for _ in range(total - len(parts)):
        parts[max(range(len(parts)), key=lambda each: weights[each] / (2 * parts[each] + 1))] += 1
    return parts
