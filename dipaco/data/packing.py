"""Packs documents into token files, by dataset decomposition (arXiv 2405.13226), joined, or in rows of whole ones."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from dipaco.data.rows import packed, pieces_of
from dipaco.data.token_files import header_of, token_type
from dipaco.data.tokenizer import Tokens
from dipaco.run.config import Config
from dipaco.run.errors import DipacoError
from dipaco.run.files import UNFINISHED, sync
from dipaco.run.schema import Count, Schema
from dipaco.run.store import Blob, Store
from dipaco.run.token_layout import layout_of
from dipaco.run.token_marks import ids_of, is_conversation

BUFFER_BYTES = 16_000_000  # of all paths and buckets together


def decompose(length: int, buckets: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Yield the start and length of each piece of a document, longest first, by the binary expansion of its length.

    What is less than the least bucket is left out just before the last piece, so the start and the end are both kept.
    """
    start = 0
    for bucket in reversed(buckets):
        while length - start >= bucket:
            is_last = start > 0 and length - start - bucket < buckets[0]
            start = length - bucket if is_last else start
            yield start, bucket
            start += bucket


class TokenStream(Schema):
    """What one job has written of one path's bucket."""

    path: Count
    length: Count
    files: tuple[Blob, ...] = ()
    spooled_bytes: Count = 0  # of its next file


class Packer:
    """Writes token files for every path and bucket.

    A full file goes straight to the store. The rest waits in memory, and spills to the `spool` folder when it grows.
    """

    def __init__(self, store: Store, spool: Path, config: Config, end: int) -> None:
        self._store = store
        self._spool = spool
        self._end = end
        self._buckets = config.buckets if config.data.has_buckets else None
        self._is_chat = config.is_chat
        self._context = config.model.context
        self._type = token_type(config.token_bytes)
        self._layouts = {length: layout_of(config, length) for length in config.buckets}
        self._streams: dict[tuple[int, int], TokenStream] = {}
        self._buffers: defaultdict[tuple[int, int], bytearray] = defaultdict(bytearray)
        self._unsynced: set[Path] = set()

    def resume(self, saved: Sequence[TokenStream], spool: Path) -> None:
        """Continue from what another packer's `save` returned. That packer's spool is only read."""
        for stream in saved:
            self._streams[stream.path, stream.length] = stream.model_copy(update={"spooled_bytes": 0})
            self._buffers[stream.path, stream.length] += _spooled(spool, stream)
            self._spill()

    def add(self, documents: Sequence[Tokens], paths: Sequence[int]) -> list[int]:
        """Add each document to its path, and return how many of its tokens are kept."""
        if self._is_chat:
            kept = self._add_rows(documents, paths)
        else:
            kept = [self._add(document, path) for document, path in zip(documents, paths, strict=True)]
        for key in self._buffers:
            self._write_files(key, least=self._room(key))
        if sum(map(len, self._buffers.values())) > BUFFER_BYTES:
            self._spill()
        return kept

    def save(self) -> list[TokenStream]:
        """Flush everything to the disk, and return the state from which `resume` continues, also after a power cut."""
        self._spill()
        while self._unsynced:
            if (file := self._unsynced.pop()).exists():
                sync(file)
        return [stream for _, stream in sorted(self._streams.items())]

    def drop_old_spools(self) -> None:
        """Delete the spool files that are no longer needed. Call it only once the latest `save` is on disk."""
        in_use = {_spool_of(self._spool, stream) for stream in self._streams.values()}
        for file in set(self._spool.glob(f"*{UNFINISHED}")) - in_use:
            file.unlink()

    def finish(self) -> list[TokenStream]:
        """Write the last, partly filled files, and return all streams."""
        for key in {*self._buffers, *self._streams}:
            self._write_files(key, least=1)
        return [stream for _, stream in sorted(self._streams.items())]

    def _add_rows(self, documents: Sequence[Tokens], paths: Sequence[int]) -> list[int]:
        """Fill rows from these documents alone, so that no unfinished row has to be saved."""
        pieces = defaultdict[int, list[Tokens]](list)
        for document, path in zip(documents, paths, strict=True):
            pieces[path] += pieces_of(document, self._context, self._end)
        for path, own in pieces.items():
            self._buffers[path, self._context] += packed(own, self._context).astype(self._type).tobytes()
        return list(map(len, documents))

    def _add(self, document: Tokens, path: int) -> int:
        if is_conversation(document):
            raise DipacoError(
                "The sources have conversations, but the run packs its text for documents alone. Leave them out, or "
                "make a run with --set data.packing=conversations, which takes both."
            )
        tokens = np.empty(len(document) + 1, self._type)
        tokens[:-1], tokens[-1] = ids_of(document), self._end
        if self._buckets is None:
            self._buffers[path, self._context] += tokens.data
            return len(document)
        kept = 0
        for start, length in decompose(len(document), self._buckets):
            self._buffers[path, length] += tokens[start : start + length + 1].data
            kept += length
        return kept

    def _room(self, key: tuple[int, int]) -> int:
        """Return the bytes of tokens in a full file of this stream."""
        layout = self._layouts[key[1]]
        return layout.file_bytes - layout.size_of(0)

    def _stream(self, key: tuple[int, int]) -> TokenStream:
        if key not in self._streams:
            self._streams[key] = TokenStream(path=key[0], length=key[1])
        return self._streams[key]

    def _write_files(self, key: tuple[int, int], least: int) -> None:
        """Write files of one stream for as long as `least` bytes are waiting."""
        buffer = self._buffers[key]
        while (stream := self._stream(key)).spooled_bytes + len(buffer) >= least:
            spooled = _spooled(self._spool, stream)
            taken = self._room(key) - len(spooled)
            file = self._store.put(header_of(self._layouts[stream.length]) + spooled + buffer[:taken])
            del buffer[:taken]
            self._streams[key] = stream.model_copy(update={"files": (*stream.files, file), "spooled_bytes": 0})

    def _spill(self) -> None:
        """Append the buffers to their spool files."""
        for key, buffer in self._buffers.items():
            if buffer:
                stream = self._stream(key)
                self._spool.mkdir(parents=True, exist_ok=True)
                with _spool_of(self._spool, stream).open("ab" if stream.spooled_bytes else "wb") as file:
                    if file.tell() != stream.spooled_bytes:
                        raise _taken_over(self._spool)
                    file.write(buffer)
                self._unsynced.add(_spool_of(self._spool, stream))
                self._streams[key] = stream.model_copy(update={"spooled_bytes": stream.spooled_bytes + len(buffer)})
        self._buffers.clear()


