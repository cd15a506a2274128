"""The order in which one trainer reads one length bucket of a path.

The bucket's sequences, in the order of the sources, are divided among *lanes*, which give equally to each batch. So
batches span the corpus, however that is sorted, and yet only a file or two for each lane are needed at a time. Nothing
depends on where files begin and end.

A lane shuffles and reads one *stretch* of sequences at a time, and reads a *block* of neighbouring stretches before it
jumps. So few files are fetched for only a part of them, and a run that ends early has still sampled the whole corpus.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass
from itertools import accumulate, count, islice
from operator import contains
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from dipaco.data.token_files import Stored
from dipaco.run.schema import hash_of
from dipaco.run.store import Blob
from dipaco.run.token_layout import Layout

STRETCHES_PER_FILE = 4
FILES_PER_BLOCK = 8
_GOLDEN = (math.sqrt(5) - 1) / 2  # jumps of this part of a circle spread most evenly
LANES = 48  # of a path, divided among its buckets by their shares. More mix better, and each costs a download
LEAST_LANE_SEQUENCES = 16  # or trainers could get the same batches, and take each other for copiers

Position = tuple[int, ...]  # the sequences that each lane has given, through all epochs; empty at the start


class Stretch(NamedTuple):
    """Consecutive sequences that are loaded and shuffled together."""

    first: int  # sequence of the bucket
    size: int
    lap: int  # the lane's epoch; each is shuffled anew


class LaneReader:
    """The order of one lane's stretches."""

    def __init__(self, sequences: range, file_sequences: int, batch_size: int, start: int) -> None:
        """`start` is any large random number, which chooses the first stretch."""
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
        """Return the stretch that the lane is in after `given` sequences, and the offset within it."""
        lap, offset = divmod(given, self.size)
        number = bisect_right(self._given, offset) - 1
        before = self._given[number]
        return Stretch(self._firsts[number], self._given[number + 1] - before, lap), offset - before


@dataclass(frozen=True)
class Order:
    """What makes one trainer's order differ from another's."""

    name: str  # seeds it
    head_start: float = 0  # in epochs: trainers with one name and different head starts don't repeat each other


class Pick(NamedTuple):
    """The sequences that a batch takes from one stretch."""

    lane: int
    stretch: Stretch
    first: int  # in the stretch's shuffled order
    size: int


class _Open(NamedTuple):
    stretch: Stretch
    sequences: Stored
    order: NDArray[np.int64]


