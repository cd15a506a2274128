"""Where a trainer's batches come from: the `BatchSource` interface, and `Batches`, which reads a run's token files.

`Batches` follow from (seed, path, stream, position, progress), so a restart reads the same. In a cycle of the
curriculum every bucket gives its share of the steps. All start together, and each lasts `growth` times as long as the
next shorter one. So a growth of 1 is a steady mixture, and a large one takes the buckets one after another.
"""

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from itertools import accumulate, zip_longest
from typing import Protocol

from pydantic import Field

from dipaco.data.bucket import BucketReader, Order, Pick, Position
from dipaco.data.token_files import Stored, decode_tokens
from dipaco.data.tokenizer import Tokens
from dipaco.run.config import Config
from dipaco.run.errors import Invalid, Missing
from dipaco.run.folder import RunFolder
from dipaco.run.schema import Count, Schema, hash_of
from dipaco.run.store import Blob, Store
from dipaco.run.token_layout import Layout, bucket_tokens, layout_of

_GOLDEN = 0x9E3779B97F4A7C15  # its multiples cover the circle more evenly than random draws
CACHED_FILES = 4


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


class DataPosition(Schema):
    """How far a trainer has read in one path."""

    steps: Count = 0
    positions: dict[int, tuple[Count, ...]] = Field(default_factory=dict)  # in each bucket


class BatchSource(Protocol):
    """One path's batches for one trainer. The trainer keeps the position, and saves it in its checkpoint.

    A source that is wholly on this machine subclasses this and writes only `take`. The other members let a volunteer
    download the run's files while it trains.
    """

    absent: frozenset[Blob] = frozenset()  # those of `files_ahead` that the `Prefetcher` has yet to fetch

    @abstractmethod
    def take(self, position: DataPosition, tokens_done: int) -> tuple[Tokens, DataPosition]:
        """Return a batch, and the position one step later. `tokens_done` is the path's progress.

        A batch has `Config.step_tokens` targets: its rows are one token longer than one of `Config.buckets`.
        """

    def is_private(self) -> bool:
        """Return whether the next batch is of a volunteer's own text, whose loss is told to nobody."""
        return False

    def is_ready(self, position: DataPosition, tokens_done: int) -> bool:
        """Return whether `take` can do without the absent files."""
        return True

    def has_every_length(self, position: DataPosition) -> bool:
        """Return whether it could, whichever sequence length came next."""
        return True

    def files_ahead(self, position: DataPosition, tokens_done: int) -> list[Blob]:
        """Return those of the run's files that the next steps may read, the most urgent first."""
        return []

    def open_ahead(self, position: DataPosition) -> None:
        """Read what the next steps need into memory. It is called on another thread than `take`."""
        return


def open_batches(folder: RunFolder, path: int, stream: str, head_start: float = 0) -> BatchSource:
    """Choose the source that `train` and volunteers read. Each `stream` has an order of its own."""
    if added := folder.manifest.added:  # positions start again, and in the old order they would repeat old batches
        stream += added.latest
    return Batches(folder.store, folder.phase.buckets_of(folder.index, path), folder.config, path, stream, head_start)


class Batches(BatchSource):
    def __init__(
        self,
        store: Store,
        files: Mapping[int, Sequence[Blob]],
        config: Config,
        path: int,
        stream: str,
        head_start: float = 0,
    ) -> None:
        name, read = hash_of(config.seed, path, stream), lru_cache(CACHED_FILES)(partial(_read, store, config))
        self._first_draw = int(hash_of(name, head_start)[:8], 16)
        self._curriculum = Curriculum(config, bucket_tokens(config, files))
        self._last_picks = lru_cache(len(config.buckets))(
            BucketReader.pick
        )  # a volunteer asks several times for each step
        order, shares = Order(name, head_start), self._curriculum.shares
        self._buckets = {
            length: BucketReader(
                files[length], layout_of(config, length), config.step_tokens // length, shares[length], order, read
            )
            for length in self._curriculum.lengths
        }

    def take(self, position: DataPosition, tokens_done: int) -> tuple[Tokens, DataPosition]:
        length = self._length(position, tokens_done)
        picked = self._pick(position, length)
        if picked is None:
            raise Missing("A token file has yet to arrive")
        after = DataPosition(steps=position.steps + 1, positions=position.positions | {length: picked[1]})
        return self._buckets[length].load(picked[0]), after

    def is_ready(self, position: DataPosition, tokens_done: int) -> bool:
        return self._can_give(position, self._length(position, tokens_done))

    def has_every_length(self, position: DataPosition) -> bool:
        return all(self._can_give(position, length) for length in self._buckets)

    def open_ahead(self, position: DataPosition) -> None:
        for length, bucket in self._buckets.items():
            bucket.open_ahead(position.positions.get(length, ()), self.absent)

    def files_ahead(self, position: DataPosition, tokens_done: int) -> list[Blob]:
        """Return one file for the next step, then one for each other bucket, and so on."""
        ahead = {length: each.files_ahead(position.positions.get(length, ())) for length, each in self._buckets.items()}
        in_turn = zip_longest(ahead.pop(self._length(position, tokens_done)), *ahead.values())
        return [file for files in in_turn for file in files if file]

    def _can_give(self, position: DataPosition, length: int) -> bool:
        return not self.absent or bool(self._pick(position, length))

    def _pick(self, position: DataPosition, length: int) -> tuple[list[Pick], Position] | None:
        return self._last_picks(self._buckets[length], position.positions.get(length, ()), self.absent)

    def _length(self, position: DataPosition, tokens_done: int) -> int:
        return self._curriculum.length_at(tokens_done, self._first_draw + position.steps)


def _read(store: Store, config: Config, file: Blob, layout: Layout) -> Stored:
    try:
        return decode_tokens(store.get(file), layout, config.model.vocabulary)
    except Invalid:
        raise Invalid(f"{store.path(file)} is not the token file that the run's index describes") from None
