"""Rule 3: the contributions that a holder could merge, and when it should."""

import math
from dataclasses import dataclass

from dipaco.averaging.group import Group
from dipaco.averaging.log import Log
from dipaco.averaging.merge import in_merge_order
from dipaco.run.config import MAX_COMMIT_INPUTS
from dipaco.run.messages import Author, Contribution, author_of
from dipaco.run.signed import Signed


@dataclass
class _Offered:
    contribution: Signed[Contribution]
    fetching: bool = False
    arrived_at: float | None = None


class Pool:
    """At most one contribution for each author: its newest."""

    def __init__(self) -> None:
        self._offers: dict[Author, _Offered] = {}
        self._complete_since = math.inf

    def contributions(self) -> list[Signed[Contribution]]:
        return [offer.contribution for offer in self._offers.values()]

    def add(self, contribution: Signed[Contribution]) -> str | None:
        """Returns why not, if it is refused."""
        held = self._offers.get(author_of(contribution))
        if held is None and len(self._offers) >= MAX_COMMIT_INPUTS:
            return "this round is full"
        if held is None or held.contribution.body.sequence < contribution.body.sequence:
            self._offers[author_of(contribution)] = _Offered(contribution)
        return None

    def start_fetches(self) -> list[Signed[Contribution]]:
        new = [offer for offer in self._offers.values() if not offer.fetching]
        for offer in new:
            offer.fetching = True
        return [offer.contribution for offer in new]

    def arrived(self, now: float, contribution: Signed[Contribution]) -> None:
        if offer := self._find(contribution):
            offer.arrived_at = now

    def drop(self, contribution: Signed[Contribution]) -> None:
        if self._find(contribution):
            del self._offers[author_of(contribution)]

    def open_round(self, log: Log) -> None:
        self._offers = {author: offer for author, offer in self._offers.items() if not log.refusal(offer.contribution)}
        self._complete_since = math.inf

    def inputs(self) -> tuple[Signed[Contribution], ...]:
        return in_merge_order(offer.contribution for offer in self._offers.values() if offer.arrived_at is not None)

    def absent(self, group: Group) -> frozenset[Author]:
        return group.trainers - {author_of(each) for each in self.inputs()}

    def oldest_arrival(self) -> float:
        arrivals = (offer.arrived_at for offer in self._offers.values() if offer.arrived_at is not None)
        return min(arrivals, default=math.inf)

    def complete_since(self, now: float, group: Group) -> float:
        """Since when every live trainer's contribution has been here."""
        complete = self.inputs() and not self.absent(group)
        self._complete_since = min(self._complete_since, now) if complete else math.inf
        return self._complete_since

    def _find(self, contribution: Signed[Contribution]) -> _Offered | None:
        offer = self._offers.get(author_of(contribution))
        return offer if offer and offer.contribution == contribution else None
