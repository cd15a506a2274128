"""Rule 2: the holders of a module that one holder deals with, and whose turn it is to merge."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from dipaco.averaging.log import Log
from dipaco.averaging.rotation import Rotation
from dipaco.run.messages import Author
from dipaco.run.schema import hash_of


@dataclass(frozen=True)
class Group:
    """A cell of the module's tree. While the holders fit in one, it has no other above or below it."""

    holders: frozenset[str]
    trainers: frozenset[Author]  # those whose contributions a merger waits for
    digits: str = ""
    above: "Group | None" = None
    below: tuple["Group", ...] = ()
    height: int = 0  # levels of trainers below it
    others: frozenset[str] = frozenset()  # holders in any other cell, which are only fetched from
    suspects: frozenset[str] = frozenset()  # trainers that nobody waits for

    @classmethod
    def of(cls, contributing: Mapping[str, bool], digits: str = "") -> "Group":
        return cls(
            frozenset(contributing), frozenset((peer, 0) for peer, feeds in contributing.items() if feeds), digits
        )

    def ranked(self, log: Log) -> tuple[str, ...]:
        """For the log's next round. Trainers come before keepers."""
        return _ranked(self.holders, self.trainers, log.rotation)

    def sources(self, me: str, first: str | None = None) -> tuple[str, ...]:
        """Whom to fetch from: one that surely has it, our cell, then the rest. Each peer's order is its own."""
        rest = sorted(
            (self.holders | self.others) - {me, first}, key=lambda peer: (peer in self.others, preference(me, peer))
        )
        return tuple(rest) if first in (None, me) else (str(first), *rest)

    def followers(self, me: str, log: Log, told_by: str | None) -> list[str]:
        """Who hears of a commit from us. The first in a cell to have it tells the rest, and they share those below."""
        ranked = self.ranked(log)
        mates = [] if told_by in self.holders else [peer for peer in ranked if peer != me]
        ours = (cell for place, cell in enumerate(self.below, 1) if ranked[place % len(ranked)] == me)
        return [*mates, *(cell.ranked(log)[0] for cell in ours)]


@lru_cache(maxsize=4096)
def preference(me: str, peer: str) -> str:
    return hash_of(me, peer)


@lru_cache(maxsize=1024)
def _ranked(holders: frozenset[str], trainers: frozenset[Author], rotation: Rotation) -> tuple[str, ...]:
    keys = {peer for peer, _ in trainers}
    return tuple(sorted(holders, key=lambda peer: (peer not in keys, rotation.place(peer))))
