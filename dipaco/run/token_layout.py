"""Where sequences lie in token files. It follows from the settings and the files' sizes alone.

A bucket's files are one stream of tokens, cut into files anywhere. A sequence has one token more than its length: the
last target. With `data.packing = "chunks"` that token is also the next sequence's first.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from dipaco.run.config import Config
from dipaco.run.errors import Invalid
from dipaco.run.store import Blob

HEADER_BYTES = 16  # of a token file, and of a state


@dataclass(frozen=True)
class Layout:
    """How the sequences of one length are laid out in token files."""

    length: int
    stride: int  # tokens from one sequence's start to the next one's
    token_bytes: int
    file_sequences: int
    has_marks: bool = False  # those of `token_marks`

    @property
    def file_bytes(self) -> int:
        return self.size_of(self.file_sequences)

    def size_of(self, sequences: int) -> int:
        """Return the bytes of a file with that many sequences."""
        return HEADER_BYTES + sequences * self.stride * self.token_bytes

    def tokens_in(self, file: Blob) -> int:
        return (file.size - HEADER_BYTES) // self.token_bytes

    def sequences_in(self, files: Iterable[Blob]) -> int:
        return self.sequences_of(sum(map(self.tokens_in, files)))

    def sequences_of(self, tokens: int) -> int:
        """Return how many whole sequences a stream of that many tokens holds."""
        return max(0, (tokens - self.length - 1) // self.stride + 1)


def layout_of(config: Config, length: int) -> Layout:
    stride = length + (config.data.packing != "chunks")
    return Layout(length, stride, config.token_bytes, max(1, config.data.file_tokens // stride), config.is_chat)


def probe_layout(config: Config) -> Layout:
    return Layout(config.model.context, config.model.context + 1, config.token_bytes, 1, config.is_chat)


def bucket_tokens(config: Config, buckets: Mapping[int, Sequence[Blob]]) -> list[int]:
    """Return the tokens that can be trained on, for each of the run's buckets."""
    return [length * layout_of(config, length).sequences_in(buckets.get(length, ())) for length in config.buckets]


def can_be_trained(config: Config, buckets: Mapping[int, Sequence[Blob]]) -> bool:
    """Return whether any bucket that the curriculum uses has a whole sequence."""
    weighted = zip(bucket_tokens(config, buckets), config.bucket_weights, strict=True)
    return any(tokens and weight for tokens, weight in weighted)


def check_buckets(config: Config, buckets: Mapping[int, Sequence[Blob]], declared_tokens: int) -> None:
    """Raise `Invalid` unless a path's files in the shard index agree with the settings and the manifest."""
    if not buckets.keys() <= set(config.buckets) or not can_be_trained(config, buckets):
        raise Invalid("the run's shard index doesn't give every path sequences of the run's lengths")
    if sum(bucket_tokens(config, buckets)) > declared_tokens:  # from which a volunteer reckoned its disk
        raise Invalid("the run's shard index lists more tokens than its manifest declares")
    for length, files in buckets.items():
        layout = layout_of(config, length)
        if any(layout.tokens_in(file) < 1 or file.size > layout.file_bytes for file in files):
            raise Invalid("the run's shard index lists a file that is empty, or larger than data.file_tokens allows")
