"""Records and transfers, through real daemons on loopback."""

import asyncio
import os
import socket
import time
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest
import uvloop

from dipaco.dht.daemon import Listening
from dipaco.dht.imports import DHTID, DHTRecord, MSGPackSerializer
from dipaco.dht.network import Network
from dipaco.dht.records import HeartbeatValidator, heartbeats_key
from dipaco.dht.requests import Hello, Welcome
from dipaco.dht.transfer import Downloads, Uploads
from dipaco.dht.wire import Busy, PeerFailed
from dipaco.peer.contact import meet
from dipaco.run.errors import DipacoError
from dipaco.run.keys import Key
from dipaco.run.messages import Heartbeat
from dipaco.run.signed import sign
from dipaco.run.store import CHUNK_BYTES, Store, read_chunks
from tests.processes import LOOPBACK
from tests.protocol_world import key, small_run

RUN = "a" * 64


def heartbeat(author, lifetime=60):
    return sign(author, Heartbeat(run=RUN, expires_ms=int((time.time() + lifetime) * 1000), role="volunteer"))


def record_of(beat):
    dht_key = DHTID.generate(source=heartbeats_key(RUN)).to_bytes()
    return DHTRecord(dht_key, *map(MSGPackSerializer.dumps, (beat.signer, beat.text)), beat.body.expires_ms / 1000)


@asynccontextmanager
async def serving(handler=None, identity=None):
    async with Network(Listening(identity, [LOOPBACK])) as network:
        if handler:
            await network.serve(handler)
        yield network


@pytest.mark.parametrize(
    "change",
    [
        lambda good: {"subkey": MSGPackSerializer.dumps(key(2).id)},
        lambda good: {"key": bytes(20)},
        lambda good: {"expiration_time": good.expiration_time + 1},
        lambda good: {"value": good.value.replace(b"volunteer", b"bootstrap")},
        lambda good: {"value": b"\xc1"},
        lambda good: {"value": MSGPackSerializer.dumps(5)},
        lambda good: vars(record_of(heartbeat(key(1), lifetime=3600))),
    ],
)
def test_the_validator_refuses_a_bad_record(change):
    good = record_of(heartbeat(key(1)))
    assert HeartbeatValidator().validate(good)
    assert not HeartbeatValidator().validate(replace(good, **change(good)))


def test_the_dht_carries_honest_heartbeats_and_no_forged_one(tmp_path):
    async def scenario():
        author = Key.load_or_create(tmp_path / "key")
        async with serving() as hub, serving(identity=tmp_path / "key") as writer, Network(Listening()) as reader:
            assert writer.id == author.id
            for network in (writer, reader):
                assert await network.dial(await hub.addresses()) == [hub.id]
            await writer.directory.publish(honest := heartbeat(author))
            await writer.directory.publish(replace(heartbeat(author), signer=key(5).id))
            assert await reader.directory.heartbeats(RUN) == [honest]

    uvloop.run(scenario())


def test_a_download_keeps_its_good_chunks_and_goes_on_elsewhere(tmp_path):
    source, target = Store(tmp_path / "source"), Store(tmp_path / "target")
    blob = source.put(content := os.urandom(4 * CHUNK_BYTES + 5))
    asked_from = []

    def faulty(last_words):
        async def answer(peer, request, stream):
            asked_from.append(request.first_chunk)
            await stream.send(source.chunk_hashes(blob))
            await stream.send(next(read_chunks(source.path(blob), request.first_chunk)))
            for chunk in last_words:
                await stream.send(chunk)

        return answer

    async def busy_at_first(peer, request, stream):
        asked_from.append(request.first_chunk)
        if len(asked_from) == 3:
            raise Busy
        await Uploads(source).send(request, stream, "files")

    async def scenario():
        async with (
            serving(faulty([])) as dying,
            serving(faulty([bytes(CHUNK_BYTES)])) as lying,
            serving(busy_at_first) as honest,
            Network(Listening()) as client,
        ):
            await client.dial([(await each.addresses())[0] for each in (dying, lying, honest)])
            downloads = Downloads(client, target)
            with pytest.raises(PeerFailed, match=r"broke off.*damaged chunk"):
                await downloads.fetch(blob, [dying.id, lying.id])
            assert not target.has(blob)
            await downloads.fetch(blob, [honest.id])
            assert (target.get(blob), asked_from) == (content, [0, 1, 2, 2])
            target.path(blob).unlink()
            (target.folder / f"{blob.id}.part").write_bytes(bytes(2 * CHUNK_BYTES))
            await downloads.fetch(blob, [honest.id])
            assert target.names() == {blob.id} and target.get(blob) == content

    uvloop.run(scenario())


def test_replies_are_limited_and_a_strangers_words_stay_text():
    replies = iter([bytes(101), DipacoError("no\x1b[2J\nway")])

    async def answer(peer, request, stream):
        if isinstance(reply := next(replies), Exception):
            raise reply
        await stream.send(reply)

    async def scenario():
        async with serving(answer) as server, Network(Listening()) as client:
            await client.dial(await server.addresses())
            for message in ("more than the limit", r"^no\?\[2J\?way$"):
                with pytest.raises(PeerFailed, match=message):
                    await client.call(server.id, Hello(), limit=100)

    uvloop.run(scenario())


@pytest.mark.parametrize(
    ("skew", "text", "message"),
    [
        (300, lambda run: run.text, "clock is 300 s behind"),
        (0, lambda run: run.text.replace('"created_ms":0', '"created_ms":1'), "wrong signature"),
        (0, lambda run: run.text.replace("dipaco/1", "dipaco/7"), "format 7.*upgrade"),
        (0, lambda run: small_run("seed=5").text, "different runs"),
    ],
)
def test_meeting_a_swarm_checks_its_manifest_clock_and_version(skew, text, message):
    def greeter(manifest, skew):
        return lambda peer, request, stream: stream.send(
            Welcome(time_ms=int((time.time() + skew) * 1000), manifest=manifest).encode()
        )

    async def scenario():
        run = small_run()
        async with (
            serving(greeter(run.text, 0)) as good,
            serving(greeter(text(run), skew)) as odd,
            Network(Listening()) as client,
        ):
            assert await meet(client, await good.addresses()) == run
            with pytest.raises(DipacoError, match=message):
                await meet(client, [*await good.addresses(), *await odd.addresses()])

    uvloop.run(scenario())


def test_a_port_in_use_is_refused_rather_than_shared():
    async def scenario():
        async with serving() as first:
            taken = (await first.addresses())[0].rpartition("/p2p/")[0]
            with pytest.raises(DipacoError, match=f"Can't listen on {taken}"):
                await Network(Listening(None, [taken])).__aenter__()

    uvloop.run(scenario())


def test_silent_initial_peers_do_not_hide_a_live_one():
    async def scenario():
        with socket.create_server(("127.0.0.1", 0)) as silent:
            dead = [f"/ip4/127.0.0.1/tcp/{silent.getsockname()[1]}/p2p/{key(number).id}" for number in range(4)]
            async with serving() as live, Network(Listening()) as client:
                assert await client.dial([*dead, *await live.addresses()]) == [live.id]

    asyncio.run(scenario())
