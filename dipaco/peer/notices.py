"""What a node tells its user and shows in `status`, and what became of its contributions."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from dipaco.run.errors import plain
from dipaco.run.folder import RunFolder
from dipaco.run.heartbeat import MAX_LINE, MAX_NOTICES
from dipaco.run.messages import Contribution
from dipaco.run.signed import Signed

REMEMBERED = 256
logger = logging.getLogger(__name__)
SHOWN_FOR_ROUNDS = 10
REPEAT_AFTER_SECONDS = 60


@dataclass(frozen=True)
class Outcome:
    module: str
    tokens: int
    loss: float
    outcome: str
    merged: bool


class Ledger:
    def __init__(self) -> None:
        self._fates: dict[str, Outcome] = {}  # oldest first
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
        self._fates[contribution.id] = Outcome(body.module, tokens, body.loss, outcome, merged)
        if len(self._fates) > REMEMBERED:
            del self._fates[next(iter(self._fates))]

    def knows(self, contribution: Signed[Contribution]) -> bool:
        return contribution.id in self._fates

    def latest(self) -> list[Outcome]:
        return list(reversed(self._fates.values()))

    def tokens_merged(self, slots: Mapping[str, int]) -> int:
        """A token counts once a module of every slot has merged it."""
        by_slot = dict.fromkeys(slots.values(), 0)
        for module, slot in slots.items():
            by_slot[slot] += self._merged_by_module[module]
        return min(by_slot.values())


class Notices:
    def __init__(self, folder: RunFolder, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.follow(folder)
        self.ledger = Ledger()
        self._shown: dict[str, tuple[str, float]] = {}  # oldest first
        self._printed: dict[str, tuple[str, float]] = {}
        self._unmerged: dict[str, tuple[int, int]] = {}  # each lost contribution's slot and tokens
        self._lost_by_slot: Counter[int] = Counter()

    def follow(self, folder: RunFolder) -> None:
        self._seconds = max(SHOWN_FOR_ROUNDS * folder.config.training.round_seconds, REPEAT_AFTER_SECONDS)
        self._slots = folder.manifest.topology.modules()

    def say(self, topic: str, text: str, level: int = logging.INFO, recurring: bool = False) -> None:
        """Print it, unless it was the topic's last line a moment ago. `recurring` lines count as the same."""
        now, (last, last_at) = self._clock(), self._printed.get(topic, (None, 0))
        gist = "" if recurring else text
        if gist != last or not 0 <= now - last_at < REPEAT_AFTER_SECONDS:
            self._printed[topic] = (gist, now)
            logger.log(level, "%s", text)

    def tell(self, topic: str, text: str, recurring: bool = False) -> None:
        """Print it, and show it in place of the topic's last notice."""
        self.say(topic, text, logging.WARNING, recurring)
        self.show(topic, text)

    def show(self, topic: str, text: str | None) -> None:
        """Without a text, the trouble is over."""
        self._shown.pop(topic, None)
        if text:
            self._shown[topic] = (plain(text, MAX_LINE - 3), self._clock())

    def current(self) -> tuple[str, ...]:
        """The latest. Those about the whole node stay longest, as they explain those about its modules."""
        since = self._clock() - self._seconds
        topics = [topic for topic, (_, told_at) in self._shown.items() if told_at > since]
        topics.sort(key=lambda topic: self._slots.keys().isdisjoint(topic.split()))
        return tuple(self._shown[topic][0] for topic in topics[-MAX_NOTICES:])

    @property
    def tokens_lost(self) -> int:
        """Since this process started. A token passes through a module of each slot, and is lost if any drops it."""
        return max(self._lost_by_slot.values(), default=0)

    def lose_unsent(self, slot: int, tokens: int) -> None:
        self._lost_by_slot[slot] += tokens

    def lose(self, contribution: Signed[Contribution]) -> None:
        if contribution.id not in self._unmerged:
            slot, tokens = self._unmerged[contribution.id] = (
                self._slots[contribution.body.module],
                contribution.body.tokens,
            )
            self._lost_by_slot[slot] += tokens

    def regain(self, contribution: Signed[Contribution]) -> None:
        slot, tokens = self._unmerged.pop(contribution.id, (0, 0))
        self._lost_by_slot[slot] -= tokens
