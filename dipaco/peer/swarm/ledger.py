"""What became of a volunteer's contributions since it started."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from dipaco.run.messages import Contribution
from dipaco.run.signed import Signed

REMEMBERED = 256


@dataclass(frozen=True)
class Fate:
    module: str
    tokens: int
    loss: float
    outcome: str
    merged: bool


class Ledger:
    def __init__(self) -> None:
        self._fates: dict[str, Fate] = {}  # oldest first
        self._merged_by_module: Counter[str] = Counter()
        self.sent = self.merged = 0

    def note(
        self, contribution: Signed[Contribution], outcome: str, merged: bool = False, counted: int | None = None
    ) -> None:
        """A switch of branch can change a fate."""
        body, before = contribution.body, self._fates.get(contribution.id)
        change = merged - bool(before and before.merged)
        self.sent, self.merged = self.sent + (before is None), self.merged + change
        tokens = counted or (before.tokens if before else body.tokens)
        self._merged_by_module[body.module] += merged * tokens - (before.merged * before.tokens if before else 0)
        self._fates[contribution.id] = Fate(body.module, tokens, body.loss, outcome, merged)
        if len(self._fates) > REMEMBERED:
            del self._fates[next(iter(self._fates))]

    def knows(self, contribution: Signed[Contribution]) -> bool:
        return contribution.id in self._fates

    def latest(self) -> list[Fate]:
        return list(reversed(self._fates.values()))

    def tokens_merged(self, slots: Mapping[str, int]) -> int:
        """A token counts once a module of every slot has merged it."""
        by_slot = dict.fromkeys(slots.values(), 0)
        for module, slot in slots.items():
            by_slot[slot] += self._merged_by_module[module]
        return min(by_slot.values())
