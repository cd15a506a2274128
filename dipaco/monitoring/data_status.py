"""What `status DIR` adds about a run's data: its shards, and each path's buckets."""

from collections import Counter
from contextlib import suppress

from dipaco.data.batches import Curriculum
from dipaco.data.preparation import Preparation, Rows, ShardRecord, ShardState
from dipaco.run.config import Config
from dipaco.run.errors import Missing
from dipaco.run.folder import RunFolder
from dipaco.run.schema import Schema
from dipaco.run.token_layout import bucket_tokens, layout_of


class ShardStatus(Schema):
    id: int
    state: ShardState
    documents: int = 0
    tokens: int = 0
    bytes: int = 0
    host: str | None = None
    job: str | None = None
    rows: tuple[Rows, ...] = ()


class BucketStatus(Schema):
    path: str
    length: int
    sequences: int
    tokens: int
    batch_size: int
    share: float  # of the path's steps


class DataStatus(Schema):
    prepared: bool
    shards: list[ShardStatus]
    buckets: list[BucketStatus]


def data_status(folder: RunFolder) -> DataStatus:
    config, preparation = folder.manifest.config, Preparation(folder)
    count = preparation.shard_count() or 0
    found = [preparation.look_at(shard, count) for shard in range(count)]
    by_path: list[list[int]] = []
    if folder.manifest.prepared:
        with suppress(Missing):  # a node's folder, before it has fetched the index
            by_path = [bucket_tokens(config, buckets) for buckets in folder.index.paths]
    else:
        written = sum((_tokens_in(record, config) for _, record in found if record), Counter[tuple[int, int]]())
        by_path = [[written[path, length] for length in config.buckets] for path in range(config.model.path_count)]
    return DataStatus(
        prepared=folder.manifest.prepared,
        shards=[_shard(number, state, record, config) for number, (state, record) in enumerate(found)],
        buckets=[each for path, tokens in enumerate(by_path) for each in _buckets(folder, path, tokens)],
    )


def _tokens_in(record: ShardRecord, config: Config) -> Counter[tuple[int, int]]:
    tokens = Counter[tuple[int, int]]()
    for stream in record.streams:
        layout = layout_of(config, stream.length)
        stored = sum(map(layout.tokens_in, stream.files)) + stream.spooled_bytes // layout.token_bytes
        tokens[stream.path, stream.length] = layout.sequences_of(stored) * stream.length
    return tokens


def _shard(number: int, state: ShardState, record: ShardRecord | None, config: Config) -> ShardStatus:
    if record is None:
        return ShardStatus(id=number, state=state)
    return ShardStatus(
        id=number,
        state=state,
        documents=record.tally.kept,
        tokens=_tokens_in(record, config).total(),
        bytes=sum(stream.spooled_bytes + sum(file.size for file in stream.files) for stream in record.streams),
        host=record.host,
        job=record.job,
        rows=record.rows,
    )


def _buckets(folder: RunFolder, path: int, tokens: list[int]) -> list[BucketStatus]:
    config = folder.manifest.config
    shares = Curriculum(config, tokens).shares
    return [
        BucketStatus(
            path=folder.manifest.topology.paths[path].name,
            length=length,
            sequences=count // length,
            tokens=count,
            batch_size=config.step_tokens // length,
            share=shares[length],
        )
        for length, count in zip(config.buckets, tokens, strict=True)
    ]
