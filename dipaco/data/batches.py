"""A trainer's batches of one path. They follow from (seed, path, stream, place, progress), so a restart resumes."""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from itertools import zip_longest

from pydantic import Field

from dipaco.data.bucket import Bucket, Order, Pick, Position
from dipaco.data.curriculum import Curriculum
from dipaco.data.token_files import Stored, decode_tokens
from dipaco.data.tokenizer import Tokens
from dipaco.run.config import Config
from dipaco.run.errors import Invalid, Missing
from dipaco.run.schema import Count, Schema, hash_of
from dipaco.run.store import Blob, Store
from dipaco.run.token_layout import Layout, bucket_tokens, layout_of

CACHED_FILES = 4


class Place(Schema):
    """How far a trainer has read in one path."""

    steps: Count = 0
    positions: dict[int, tuple[Count, ...]] = Field(default_factory=dict)  # in each bucket


class Batches:
    def __init__(
        self,
        store: Store,
        files: Mapping[int, Sequence[Blob]],
        config: Config,
        path: int,
        stream: str,
        head_start: float = 0,
    ) -> None:
        self.absent = frozenset[Blob]()  # those of `files_ahead` that a volunteer has yet to fetch
        name, read = hash_of(config.seed, path, stream), lru_cache(CACHED_FILES)(partial(_read, store, config))
        self._first_draw = int(hash_of(name, head_start)[:8], 16)
        self._curriculum = Curriculum(config, bucket_tokens(config, files))
        self._last_picks = lru_cache(len(config.buckets))(Bucket.pick)  # a volunteer asks several times for each step
        order, shares = Order(name, head_start), self._curriculum.shares
        self._buckets = {
            length: Bucket(
                files[length], layout_of(config, length), config.step_tokens // length, shares[length], order, read
            )
            for length in self._curriculum.lengths
        }

    def take(self, place: Place, tokens_done: int) -> tuple[Tokens, Place]:
        """Sequences of one length, with as many tokens as every batch has, and the place after them."""
        length = self._length(place, tokens_done)
        picked = self._pick(place, length)
        if picked is None:
            raise Missing("A token file has yet to arrive")
        after = Place(steps=place.steps + 1, positions=place.positions | {length: picked[1]})
        return self._buckets[length].load(picked[0]), after

    def is_ready(self, place: Place, tokens_done: int) -> bool:
        return self._can_give(place, self._length(place, tokens_done))

    def has_every_length(self, place: Place) -> bool:
        return all(self._can_give(place, length) for length in self._buckets)

    def open_ahead(self, place: Place) -> None:
        for length, bucket in self._buckets.items():
            bucket.open_ahead(place.positions.get(length, ()), self.absent)

    def files_ahead(self, place: Place) -> list[Blob]:
        """All that the next steps may read."""
        return [file for files in self._ahead(place).values() for file in files]

    def by_urgency(self, place: Place, tokens_done: int) -> list[Blob]:
        """The same files: one for the next step, then one for each other bucket, and so on."""
        ahead = self._ahead(place)
        in_turn = zip_longest(ahead.pop(self._length(place, tokens_done)), *ahead.values())
        return [file for files in in_turn for file in files if file]

    def _can_give(self, place: Place, length: int) -> bool:
        return not self.absent or bool(self._pick(place, length))

    def _pick(self, place: Place, length: int) -> tuple[list[Pick], Position] | None:
        return self._last_picks(self._buckets[length], place.positions.get(length, ()), self.absent)

    def _ahead(self, place: Place) -> dict[int, list[Blob]]:
        return {length: each.files_ahead(place.positions.get(length, ())) for length, each in self._buckets.items()}

    def _length(self, place: Place, tokens_done: int) -> int:
        return self._curriculum.length_at(tokens_done, self._first_draw + place.steps)


def _read(store: Store, config: Config, file: Blob, layout: Layout) -> Stored:
    try:
        return decode_tokens(store.get(file), layout, config.model.vocabulary)
    except Invalid:
        raise Invalid(f"{store.path(file)} is not the token file that the run's index describes") from None
