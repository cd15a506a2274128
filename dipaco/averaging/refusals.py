"""Why a holder doesn't take a contribution or a partial merge. Code decides on the kind; `str` gives the words."""

from enum import Enum


class RefusalKind(Enum):
    OTHER_RUN = "it belongs to another run or module"
    COMPLETE = "the module is complete"
    WRONG_SIZE = "its payload has the wrong size"
    DISORDERED = "inputs are out of order, or two are by one author"
    TAKEN_BACK = "it was made before the organiser took the run back"
    OTHER_PATH = "its path doesn't use this module"
    FOREIGN_LANE = "only the organiser's key may stand for several trainers"
    TOO_MANY_TOKENS = "it declares over {:,} tokens"
    MERGED = "it has been merged already"
    STALE = "it is too stale: it was made at round {}, and this is round {}"
    ZERO = "its change is zero"
    IMPOSSIBLE = "its change is larger than its steps could make"
    COPY = "its change is a copy of another's"
    ROUND_FULL = "this round is full"
    FAILED_PROBE = "its change fails the loss probe"
    BAD_PAYLOAD = "{problem}"
    BAD_SIGNER = "{reason}"  # banned, or not admitted to the run


class Refusal:
    def __init__(self, kind: RefusalKind, *figures: int, **words: str) -> None:
        self.kind = kind
        self._figures, self._words = figures, words

    def __str__(self) -> str:
        return self.kind.value.format(*self._figures, **self._words)
