"""One lane's way through its part of a bucket: every sequence once in each lap.

It reads a *stretch* at a time, and a *block* of neighbouring stretches before it jumps. So few files are fetched for
only a part of them, and a run that ends early has still been all over the corpus.
"""

import math
from bisect import bisect_right
from itertools import accumulate, count
from typing import NamedTuple

STRETCHES_PER_FILE = 4
FILES_PER_BLOCK = 8
_GOLDEN = (math.sqrt(5) - 1) / 2  # jumps of this part of a circle spread most evenly


class Stretch(NamedTuple):
    first: int  # sequence of the bucket
    size: int
    lap: int  # each is shuffled anew


class Lane:
    def __init__(self, sequences: range, file_sequences: int, batch_size: int, start: int) -> None:
        """`start` is any large random number."""
        self.size = size = len(sequences)
        stretches = max(1, size // max(file_sequences // STRETCHES_PER_FILE, batch_size))
        blocks = max(1, min(stretches, size // (FILES_PER_BLOCK * file_sequences)))
        jump = next(each for each in count(round(blocks * _GOLDEN)) if math.gcd(each, blocks) == 1)
        order = [
            stretch
            for block in (number * jump % blocks for number in range(blocks))
            for stretch in range(stretches * block // blocks, stretches * (block + 1) // blocks)
        ]
        order = order[start % stretches :] + order[: start % stretches]
        self._firsts = [sequences[size * each // stretches] for each in order]
        self._given = [0, *accumulate(size * (each + 1) // stretches - size * each // stretches for each in order)]

    def locate(self, given: int) -> tuple[Stretch, int]:
        """The stretch that it is in after so many sequences, and how many of that one's it has given."""
        lap, offset = divmod(given, self.size)
        number = bisect_right(self._given, offset) - 1
        before = self._given[number]
        return Stretch(self._firsts[number], self._given[number + 1] - before, lap), offset - before
