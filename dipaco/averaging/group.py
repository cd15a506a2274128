"""The holders of a module that one holder deals with: whose turn it is to merge, and who is offered an input."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from dipaco.averaging.actions import Offer
from dipaco.averaging.log import Log
from dipaco.averaging.rotation import Rotation
from dipaco.averaging.rules import Rules
from dipaco.run.messages import Author, Input
from dipaco.run.schema import hash_of

FIRST_RANKS = 2


@dataclass(frozen=True)
class Group:
    """The holders in one cell of a module's tree. While all holders fit in one, it has no cell above or below it."""

    holders: frozenset[str]
    trainers: frozenset[Author]  # those whose contributions a proposer waits for
    digits: str = ""  # the cell's route from the root, which has none
    above: "Group | None" = None
    below: tuple["Group", ...] = ()
    height: int = 0  # levels of trainers below it
    others: frozenset[str] = frozenset()  # holders in any other cell, which are only fetched from
    suspects: frozenset[str] = frozenset()  # trainers that nobody waits for

    @classmethod
    def of(cls, contributing: Mapping[str, bool], digits: str = "") -> "Group":
        return cls(
            frozenset(contributing),
            frozenset((peer, 0) for peer, is_trainer in contributing.items() if is_trainer),
            digits,
        )

    def ranked(self, log: Log) -> tuple[str, ...]:
        """Return the holders in their order for the log's next round. Trainers come before keepers."""
        return _ranked(self.holders, self.trainers, log.rotation)

    def sources(self, me: str, first: str | None = None) -> tuple[str, ...]:
        """Return whom to fetch from: one that surely has it, our cell, then the rest. Each peer has its own order."""
        rest = sorted(
            (self.holders | self.others) - {me, first}, key=lambda peer: (peer in self.others, preference(me, peer))
        )
        return tuple(rest) if first in (None, me) else (str(first), *rest)

    def followers(self, me: str, log: Log, told_by: str | None) -> list[str]:
        """Return whom we tell of a commit.

        The first in a cell to have it tells the rest, and they share the cells below.
        """
        ranked = self.ranked(log)
        mates = [] if told_by in self.holders else [peer for peer in ranked if peer != me]
        ours = (cell for number, cell in enumerate(self.below, 1) if ranked[number % len(ranked)] == me)
        return [*mates, *(cell.ranked(log)[0] for cell in ours)]


@lru_cache(maxsize=4096)
def preference(me: str, peer: str) -> str:
    """Return a sort key for peers that differs from node to node, which spreads the load."""
    return hash_of(me, peer)


@lru_cache(maxsize=1024)
def _ranked(holders: frozenset[str], trainers: frozenset[Author], rotation: Rotation) -> tuple[str, ...]:
    keys = {peer for peer, _ in trainers}
    return tuple(sorted(holders, key=lambda peer: (peer not in keys, rotation.sort_key(peer))))


class Offering:
    """Offers an input to a cell's first two ranks, and to one more for each turn that passes after a round length.

    The sole trainer of a private module needs no runner-up, so its keepers get only the merged update.
    """

    def __init__(self, me: str, rules: Rules) -> None:
        self._me = me
        self._rules = rules
        self._input: Input | None = None
        self._head = ""
        self._since = 0.0
        self._again_at: dict[str, float] = {}
        self.wake_at = math.inf

    def failed(self, now: float, offer: Offer) -> None:
        if offer.input == self._input:
            self._again_at[offer.peer] = now + self._rules.retry_seconds

    def poll(self, now: float, offered: Input, cell: Group, log: Log) -> list[Offer]:
        """Return the offers that are due. Each is repeated every turn, and at once after a new commit."""
        rules = self._rules
        if offered != self._input:
            self._input, self._since, self._head = offered, now, ""
        if self._head != log.head.commit:
            self._head, self._again_at = log.head.commit, {}
        missed_turns = max(0, int((now - self._since - rules.round_seconds) // rules.turn_seconds))
        alone = rules.is_private and cell.trainers == {(self._me, 0)}
        ranks = cell.ranked(log)[: (1 if alone else FIRST_RANKS) + missed_turns]
        peers = [peer for peer in ranks if peer != self._me]
        due = [peer for peer in peers if now >= self._again_at.get(peer, 0)]
        self._again_at.update(dict.fromkeys(due, now + rules.turn_seconds))
        self.wake_at = min((self._again_at[peer] for peer in peers), default=math.inf)
        return [Offer(peer, offered) for peer in due]
