"""The order in which one trainer reads one bucket of a path.

The bucket's sequences, in the order of the sources, are divided among *lanes*, which give a sequence each in turn. So
every batch spans the corpus, however that is sorted. A lane reads on from a random start, a shuffled *stretch* at a
time, and so needs only a file or two on hand. Nothing depends on where files begin and end.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence, Set
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dipaco.data.token_files import Stored
from dipaco.run.schema import hash_of
from dipaco.run.store import Blob
from dipaco.run.token_layout import Layout

LANES = 16
STRETCHES_PER_FILE = 4


class _Stretch(NamedTuple):
    lane: int
    first: int  # sequence of the bucket
    size: int
    lap: int  # each is shuffled anew


class _Open(NamedTuple):
    stretch: _Stretch
    tokens: Stored
    order: NDArray[np.int64]


Pick = tuple[_Stretch, int]


class Bucket:
    """A *position* counts the sequences that were given or passed over, through all epochs."""

    def __init__(
        self, files: Sequence[Blob], layout: Layout, batch_size: int, name: str, read: Callable[[Blob, Layout], Stored]
    ) -> None:
        self._files = files
        self._layout = layout
        self._batch_size = batch_size
        self._name = name
        self._read = read
        self._starts = [0, *accumulate(map(layout.tokens_in, files))]
        self._size = layout.sequences_of(self._starts[-1])
        self._lanes = lanes = min(LANES, self._size)
        self._sizes = [len(range(lane, self._size, lanes)) for lane in range(lanes)]
        # Lanes whose turns are close lie far apart, for batches that have fewer sequences than there are lanes.
        by_place = sorted(range(lanes), key=lambda lane: f"{lane:08b}"[::-1])
        self._firsts = dict(
            zip(by_place, accumulate((self._sizes[lane] for lane in by_place), initial=0), strict=False)
        )
        least_stretch = max(layout.file_sequences // STRETCHES_PER_FILE, batch_size)
        self._stretches = [max(1, size // least_stretch) for size in self._sizes]
        self._shifts = [self._bound(lane, self._number(lane) % self._stretches[lane]) for lane in range(lanes)]
        self._open: dict[int, _Open] = {}
        self._ahead: tuple[float, float, list[Blob]] = (0, 0, [])

    def pick(self, position: int, absent: Set[Blob]) -> tuple[list[Pick], int] | None:
        """A batch, and the position after it. In the first epoch, lanes whose files are absent are passed over."""
        picks: list[Pick] = []
        for each in range(position, position + self._batch_size * self._lanes):
            epoch, turn = divmod(each, self._size)
            lane = turn % self._lanes
            pick = self._locate(lane, epoch * self._sizes[lane] + turn // self._lanes)
            if not absent or absent.isdisjoint(self._files_of(pick[0])):
                picks.append(pick)
                if len(picks) == self._batch_size:
                    return picks, each + 1
            elif epoch:  # or what is on hand would be repeated for ever
                break
        return None

    def load(self, picks: Sequence[Pick]) -> NDArray[np.int64]:
        width, stride = self._layout.length + 1, self._layout.stride
        batch = np.empty((len(picks), width), np.int64)
        for row, (stretch, number) in enumerate(picks):
            opened = self._opened(stretch)
            start = int(opened.order[number]) * stride
            batch[row] = opened.tokens[start : start + width]
        return batch

    def files_ahead(self, position: int) -> list[Blob]:
        """Those of each lane's present stretch and then of its next, with any that one file is enough for first."""
        since, until, files = self._ahead
        if not since <= position < until:
            epoch, turn = divmod(position, self._size)
            present, following, least_left = [], [], math.inf
            for lane, size in enumerate(self._sizes):
                given = epoch * size + len(range(lane, turn, self._lanes))
                stretch, number = self._locate(lane, given)
                present.append(self._files_of(stretch))
                following.append(self._files_of(self._locate(lane, given + stretch.size - number)[0]))
                if self._stretches[lane] > 2:
                    least_left = min(least_left, stretch.size - number)
            files = list(dict.fromkeys(file for each in (*sorted(present, key=len), *following) for file in each))
            self._ahead = (position, position + (least_left - 2) * self._lanes, files)
        return files

    def _locate(self, lane: int, given: int) -> Pick:
        size = self._sizes[lane]
        lap, offset = divmod(given + self._shifts[lane], size)
        number = ((offset + 1) * self._stretches[lane] - 1) // size
        first = self._bound(lane, number)
        return _Stretch(lane, self._firsts[lane] + first, self._bound(lane, number + 1) - first, lap), offset - first

    def _bound(self, lane: int, number: int) -> int:
        return self._sizes[lane] * number // self._stretches[lane]

    def _span(self, stretch: _Stretch) -> tuple[int, int, range]:
        """Its first token and its end in the bucket's stream, and the numbers of the files between them."""
        start = stretch.first * self._layout.stride
        end = start + (stretch.size - 1) * self._layout.stride + self._layout.length + 1
        return start, end, range(bisect_right(self._starts, start) - 1, bisect_left(self._starts, end))

    def _files_of(self, stretch: _Stretch) -> list[Blob]:
        return [self._files[number] for number in self._span(stretch)[2]]

    def _opened(self, stretch: _Stretch) -> _Open:
        held = self._open.get(stretch.lane)
        if held is None or held.stretch != stretch:
            tokens = held.tokens if held and held.stretch.first == stretch.first else self._tokens_of(stretch)
            # NumPy keeps a bit generator's raw output the same in every release.
            keys = np.random.PCG64(self._number(*stretch)).random_raw(stretch.size)
            held = self._open[stretch.lane] = _Open(stretch, tokens, np.argsort(keys, kind="stable"))
        return held

    def _tokens_of(self, stretch: _Stretch) -> Stored:
        start, end, numbers = self._span(stretch)
        files = ((self._starts[number], self._read(self._files[number], self._layout)) for number in numbers)
        return np.concatenate([tokens[max(0, start - first) : end - first] for first, tokens in files])

    def _number(self, *purpose: int) -> int:
        return int(hash_of(self._name, self._layout.length, *purpose)[:16], 16)
