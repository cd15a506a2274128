"""Verdicts, addresses, and what witnesses and relays refuse. None of it needs a namespace."""

import asyncio
import socket
from contextlib import AsyncExitStack

import pytest
import uvloop

from dipaco.cli import bootstrap as commands
from dipaco.dht import reachability, relay, upkeep
from dipaco.dht.addresses import Scope, by_peer, scope_of, tcp_ports
from dipaco.dht.daemon import Listening
from dipaco.dht.network import Network
from dipaco.dht.reachability import (
    RETEST_SECONDS,
    RETRY_SECONDS,
    SETTLED_SECONDS,
    DialBackReport,
    DialVerdict,
    Reachability,
    choose_testers,
    for_the_swarm,
    judge,
    request_dial_back,
)
from dipaco.dht.requests import Hello
from dipaco.dht.wire import Busy, PeerFailed, Refused
from dipaco.run.folder import RunFolder
from dipaco.run.keys import Key
from tests.support.networks import daemon_of, serving
from tests.support.protocol_world import small_run

PUBLIC, OTHER_PUBLIC, PRIVATE = "/ip4/192.0.0.130/tcp/7", "/ip4/192.0.0.131/tcp/7", "/ip4/192.168.1.5/tcp/7"
YES, NO = (DialBackReport.model_validate({"seen_at": "192.0.0.130", "open_ports": ports}) for ports in ((7,), ()))
REACHED, UNREACHED = DialVerdict(True, Scope.PUBLIC, PUBLIC), DialVerdict(False, Scope.PUBLIC)
PEER = Key.generate().id


@pytest.mark.parametrize(
    ("host", "scope"),
    [
        ("ip4/127.0.0.1", Scope.MACHINE),
        ("dns/localhost", Scope.MACHINE),
        ("ip4/100.64.0.1", Scope.PRIVATE),
        ("ip4/203.0.113.5", Scope.PRIVATE),
        ("ip6/fd00::1", Scope.PRIVATE),
        ("dns4/desk.local", Scope.PRIVATE),
        ("ip4/192.0.0.130", Scope.PUBLIC),
        ("dns4/example.org", Scope.PUBLIC),
    ],
)
def test_an_address_is_public_where_libp2p_thinks_so(host, scope):
    assert scope_of(f"/{host}/tcp/7") == scope


def test_a_strangers_malformed_addresses_are_dropped():
    good = [f"{PUBLIC}/p2p/{PEER}", f"{PUBLIC}/p2p/{Key.generate().id}/p2p-circuit/p2p/{PEER}"]
    ends = [f"/p2p/{PEER}/p2p/{PEER}", f"/p2p-circuit/p2p/{PEER}", f"/unix/tmp/p2p/{PEER}", "/p2p/nobody", ""]
    bad = [
        "",
        f"/ip4/1.2.3/tcp/7/p2p/{PEER}",
        f"/dns/{'a.' * 200}org/tcp/7/p2p/{PEER}",
        *(PUBLIC + end for end in ends),
    ]
    assert by_peer([*bad, *good]) == {PEER: good}


@pytest.mark.parametrize(
    ("reports", "scope", "own", "announced", "verdict"),
    [
        ([YES, NO, YES], Scope.PUBLIC, [PRIVATE], [], REACHED),
        ([YES, NO], Scope.PUBLIC, [PRIVATE], [], UNREACHED),
        ([], Scope.PUBLIC, [PRIVATE], [], None),
        ([NO], Scope.PUBLIC, [PUBLIC], [PUBLIC], UNREACHED),
        ([NO], Scope.PUBLIC, [OTHER_PUBLIC], [OTHER_PUBLIC], None),  # a tunnel, which the witness didn't try
        ([NO], Scope.PRIVATE, [PUBLIC, PRIVATE], [], None),
        ([NO], Scope.PRIVATE, [PRIVATE], [], DialVerdict(False, Scope.PRIVATE)),
    ],
)
def test_witnesses_decide_by_majority_about_what_they_tried(reports, scope, own, announced, verdict):
    assert judge(reports, scope, own, announced) == verdict


def test_only_the_farthest_peers_are_witnesses():
    near = {"self": "/ip4/127.0.0.1/tcp/7"}
    assert choose_testers(near)[1] == []
    assert choose_testers({**near, "housemate": PRIVATE, "stranger": PUBLIC}) == (Scope.PUBLIC, ["stranger"])


def test_one_failed_test_does_not_unseat_a_reachable_node():
    state, seen = Reachability(), []
    for finding in (REACHED, UNREACHED, REACHED, UNREACHED, None, UNREACHED, REACHED):
        state.record(0, finding, [PRIVATE])
        seen.append(state.verdict.reachable)
    assert seen == [True, True, True, True, True, False, True]


def test_a_founder_that_served_untested_gets_a_second_test_and_serves_again_when_its_witness_is_gone():
    newcomer, founder, late = Reachability(), Reachability(), SETTLED_SECONDS + 1
    newcomer.record(1, UNREACHED, [PRIVATE])
    founder.record(late, UNREACHED, [PUBLIC])
    assert (newcomer.verdict, founder.verdict) == (UNREACHED, None)
    assert founder.due(late + RETRY_SECONDS, Scope.PUBLIC, [PUBLIC])
    founder.record(late, UNREACHED, [PUBLIC])
    assert founder.verdict == UNREACHED and not founder.lapsed(late + 1)
    assert founder.lapsed(late + RETEST_SECONDS + 1) and not newcomer.lapsed(late + RETEST_SECONDS + 1)


