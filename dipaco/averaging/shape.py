"""How many paths a log chooses, in a run that chooses its own shape.

The first commit that is late enough and has a steady crowd for a split decides. Every later path's log starts with that
commit, so all nodes read the same. If two sides of a partition chose differently, the deeper split wins: the clusters
are nested, so the other side just splits further.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from dipaco.run.auto_shape import LATEST_SHARE
from dipaco.run.messages import Author
from dipaco.run.phase import Phase

COUNTED_COMMITS = 4
PRESENT_WITHIN_COMMITS = 2  # so that a volunteer who misses a round still counts, and one who has left doesn't
STEADY_WITHIN = Fraction(1, 10)  # of a volunteer: newcomers count in full only after a few commits


@dataclass(frozen=True)
class Shape:
    paths: int = 1
    _crowd: Fraction = Fraction(0)
    _recent: tuple[Mapping[Author, int], ...] = ()

    @property
    def crowd(self) -> int:
        """The volunteers when it chose, or else lately."""
        return math.floor(self._crowd + Fraction(1, 2))

    def after(self, phase: Phase, tokens: Mapping[Author, int], progress: int) -> "Shape":
        """Return it after a commit of that phase, which merged these tokens and reached that progress."""
        if not phase.tree or max(self.paths, phase.paths) > 1:
            return replace(self, paths=max(self.paths, phase.paths))
        recent = (*self._recent, tokens)[-COUNTED_COMMITS:]
        present = set[Author]().union(*recent[-PRESENT_WITHIN_COMMITS:])
        now = Shape(1, effective_crowd([sum(each.get(author, 0) for each in recent) for author in present]), recent)
        latest = LATEST_SHARE * phase.config.training.tokens_per_path
        is_growing = bool(self._recent) and now._crowd > self._crowd + STEADY_WITHIN
        can_wait = progress + 2 * sum(tokens.values()) <= latest  # the next commit may be larger
        if phase.earliest_split <= progress <= latest and not (is_growing and can_wait):
            return replace(now, paths=phase.tree.size_for(now.crowd))
        return now


def effective_crowd(tokens: Sequence[int]) -> Fraction:
    """Return how many equal volunteers these are worth. A slow one counts for little: it can't keep a path going."""
    return Fraction(sum(tokens) ** 2, sum(each * each for each in tokens) or 1)
