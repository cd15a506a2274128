"""Moves blobs between stores in checked chunks, from several sources at once. A download resumes from any of them."""

import asyncio
import hashlib
import math
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from weakref import WeakValueDictionary

from dipaco.dht.network import Network
from dipaco.dht.requests import SPAN_CHUNKS, GetBlob
from dipaco.dht.wire import BrokeOff, Busy, PeerFailed, Refused, Stream
from dipaco.run.errors import Missing
from dipaco.run.files import UNFINISHED, move_into_place
from dipaco.run.keys import short
from dipaco.run.store import CHUNK_BYTES, HASH_BYTES, Blob, Store, blob_id, hash_at, hash_chunks, read_chunks

UPLOADS_PER_QUEUE = 2
MAX_SOURCES = 16
SOURCES_AT_ONCE = 4
ASKS_AFTER_BUSY = 2
BUSY_PAUSES_SECONDS = (0.05, 0.1, 0.2, 0.5, 1, 2, 4, 4, 4, 8, 8, 8)


class Uploads:
    """Serves blobs from the store, with a limit on the uploads in each queue."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._active: Counter[str] = Counter()

    async def send(self, request: GetBlob, stream: Stream, queue: str, limit: int = UPLOADS_PER_QUEUE) -> None:
        if self._store.size_of(request.blob) is None:
            raise Refused("it doesn't have the file")
        if self._active[queue] >= limit:
            raise Busy
        self._active[queue] += 1
        try:
            for frame in await asyncio.to_thread(self._store.span, request.blob, request.first_chunk, request.chunks):
                await stream.send(frame)
        except Missing:
            raise Refused("it no longer has the file") from None
        finally:
            self._active[queue] -= 1


class Downloads:
    def __init__(self, network: Network, store: Store) -> None:
        self._network = network
        self._store = store
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._filling: list[Blob] = []

    def under_way(self) -> set[str]:
        """Return the names of the files being written. A failed download's lock may linger until it is collected."""
        blobs = (blob for blob, lock in list(self._locks.items()) if lock.locked())
        return {name for blob in blobs for name in (blob, blob + UNFINISHED)}

    def progress(self) -> list[tuple[Blob, int]]:
        return [(blob, self._store.bytes_here(blob)) for blob in self._filling]

    async def fetch(self, blob: Blob, sources: Sequence[str]) -> None:
        """Make sure that the blob is stored. Raises `PeerFailed` with what each source did."""
        await self.fetch_with(blob, lambda partial: _Download(self._network, blob, partial).run(sources[:MAX_SOURCES]))

    async def fetch_with(self, blob: Blob, fill: Callable[[Path], Awaitable[None]]) -> None:
        """Store a blob, one download of it at a time. `fill` completes the unfinished file and checks it, or raises."""
        lock = self._locks.setdefault(blob.id, asyncio.Lock())
        async with lock:
            if not self._store.has(blob):
                partial = self._store.unfinished(blob)
                self._filling.append(blob)
                try:
                    await fill(partial)
                finally:
                    self._filling.remove(blob)
                await asyncio.to_thread(move_into_place, partial, self._store.path(blob))


