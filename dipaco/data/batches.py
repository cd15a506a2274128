"""The order of training data: a function of (seed, path, stream, step), so a restart resumes in place.

Each epoch shuffles the files, takes them a few at a time, and shuffles the sequences of each such *window*. A
trainer therefore needs only a window or two on hand, however large the shard.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice

import numpy as np

from dipaco.data.shards import Rows, read_rows
from dipaco.data.tokenizer import Tokens
from dipaco.run.config import Config
from dipaco.run.manifest import ShardFile
from dipaco.run.schema import hash_of
from dipaco.run.store import Blob, Store

WINDOW_FILES = 8


@dataclass(frozen=True)
class _Window:
    start: int  # its first sequence's place in the endless stream
    files: tuple[ShardFile, ...]

    @property
    def end(self) -> int:
        return self.start + sum(file.sequences for file in self.files)


class Batches:
    def __init__(self, store: Store, files: Sequence[ShardFile], config: Config, path: int, stream: str) -> None:
        self._store = store
        self._files = files
        self._config = config
        self._name = (config.seed, path, stream)
        self._epoch_rows = sum(file.sequences for file in files)
        self._epoch = lru_cache(2)(self._plan_epoch)
        self._rows = lru_cache(1)(self._load)

    def batch(self, step: int) -> Tokens:
        first, end = self._span(step)
        parts = [self._rows(each)[max(0, first - each.start) : end - each.start] for each in self._windows(step)]
        return np.concatenate(parts).astype(np.int64)

    def files_for(self, step: int) -> list[Blob]:
        return [file.blob for window in self._windows(step) for file in window.files]

    def files_after(self, step: int) -> list[Blob]:
        """The window to fetch ahead."""
        (following,) = islice(self._windows_from(self._span(step)[1] - 1), 1, 2)
        return [file.blob for file in following.files]

    def _span(self, step: int) -> tuple[int, int]:
        size = self._config.training.batch_size
        return step * size, (step + 1) * size

    def _windows(self, step: int) -> Iterator[_Window]:
        first, end = self._span(step)
        for window in self._windows_from(first):
            yield window
            if window.end >= end:
                return

    def _windows_from(self, row: int) -> Iterator[_Window]:
        epoch = row // self._epoch_rows
        while True:
            yield from (window for window in self._epoch(epoch) if window.end > row)
            epoch += 1

    def _plan_epoch(self, epoch: int) -> list[_Window]:
        order = self._shuffled(len(self._files), "epoch", epoch)
        windows: list[_Window] = []
        for chosen in np.array_split(order, -(-len(order) // WINDOW_FILES)):
            start = windows[-1].end if windows else epoch * self._epoch_rows
            windows.append(_Window(start, tuple(self._files[index] for index in chosen)))
        return windows

    def _load(self, window: _Window) -> Rows:
        rows = np.concatenate([read_rows(self._store, file, self._config) for file in window.files])
        return rows[self._shuffled(len(rows), "window", window.start)]

    def _shuffled(self, count: int, *purpose: object) -> Tokens:
        # NumPy keeps RandomState's sequences the same in every release.
        return np.random.RandomState(int(hash_of(*self._name, *purpose)[:8], 16)).permutation(count)
