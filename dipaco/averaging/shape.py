"""How many paths a log chooses, in a run that chooses its own shape.

The first commit that is late enough and has a crowd for a split decides. Every later path's log starts with that
commit, so all nodes read the same. If two sides of a partition chose differently, the deeper split wins: the clusters
are nested, so the other side just splits further.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from dipaco.run.auto_shape import LATEST_SHARE
from dipaco.run.messages import Author
from dipaco.run.phase import Phase

COUNTED_COMMITS = 4  # so that a volunteer who misses a round still counts


@dataclass(frozen=True)
class Shape:
    paths: int = 1
    crowd: int = 0  # when it chose, or else lately
    _recent: tuple[Mapping[Author, int], ...] = ()

    def after(self, phase: Phase, tokens: Mapping[Author, int], progress: int) -> "Shape":
        """Return it after a commit of that phase, which merged these tokens and reached that progress."""
        if not phase.tree or max(self.paths, phase.paths) > 1:
            return replace(self, paths=max(self.paths, phase.paths))
        recent = (*self._recent, tokens)[-COUNTED_COMMITS:]
        crowd = effective_crowd(list(sum(map(Counter, recent), Counter[Author]()).values()))
        is_time = phase.earliest_split <= progress <= LATEST_SHARE * phase.config.training.tokens_per_path
        return Shape(phase.tree.size_for(crowd) if is_time else 1, crowd, recent)


def effective_crowd(tokens: list[int]) -> int:
    """Return how many equal volunteers these are worth. A slow one counts for little: it can't keep a path going."""
    squares = sum(each * each for each in tokens)
    return (2 * sum(tokens) ** 2 + squares) // (2 * squares) if squares else 0
