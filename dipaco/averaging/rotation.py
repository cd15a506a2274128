"""The rotation: the order in which keys may propose a commit. It follows from the log, so holders agree on it."""

from dataclasses import dataclass
from typing import NamedTuple

from dipaco.run.messages import Bundle, Entry
from dipaco.run.schema import hash_of

FIRST_PAUSE_COMMITS = 16  # it doubles with each turn that a key misses in a row
LONGEST_PAUSE_COMMITS = 128


class _Miss(NamedTuple):
    key: str
    round: int
    pause: int


@dataclass(frozen=True)
class Rotation:
    """A new order for every round. The last commit's authors come first, and those who missed a turn come last."""

    module: str
    round: int = 1
    favoured: frozenset[str] = frozenset()  # not its proposer, so that nobody can leave a key out twice in a row
    misses: tuple[_Miss, ...] = ()

    def sort_key(self, key: str) -> tuple[bool, bool, str]:
        return self._is_paused(key), key not in self.favoured, hash_of(self.module, self.round, key)

    def after(self, entry: Entry) -> "Rotation":
        """Return the next round's order, with a pause for a key that missed its turn.

        The first in order of a commit's proposer and authors has missed it, unless it is the proposer. A key that
        closes out of turn makes it look so too, so no more than half of them are paused.
        """
        present = {entry.signer, *(each.signer for each in entry.inputs if not isinstance(each, Bundle))}
        first = min(present, key=self.sort_key)
        misses = {each.key: each for each in self.misses if self.round < each.round + 2 * each.pause}
        misses.pop(entry.signer, None)
        if first != entry.signer and 2 * (sum(map(self._is_paused, present)) + 1) <= len(present):
            pause = 2 * misses[first].pause if first in misses else FIRST_PAUSE_COMMITS
            misses[first] = _Miss(first, self.round, min(pause, LONGEST_PAUSE_COMMITS))
        authors = frozenset(each.signer for each in entry.contributions)
        return Rotation(self.module, self.round + 1, authors - {entry.signer}, tuple(misses.values()))

    def _is_paused(self, key: str) -> bool:
        return any(each.key == key and self.round <= each.round + each.pause for each in self.misses)
