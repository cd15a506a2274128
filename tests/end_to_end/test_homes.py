"""Nodes behind home routers, in sealed network namespaces with real masquerading."""
# ruff: noqa: F811

import asyncio
from itertools import combinations

import pytest

from dipaco.dht import reachability, relay, wire
from dipaco.dht import reachability as dialback
from dipaco.dht.addresses import MAX_ADDRESS_CHARACTERS, for_others
from dipaco.dht.requests import Hello
from dipaco.dht.wire import PeerFailed
from dipaco.run.keys import Key
from tests.support.homes import FIXED_PORT, PORT, town  # noqa: F401
from tests.support.networks import ROOT, RUN, heartbeat


def relayed_pair(town, relays=1, **how):
    hubs = [town.public(f"hub{number}") for number in range(relays)]
    homes = town.home("ann", **how), town.home("bob", **how)
    for home in homes:
        home.wait_until(lambda home=home: len(home.relays) == min(relays, 2), "its relays")
    return *hubs, *homes


async def trickle(peer, request, stream):
    while True:
        await stream.send(bytes(1000))
        await asyncio.sleep(0.02)


async def listen_until(network, peer, enough):
    async with network.ask(peer, Hello()) as stream:
        while not enough():
            await stream.receive(1000)


def test_homes_take_a_relay_serve_everyone_and_store_no_keys(town):
    silent = town.internet.home("nobody").public_ip
    dead = [f"/ip4/{silent}/tcp/{port}/p2p/{Key.generate().id}" for port in range(1000, 1020)]
    hub, ann, bob = relayed_pair(town, initial_peers=dead)
    assert ann.reaches == ["relayed"], "not even the first heartbeat may claim otherwise"
    assert ann.addresses == [f"{hub.addresses[0]}/p2p-circuit/p2p/{ann.id}"]
    assert len(ann.addresses[0]) <= MAX_ADDRESS_CHARACTERS and ann.network.trouble is None
    assert ann.fetches_from(bob) and bob.fetches_from(ann) and hub.fetches_from(ann)
    assert not ann.has_direct_connection(bob)

    ann.run(ann.network.directory.publish(beat := heartbeat(Key.generate()), ROOT))
    assert bob.run(bob.network.directory.heartbeats(RUN, ROOT)) == [beat]
    assert (len(hub.network.directory.records), len(bob.network.directory.records)) == (1, 0)
    assert not hub.network.has_peers

    observer = town.home("observer", listen=None, board={})
    assert observer.run(observer.network.dial(ann.addresses)) == [ann.id], "any member is a way in"
    assert observer.run(observer.network.directory.heartbeats(RUN, ROOT)) == [beat]
    observer.board[bob.id] = town.board[bob.id]
    assert observer.fetches_from(bob)

    async def ask_for_a_dial_back_through_the_relay():
        stream = (await ann.link.daemon.open(bob.id, dialback.PROTOCOL)).framed()
        await stream.receive(100)

    with pytest.raises(PeerFailed, match="through a relay"):  # Bob would dial the relay's IP
        ann.run(ask_for_a_dial_back_through_the_relay())


def test_homes_outlive_the_time_limit_of_a_relay(town, monkeypatch):
    monkeypatch.setattr(relay, "CIRCUIT_SECONDS", 1)
    _, ann, bob = relayed_pair(town)
    answer, bob.handler = bob.handler, trickle
    with pytest.raises(PeerFailed, match="broke off"):
        ann.run(listen_until(ann.network, bob.id, lambda: False))
    monkeypatch.setattr(relay, "CIRCUIT_SECONDS", 1800)
    bob.handler = answer
    ann.wait_until(lambda: ann.fetches_from(bob), "a new circuit")


