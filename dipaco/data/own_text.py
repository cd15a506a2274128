"""A volunteer's own text, as token files in its state folder. Nothing here is ever sent or served.

own-text/RUN/blobs/ID         token files, in a store of their own
own-text/RUN/tokenized.json   each shard's files, and what they were made from
own-text/RUN/passes.json      how often each shard has been read
"""

import secrets
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from dipaco.data.batches import Batches, DataPosition
from dipaco.data.given_text import GivenText
from dipaco.data.token_files import decode_tokens
from dipaco.data.tokenizer import Tokens
from dipaco.run.config import Config, CurriculumConfig
from dipaco.run.errors import DipacoError, Invalid, Missing
from dipaco.run.files import write_atomically
from dipaco.run.manifest import ShardIndex
from dipaco.run.phase import Phase
from dipaco.run.schema import Count, Hash, Schema
from dipaco.run.store import Blob, Store
from dipaco.run.token_layout import bucket_tokens, layout_of

OWN_EPOCHS = 4  # whatever a run asks for
LEAST_DOCUMENTS = 8  # of a path, or a router could single one out
MOST_COPIES_IN_A_BATCH = 4
SKETCH_SIZE = 256
SAVE_EVERY_EPOCHS = 0.05
MAX_NOTES = 100
Sketch = Annotated[tuple[Count, ...], Field(max_length=SKETCH_SIZE)]
"""The lowest hashes of a corpus's documents, and so a random sample of them."""


def open_own(names: Sequence[str], settings: Sequence[str], config: Config) -> GivenText:
    """List a volunteer's files. The run's `data.text_field` isn't used, or its organiser could pick a secret field."""
    return GivenText(names, settings, config.data.model_copy(update={"text_field": None}))


class TokenizeRequest(Schema):
    """What the node asks of the process that tokenizes. Paths are percent-encoded, as they may be any bytes."""

    version: Literal[1] = 1
    run_folder: str
    revision: Count
    out: str
    sources: tuple[str, ...]
    settings: tuple[str, ...]
    memory_bytes: Count
    disk_bytes: Count


class Tokenized(Schema):
    """What that process hands back. It has run the organiser's files, so the node checks all of it."""

    version: Literal[1] = 1
    origin: str = ""  # a hash of all that it was made from; the node sets it
    index: ShardIndex
    documents: tuple[Count, ...]  # of each shard
    sketch: Sketch
    notes: tuple[str, ...] = Field(max_length=MAX_NOTES)  # for the user

    def check(self, store: Store, config: Config, most_bytes: float) -> None:
        """Raise `Invalid` or `Missing` unless these are sound token files for a run with this final config."""
        if not len(self.index.paths) == len(self.documents) == config.model.path_count:
            raise Invalid("it lists other paths than the run has")
        if sum(file.size for file in self.index.files()) > most_bytes:
            raise Invalid("its files are over the limit")
        for length, files in (pair for buckets in self.index.paths for pair in buckets.items()):
            if length not in config.buckets:
                raise Invalid("it has sequences of a length that the run doesn't use")
            layout = layout_of(config, length)
            for file in files:
                if layout.tokens_in(file) < 1 or file.size > layout.file_bytes or not store.has(file):
                    raise Invalid("a token file is absent, empty or too large")
                if store.path(file).is_symlink():
                    raise Invalid("a token file is a link")
                decode_tokens(store.get(file), layout, config.model.vocabulary)


class TokenizeReport(Schema):
    """One line that the process prints: how far it is, or why it gives up."""

    documents: Count = 0
    error: str | None = None


class _Passes(Schema):
    version: Literal[1] = 1
    origin: str
    order: Hash  # seeds the order of batches. With a known order, anyone could test a guess of the text
    sketch: Sketch
    tokens: tuple[Count, ...]  # of each shard
    epochs: tuple[Annotated[float, Field(ge=0)], ...]


