"""Rule 2: the order in which keys may close a round. It follows from the log, so its holders agree on it."""

from dataclasses import dataclass
from typing import NamedTuple

from dipaco.run.bundle import Bundle, Entry
from dipaco.run.schema import hash_of

FIRST_PAUSE_COMMITS = 16  # it doubles with each turn that a key misses in a row
LONGEST_PAUSE_COMMITS = 128


class _Miss(NamedTuple):
    key: str
    round: int
    pause: int


@dataclass(frozen=True)
class Turns:
    """A new order for every round. The last closer comes after the others, and those who missed a turn come last."""

    module: str
    round: int = 1
    last_closer: str = ""
    misses: tuple[_Miss, ...] = ()

    def place(self, key: str) -> tuple[bool, bool, str]:
        paused = any(miss.key == key and self.round <= miss.round + miss.pause for miss in self.misses)
        return paused, key == self.last_closer, hash_of(self.module, self.round, key)

    def after(self, entry: Entry) -> "Turns":
        """The first in order of a commit's closer and authors has missed its turn, unless it is the closer."""
        present = {entry.signer, *(each.signer for each in entry.inputs if not isinstance(each, Bundle))}
        first = min(present, key=self.place)
        remembered = (miss for miss in self.misses if self.round < miss.round + 2 * miss.pause)
        misses = [miss for miss in remembered if miss.key not in (first, entry.signer)]
        if first != entry.signer:
            pause = next((2 * miss.pause for miss in self.misses if miss.key == first), FIRST_PAUSE_COMMITS)
            misses.append(_Miss(first, self.round, min(pause, LONGEST_PAUSE_COMMITS)))
        return Turns(self.module, self.round + 1, entry.signer, tuple(misses))
