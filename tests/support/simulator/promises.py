"""What honest nodes promise, and the error that the simulator raises when one of them breaks a promise."""

from enum import Enum, unique


@unique
class Promise(Enum):
    """Each value is the heading under which the docs list the promise, and the promise in words."""

    ROUNDS_CLOSE = "frozen", "a holder with a state and a contribution gets some commit in bounded time"
    PROGRESS = "frozen", "what a scenario waits for happens in time"
    NOBODY_WAITS = "waiting", "a trainer doesn't pause between two steps"

    UPDATE_IS_MEAN = "drift", "a commit's update is the weighted mean of its inputs"
    DIGEST_FOLLOWS = "drift", "a commit's digest follows from its parent's state and its update"
    TRAINER_AT_COMMIT = "drift", "a trainer is at a committed state plus its unsent work"
    SPLIT_WAS_CHOSEN = "drift", "a run that chooses its shape has only as many paths as some commit chose"

    SAVED_BEFORE_SENT = "lost history", "a contribution is saved before it is offered"
    SAVED_BEFORE_ANNOUNCED = "lost history", "a head is saved before it is announced"
    DISK_IS_SOUND = "lost history", "a disk that nobody damaged rebuilds the state at its head"
    NO_WORSE_HEAD = "lost history", "a disk's head gives way only to a better one"
    LAST_COPY_KEPT = "lost history", "nobody deletes the last copy of a file, or the best copy of a module"
    END_IS_FINAL = "lost history", "no commit follows a complete log"

    MERGED_ONCE = "double count", "a contribution is in a chain at most once, and a key's are in their order"
    SEQUENCE_USED_ONCE = "double count", "a key signs one contribution for each module and sequence number"
    WORK_SENT_ONCE = "double count", "a payload is the work since the last one"

    SWITCH_TOLD = "silence", "a node tells its user of a switch of branch"
    LOSS_TOLD = "silence", "a node counts the work that it has lost"

    NO_FALSE_BAN = "false accusation", "no honest key is banned"


class Violation(AssertionError):
    def __init__(self, promise, detail):
        super().__init__(promise, detail)
        self.promise = promise
        self.detail = detail

    def __str__(self):
        heading, words = self.promise.value
        return f"{heading}: {self.detail} ({self.promise.name}: {words})"


def require(holds, promise, detail):
    if not holds:
        raise Violation(promise, detail)
