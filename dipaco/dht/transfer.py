"""Moves blobs between stores in checked chunks. A download that breaks off resumes, from any source."""

import asyncio
import hashlib
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from dipaco.dht.network import Network
from dipaco.dht.requests import GetBlob
from dipaco.dht.wire import Busy, PeerFailed, Refused, Stream
from dipaco.run.errors import Missing
from dipaco.run.files import UNFINISHED, move_into_place
from dipaco.run.keys import short
from dipaco.run.store import CHUNK_BYTES, HASH_BYTES, Blob, Store, blob_id, hash_chunks, read_chunks

UPLOADS_PER_QUEUE = 2
MAX_SOURCES = 16
BUSY_PAUSES_SECONDS = (0.05, 0.1, 0.2, 0.5, 1, 2, 4, 8, 8, 8, 8)


class Uploads:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._active: Counter[str] = Counter()

    async def send(self, request: GetBlob, stream: Stream, queue: str, limit: int = UPLOADS_PER_QUEUE) -> None:
        if not self._store.has(request.blob):
            raise Refused("it doesn't have the file")
        if self._active[queue] >= limit:
            raise Busy
        self._active[queue] += 1
        try:
            await stream.send(await asyncio.to_thread(self._store.chunk_hashes, request.blob))
            chunks = read_chunks(self._store.path(request.blob), min(request.first_chunk, request.blob.chunk_count))
            for chunk in chunks:
                await stream.send(chunk)
        except (Missing, FileNotFoundError):
            raise Refused("it no longer has the file") from None
        finally:
            self._active[queue] -= 1


class Downloads:
    def __init__(self, network: Network, store: Store) -> None:
        self._network = network
        self._store = store
        self._locks: WeakValueDictionary[Blob, asyncio.Lock] = WeakValueDictionary()

    def under_way(self) -> list[Blob]:
        return list(self._locks)

    async def fetch(self, blob: Blob, sources: Sequence[str]) -> None:
        """Make sure that the blob is stored. Raises `PeerFailed` with what each source did."""
        lock = self._locks.setdefault(blob, asyncio.Lock())
        async with lock:
            if self._store.has(blob):
                return
            failures: dict[str, PeerFailed] = {}
            waiting = list(sources[:MAX_SOURCES])
            for pause in BUSY_PAUSES_SECONDS:
                for peer in waiting:
                    try:
                        return await self._download(blob, peer)
                    except PeerFailed as error:
                        failures[peer] = error
                if not (waiting := [peer for peer in waiting if isinstance(failures[peer], Busy)]):
                    break
                await asyncio.sleep(pause)
        told = "; ".join(f"{short(peer)}: {error}" for peer, error in list(failures.items())[:3])
        raise PeerFailed(f"file {blob.id[:12]} couldn't be fetched ({told or 'no live peer has it'})")

    async def _download(self, blob: Blob, peer: str) -> None:
        partial = self._store.folder / (blob.id + UNFINISHED)
        held = await asyncio.to_thread(_whole_chunk_hashes, partial)
        first = len(held) // HASH_BYTES
        async with self._network.ask(peer, GetBlob(blob=blob, first_chunk=first)) as stream:
            hashes = await stream.receive(blob.chunk_count * HASH_BYTES)
            if blob_id(hashes) != blob.id or len(hashes) != blob.chunk_count * HASH_BYTES:
                raise PeerFailed("it sent the wrong list of chunks")
            if hashes.startswith(held):
                await _receive_chunks(stream, hashes, first, partial)
        if not hashes.startswith(held):  # what we had kept was damaged
            partial.unlink()
            return await self._download(blob, peer)
        if partial.stat().st_size != blob.size:
            partial.unlink()
            raise PeerFailed("the file has the wrong size")
        await asyncio.to_thread(move_into_place, partial, self._store.path(blob))


def _whole_chunk_hashes(partial: Path) -> bytes:
    with suppress(FileNotFoundError):
        return hash_chunks(chunk for chunk in read_chunks(partial) if len(chunk) == CHUNK_BYTES)
    return b""


async def _receive_chunks(stream: Stream, hashes: bytes, first: int, partial: Path) -> None:
    partial.parent.mkdir(parents=True, exist_ok=True)
    with partial.open("ab") as file:
        file.truncate(first * CHUNK_BYTES)
        for start in range(first * HASH_BYTES, len(hashes), HASH_BYTES):
            chunk = await stream.receive(CHUNK_BYTES)
            if hashlib.sha256(chunk).digest() != hashes[start : start + HASH_BYTES]:
                raise PeerFailed("it sent a damaged chunk")
            file.write(chunk)
            file.flush()
