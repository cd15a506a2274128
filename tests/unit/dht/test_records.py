"""Heartbeats on a real DHT, on loopback."""

import asyncio
import time
from dataclasses import replace

import pytest
import uvloop

from dipaco.dht.daemon import Listening
from dipaco.dht.directory import MAX_RECORDS_PER_KEY, BoundedStorage, HeartbeatValidator, key_of
from dipaco.dht.imports import DHTID, DHTRecord, MSGPackSerializer
from dipaco.dht.network import Network
from dipaco.run.cells import NODES, Cell, cell_on_route
from dipaco.run.keys import Key
from tests.support.networks import ROOT, RUN, heartbeat, serving
from tests.support.protocol_world import key


def record_of(beat, cell=ROOT[0]):
    dht_key = DHTID.generate(source=key_of(RUN, cell)).to_bytes()
    return DHTRecord(dht_key, *map(MSGPackSerializer.dumps, (beat.signer, beat.text)), beat.body.expires_ms / 1000)


def with_three_nodes(scenario):
    async def run():
        async with serving() as hub, Network(Listening()) as writer, Network(Listening()) as reader:
            for network in (writer, reader):
                assert await network.dial(await hub.addresses()) == [hub.id]
            await scenario(writer.directory, reader.directory)

    uvloop.run(run())


@pytest.mark.parametrize(
    "change",
    [
        lambda good: {"subkey": MSGPackSerializer.dumps(key(2).id)},
        lambda good: {"key": bytes(20)},
        lambda good: {"key": record_of(heartbeat(key(1)), cell_on_route(NODES, key(1).id, 2)).key},
        lambda good: {"key": record_of(heartbeat(key(1)), Cell("a-module-that-it-lacks")).key},
        lambda good: {"expiration_time": good.expiration_time + 1},
        lambda good: {"value": good.value.replace(b"volunteer", b"bootstrap")},
        lambda good: {"value": b"\xc1"},
        lambda good: {"value": MSGPackSerializer.dumps(5)},
        lambda good: vars(record_of(heartbeat(key(1), lifetime=3600))),
        lambda good: vars(record_of(heartbeat(key(1), files="f" * 600_000))),
    ],
)
def test_the_validator_refuses_a_bad_record(change):
    good = record_of(heartbeat(key(1)))
    assert HeartbeatValidator().validate(good)
    assert not HeartbeatValidator().validate(replace(good, **change(good)))


def test_a_forged_or_undecodable_record_neither_hangs_a_lookup_nor_hides_honest_ones():
    async def scenario(writer, reader):
        await writer.publish(honest := heartbeat(key(1)), ROOT)
        await writer.publish(replace(heartbeat(key(1)), signer=key(5).id), ROOT)
        protocol, dht_key = writer._dht.protocol, DHTID.generate(source=key_of(RUN, ROOT[0]))
        (hub,) = protocol.routing_table.peer_id_to_uid
        assert await protocol.call_store(hub, [dht_key], [b"\xc1"], time.time() + 60, ["anyone"]) == [False]
        assert await reader.heartbeats(RUN, ROOT) == [honest]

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
    storage, true_time = BoundedStorage(), time.time

    def store():
        record = record_of(beat := heartbeat(key(1), lifetime=20))
        return storage.store_subkey(DHTID.from_bytes(record.key), beat.signer, record.value, record.expiration_time)

    with monkeypatch.context() as ahead:
        ahead.setattr(time, "time", lambda: true_time() + 300)
        assert store()
    assert store()