class _Download:
    """One blob's download.

    Each source takes the next few chunks that nobody is fetching, so a faster one sends more.
    """

    def __init__(self, network: Network, blob: Blob, partial: Path) -> None:
        self._network = network
        self._blob = blob
        self._partial = partial
        self._unclaimed = set(range(blob.chunk_count))
        self._unchecked = b""  # the hashes of what an earlier try left, until a source says which are right
        self._failures: dict[str, PeerFailed] = {}
        self._delivering: set[str] = set()  # since they last failed
        self._asks_left = math.inf  # before the next pause

    async def run(self, sources: Sequence[str]) -> None:
        if self._partial.exists():
            self._unchecked = await asyncio.to_thread(hash_chunks, read_chunks(self._partial))
        pauses = iter(BUSY_PAUSES_SECONDS)
        while True:
            before, queue = len(self._unclaimed), deque(sources)
            await self._from_several(queue)
            if not self._unclaimed:
                with self._partial.open("r+b") as file:
                    file.truncate(self._blob.size)
                return
            if len(self._unclaimed) < before:
                pauses = iter(BUSY_PAUSES_SECONDS)
            tried = [peer for peer in sources if peer not in queue]
            busy = [peer for peer in tried if isinstance(self._failures.get(peer), Busy)]
            if not busy or (pause := next(pauses, None)) is None:
                told = "; ".join(f"{short(peer)}: {error}" for peer, error in list(self._failures.items())[:3])
                raise PeerFailed(f"file {self._blob.id[:12]} couldn't be fetched ({told or 'no live peer has it'})")
            # Those that lacked it may soon have it, from the one that is busy.
            lacking = [peer for peer in tried if isinstance(self._failures.get(peer), Refused)]
            sources, self._asks_left = [busy[0], *queue, *busy[1:], *lacking], math.inf
            await asyncio.sleep(pause)

    async def _from_several(self, queue: deque[str]) -> None:
        if self._unchecked:
            await self._from_each(queue, only_hashes=True)
        if len(self._unclaimed) <= SPAN_CHUNKS:
            return await self._from_each(queue)
        workers = [asyncio.ensure_future(self._from_each(queue)) for _ in range(SOURCES_AT_ONCE)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()

    async def _from_each(self, queue: deque[str], only_hashes: bool = False) -> None:
        """Fetch from the first source until it fails. Relays close old circuits, so one that broke off queues again."""
        while queue and self._asks_left > 0 and (self._unchecked if only_hashes else self._unclaimed):
            peer, span = queue.popleft(), deque() if only_hashes else self._claim()
            try:
                await self._receive(peer, span)
            except PeerFailed as error:
                self._failures[peer] = error
                self._unclaimed.update(span)
                self._asks_left = min(self._asks_left - 1, ASKS_AFTER_BUSY if isinstance(error, Busy) else math.inf)
                if peer in self._delivering and isinstance(error, BrokeOff):
                    queue.append(peer)
                self._delivering.discard(peer)
            else:
                queue.appendleft(peer)

    def _claim(self) -> deque[int]:
        span = deque([min(self._unclaimed)])
        while len(span) < SPAN_CHUNKS and span[-1] + 1 in self._unclaimed:
            span.append(span[-1] + 1)
        self._unclaimed.difference_update(span)
        return span

    async def _receive(self, peer: str, span: deque[int]) -> None:
        """Fetch a span of chunks, and take each off the span once it is checked and written."""
        blob = self._blob
        request = GetBlob(blob=blob, first_chunk=span[0] if span else 0, chunks=len(span))
        async with self._network.ask(peer, request) as stream:
            hashes = await stream.receive(blob.chunk_count * HASH_BYTES)
            if blob_id(hashes) != blob.id or len(hashes) != blob.chunk_count * HASH_BYTES:
                raise PeerFailed("it sent the wrong list of chunks")
            if partial_hashes := self._unchecked:
                self._unclaimed = {
                    each for each in self._unclaimed if hash_at(partial_hashes, each) != hash_at(hashes, each)
                }
                self._unchecked = b""
            while span:
                start, chunk = span[0] * CHUNK_BYTES, await stream.receive(CHUNK_BYTES)
                whole = len(chunk) == min(CHUNK_BYTES, blob.size - start)
                if not whole or hashlib.sha256(chunk).digest() != hash_at(hashes, span[0]):
                    raise PeerFailed("it sent a damaged chunk")
                self._write(start, chunk)
                span.popleft()
                self._delivering.add(peer)

    def _write(self, start: int, chunk: bytes) -> None:
        self._partial.parent.mkdir(parents=True, exist_ok=True)
        self._partial.touch()
        with self._partial.open("r+b") as file:
            file.seek(start)
            file.write(chunk)
