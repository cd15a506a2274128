"""Requests and first contact, through real daemons on loopback."""

import asyncio
import socket
import time

import psutil
import pytest
import uvloop

from dipaco.dht.daemon import Listening
from dipaco.dht.network import Network
from dipaco.dht.requests import Hello, Time, Welcome
from dipaco.dht.wire import PeerFailed
from dipaco.peer.rpc_client import discover_run
from dipaco.run.errors import DipacoError
from tests.support.networks import serving
from tests.support.protocol_world import key, small_run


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
        (0, lambda run: run.text.replace("dipaco/2", "dipaco/7"), "format 7.*Upgrade"),
        (0, lambda run: small_run("seed=5").text, "different runs"),
    ],
)
def test_meeting_a_swarm_checks_its_manifest_clock_and_version(skew, text, message):
    def greeter(manifest, skew):
        def answer(peer, request, stream):
            now = Time(time_ms=int((time.time() + skew) * 1000))
            return stream.send((Welcome(manifest=manifest) if isinstance(request, Hello) else now).encode())

        return answer

    async def scenario():
        run = small_run()
        async with (
            serving(greeter(run.text, 0)) as good,
            serving(greeter(text(run), skew)) as odd,
            Network(Listening()) as client,
        ):
            assert await discover_run(client, await good.addresses()) == run
            with pytest.raises(DipacoError, match=message):
                await discover_run(client, [*([] if skew else await good.addresses()), *await odd.addresses()])

    uvloop.run(scenario())


def test_calls_to_a_peer_that_has_gone_leave_no_socket_open(monkeypatch):
    monkeypatch.delattr(asyncio.StreamWriter, "__del__", raising=False)  # as in Debian 12's Python

    async def scenario():
        async with Network(Listening()) as client:
            before = psutil.Process().num_fds()
            for _ in range(20):
                with pytest.raises(PeerFailed):
                    await client.call(key(1).id, Hello())
            assert psutil.Process().num_fds() < before + 5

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
