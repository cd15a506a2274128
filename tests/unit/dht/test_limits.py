"""What a stranger can make a node spend, and what the transport promises."""

import asyncio
import os
from contextlib import ExitStack, suppress

import pytest
import uvloop

from dipaco.dht.daemon import Listening
from dipaco.dht.network import (
    BURST_SECONDS,
    MAX_INCOMING_STREAMS,
    MAX_STREAMS_PER_PEER,
    REQUESTS_PER_SECOND,
    Network,
    Quotas,
)
from dipaco.dht.requests import MAX_REQUEST_BYTES, PutOffer
from dipaco.dht.wire import Busy, PeerFailed
from dipaco.peer.resources import ResourceLimits, disk_needed
from dipaco.run.errors import DipacoError, Invalid
from dipaco.run.manifest import Manifest
from dipaco.run.policy import Policy
from dipaco.run.store import MAX_BLOB_BYTES
from tests.support.networks import serving
from tests.support.protocol_world import key, small_run

RUN = small_run()


def granted(ask, times):
    count = 0
    for number in range(times):
        with suppress(Busy):
            ask(number)
            count += 1
    return count


def test_one_peer_can_take_only_some_of_the_streams():
    quotas = Quotas(lambda: 0)
    for _ in range(2):
        with ExitStack() as streams:
            assert granted(lambda _: streams.enter_context(quotas.stream("greedy")), 500) == MAX_STREAMS_PER_PEER
            others = granted(lambda number: streams.enter_context(quotas.stream(str(number))), 500)
            assert others == MAX_INCOMING_STREAMS - MAX_STREAMS_PER_PEER


def test_a_dozen_greedy_keys_leave_streams_for_others():
    quotas = Quotas(lambda: 0)
    with ExitStack() as streams:
        granted(lambda number: streams.enter_context(quotas.stream(f"greedy {number // 100}")), 1200)
        assert granted(lambda _: streams.enter_context(quotas.stream("modest")), 4) == 4


def test_each_peer_has_its_own_rate_and_long_requests_count_for_more():
    now = [0]
    quotas = Quotas(lambda: now[0])
    burst = granted(lambda _: quotas.charge("greedy", 100), 5000)
    assert burst == pytest.approx(BURST_SECONDS * REQUESTS_PER_SECOND, abs=1)
    assert granted(lambda _: quotas.charge("wordy", MAX_REQUEST_BYTES), 5000) == 15
    now[0] += 1
    assert granted(lambda _: quotas.charge("greedy", 100), 5000) == pytest.approx(REQUESTS_PER_SECOND, abs=1)


def test_a_node_refuses_a_request_over_its_size_or_its_senders_rate_and_serves_others():
    async def scenario():
        heard = []

        async def answer(peer, request, stream):
            heard.append(peer)
            await stream.send()

        async with serving(answer) as server, Network(Listening()) as greedy, Network(Listening()) as modest:
            server._quotas = Quotas(lambda: 0)
            for client in (greedy, modest):
                await client.dial(await server.addresses())
            with pytest.raises(PeerFailed):
                await greedy.call(server.id, PutOffer(input="x" * MAX_REQUEST_BYTES))
            granted(lambda _: server._quotas.charge(greedy.id, 0), 5000)
            with pytest.raises(Busy):
                await greedy.call(server.id, PutOffer(input=""))
            await modest.call(server.id, PutOffer(input=""))
            assert heard == [modest.id]

    uvloop.run(scenario())


def test_a_long_request_travels_deflated():
    async def scenario():
        async def echo(peer, request, stream):
            await stream.send_text(request.input.encode())

        async with serving(echo) as server, Network(Listening()) as client:
            await client.dial(await server.addresses())
            text = "header " * 10_000
            assert await client.call(server.id, PutOffer(input=text), len(text)) == text.encode()
            assert client.traffic.sent_bytes + client.traffic.received_bytes < 1000
            with pytest.raises(PeerFailed, match="more than the limit"):
                await client.call(server.id, PutOffer(input=text), len(text) - 1)

    uvloop.run(scenario())


@pytest.mark.parametrize("field", ["index", "tokenizer", "router", "validation", "seeds", "shards"])
def test_a_manifest_cant_name_a_file_of_any_size(field):
    text = RUN.body.model_dump_json()
    before, name, after = text.rpartition(f'"{field}":' + ("[{" if field in ("seeds", "shards") else '{"id"'))
    start, size, rest = after.partition('"size":')
    with pytest.raises(Invalid, match="over its limit"):
        Manifest.parse(f"{before}{name}{start}{size}{MAX_BLOB_BYTES}{rest.lstrip('0123456789')}")


@pytest.mark.parametrize("name", ["../../x", "/etc", "a/b", "."])
def test_a_manifest_cant_name_a_place_on_disk(name):
    for own in ("level1-expert0", RUN.body.tokenizer.id):
        with pytest.raises(Invalid):
            Manifest.parse(RUN.body.model_dump_json().replace(own, name))


def test_a_run_takes_no_more_than_the_volunteer_allows():
    needed, greedy = (
        disk_needed(Policy(RUN)),
        small_run("training.batch_size=65536", "training.tokens_per_path=1e9"),
    )
    assert ResourceLimits(10**9, needed + 5).room_to_keep(Policy(RUN), "training on the CPU") == 5
    with pytest.raises(DipacoError, match="--max-disk-gb"):
        ResourceLimits(10**9, needed - 1).room_to_keep(Policy(RUN), "training on the CPU")
    with pytest.raises(DipacoError, match="--max-memory-gb"):
        ResourceLimits(7 * 10**8).room_to_keep(Policy(greedy), "training on the CPU")


def test_the_transport_hides_what_it_carries_notices_changes_and_proves_who_is_at_each_end():
    secret, heard, tapped, tampering = os.urandom(32).hex(), [], bytearray(), []

    cut = asyncio.Event()

    async def answer(peer, request, stream):
        heard.append((peer, request.input))
        await stream.send(secret.encode())

    async def carry(reader, writer):
        with suppress(OSError):
            while piece := await reader.read(65_536):
                tapped.extend(piece)
                writer.write(piece[:-1] + bytes([piece[-1] ^ bool(tampering)]))
        writer.close()
        if tampering:
            cut.set()

    async def scenario():
        async with serving(answer) as server, Network(Listening()) as client:
            port = int((await server.addresses())[0].split("/")[4])

            async def tap(reader, writer):
                far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
                await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))

            listener = await asyncio.start_server(tap, "127.0.0.1", 0)
            place = f"/ip4/127.0.0.1/tcp/{listener.sockets[0].getsockname()[1]}/p2p/"
            assert await client.dial([place + key(0).id]) == [] and tapped, "it answered, but as another key"
            assert await client.dial([place + server.id]) == [server.id]
            before = len(tapped)
            assert await client.call(server.id, PutOffer(input=secret * 20), 64) == secret.encode()
            assert len(tapped) > before + 1280 and secret.encode() not in tapped and b"dipaco" not in tapped
            tampering.append(True)
            with suppress(PeerFailed):  # or it may dial again, past the tap
                await client.call(server.id, PutOffer(input=secret * 20), 64)
            await cut.wait()
            assert set(heard) == {(client.id, secret * 20)}
            listener.close()

    uvloop.run(scenario())
