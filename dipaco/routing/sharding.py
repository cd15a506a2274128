"""Sends documents to their paths' shards."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from dipaco.data.shards import ShardWriter, encode_rows
from dipaco.data.tokenizer import END_OF_DOCUMENT, Tokenizer, Tokens
from dipaco.run.config import Config
from dipaco.run.manifest import MAX_PROBE_SEQUENCES
from dipaco.run.store import Blob, Store

Route = Callable[[Sequence[Tokens]], Iterable[int]]


def write_shards(
    store: Store, config: Config, batches: Iterable[list[Tokens]], route: Route, report: Callable[[int], None]
) -> list[ShardWriter]:
    writers = [ShardWriter(store, config) for _ in range(config.model.path_count)]
    for documents in batches:
        for document, path in zip(documents, route(documents), strict=True):
            writers[path].add(document)
        report(sum(writer.documents for writer in writers))
    for writer in writers:
        writer.finish()
    return writers


def write_probes(store: Store, config: Config, texts: list[str], tokenizer: Tokenizer, route: Route) -> list[Blob]:
    """Sequences of each path's held-out documents. Long documents are cut, so that many are in it."""
    probes: list[list[Tokens]] = [[] for _ in range(config.model.path_count)]
    documents, width = tokenizer.encode(texts), config.model.context + 1
    for document, path in zip(documents, route(documents), strict=True):
        probes[path].append(document)
    blobs = []
    for probe in probes:
        share = width * max(1, MAX_PROBE_SEQUENCES // max(1, len(probe)))
        tokens = np.array([token for each in probe for token in (*each[:share], END_OF_DOCUMENT)], np.int64)
        rows = tokens[: len(tokens) // width * width].reshape(-1, width)
        blobs.append(store.put(encode_rows(rows[:MAX_PROBE_SEQUENCES], config)))
    return blobs
