"""Sends documents to their paths' shards."""

from collections.abc import Callable, Iterable, Sequence

from dipaco.data.shards import ShardWriter
from dipaco.data.splits import HeldOut
from dipaco.data.tokenizer import Tokenizer, Tokens
from dipaco.run.config import Config
from dipaco.run.store import Blob, Store

Route = Callable[[Sequence[Tokens]], Iterable[int]]
PROBE_DOCUMENTS = 64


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
    """A few held-out documents for each path."""
    probes: list[list[str]] = [[] for _ in range(config.model.path_count)]
    for text, path in zip(texts, route(tokenizer.encode(texts)), strict=True):
        probes[path].append(text)
    return [store.put(HeldOut(documents=tuple(probe[:PROBE_DOCUMENTS])).encode()) for probe in probes]
