"""Where a node sits in each tree of cells, which cells it reads, and whom it deals with. No I/O.

A node moves down when its cell is full of nodes with a higher priority. A cell's best moves up when there is room
for it. So the best fill the root, and a node needs to see only its own cell and those next to it.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from dipaco.averaging.group import Group
from dipaco.peer.peer_table import PeerTable
from dipaco.run.cells import MAX_DEPTH, NODES, Cell, cell_on_route, priority_in
from dipaco.run.config import Config


def capacity_of(topic: str, config: Config) -> int:
    """Return how many nodes fit in a cell. A cell of the tree of nodes merges nothing, so it can be larger."""
    return config.swarm.cell_size * (2 if topic == NODES else 1)


class Placement:
    def __init__(self, me: str, config: Config, peer_table: PeerTable) -> None:
        self._me = me
        self._config = config
        self._peer_table = peer_table
        self._depths: dict[str, int] = {}

    @property
    def crowded(self) -> bool:
        """Whether the nodes don't all fit in one cell. While they do, it shows every holder, and no other is used."""
        return self.depth(NODES) > 0 or self._has_more(Cell(NODES))

    def depth(self, topic: str) -> int:
        return self._depths.get(topic, 0)

    def cell(self, topic: str) -> Cell:
        return cell_on_route(topic, self._me, self.depth(topic))

    def cells_to_write(self, modules: Iterable[str]) -> list[Cell]:
        return [self.cell(topic) for topic in (NODES, *(modules if self.crowded else ()))]

    def cells_to_read(self, modules: Iterable[str]) -> list[Cell]:
        cells = []
        for cell in self.cells_to_write(modules):
            cells += [cell, cell.parent, *(cell.children if self._has_more(cell) else ())]
        return list(dict.fromkeys(cells))

    def move(self, priorities: Mapping[str, int]) -> bool:
        """Take one step in each of these trees, if one is due, and leave all other trees. Return whether we moved."""
        before = self._depths
        self._depths = {topic: self._next_depth(topic, priority) for topic, priority in priorities.items()}
        return any(depth != before.get(topic, 0) for topic, depth in self._depths.items())

    def group(self, module: str, contributing: bool) -> Group:
        """Return the holders of a module that we deal with: our cell, and those above and below it."""
        cell, holdings = self.cell(module), self._peer_table.holdings(module)
        own = Group.of(self._contributing_in(cell) | {self._me: contributing}, cell.digits)
        if holdings.keys() <= own.holders:
            return own
        above = self._contributing_in(cell.parent) if cell.depth else {}
        below = {child.digits: members for child in cell.children if (members := self._contributing_in(child))}
        heights = (holdings[peer].height + 1 for members in below.values() for peer in members if members[peer])
        return replace(
            own,
            above=Group.of(above, cell.parent.digits) if above else None,
            below=tuple(Group.of(members, digits) for digits, members in below.items()),
            height=min(max(heights, default=0), MAX_DEPTH),
            others=frozenset(holdings.keys() - own.holders),
        )

    def _contributing_in(self, cell: Cell) -> dict[str, bool]:
        """Return whether each other member of a cell contributes.

        However many claim the cell, only those that fit count.
        """
        members, holdings = self._peer_table.members(cell), self._peer_table.holdings(cell.topic)
        best = sorted(members, key=members.__getitem__)[: capacity_of(cell.topic, self._config)]
        return {peer: holdings[peer].contributing for peer in best if peer != self._me}

    def _has_more(self, cell: Cell) -> bool:
        full = len(self._peer_table.members(cell)) >= capacity_of(cell.topic, self._config)
        return full or any(map(self._peer_table.members, cell.children))

    def _next_depth(self, topic: str, priority: int) -> int:
        cell, ours, capacity = (
            self.cell(topic),
            priority_in(topic, self._me, priority),
            capacity_of(topic, self._config),
        )

        def ahead_in(cell: Cell) -> int:
            return sum(theirs < ours for peer, theirs in self._peer_table.members(cell).items() if peer != self._me)

        ahead = ahead_in(cell)
        if ahead >= capacity and cell.depth < MAX_DEPTH:
            return cell.depth + 1
        if cell.depth and not ahead and ahead_in(cell.parent) < capacity:
            return cell.depth - 1
        return cell.depth
