"""What a node tells its user and shows in `status`, and what became of its contributions."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from dipaco.run.errors import plain
from dipaco.run.events import Event, Topic
from dipaco.run.folder import RunFolder
from dipaco.run.heartbeat import MAX_LINE, MAX_NOTICES
from dipaco.run.messages import Contribution
from dipaco.run.signed import Signed

logger = logging.getLogger(__name__)
REMEMBERED_OUTCOMES = 256
REMEMBERED_LOSSES = 2000
SHOWN_FOR_ROUNDS = 10
REPEAT_AFTER_SECONDS = 60


@dataclass
class TrainingStats:
    """What a volunteer's own screen shows of its training, since it started."""

    path_reason: str = ""
    tokens_trained: int = 0
    private: bool = False  # the losses may be of own text, and so are for the screen alone
    losses: deque[float] = field(default_factory=lambda: deque(maxlen=REMEMBERED_LOSSES))


@dataclass(frozen=True)
class Outcome:
    """What has become of one contribution."""

    module: str
    tokens: int
    loss: float | None
    words: str
    merged: bool


class Ledger:
    """What became of a volunteer's recent contributions, for its screen."""

    def __init__(self) -> None:
        self._outcomes: dict[str, Outcome] = {}  # oldest first
        self._merged_by_module: Counter[str] = Counter()
        self.sent = self.merged = 0

    def note(
        self, contribution: Signed[Contribution], words: str, merged: bool = False, counted: int | None = None
    ) -> None:
        """Record a contribution's outcome. A switch of branch can change it."""
        body, before = contribution.body, self._outcomes.get(contribution.id)
        change = merged - bool(before and before.merged)
        self.sent, self.merged = self.sent + (before is None), self.merged + change
        tokens = counted or (before.tokens if before else body.tokens)
        self._merged_by_module[body.module] += merged * tokens - (before.merged * before.tokens if before else 0)
        self._outcomes[contribution.id] = Outcome(body.module, tokens, body.loss, words, merged)
        if len(self._outcomes) > REMEMBERED_OUTCOMES:
            del self._outcomes[next(iter(self._outcomes))]

    def knows(self, contribution: Signed[Contribution]) -> bool:
        return contribution.id in self._outcomes

    def latest(self) -> list[Outcome]:
        return list(reversed(self._outcomes.values()))

    def tokens_merged(self, slots: Mapping[str, int]) -> int:
        """Return our merged tokens. One counts once a module of every slot has merged it."""
        by_slot = dict.fromkeys(slots.values(), 0)
        for module, slot in slots.items():
            by_slot[slot] += self._merged_by_module[module]
        return min(by_slot.values())


class Notices:
    """Logs a node's news, and keeps its *notices*.

    A notice is a recent trouble that the heartbeat carries. There is at most one for each topic and module.
    """

    def __init__(self, folder: RunFolder, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.follow(folder)
        self.ledger = Ledger()
        self._shown: dict[Event, tuple[str, float]] = {}  # oldest first
        self._printed: dict[Event, tuple[str, float]] = {}
        self._unmerged: dict[str, tuple[int, int]] = {}  # each lost contribution's slot and tokens
        self._lost_by_slot: Counter[int] = Counter()

    def follow(self, folder: RunFolder) -> None:
        """Take the round length and the modules of a new phase."""
        self._seconds = max(SHOWN_FOR_ROUNDS * folder.config.training.round_seconds, REPEAT_AFTER_SECONDS)
        self._slots = folder.manifest.topology.modules()

    def log(self, topic: Topic, text: str, module: str | None = None) -> None:
        self._print(Event(topic, module), text, logging.INFO, recurring=False)

    def warn(
        self,
        topic: Topic,
        text: str,
        module: str | None = None,
        *,
        peer: str | None = None,
        recurring: bool = False,
        public: str | None = None,
    ) -> None:
        """Log a warning, and make it the topic's notice. `public` is the notice, if peers may not see the text."""
        self._print(Event(topic, module, peer), text, logging.WARNING, recurring)
        self.show(topic, public or text, module)

    def show(self, topic: Topic, text: str | None, module: str | None = None) -> None:
        """Set the topic's notice without logging it. With no text, the trouble is over."""
        self._shown.pop(event := Event(topic, module), None)
        if text:
            self._shown[event] = (plain(text, MAX_LINE - 3), self._clock())

    def current(self) -> tuple[str, ...]:
        """Return the latest notices. Those about the whole node stay longest, as they explain those about modules."""
        since = self._clock() - self._seconds
        events = [event for event, (_, told_at) in self._shown.items() if told_at > since]
        events.sort(key=lambda event: event.module is None)
        return tuple(self._shown[event][0] for event in events[-MAX_NOTICES:])

    def _print(self, event: Event, text: str, level: int, recurring: bool) -> None:
        """Skip a line that repeats the topic's last one within a minute. `recurring` lines all count as the same."""
        key, gist = Event(event.topic, event.module), "" if recurring else text
        now, (last, last_at) = self._clock(), self._printed.get(key, (None, 0))
        if gist != last or not 0 <= now - last_at < REPEAT_AFTER_SECONDS:
            self._printed[key] = (gist, now)
            event.log(logger, text, level)

    @property
    def tokens_lost(self) -> int:
        """The tokens lost since this process started. One is lost if the module of any slot drops it."""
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
        """Stop counting a contribution as lost, as a switch of branch has brought it back."""
        slot, tokens = self._unmerged.pop(contribution.id, (0, 0))
        self._lost_by_slot[slot] -= tokens
