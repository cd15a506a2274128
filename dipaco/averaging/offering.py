"""Rule 2: to whom an input is offered, and when again."""

import math

from dipaco.averaging.actions import Offer
from dipaco.averaging.group import Group
from dipaco.averaging.log import Log
from dipaco.averaging.rules import Rules
from dipaco.run.messages import Input

FIRST_RANKS = 2


class Offering:
    """An input goes to a cell's first two ranks, and to one more for each turn that passes after a round length.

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
