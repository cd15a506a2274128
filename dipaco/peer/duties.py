"""Which modules and files a node keeps for others, and which it may let go of: pure functions of who is in sight."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from dipaco.run.cells import NODES, Cell, cell_on_route
from dipaco.run.schema import hash_of

COPIES = 3


def items_of(cell: Cell, sizes: Mapping[str, int], able_children: Collection[Cell]) -> dict[str, int]:
    """An item is kept by the deepest cell on its route that has enough room."""
    if not cell.depth and not able_children:
        return dict(sizes)
    return {
        item: size
        for item, size in sizes.items()
        if cell_on_route(NODES, item, cell.depth) == cell
        and cell_on_route(NODES, item, cell.depth + 1) not in able_children
    }


def has_room(sizes: Collection[int], budgets: Collection[int]) -> bool:
    """Whether keepers with these budgets can surely give each item all its copies."""
    total, largest = sum(sizes), max(sizes, default=0)
    return sum(total if budget >= total else max(0, budget - largest) for budget in budgets) >= COPIES * total


def duties_of(me: str, sizes: Mapping[str, int], budgets: Mapping[str, int], covered: Collection[str]) -> set[str]:
    """Our share, when a cell's volunteers divide its items by rendezvous hash, each within its budget.

    Every item gets a copy before any gets another. Those that bootstrap nodes have `covered` need one less, however
    many those nodes are, since one person may run them all.
    """
    room, ours = dict(budgets), set()
    lines = {item: sorted(budgets, key=lambda peer: hash_of(item, peer)) for item in sizes}
    for copy in range(COPIES):
        for item, line in lines.items():
            if copy or item not in covered:
                keeper = next((peer for peer in line if room[peer] >= sizes[item]), None)
                if keeper:
                    line.remove(keeper)
                    room[keeper] -= sizes[item]
                if keeper == me:
                    ours.add(item)
    return ours


def within_budget(sizes: Mapping[str, int], budget: int) -> list[str]:
    """As many items as fit, in the order given. A bootstrap node keeps these."""
    chosen = []
    for item, size in sizes.items():
        if size <= budget:
            chosen.append(item)
            budget -= size
    return chosen


@dataclass(frozen=True)
class Spare:
    """Something that we have and a mirror has too, or that we have long since stopped saying that we are bound to."""

    name: str
    size: int
    bound_copies: int  # at least as good as ours
    costs_traffic: bool
    mirrored: bool = False


def to_release(spares: Collection[Spare], excess_bytes: int) -> list[str]:
    """The last copy never goes: the nodes that we rely on say that they are bound, so they can't be relying on us."""
    released = []
    for spare in sorted(spares, key=lambda spare: (not spare.mirrored, -spare.bound_copies, spare.name)):
        elsewhere = spare.mirrored or spare.bound_copies
        if (spare.costs_traffic and spare.bound_copies >= COPIES) or (excess_bytes > 0 and elsewhere):
            released.append(spare.name)
            excess_bytes -= spare.size
    return released