def test_homes_outlive_one_relay_of_two_and_then_all_of_them(town, caplog):
    first, second, ann, bob = relayed_pair(town, relays=2)
    daemon = bob.link.daemon
    assert ann.fetches_from(bob)
    first.stop()
    bob.wait_until(lambda: bob.relays == {second.id}, "the loss to show")
    ann.wait_until(lambda: ann.fetches_from(bob), "a fetch through the other relay")
    assert bob.reaches == ["relayed"]

    second.stop()
    bob.wait_for_reach("none")
    trouble = bob.wait_until(lambda: bob.network.trouble, "a word about it")
    assert "no reachable node relays" in trouble and "--host-maddrs" in trouble and len(trouble) < 300
    assert trouble in caplog.text and bob.addresses == []

    volunteer = town.public("volunteer")
    bob.wait_until(lambda: bob.relays == {volunteer.id} and not bob.network.trouble, "a new relay")
    ann.wait_until(lambda: ann.fetches_from(bob), "a fetch through the volunteer")
    assert bob.network.has_peers and bob.link.daemon is daemon, "a restart would break transfers"


@pytest.mark.long
def test_homes_outlive_a_relay_that_vanishes_without_a_word(town, monkeypatch):
    monkeypatch.setattr(wire, "IDLE_SECONDS", 3)
    first = town.public("first")
    ann, bob = town.home("ann"), town.home("bob")
    ann.wait_until(lambda: ann.fetches_from(bob), "a circuit through the first relay")
    second = town.public("second")
    bob.wait_until(lambda: len(bob.relays) == 2, "a second relay")
    town.internet.partition([first.host], [second.host, ann.host, bob.host])
    bob.wait_until(lambda: bob.relays == {second.id}, "the loss to show")
    ann.wait_until(lambda: ann.fetches_from(bob), "a fetch through the other relay")


def test_a_verdict_comes_late_if_it_must_and_changes_both_ways(town, monkeypatch):
    monkeypatch.setattr(reachability, "RETEST_SECONDS", 1)
    monkeypatch.setattr(dialback, "PER_IP_AND_MINUTE", 300)
    ann = town.home("ann", listen=FIXED_PORT)
    ann.wait_for_reach("direct")  # alone, it can't know better
    hub = town.public("hub")
    ann.wait_for_reach("relayed")

    town.internet.forward_port(ann.host, PORT)
    outside = f"/ip4/{ann.host.public_ip}/tcp/{PORT}/p2p/{ann.id}"
    ann.wait_until(lambda: ann.addresses[:1] == [outside], "its outside address, with no flag")
    bob = town.home("bob", initial_peers=[outside], board={})
    bob.wait_until(lambda: bob.relays == {ann.id}, "Ann as a relay")
    hub.wait_until(lambda: ann.id in hub.link.dht_peers(), "Ann as a DHT server")

    town.internet.close_ports(ann.host)
    ann.wait_for_reach("relayed")
    assert hub.fetches_from(ann)


def test_housemates_dial_each_other_until_strangers_come(town):
    ann = town.home("ann", listen=FIXED_PORT)
    town.internet.forward_port(ann.host, PORT)
    inside = ann.wait_until(lambda: for_others(ann.addresses), "her address")
    bob = town.settle(town.internet.housemate("bob", ann.host), listen=FIXED_PORT, initial_peers=inside)
    bob.wait_until(lambda: bob.network._upkeep._reachability.verdict, "a verdict on the home network")
    assert bob.reaches == ["direct"] and bob.fetches_from(ann) and bob.has_direct_connection(ann)

    hub = town.public("hub")
    bob.wait_for_reach("relayed")  # his port is open at the router, but it is Ann who answers there
    ann.wait_until(lambda: ann.host.public_ip in "".join(ann.addresses), "her outside address")
    assert hub.fetches_from(bob)


@pytest.mark.long
def test_homes_punch_holes_where_their_routers_allow_it_and_relay_elsewhere(town):
    for number in range(4):  # libp2p believes an outside address that four peers have seen
        town.public(f"hub{number}")
    homes = [town.home(name) for name in ("ann", "bob", "cat", "dan")]
    strict = town.settle(town.internet.home("eve", keeps_ports=False))
    for home in (*homes, strict):
        home.wait_for_reach("relayed")
    assert not strict.punches_through_to(homes[0]) and strict.fetches_from(homes[0])
    assert any(one.punches_through_to(other) and one.fetches_from(other) for one, other in combinations(homes, 2))