class BucketReader:
    """Chooses and loads one bucket's batches. The caller keeps the position."""

    def __init__(
        self,
        files: Sequence[Blob],
        layout: Layout,
        batch_size: int,
        share: float,
        order: Order,
        read: Callable[[Blob, Layout], Stored],
    ) -> None:
        self._files = files
        self._layout = layout
        self._batch_size = batch_size
        self._order = order
        self._read = read
        self._starts = [0, *accumulate(map(layout.tokens_in, files))]
        size = layout.sequences_of(self._starts[-1])
        lanes = max(1, min(math.ceil(LANES * share), size // LEAST_LANE_SEQUENCES))
        bounds = [size * number // lanes for number in range(lanes + 1)]
        # Lanes whose turns are close lie far apart, for batches that have fewer sequences than there are lanes.
        self._lanes = [
            LaneReader(range(*bounds[number : number + 2]), layout.file_sequences, batch_size, self._number(number))
            for number in sorted(range(lanes), key=lambda number: f"{number:08b}"[::-1])
        ]
        self._start = (0,) * lanes
        self._first_turn = self._number()
        self._open: dict[int, _Open] = {}
        self._ahead: tuple[list[range], list[Blob]] = ([], [])  # the positions for which these files hold

    def pick(self, position: Position, absent: Set[Blob]) -> tuple[list[Pick], Position] | None:
        """Choose a batch, and return it with the position after it, or None if too many files are `absent`.

        A lane whose files are absent waits, and the next epoch waits for that lane.
        """
        given, picks, wanted = list(position or self._start), [], self._batch_size
        while wanted:
            if not (offers := list(islice(self._offers(given, absent), wanted))):
                return None
            for offer in offers:
                picks.append(offer._replace(size=min(offer.size, wanted // len(offers))))
                given[offer.lane] += picks[-1].size
            wanted = self._batch_size - (sum(given) - sum(position))
        return picks, tuple(given)

    def load(self, picks: Sequence[Pick]) -> NDArray[np.int64]:
        parts = []
        for lane, stretch, first, size in picks:
            opened = self._opened(lane, stretch)
            parts.append(opened.sequences[opened.order[first : first + size]])
        return np.concatenate(parts, dtype=np.int64)

    def files_ahead(self, position: Position) -> list[Blob]:
        """Return the files to prefetch: those of each lane's present stretch, and then of its next.

        Present stretches that need only one file come first.
        """
        position = position or self._start
        if not self._ahead[0] or not all(map(contains, self._ahead[0], position)):
            present, following, valid = [], [], []
            for lane, given in enumerate(position):
                stretch, first = self._locate(lane, given)
                valid.append(range(given, given + stretch.size - first))
                present.append(self._span(stretch)[2])
                following.append(self._span(self._locate(lane, valid[-1].stop)[0])[2])
            numbers = dict.fromkeys(number for each in (*sorted(present, key=len), *following) for number in each)
            self._ahead = (valid, [self._files[number] for number in numbers])
        return self._ahead[1]

    def open_ahead(self, position: Position, absent: Set[Blob]) -> None:
        """Read the stretches that `load` will need. Another thread may call it: at worst, a stretch is read twice."""
        for lane, stretch, _, _ in self._offers(position or self._start, absent):
            self._opened(lane, stretch)

    def _offers(self, given: Sequence[int], absent: Set[Blob]) -> Iterator[Pick]:
        """Yield the most that each lane can give from one stretch, starting with the lane whose turn it is."""
        lanes, turn = self._lanes, self._first_turn + sum(given)
        epoch = min(count // lane.size for count, lane in zip(given, lanes, strict=True))
        for lane in ((turn + step) % len(lanes) for step in range(len(lanes))):
            stretch, first = self._locate(lane, given[lane])
            size = min(stretch.size - first, (epoch + 1) * lanes[lane].size - given[lane])
            if size > 0 and (not absent or absent.isdisjoint(self._files[each] for each in self._span(stretch)[2])):
                yield Pick(lane, stretch, first, size)

    def _locate(self, lane: int, given: int) -> tuple[Stretch, int]:
        return self._lanes[lane].locate(given + int(self._order.head_start * self._lanes[lane].size))

    def _span(self, stretch: Stretch) -> tuple[int, int, range]:
        """Return a stretch's first token and its end in the bucket's stream, and the numbers of its files."""
        start = stretch.first * self._layout.stride
        end = start + (stretch.size - 1) * self._layout.stride + self._layout.length + 1
        return start, end, range(bisect_right(self._starts, start) - 1, bisect_left(self._starts, end))

    def _opened(self, lane: int, stretch: Stretch) -> _Open:
        """Return a stretch's sequences and their shuffled order. Each lane caches one stretch."""
        held = self._open.get(lane)
        if held is None or held.stretch != stretch:
            sequences = held.sequences if held and held.stretch.first == stretch.first else self._sequences(stretch)
            # NumPy keeps a bit generator's raw output the same in every release.
            keys = np.random.PCG64(self._number(*stretch)).random_raw(stretch.size)
            held = self._open[lane] = _Open(stretch, sequences, np.argsort(keys, kind="stable"))
        return held

    def _sequences(self, stretch: Stretch) -> Stored:
        start, end, numbers = self._span(stretch)
        files = ((self._starts[number], self._read(self._files[number], self._layout)) for number in numbers)
        tokens = np.concatenate([tokens[max(0, start - first) : end - first] for first, tokens in files])
        return sliding_window_view(tokens, self._layout.length + 1)[:: self._layout.stride]

    def _number(self, *purpose: int) -> int:
        """Return a pseudo-random number that depends only on the order's name, the bucket and `purpose`."""
        return int(hash_of(self._order.name, self._layout.length, *purpose)[:16], 16)
