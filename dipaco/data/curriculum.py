"""Which bucket a step trains on: in each cycle, short sequences come early and long ones last.

In a cycle every bucket gives its share of the steps. All start together, and each lasts `growth` times as long as the
next shorter one. So a growth of 1 is a steady mixture, and a large one takes the buckets one after another.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from dipaco.run.config import Config

_GOLDEN = 0x9E3779B97F4A7C15  # its multiples cover the circle more evenly than random draws


class Curriculum:
    def __init__(self, config: Config, bucket_tokens: Sequence[int]) -> None:
        weighted = [tokens * weight for tokens, weight in zip(bucket_tokens, config.bucket_weights, strict=True)]
        total = sum(weighted) or 1
        self.shares = {length: each / total for length, each in zip(config.buckets, weighted, strict=True)}
        self.lengths = [length for length, each in zip(config.buckets, weighted, strict=True) if each]
        self._cycles, self._target = config.curriculum.cycles, config.training.tokens_per_path
        shares = [self.shares[length] for length in self.lengths]
        ends = [config.curriculum.growth**rank for rank in range(len(shares))]
        rates = [share / end for share, end in zip(shares, ends, strict=True)]
        self._odds = [list(accumulate(rates[first:])) for first in range(len(rates))]
        # How far the cycle has come when each bucket but the last runs out.
        self._phases = [sum(shares[:first]) + end * self._odds[first][-1] for first, end in enumerate(ends[:-1])]

    def length_at(self, tokens_done: int, draw: int) -> int:
        """`tokens_done` is the path's progress, and `draw` goes up by one with each of a trainer's steps."""
        first = bisect_right(self._phases, tokens_done * self._cycles % self._target / self._target)
        odds = self._odds[first]
        point = draw * _GOLDEN % 2**64 / 2**64 * odds[-1]
        return self.lengths[first + bisect_right(odds, point, hi=len(odds) - 1)]