class OwnText:
    """The token files of one corpus under one router, and how often they have been read."""

    def __init__(self, path: Path, tokenized: Tokenized, config: Config) -> None:
        """`config` is the one after the last split."""
        self.tokenized = tokenized
        self.store = Store(path / "blobs")
        self.most_epochs = min(OWN_EPOCHS, config.data.max_epochs or OWN_EPOCHS)
        self._file = path / "passes.json"
        self._tokens = tuple(sum(bucket_tokens(config, buckets)) for buckets in tokenized.index.paths)
        self._saved = self._passes_so_far()
        self._epochs = list(self._saved.epochs)

    @staticmethod
    def stored(path: Path, origin: str, config: Config, most_bytes: float) -> Tokenized | None:
        """Return what was made earlier from the same files and router, if it is whole."""
        with suppress(FileNotFoundError, Invalid, Missing):
            if (tokenized := Tokenized.parse((path / "tokenized.json").read_bytes())).origin == origin:
                tokenized.check(Store(path / "blobs"), config, most_bytes)
                return tokenized
        return None

    @staticmethod
    def clear(path: Path) -> None:
        """Delete all but the count of passes."""
        (path / "tokenized.json").unlink(missing_ok=True)
        for name in ("blobs", "scratch"):
            shutil.rmtree(path / name, ignore_errors=True)

    def files_of(self, phase: Phase, path: int) -> dict[int, Sequence[Blob]]:
        """Return a path's files by sequence length, less buckets so small that a batch would be mostly copies."""
        config, files = phase.config, phase.buckets_of(self.tokenized.index, path)
        sizes = zip(config.buckets, bucket_tokens(config, files), strict=True)
        return {length: files[length] for length, size in sizes if MOST_COPIES_IN_A_BATCH * size >= config.step_tokens}

    def tokens_of(self, phase: Phase, path: int) -> int:
        """Return a path's tokens, or 0 if they are too few to train on."""
        tokens = sum(bucket_tokens(phase.config, self.files_of(phase, path)))
        documents = sum(self.tokenized.documents[shard] for shard in phase.shards_of(path))
        return tokens if documents >= LEAST_DOCUMENTS and tokens >= phase.config.step_tokens else 0

    def epochs_of(self, phase: Phase, path: int) -> float:
        return max(self._epochs[shard] for shard in phase.shards_of(path))

    def count(self, phase: Phase, path: int, epochs: float, save: bool) -> None:
        """Record more reading. It is saved when asked, and whenever a crash would forget much of it."""
        for shard in phase.shards_of(path):
            self._epochs[shard] += epochs
            save |= self._epochs[shard] >= min(self._saved.epochs[shard] + SAVE_EVERY_EPOCHS, self.most_epochs)
        if save:
            self._saved = self._saved.model_copy(update={"epochs": tuple(self._epochs)})
            write_atomically(self._file, self._saved.encode())

    @property
    def order(self) -> str:
        return self._saved.order

    def _passes_so_far(self) -> _Passes:
        """Go on from the saved count. After a reshard or an edit, documents that stayed keep its mean."""
        tokenized, epochs = self.tokenized, 0.0
        with suppress(FileNotFoundError, Invalid):
            before = _Passes.parse(self._file.read_bytes())
            if before.origin == tokenized.origin and before.tokens == self._tokens:
                return before
            read = sum(tokens * each for tokens, each in zip(before.tokens, before.epochs, strict=True))
            epochs = read / max(1, sum(before.tokens)) * _share_in(tokenized.sketch, before.sketch)
        return _Passes(
            origin=tokenized.origin,
            order=secrets.token_hex(32),
            sketch=tokenized.sketch,
            tokens=self._tokens,
            epochs=(epochs,) * len(self._tokens),
        )


def _share_in(new: Sequence[int], old: Sequence[int]) -> float:
    """Estimate from two sketches what share of the new corpus's documents the old one had."""
    comparable = [each for each in new if len(old) < SKETCH_SIZE or each <= max(old)]
    return len(set(comparable).intersection(old)) / max(1, len(comparable))


class OwnBatches:
    """One path's batches of own text, until it has been read often enough."""

    def __init__(self, text: OwnText, phase: Phase, path: int) -> None:
        self._text, self._phase, self._path = text, phase, path
        self._tokens = text.tokens_of(phase, path)
        self._batches: Batches | None = None
        self._position = DataPosition()

    @property
    def has_more(self) -> bool:
        return bool(self._tokens) and self._text.epochs_of(self._phase, self._path) < self._text.most_epochs

    def take(self) -> Tokens:
        text, phase, path, config = self._text, self._phase, self._path, self._phase.config
        if self._batches is None:
            # Every token equally often: the organiser's weights could have a few sequences read all the time.
            steady = config.model_copy(update={"curriculum": CurriculumConfig(growth=1)})
            files, done = text.files_of(phase, path), text.epochs_of(phase, path)
            self._batches = Batches(text.store, files, steady, path, text.order, head_start=done)
        try:
            batch, self._position = self._batches.take(self._position, 0)
        except (Missing, Invalid):  # no peer has it, so there is nothing to wait for
            raise DipacoError(
                "A token file that was made from --data is damaged or gone. Check the disk, and join again, which "
                "makes it anew."
            ) from None
        a_round_is_over = self._position.steps % config.training.inner_steps == 0
        text.count(phase, path, config.step_tokens / self._tokens, save=a_round_is_over)
        return batch
