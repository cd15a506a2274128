"""The manifest: all that defines a run, as plain data that its organiser signs. Its hash is the run's id."""

from typing import Literal, Self

from pydantic import Field, model_validator

from dipaco.run.config import Config
from dipaco.run.schema import Count, Positive, Schema
from dipaco.run.store import Blob
from dipaco.run.topology import Topology

MAX_SHARD_FILES = 100_000
MAX_INDEX_BYTES = 32_000_000
MAX_TOKENIZER_BYTES = 128_000_000
MAX_ROUTER_BYTES = 128_000_000
MAX_HELD_OUT_BYTES = 2_000_000_000
MAX_PROBE_SEQUENCES = 256
HEADER_BYTES = 16  # of a state, and of a token file


class ShardFile(Schema):
    blob: Blob
    length: Positive  # of each sequence: the file's bucket
    sequences: Positive


class ShardIndex(Schema):
    """Each path's token files, in the order of the source documents."""

    version: Literal[1] = 1
    paths: tuple[tuple[ShardFile, ...], ...]

    def files_of(self, path: int) -> list[Blob]:
        return [file.blob for file in self.paths[path]]

    def files(self) -> list[Blob]:
        return [blob for path in range(len(self.paths)) for blob in self.files_of(path)]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not all(self.paths) or sum(map(len, self.paths)) > MAX_SHARD_FILES:
            raise ValueError(f"each path needs a file, and a run may have {MAX_SHARD_FILES:,}")
        return self


class Shard(Schema):
    documents: Positive
    tokens: Positive
    probe: Blob  # a token file of this path's held-out documents


class Manifest(Schema):
    created_ms: Count
    config: Config
    topology: Topology
    seeds: tuple[Blob, ...]  # the seed model's state, for each slot
    tokenizer: Blob
    router: Blob
    validation: Blob
    test: Blob
    index: Blob
    shards: tuple[Shard, ...] = Field(min_length=1)  # for each path

    def base_files(self) -> list[Blob]:
        """Every file of the run but the shards' token files."""
        probes = [shard.probe for shard in self.shards]
        named = [self.index, self.tokenizer, self.router, self.validation, self.test, *probes, *self.seeds]
        return list(dict.fromkeys(named))

    @model_validator(mode="after")
    def _check(self) -> Self:
        topology, model = self.topology, self.config.model
        if len(self.seeds) != len(topology.slots) or not len(self.shards) == len(topology.paths) == model.path_count:
            raise ValueError("there must be a seed for each slot and a shard for each path")
        if sum(slot.size for slot in topology.slots) != model.path_parameters:
            raise ValueError("the topology doesn't match the model's size")
        limits = [(self.index, MAX_INDEX_BYTES), (self.tokenizer, MAX_TOKENIZER_BYTES), (self.router, MAX_ROUTER_BYTES)]
        limits += [(split, MAX_HELD_OUT_BYTES) for split in (self.validation, self.test)]
        limits += [(seed, HEADER_BYTES + 4 * slot.size) for seed, slot in zip(self.seeds, topology.slots, strict=True)]
        limits += [(shard.probe, token_file_bytes(self.config, MAX_PROBE_SEQUENCES)) for shard in self.shards]
        for blob, limit in limits:
            if blob.size > limit:
                raise ValueError(f"a file of {blob.size:,} bytes is over its limit of {limit:,}")
        return self


def token_file_bytes(config: Config, sequences: int) -> int:
    return HEADER_BYTES + sequences * (config.model.context + 1) * config.model.token_bytes
