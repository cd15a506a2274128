"""Downloads, through real daemons on loopback."""

import asyncio
import os
from collections import Counter
from contextlib import AsyncExitStack

import pytest
import uvloop

from dipaco.dht.daemon import Listening
from dipaco.dht.network import Network
from dipaco.dht.requests import SPAN_CHUNKS
from dipaco.dht.transfer import Downloads, Uploads
from dipaco.dht.wire import Busy, PeerFailed
from dipaco.run.store import CHUNK_BYTES, Store
from tests.support.networks import serving

CONTENT = os.urandom(3 * SPAN_CHUNKS * CHUNK_BYTES + 5)


@pytest.fixture
def stores(tmp_path):
    source, target = Store(tmp_path / "source", discard_damaged=True), Store(tmp_path / "target")
    return source, target, source.put(CONTENT)


def download(target, handlers, scenario):
    async def run():
        async with AsyncExitStack() as stack:
            donors = [await stack.enter_async_context(serving(handler)) for handler in handlers]
            client = await stack.enter_async_context(Network(Listening()))
            await client.dial([(await each.addresses())[0] for each in donors])
            await scenario(Downloads(client, target), [each.id for each in donors])

    uvloop.run(run())


def test_several_holders_send_at_once_and_no_chunk_travels_twice(stores):
    source, target, blob = stores
    asked, chunks, everyone_asked = set(), Counter(), asyncio.Event()

    def donor(name):
        async def answer(peer, request, stream):
            asked.add(name)
            chunks.update(range(request.first_chunk, request.first_chunk + request.chunks))
            if len(asked) == 3:
                everyone_asked.set()
            await everyone_asked.wait()
            await Uploads(source).send(request, stream, "files")

        return answer

    download(target, map(donor, "abc"), lambda downloads, donors: downloads.fetch(blob, donors))
    assert target.get(blob) == CONTENT and chunks == Counter(range(blob.chunk_count))


def test_a_download_keeps_its_good_chunks_and_goes_on_elsewhere(stores):
    source, target, blob = stores
    from_honest = []

    def faulty(last_words):
        chunks = iter([1])

        async def answer(peer, request, stream):
            for frame in [*source.span(blob, request.first_chunk, next(chunks, 0)), *last_words]:
                await stream.send(frame)
            stream.close()

        return answer

    async def busy_at_first(peer, request, stream):
        from_honest.append(request.chunks)
        if len(from_honest) == 1:
            raise Busy
        await Uploads(source).send(request, stream, "files")

    async def scenario(downloads, donors):
        with pytest.raises(PeerFailed, match=r"(?=.*broke off)(?=.*damaged chunk)"):
            await downloads.fetch(blob, donors[:2])
        assert not target.has(blob)
        await downloads.fetch(blob, donors[2:])
        assert target.get(blob) == CONTENT and sum(from_honest) == blob.chunk_count - 2
        target.path(blob).unlink()
        (target.folder / f"{blob.id}.part").write_bytes(bytes(len(CONTENT) + CHUNK_BYTES))
        await downloads.fetch(blob, donors[2:])
        assert target.names() == {blob.id} and target.get(blob) == CONTENT

    download(target, [faulty([]), faulty([bytes(CHUNK_BYTES)]), busy_at_first], scenario)


def test_a_sole_source_is_asked_again_when_a_stream_that_was_delivering_is_cut(stores):
    source, target, blob = stores

    async def cut_after_two_chunks(peer, request, stream):
        for frame in source.span(blob, request.first_chunk, min(2, request.chunks)):
            await stream.send(frame)
        if request.chunks > 2:
            stream.close()

    download(target, [cut_after_two_chunks], lambda downloads, donors: downloads.fetch(blob, donors))
    assert target.get(blob) == CONTENT


def test_a_donor_finds_damage_in_what_it_serves_and_passes_none_on(stores):
    source, target, blob = stores
    source.span(blob, 0, 1)
    source.path(blob).write_bytes(CONTENT[:-5] + b"wrong")

    async def scenario(downloads, donors):
        with pytest.raises(PeerFailed, match="no longer has"):
            await downloads.fetch(blob, donors)

    download(target, [lambda peer, request, stream: Uploads(source).send(request, stream, "files")], scenario)
    assert list(source.discarded) == [blob.id] and not source.has(blob)
