"""Arranges nodes in trees of small groups, called cells, so that no node has to track a whole large swarm.

All nodes form one tree, and each module's holders form another. A tree is named by its *topic*. A node's *route* down a
tree follows from its id, and it joins the first cell on that route that has room for it. So a small swarm is one cell,
and a large one is a few levels deep.
"""

from functools import lru_cache
from typing import NamedTuple

from dipaco.run.schema import hash_of

NODES = "*"  # the topic of all nodes; no module can have this name
FAN_OUT = 4
MAX_DEPTH = 8
MAX_CELL_SIZE = 16

Priority = tuple[int, str]
"""A sort key for the nodes that want to join a cell. The lowest get in."""


class Cell(NamedTuple):
    """A cell's address: its tree, and the branches that lead to it."""

    topic: str
    digits: str = ""  # the child taken at each level, from the root

    @property
    def depth(self) -> int:
        return len(self.digits)

    @property
    def parent(self) -> "Cell":
        """The cell above this one. The root is its own parent."""
        return Cell(self.topic, self.digits[:-1])

    @property
    def children(self) -> tuple["Cell", ...]:
        return _children(self)


@lru_cache(maxsize=1024)
def _children(cell: Cell) -> tuple[Cell, ...]:
    return tuple(Cell(cell.topic, f"{cell.digits}{digit}") for digit in range(FAN_OUT) if cell.depth < MAX_DEPTH)


@lru_cache(maxsize=1 << 15)
def cell_on_route(topic: str, name: str, depth: int) -> Cell:
    """Return the cell at a depth on the route of `name`, which is the id of a node or of something to keep."""
    return Cell(topic, "".join(str(int(digit, 16) % FAN_OUT) for digit in hash_of("route", topic, name)[:depth]))


@lru_cache(maxsize=1 << 15)
def priority_in(topic: str, peer: str, priority: int) -> Priority:
    """Return a peer's sort key in a tree. A higher `priority` sorts first, and a hash breaks ties."""
    return -priority, hash_of("seat", topic, peer)
