"""Rule 2: a module's live holders, and whose turn it is to close."""

from collections.abc import Mapping
from dataclasses import dataclass

from dipaco.run.messages import Author
from dipaco.run.schema import hash_of


@dataclass(frozen=True)
class Group:
    holders: frozenset[str]
    trainers: frozenset[Author]  # those whose contributions a closer waits for

    @classmethod
    def of(cls, feeding: Mapping[str, bool]) -> "Group":
        return cls(frozenset(feeding), frozenset((peer, 0) for peer, feeds in feeding.items() if feeds))

    def ranked(self, module: str, round: int) -> list[str]:
        """Trainers before keepers, each in an order that changes every round."""
        trainers = {peer for peer, _ in self.trainers}
        return sorted(self.holders, key=lambda peer: (peer not in trainers, hash_of(module, round, peer)))

    def sources(self, me: str, first: str | None = None) -> tuple[str, ...]:
        """Whom to fetch from: one that surely has it, then the rest in an order of our own, which spreads the load."""
        others = sorted(self.holders - {me, first}, key=lambda peer: hash_of(me, peer))
        return tuple(others) if first in (None, me) else (str(first), *others)