def test_a_node_that_only_housemates_reach_takes_a_relay_in_a_swarm_that_strangers_can_join():
    at_home = DialVerdict(True, Scope.PRIVATE, PRIVATE)
    assert for_the_swarm(at_home, [PRIVATE], [PRIVATE]) == for_the_swarm(at_home, [PUBLIC], [PUBLIC]) == at_home
    assert not for_the_swarm(at_home, [PRIVATE], [PRIVATE, PUBLIC]).reachable


def test_a_node_tests_again_soon_only_if_something_has_changed():
    state = Reachability()
    state.record(0, DialVerdict(True, Scope.PRIVATE, PRIVATE), [PRIVATE])
    assert not state.due(RETRY_SECONDS, Scope.PRIVATE, [PRIVATE])
    assert state.due(RETEST_SECONDS, Scope.PRIVATE, [PRIVATE])
    assert state.due(RETRY_SECONDS, Scope.PUBLIC, [PRIVATE]) and state.due(RETRY_SECONDS, Scope.PRIVATE, [PUBLIC])
    assert not state.due(RETRY_SECONDS - 1, Scope.PUBLIC, [PUBLIC])


def test_a_witness_dials_only_the_asker_and_not_too_often(monkeypatch):
    monkeypatch.setattr(reachability, "PER_IP_AND_MINUTE", 2)

    async def scenario():
        async with serving() as witness, serving() as asker:
            await asker.dial(await witness.addresses())
            ours, theirs = tcp_ports([*await asker.addresses(), *await witness.addresses()])
            report = await request_dial_back(daemon_of(asker), witness.id, [theirs, ours])
            assert (str(report.seen_at), report.open_ports) == ("127.0.0.1", (ours,))
            stream = (await daemon_of(asker).open(witness.id, reachability.PROTOCOL)).framed()
            await stream.send(b'{"ports": [%d], "ip": "127.0.0.2"}' % ours)
            with pytest.raises(Refused, match="by its ip"):
                await stream.receive(100)
            with pytest.raises(Busy):
                await (await daemon_of(asker).open(witness.id, reachability.PROTOCOL)).framed().receive(100)

    uvloop.run(scenario())


def test_a_relay_serves_only_tenants_and_when_full_cuts_only_the_quiet(monkeypatch):
    monkeypatch.setattr(relay, "MAX_CIRCUITS", 2)  # so one for an IP
    monkeypatch.setattr(relay, "MAX_LEASES", 2)

    async def scenario():
        async with AsyncExitStack() as stack:
            networks = serving(), *(Network(Listening()) for _ in range(5))
            hub, tenant, stranger, first, second, third = await asyncio.gather(
                *map(stack.enter_async_context, networks)
            )
            (address,) = await hub.addresses()
            for each in (tenant, stranger):
                await each.serve(lambda peer, request, stream: stream.send(b"here"))
                await each.dial([address])
            for each in (first, second, third):
                each.trust([address])
                each.addresses_of = lambda peer: [f"{address}/p2p-circuit/p2p/{peer}"]
            await tenant._upkeep._leases.top_up({hub.id: [address]})
            with pytest.raises(Busy):
                await (await daemon_of(stranger).open(hub.id, relay.LEASE_PROTOCOL)).framed().receive(0)
            with pytest.raises(PeerFailed):
                await first.call(stranger.id, Hello(), 4)
            assert await first.call(tenant.id, Hello(), 4) == b"here"
            with pytest.raises(PeerFailed):
                await second.call(tenant.id, Hello(), 4)
            monkeypatch.setattr(relay, "QUIET_SECONDS", 0)
            assert await third.call(tenant.id, Hello(), 4) == b"here"

    uvloop.run(scenario())


def test_upkeep_on_loopback_waits_for_no_silent_address(monkeypatch):
    async def scenario():
        with socket.create_server(("127.0.0.1", 0)) as silent:
            async with serving() as node:
                node.trust(given := [f"/ip4/127.0.0.1/tcp/{silent.getsockname()[1]}/p2p/{PEER}"])
                await node.upkeep(given)
                assert daemon_of(node).background._tasks, "the dial is still under way"
                assert (node.reach, node.trouble) == ("direct", None)

    monkeypatch.setattr(upkeep, "CONTACT_SECONDS", 60)
    uvloop.run(scenario())


@pytest.mark.parametrize(
    ("place", "advice"),
    [
        ("/ip4/192.168.1.5/tcp/4242", "only on this network. To let them in, open TCP port 4242"),
        ("/ip4/127.0.0.1/tcp/4242", "--host-maddrs /ip4/0.0.0.0/tcp/4242"),
        (PUBLIC, None),
    ],
)
def test_bootstrap_says_when_strangers_cannot_use_its_join_line(place, advice, cli, monkeypatch, tmp_path):
    async def bootstrap(options, source, ready):
        ready(RunFolder(tmp_path, small_run()), [f"{place}/p2p/{PEER}"])

    monkeypatch.setattr(commands, "bootstrap", bootstrap)
    result = cli("bootstrap", "--state-dir", tmp_path)
    assert result.out == f"dipaco-peer join --initial-peers {place}/p2p/{PEER}\n"
    if advice:
        for words in ("strangers can't use its join line", advice, "--announce-maddrs /ip4/YOUR_PUBLIC_IP/tcp/4242"):
            assert words in result.err
    else:
        assert "strangers" not in result.err and "--run " in result.err
