"""Where hivemind and its daemon bite, on loopback. docs/design/networks.md lists the pitfalls."""

import asyncio
import functools
import json
import os
import signal
import subprocess
import sys
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import psutil
import pytest
import uvloop

from dipaco.dht import upkeep, wire
from dipaco.dht.daemon import Daemon, Listening
from dipaco.dht.network import Network
from dipaco.dht.requests import Hello
from dipaco.dht.wire import PeerFailed, Refused
from dipaco.run.errors import DipacoError
from dipaco.run.keys import Key
from tests.support.networks import ROOT, RUN, daemon_of, heartbeat, serving
from tests.support.processes import LOOPBACK, suspend, wait_until


def process_of(network):
    return psutil.Process(daemon_of(network)._child.pid)


def dht_of(network):
    return network._upkeep.link.dht


async def eventually(condition, step=None):
    async with asyncio.timeout(60):
        while not condition():
            await (step() if step else asyncio.sleep(0))
            await asyncio.sleep(0.02)


@asynccontextmanager
async def pair(handler=None):
    async with serving(handler) as server, Network(Listening()) as client:
        assert await client.dial(await server.addresses()) == [server.id]
        yield server, client


def test_frozen_peers_are_waited_for_together_and_not_in_turn():
    async def scenario():
        async with AsyncExitStack() as stack:
            live, *frozen = await asyncio.gather(*(stack.enter_async_context(serving()) for _ in range(5)))
            reader = await stack.enter_async_context(Network(Listening()))
            await live.directory.publish(beat := heartbeat(Key.generate()), ROOT)
            for each in (live, *frozen):
                await reader.dial(await each.addresses())
            for each in frozen:
                suspend(process_of(each))
            assert await reader.directory.heartbeats(RUN, ROOT) == [beat], "in turn, they would use up its time"
            assert reader._upkeep.link.dht_peers() == {live.id}

    uvloop.run(scenario())


def test_a_peer_whose_clock_is_five_minutes_off_enters_the_dht(monkeypatch):
    from hivemind.dht.protocol import DHTProtocol

    answer, pings = DHTProtocol.rpc_ping, []

    @functools.wraps(answer)
    async def skewed(self, request, context):
        pings.append(reply := await answer(self, request, context))
        reply.dht_time += 300
        return reply

    async def scenario():
        async with pair() as (_, client):
            assert pings and client.has_peers

    monkeypatch.setattr(DHTProtocol, "rpc_ping", skewed)
    uvloop.run(scenario())


@pytest.mark.parametrize(("fault", "message"), [("kill", "broke off"), ("suspend", "silent for")])
def test_a_reply_that_stops_half_way_is_an_error(fault, message, monkeypatch):
    async def half(peer, request, stream):
        await stream.send()
        stream._writer.write(b"\0\0\0\0\x10" + bytes(8))
        await asyncio.Future()

    async def scenario():
        async with pair(half) as (server, client), client.ask(server.id, Hello()) as stream:
            await stream.receive(0)
            getattr(process_of(server), fault)()
            monkeypatch.setattr(wire, "IDLE_SECONDS", 0.3 if fault == "suspend" else 20)
            with pytest.raises(PeerFailed, match=message):
                await stream.receive(16)

    uvloop.run(scenario())


@pytest.mark.parametrize("refusing", [False, True])
def test_the_asker_closes_first_unless_it_takes_too_long(refusing, monkeypatch):
    patience = iter([600, 0.2])

    async def answer(peer, request, stream):
        monkeypatch.setattr(wire, "IDLE_SECONDS", next(patience))
        if refusing:
            raise Refused("no")
        await stream.send()

    async def scenario():
        async with pair(answer) as (server, client):
            async with client.ask(server.id, Hello()) as stream:
                with suppress(Refused):
                    await stream.receive(0)
                assert server._quotas._streams.total() == 1
            await eventually(lambda: not server._quotas._streams)
            async with client.ask(server.id, Hello()) as stream, asyncio.timeout(60):
                await stream._reader.read()  # to its end
            assert not server._quotas._streams

    uvloop.run(scenario())


def test_a_reply_may_exceed_4_mib_and_a_declared_length_is_not_believed():
    large = os.urandom(5 * 2**20)

    async def answer(peer, request, stream):
        await stream.send(large)
        stream._writer.write(b"\0\xff\xff\xff\xff")
        await asyncio.Future()

    async def scenario():
        async with pair(answer) as (server, client), client.ask(server.id, Hello()) as stream:
            assert await stream.receive(len(large)) == large
            with pytest.raises(PeerFailed, match="more than the limit"):
                await stream.receive(len(large))

    uvloop.run(scenario())


