"""The pool: the inputs that a holder could merge in this round, and whether it has all that it expects."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from dipaco.averaging.actions import Admission, FetchPayload
from dipaco.averaging.group import Group
from dipaco.averaging.log import Log
from dipaco.averaging.merge import in_merge_order
from dipaco.averaging.refusals import Refusal, RefusalKind
from dipaco.run.cells import cell_on_route
from dipaco.run.config import MAX_COMMIT_INPUTS
from dipaco.run.keys import short
from dipaco.run.messages import MAX_BUNDLE_CHARACTERS, Author, Bundle, Input, author_of, contributions_in

_PARTIAL_LANE = -1
_OWN_CHARACTERS = 120_000  # the most that a merge's own message takes


@dataclass
class _Offered:
    """An input in the pool, and how far its download and its screening have got."""

    input: Input
    sender: str
    sequences: dict[Author, int]
    payloads: frozenset[str]  # that no other input may have
    fetching: bool = False
    arrived_at: float = math.inf
    admission: Admission | Literal["unasked", "asked"] = "unasked"
    refusal: Refusal | None = None

    @property
    def in_hand(self) -> bool:
        return self.arrived_at < math.inf and self.admission not in ("refused", "undecided")

    def covers(self, other: "_Offered") -> bool:
        """Return whether it has all of the other's contributions, or later ones by their authors."""
        return all(self.sequences.get(author, 0) >= sequence for author, sequence in other.sequences.items())


class Pool:
    """Keeps at most one contribution and one partial merge from each key: its newest."""

    def __init__(self, module: str, capacity: int, refuse_copies: bool = True) -> None:
        self._refuse_copies = refuse_copies
        self._module = module
        self._capacity = capacity
        self._offers: dict[Author, _Offered] = {}
        self._complete_since = math.inf
        self.inputs: tuple[Input, ...] = ()  # those that have arrived and aren't ruled out, with no author in two
        self.oldest_arrival = math.inf
        self._authors: set[Author] = set()  # that nobody waits for any more

    def offered(self) -> list[Input]:
        return [offer.input for offer in self._offers.values()]

    def has(self, offered: Input) -> bool:
        return self._find(offered) is not None

    def refusal(self, offered: Input) -> Refusal | None:
        offer = self._find(offered)
        return offer.refusal if offer else None

    def add(self, offered: Input, sender: str, ours: bool) -> Refusal | None:
        """Add an input, unless the pool has its work already. Return why not, if it is refused."""
        works = contributions_in(offered)
        payloads = frozenset(each.body.payload.id for each in works if self._refuse_copies and not each.body.lane)
        new = _Offered(offered, sender, {author_of(each): each.body.sequence for each in works}, payloads)
        earlier = self._offers.get(_key_of(offered))
        if (earlier and earlier.covers(new)) or any(old.in_hand and old.covers(new) for old in self._offers.values()):
            return None
        strangers = (old for old in self._offers.values() if old.sequences.keys().isdisjoint(new.sequences))
        if not ours and any(payloads & old.payloads for old in strangers):
            return Refusal(RefusalKind.COPY)
        if earlier is None and not ours and len(self._offers) >= self._capacity:
            return Refusal(RefusalKind.ROUND_FULL)
        self._offers[_key_of(offered)] = new
        self._select()
        return None

    def start_fetches(self, me: str) -> list[FetchPayload]:
        fetches = []
        for offer in self._offers.values():
            if not offer.fetching:
                offer.fetching = True
                sources = dict.fromkeys([offer.sender, offer.input.signer])
                fetches.append(FetchPayload(offer.input, tuple(peer for peer in sources if peer != me)))
        return fetches

    def arrived(self, now: float, offered: Input) -> None:
        if offer := self._find(offered):
            offer.arrived_at = now
            self._select()

    def start_screening(self, inputs: Iterable[Input]) -> list[Input]:
        unasked = [offer for offer in map(self._find, inputs) if offer and offer.admission == "unasked"]
        for offer in unasked:
            offer.admission = "asked"
        return [offer.input for offer in unasked]

    def screened(self, offered: Input, admission: Admission, refusal: Refusal | None = None) -> None:
        if offer := self._find(offered):
            offer.admission, offer.refusal = admission, refusal
            self._select()

    def admitted(self) -> tuple[Input, ...]:
        return tuple(offer.input for offer in map(self._find, self.inputs) if offer and offer.admission == "admitted")

    def ask_again(self, *admissions: Admission) -> None:
        """Have the inputs with these outcomes screened again."""
        if changed := [offer for offer in self._offers.values() if offer.admission in admissions]:
            for offer in changed:
                offer.admission = "unasked"
            self._select()

    def drop(self, offered: Input) -> None:
        if self._find(offered):
            del self._offers[_key_of(offered)]
            self._select()

    def open_round(self, log: Log) -> None:
        """Keep the inputs that the next commit could still have."""
        self._offers = {key: offer for key, offer in self._offers.items() if not log.refusal(offer.input)}
        self._complete_since = math.inf
        self.ask_again("admitted", "undecided")
        self._select()

    def awaited(self, group: Group) -> list[str]:
        """Return the trainers of our cell, and the cells below it, that have brought nothing yet."""
        awaited = [short(peer) for peer, _ in group.trainers - self._authors if peer not in group.suspects]
        if group.below:
            depth = len(group.digits) + 1
            strangers = (peer for peer, _ in self._authors if peer not in group.holders)
            heard = {cell_on_route(self._module, peer, depth).digits for peer in strangers}
            awaited += [f"cell {cell.digits}" for cell in group.below if cell.trainers and cell.digits not in heard]
        return sorted(awaited)

    def is_fetching_work_from(self, round: int) -> bool:
        """Return whether a payload is on its way that was trained from this round or an earlier one."""
        unsettled = (offer for offer in self._offers.values() if offer.admission != "refused")
        on_its_way = (offer.input for offer in unsettled if offer.arrived_at == math.inf)
        return any(each.body.base_round <= round for each in contributions_in(*on_its_way))

    def complete_since(self, now: float, group: Group) -> float:
        """Return the time since which nobody has been awaited, or infinity."""
        complete = self.inputs and not self.awaited(group)
        self._complete_since = min(self._complete_since, now) if complete else math.inf
        return self._complete_since

    def _select(self) -> None:
        """Choose the inputs to merge. Two holders of one cell may both have sent a merge, so the larger goes first."""
        arrived = [offer for offer in self._offers.values() if offer.in_hand]
        chosen, payloads, self._authors, room = [], set[str](), set(), MAX_BUNDLE_CHARACTERS - _OWN_CHARACTERS
        for offer in sorted(arrived, key=lambda offer: -len(offer.sequences)):
            fits = len(self._authors) + len(offer.sequences) <= MAX_COMMIT_INPUTS and len(offer.input.text) < room
            if fits and self._authors.isdisjoint(offer.sequences) and payloads.isdisjoint(offer.payloads):
                chosen.append(offer)
                payloads |= offer.payloads
                room -= len(offer.input.text) + 1
                self._authors.update(offer.sequences)
        self._authors.update(*(offer.sequences for offer in self._offers.values() if offer.admission == "refused"))
        self.inputs = in_merge_order(offer.input for offer in chosen)
        self.oldest_arrival = min((offer.arrived_at for offer in arrived), default=math.inf)

    def _find(self, offered: Input) -> _Offered | None:
        offer = self._offers.get(_key_of(offered))
        return offer if offer and offer.input.id == offered.id else None


def _key_of(offered: Input) -> Author:
    return (offered.signer, _PARTIAL_LANE) if isinstance(offered, Bundle) else author_of(offered)
