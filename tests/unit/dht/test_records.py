"""Heartbeats on a real DHT, on loopback."""

import asyncio
import time
import zlib
from contextlib import AsyncExitStack

import pytest
import uvloop

from dipaco.dht import channels
from dipaco.dht.daemon import Listening
from dipaco.dht.directory import MAX_QUERY_BYTES, PROTOCOL, Query, Reply
from dipaco.dht.imports import DHTID
from dipaco.dht.network import Network
from dipaco.dht.records import MAX_RECORDS_PER_KEY, Records, key_of, open_heartbeat
from dipaco.dht.servers import REPLICAS, position_of
from dipaco.dht.wire import Refused
from dipaco.run.cells import NODES, Cell, cell_on_route
from dipaco.run.errors import Invalid
from dipaco.run.keys import Key
from tests.support.networks import ROOT, RUN, daemon_of, heartbeat, serving
from tests.support.protocol_world import key

ROOT_KEY = key_of(RUN, ROOT[0])


def with_three_nodes(scenario):
    async def run():
        async with serving() as hub, Network(Listening()) as writer, Network(Listening()) as reader:
            for network in (writer, reader):
                assert await network.dial(await hub.addresses()) == [hub.id]
            await scenario(writer.directory, reader.directory)

    uvloop.run(run())


@pytest.mark.parametrize(
    ("place", "lifetime", "admitted"),
    [
        (key_of("b" * 64, ROOT[0]), 60, True),
        (key_of(RUN, cell_on_route(NODES, key(1).id, 2)), 60, True),
        (key_of(RUN, Cell("a-module-that-it-lacks")), 60, True),
        (ROOT_KEY, 3600, True),
        (ROOT_KEY, -1, True),
        (ROOT_KEY, 60, False),
    ],
)
def test_a_server_stores_only_a_live_and_admitted_record_under_its_own_key(place, lifetime, admitted):
    records = Records(lambda beat: admitted or beat.signer != key(1).id)
    records.store([ROOT_KEY], good := heartbeat(key(2)))
    records.store([place], heartbeat(key(1), lifetime))
    assert records.under([ROOT_KEY, place]) == {good.signer: good} and len(records) == 1


def test_a_record_has_a_size_limit():
    with pytest.raises(Invalid, match="over 512,000 bytes"):
        open_heartbeat(heartbeat(key(1), files="f" * 600_000).text)


def test_a_bad_query_is_refused_and_hides_no_honest_record():
    async def scenario(writer, reader):
        await writer.publish(honest := heartbeat(key(1)), ROOT)
        forged = Query(keys=(ROOT_KEY,), store=heartbeat(key(1), 70).text.replace("volunteer", "bootstrap"))
        (hub,) = (protocol := writer._servers._dht.protocol).routing_table.peer_id_to_uid
        for content, reason in [
            (zlib.compress(forged.encode()), "wrong signature"),
            (zlib.compress(b"{}"), "malformed query"),
            (zlib.compress(bytes(MAX_QUERY_BYTES + 1)), "more than the limit"),
            (b"not deflated", "damaged"),
        ]:
            stream = (await writer._daemon.open(str(hub), PROTOCOL)).framed()
            await stream.send(content)
            with pytest.raises(Refused, match=reason):
                await stream.receive(0)
            stream.close()
        assert await protocol.call_store(hub, [DHTID.generate()], [b"any"], time.time() + 60) == [False]
        assert await reader.heartbeats(RUN, ROOT) == [honest]

    with_three_nodes(scenario)


