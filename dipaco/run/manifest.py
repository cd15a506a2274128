"""The manifest: all that defines a run, as plain data that its organiser signs. Its hash is the run's id."""

from typing import Literal, Self

from pydantic import Field, model_validator

from dipaco.run.base_model import BaseFiles
from dipaco.run.config import Config
from dipaco.run.markers import Markers
from dipaco.run.schema import Count, Hash, Message, PeerId, Positive, Schema
from dipaco.run.store import Blob
from dipaco.run.token_layout import HEADER_BYTES, probe_layout
from dipaco.run.topology import Topology, topology_of

MAX_SHARD_FILES = 100_000
MAX_INDEX_BYTES = 32_000_000
MAX_TOKENIZER_BYTES = 128_000_000
MAX_ROUTER_BYTES = 128_000_000
MAX_HELD_OUT_BYTES = 2_000_000_000
MAX_PROBE_SEQUENCES = 256
MAX_FROZEN_HEADER_BYTES = 1_000_000
MAX_BASE_OVERHEAD_BYTES = 100_000_000  # beyond twice float32, as a file may have tensors that the model doesn't use


class ShardIndex(Schema):
    """For each path and bucket, its token files in the order of the source documents."""

    version: Literal[1] = 1
    paths: tuple[dict[int, tuple[Blob, ...]], ...]

    def files_of(self, path: int) -> list[Blob]:
        return [blob for _, files in sorted(self.paths[path].items()) for blob in files]

    def files(self) -> list[Blob]:
        return [blob for path in range(len(self.paths)) for blob in self.files_of(path)]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.files()) > MAX_SHARD_FILES:
            raise ValueError(f"a run may have {MAX_SHARD_FILES:,} files")
        return self


class Shard(Schema):
    documents: Positive
    tokens: Positive
    probe: Blob  # a token file of this path's held-out documents


class AddedText(Schema):
    """All the text that `amend --data` has added to the shards."""

    latest: Hash  # of the organiser's own record of the last addition
    validation: Blob  # apart from the run's own splits, so that scores on those stay comparable
    test: Blob


class Manifest(Message):
    KIND = "manifest"
    created_ms: Count
    config: Config
    topology: Topology
    seeds: tuple[Blob, ...]  # the seed model's state, for each slot
    # A safetensors file of the parameters that are in no slot. Nobody trains them, so they are never sent again.
    frozen: Blob | None = Field(default=None, exclude_if=lambda frozen: frozen is None)
    base: BaseFiles | None = Field(default=None, exclude_if=lambda base: base is None)  # under adapters
    tokenizer: Blob
    end_of_document: Count = 0
    markers: Markers | None = Field(default=None, exclude_if=lambda markers: markers is None)  # of a given tokenizer
    router: Blob
    validation: Blob
    test: Blob
    index: Blob
    shards: tuple[Shard, ...] = Field(min_length=1)  # for each path
    added: AddedText | None = Field(default=None, exclude_if=lambda added: added is None)
    prepared: bool = True  # until then, the index is empty and the shards' sizes are those in the sample
    # The seed model's held-out loss on each path that the run starts with.
    seed_losses: tuple[float | None, ...] = Field(default=(), exclude_if=lambda losses: not losses)
    ticket: PeerId | None = Field(default=None, exclude_if=lambda key: key is None)  # its public half

    @property
    def corpus_tokens(self) -> int:
        """The tokens in all shards, with each document counted once."""
        return sum(shard.tokens for shard in self.shards) // self.config.router.overlap

    def held_out_splits(self) -> list[Blob]:
        return [self.validation, self.test, *([self.added.validation, self.added.test] if self.added else [])]

    def initial_weights(self) -> list[Blob]:
        """Return the files that make up the seed model."""
        return [*self.seeds, self.frozen] if self.frozen else list(self.seeds)

    def common_files(self) -> list[Blob]:
        """Return every file of the run but the shards' token files."""
        probes = [shard.probe for shard in self.shards]
        named = [self.index, self.tokenizer, self.router, *self.held_out_splits(), *probes, *self.initial_weights()]
        return list(dict.fromkeys(named))

    @model_validator(mode="after")
    def _check(self) -> Self:
        topology, model = self.topology, self.config.model
        if len(self.seeds) != len(topology.slots) or not len(self.shards) == len(topology.paths) == model.path_count:
            raise ValueError("there must be a seed for each slot and a shard for each path")
        if self.config.is_shape_pending:
            raise ValueError("`init` must have found the shards that the run may split into")
        sharings = [slot.sharing for slot in topology.slots]
        known = {*range(len(model.experts)), "shared", "private"}
        sound = len(known.intersection(sharings)) == len(sharings)
        if not sound or topology != topology_of(topology.slots, self.config.shapes):
            raise ValueError("the topology doesn't match the model's experts")
        if sum(slot.size for slot in topology.slots) != model.trainable_parameters:
            raise ValueError("the topology doesn't match the model's size")
        if bool(self.base) != bool(model.base):
            raise ValueError("there must be files of a base if the model has one, and only then")
        if self.base and self.base.size > MAX_BASE_OVERHEAD_BYTES + 8 * model.frozen_parameters:
            raise ValueError("the base's files are too large for its parameters")
        if bool(self.frozen) != bool(model.frozen_parameters and not model.base):
            raise ValueError("there must be a file of frozen parameters if the model has some, and only then")
        if self.end_of_document >= model.vocabulary:
            raise ValueError("the end of a document must be a token of the vocabulary")
        if self.markers and max(self.markers.ids, default=0) >= model.vocabulary:
            raise ValueError("each special token must be a token of the vocabulary")
        limits = [(self.index, MAX_INDEX_BYTES), (self.tokenizer, MAX_TOKENIZER_BYTES), (self.router, MAX_ROUTER_BYTES)]
        limits += [(split, MAX_HELD_OUT_BYTES) for split in self.held_out_splits()]
        limits += [(seed, HEADER_BYTES + 4 * slot.size) for seed, slot in zip(self.seeds, topology.slots, strict=True)]
        limits += [(shard.probe, probe_layout(self.config).size_of(MAX_PROBE_SEQUENCES)) for shard in self.shards]
        limits += [(self.frozen, MAX_FROZEN_HEADER_BYTES + 4 * model.frozen_parameters)] if self.frozen else []
        for blob, limit in limits:
            if blob.size > limit:
                raise ValueError(f"a file of {blob.size:,} bytes is over its limit of {limit:,}")
        return self
