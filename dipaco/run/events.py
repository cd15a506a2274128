"""How work reports to whatever shows it: progress for long jobs, and typed events for a node's log."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

Progress = Callable[[str, int, int | None], None]
"""Called with the stage's name, the units done, and the units in all where that is known."""


def silent(stage: str, done: int, total: int | None) -> None:
    """Report progress to nobody."""


class Topic(Enum):
    """What a line of a node's log is about. Code and tests decide on this, never on the line's words."""

    # The usual course of a run
    ACTIVITY = auto()
    AWAITING_DATA = auto()
    ROUND = auto()
    MERGED = auto()
    NEW_PHASE = auto()
    COMPLETE = auto()
    # Trouble with one module
    CATCH_UP = auto()
    FAILED_MERGE = auto()
    FORK = auto()
    STALL = auto()
    WORK_DROPPED = auto()
    OUR_WORK_REFUSED = auto()
    THEIR_WORK_REFUSED = auto()
    # Trouble with the node
    ABSENT = auto()
    BAD_AMENDMENT = auto()
    BANNED_BY_PEERS = auto()
    BANNED_A_PEER = auto()
    CLOCKS_DIFFER = auto()
    DAMAGE = auto()
    DUPLICATE_KEY = auto()
    FOLDER_NOT_FOLLOWING = auto()
    HISTORY_REPLACED = auto()
    ISOLATED = auto()
    MIRROR = auto()
    NETWORK = auto()
    NO_BASE = auto()
    NO_INDEX = auto()
    NOT_FINITE = auto()
    OTHER_RUN = auto()
    OVER_BUDGET = auto()
    PROBE_UNRELIABLE = auto()
    SHARDS_UNSERVED = auto()
    SLOW_LINK = auto()
    # Why a node starts again
    CLOCK_SET_BACK = auto()
    CLOCK_OUTVOTED = auto()
    DISK_FULL = auto()
    NOT_ADMITTED = auto()


@dataclass(frozen=True)
class Event:
    """The typed part of a log record: its topic, and the module or peer that it concerns."""

    topic: Topic
    module: str | None = None
    peer: str | None = None

    def log(self, logger: logging.Logger, text: str, level: int = logging.INFO) -> None:
        """Log the text, with this event as the record's `event` attribute."""
        logger.log(level, "%s", text, extra={"event": self})