def test_strangers_find_the_same_servers_and_each_record_is_fetched_once_whatever_one_of_them_says():
    async def scenario():
        async with AsyncExitStack() as stack:
            nodes = await asyncio.gather(*(stack.enter_async_context(serving()) for _ in range(REPLICAS + 2)))
            writer, reader = [await stack.enter_async_context(Network(Listening())) for _ in range(2)]
            liar, *honest, spare, hub = sorted(nodes, key=lambda each: position_of(each.id) ^ position_of(ROOT_KEY))
            for each in (liar, *honest, spare, writer, reader):
                await each.dial(await hub.addresses())
                each.directory._servers.refresh = lambda: None  # so they learn only from replies
            await writer.directory.publish(beat := heartbeat(key(1)), ROOT)
            assert all(each.directory.records for each in (liar, *honest)) and not spare.directory.records

            sent, ask = [], reader.directory._ask

            async def noting(server, query):
                reply = await ask(server, query)
                sent.extend(reply.heartbeats if server != liar.id else ())
                return reply

            reader.directory._ask = noting
            elsewhere = heartbeat(key(2), run="b" * 64)
            expiries = dict.fromkeys([beat.signer, elsewhere.signer], beat.body.expires_ms + 1)
            liar.directory._answer = lambda *_: Reply(expiries=expiries, heartbeats=(elsewhere.text, "nonsense"))
            for _ in range(2):
                assert await reader.directory.heartbeats(RUN, ROOT) == [beat]
            assert sent == [beat.text]

            await daemon_of(liar).stop()
            await writer.directory.publish(heartbeat(key(1), 70), ROOT)
            assert liar.id not in writer._upkeep.link.dht_peers()

    uvloop.run(scenario())


def test_calls_share_a_channel_and_go_on_when_the_server_has_closed_it(monkeypatch):
    async def scenario(writer, reader):
        opened, open_stream = [], writer._daemon.open
        writer._daemon.open = lambda *where: opened.append(where) or open_stream(*where)
        for lifetime in (50, 51):
            await writer.publish(heartbeat(key(1), lifetime), ROOT)
        assert len(opened) == 1
        for lifetime in (52, 53):
            assert await reader.heartbeats(RUN, ROOT)
            await writer.publish(newest := heartbeat(key(1), lifetime), ROOT)
        assert len(opened) == 3 and await reader.heartbeats(RUN, ROOT) == [newest]

    monkeypatch.setattr(channels, "MAX_CHANNELS", 1)
    with_three_nodes(scenario)


def test_a_lookup_gives_the_newest_record_though_the_readers_own_copy_is_old():
    async def scenario():
        async with serving() as stale, serving() as fresh:
            await stale.directory.publish(heartbeat(key(1), 50), ROOT)
            await fresh.directory.publish(newest := heartbeat(key(1), 60), ROOT)
            await stale.dial(await fresh.addresses())
            assert await stale.directory.heartbeats(RUN, ROOT) == [newest]

    uvloop.run(scenario())


def test_a_key_holds_only_the_best_claims_and_never_grows_too_large_to_read():
    async def scenario(writer, reader):
        crowd = [heartbeat(Key.generate()) for _ in range(MAX_RECORDS_PER_KEY + 5)]
        await asyncio.gather(*(writer.publish(each, ROOT) for each in crowd))
        await writer.publish(founder := heartbeat(key(1), role="bootstrap"), ROOT)
        found = await reader.heartbeats(RUN, ROOT)
        assert len(found) == MAX_RECORDS_PER_KEY and founder in found
        for number in range(2, 12):
            await writer.publish(heartbeat(key(number), role="bootstrap", files="f" * 500_000), ROOT)
        found = await reader.heartbeats(RUN, ROOT)
        assert founder in found and sum(each.body.files != "0" for each in found) == 5

    with_three_nodes(scenario)


def test_a_goodbye_replaces_a_record_and_a_replay_does_not():
    async def scenario(writer, reader):
        old, goodbye = heartbeat(key(1), 50), heartbeat(key(1), 51, stage="gone")
        for each in (old, goodbye, old, heartbeat(key(2), 900)):
            await writer.publish(each, ROOT)
        assert await reader.heartbeats(RUN, ROOT) == [goodbye]

    with_three_nodes(scenario)


def test_a_record_from_when_the_clock_was_ahead_hides_no_later_one(monkeypatch):
    records, true_time = Records(lambda beat: True), time.time
    with monkeypatch.context() as ahead:
        ahead.setattr(time, "time", lambda: true_time() + 300)
        records.store([ROOT_KEY], heartbeat(key(1), lifetime=20))
        assert records.under([ROOT_KEY])
    assert not records.under([ROOT_KEY])
    records.store([ROOT_KEY], later := heartbeat(key(1), lifetime=20))
    assert records.under([ROOT_KEY]) == {later.signer: later}