def _spool_of(spool: Path, stream: TokenStream) -> Path:
    return spool / f"{stream.path}-{stream.length}-{len(stream.files)}{UNFINISHED}"


def _spooled(spool: Path, stream: TokenStream) -> bytes:
    content = b""
    with suppress(FileNotFoundError):
        content = _spool_of(spool, stream).read_bytes()[: stream.spooled_bytes] if stream.spooled_bytes else b""
    if len(content) < stream.spooled_bytes:
        raise _taken_over(spool)
    return content


def _taken_over(spool: Path) -> DipacoError:
    return DipacoError(f"Files in {spool} have gone, so another job may have this shard. See `dipaco-peer status`.")


def is_intact(store: Store, spool: Path, stream: TokenStream) -> bool:
    """Return whether a stream's token files and spooled bytes are all still there."""
    file = _spool_of(spool, stream)
    spooled = file.stat().st_size if file.exists() else 0
    return spooled >= stream.spooled_bytes and all(map(store.has, stream.files))


def files_by_path(streams: Sequence[TokenStream], paths: int) -> tuple[dict[int, tuple[Blob, ...]], ...]:
    """Return each path's files by sequence length. Streams of one path and bucket are joined in the order given."""
    joined: list[defaultdict[int, list[Blob]]] = [defaultdict(list) for _ in range(paths)]
    for stream in streams:
        joined[stream.path][stream.length] += stream.files
    return tuple({length: tuple(files) for length, files in sorted(buckets.items())} for buckets in joined)