def test_a_dead_daemon_comes_back_at_its_address_even_if_the_first_try_fails(tmp_path, monkeypatch):
    async def refuse_to_start(*arguments):
        raise DipacoError("no memory")

    async def scenario():
        Key.load_or_create(tmp_path / "key")
        async with serving() as hub, serving(lambda *call: call[2].send(b"here"), tmp_path / "key") as node:
            known, before = await hub.addresses(), await node.addresses()
            node.trust(known)
            await hub.directory.publish(beat := heartbeat(Key.generate()), ROOT)
            with monkeypatch.context() as patch:
                patch.setattr(Daemon, "start", refuse_to_start)
                process_of(node).kill()
                await eventually(lambda: node.trouble, lambda: node.upkeep(known))
                assert "no memory" in node.trouble and (node.reach, await node.addresses()) == ("none", [])
                with pytest.raises(PeerFailed):
                    await node.call(hub.id, Hello())
            await eventually(lambda: node.has_peers and not node.trouble, lambda: node.upkeep(known))
            assert (node.reach, await node.addresses()) == ("direct", before)
            assert await node.directory.heartbeats(RUN, ROOT) == [beat]
            assert await hub.call(node.id, Hello(), 4) == b"here"

    uvloop.run(scenario())


_CHILD = """
import asyncio, json, logging, torch
def settings():
    sharing = torch.multiprocessing.get_sharing_strategy()
    return logging.getLevelName(logging.WARNING), len(logging.root.handlers), sharing
before = settings()
from dipaco.dht.network import Listening, Network
async def main():
    async with Network(Listening()):
        printing = [each for each in logging.getLogger("hivemind").handlers if type(each) is not logging.NullHandler]
        print(json.dumps([before, settings(), len(printing)]), flush=True)
        await asyncio.Future()
asyncio.run(main())
"""


@pytest.fixture(scope="module")
def killed_child():
    """What a fresh interpreter saw of its own settings, its daemon, and the process groups of the two."""
    with subprocess.Popen([sys.executable, "-c", _CHILD], stdout=subprocess.PIPE, process_group=0) as child:
        try:
            report = json.loads(child.stdout.readline())
            (daemon,) = psutil.Process(child.pid).children()
            return report, daemon, (child.pid, os.getpgid(daemon.pid))
        finally:
            child.send_signal(signal.SIGKILL)


def test_the_daemon_misses_our_ctrl_c_but_does_not_outlive_us(killed_child):
    _, daemon, (our_group, its_group) = killed_child
    assert its_group != our_group

    def gone():
        try:
            return daemon.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(gone, "the daemon to stop", 20)


def test_importing_hivemind_leaves_logging_and_torch_as_they_were(killed_child):
    (before, after, printing_handlers), *_ = killed_child
    assert (after, printing_handlers) == (before, 0)


def test_a_start_that_is_cancelled_leaves_no_daemon():
    async def scenario():
        others = set(psutil.Process().children())
        starting = asyncio.create_task(Network(Listening()).__aenter__())
        await eventually(lambda: set(psutil.Process().children()) - others)
        starting.cancel()
        await asyncio.wait([starting])
        if not starting.cancelled():  # the daemon was quicker than we
            await starting.result().__aexit__()
        assert set(psutil.Process().children()) <= others

    uvloop.run(scenario())


def test_a_reply_to_a_call_that_has_just_timed_out_leaves_the_node_hearing():
    async def scenario():
        async with pair() as (server, client):
            pending = daemon_of(client)._client.control._pending_calls
            addresses = await server.addresses()
            suspend(process_of(server))
            dial = asyncio.create_task(client.dial(addresses))
            await eventually(lambda: pending)
            # The state that a timeout leaves for one turn of the loop, held until the reply has come.
            (call,) = pending
            waiting, pending[call] = pending[call], asyncio.Future()
            pending[call].cancel()
            process_of(server).resume()
            for _ in range(2):
                assert await client.dial(addresses) == [server.id]
            waiting.cancel()
            await dial

    uvloop.run(scenario())


def test_a_node_that_restarted_alone_is_drawn_back_into_the_swarm(tmp_path, monkeypatch):
    monkeypatch.setattr(upkeep, "REDIAL_SECONDS", 0.1)

    async def scenario():
        Key.load_or_create(tmp_path / "key")
        async with serving() as old, serving() as other:
            async with serving(identity=tmp_path / "key") as founder:
                (address,) = await founder.addresses()
                await old.dial([address, *await other.addresses()])
            await dht_of(old).protocol.update_routing_table(None, daemon_of(founder).peer_id, responded=False)
            await old.directory.publish(beat := heartbeat(Key.generate()), ROOT)
            async with Network(Listening(tmp_path / "key", [address.rpartition("/p2p/")[0]])) as founder:
                assert not founder.has_peers
                await eventually(lambda: founder.has_peers, lambda: old.upkeep([address]))
                assert await founder.directory.heartbeats(RUN, ROOT) == [beat]

    uvloop.run(scenario())


def test_the_router_is_left_alone_unless_the_user_asks(monkeypatch):
    async def note_and_fail(*words, **options):  # no daemon runs, so no router is ever probed
        flags.append(next(word for word in words if word.startswith("-natPortMap")))
        raise FileNotFoundError

    flags = []
    monkeypatch.setattr(asyncio.subprocess, "create_subprocess_exec", note_and_fail)
    for listening in (Listening(None, [LOOPBACK]), Listening(None, [LOOPBACK], upnp=True)):
        with pytest.raises(DipacoError, match="didn't start"):
            uvloop.run(Network(listening).__aenter__())
    assert flags == ["-natPortMap=0", "-natPortMap=1"]
