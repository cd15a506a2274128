"""The trees of cells that keep each node's share of a large swarm small.

All nodes form one tree, and each module's holders form another. A tree is named by its *topic*. A node's *route* in a
tree follows from its id, and it sits in the first cell along that route that has room for it. So a small swarm is one
cell, and a large one is a few levels deep.
"""

from functools import lru_cache
from typing import NamedTuple

from dipaco.run.schema import hash_of

NODES = "*"  # the topic of all nodes; no module can have this name
FAN_OUT = 4
MAX_DEPTH = 8
MAX_CELL_SIZE = 16

Priority = tuple[int, str]
"""Of two nodes that want one seat, the lower gets it."""


class Cell(NamedTuple):
    topic: str
    digits: str = ""  # the way to it from the root

    @property
    def depth(self) -> int:
        return len(self.digits)

    @property
    def parent(self) -> "Cell":
        """The root is its own."""
        return Cell(self.topic, self.digits[:-1])

    @property
    def children(self) -> tuple["Cell", ...]:
        return _children(self)


@lru_cache(maxsize=1024)
def _children(cell: Cell) -> tuple[Cell, ...]:
    return tuple(Cell(cell.topic, f"{cell.digits}{digit}") for digit in range(FAN_OUT) if cell.depth < MAX_DEPTH)


@lru_cache(maxsize=1 << 15)
def cell_on_route(topic: str, name: str, depth: int) -> Cell:
    """`name` is a node's id, or that of something to keep."""
    return Cell(topic, "".join(str(int(digit, 16) % FAN_OUT) for digit in hash_of("route", topic, name)[:depth]))


@lru_cache(maxsize=1 << 15)
def priority_in(topic: str, peer: str, priority: int) -> Priority:
    return -priority, hash_of("seat", topic, peer)
