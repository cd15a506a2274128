"""No node dials a private address on the word of a peer that is farther away, and near ones still find each other."""

import subprocess
import sys

import pytest
import uvloop

from dipaco.dht import locator
from dipaco.dht.addresses import Scope, for_others
from dipaco.dht.daemon import Listening
from dipaco.dht.locator import believed
from dipaco.dht.network import Network
from dipaco.dht.requests import Hello
from dipaco.dht.wire import PeerFailed
from tests.support.homes import FIXED_PORT, PORT, town  # noqa: F401
from tests.support.namespaces import sealed_internet
from tests.support.networks import ROOT, RUN, serving
from tests.support.protocol_world import key

NOBODY = key(0).id


@pytest.mark.parametrize(
    ("host", "farthest"),
    [
        ("ip4/192.0.0.130", Scope.PUBLIC),
        ("ip4/192.168.1.1", Scope.PRIVATE),
        ("ip4/100.64.0.1", Scope.PRIVATE),
        ("ip6/fd00::1", Scope.PRIVATE),
        ("ip6/::ffff:a00:1", Scope.PRIVATE),
        ("ip6/64:ff9b::a00:1", Scope.PRIVATE),
        ("ip4/127.0.0.2", Scope.MACHINE),
        ("ip6/::ffff:7f00:1", Scope.MACHINE),
        ("ip4/0.0.0.0", Scope.MACHINE),
        ("ip4/169.254.0.1", Scope.MACHINE),
        ("dns4/localhost", Scope.MACHINE),
        ("dns4/127.1", Scope.MACHINE),  # a name that looks public, and needs no DNS server to lead to loopback
    ],
)
def test_an_address_is_believed_only_of_a_peer_that_is_as_near(host, farthest):
    for speaker in Scope:
        found = uvloop.run(believed([f"/{host}/tcp/1/p2p/{NOBODY}"], speaker))
        assert bool(found) == (speaker <= farthest) and "/dns" not in "".join(found)


@pytest.mark.parametrize("neighbours", [8, 0], ids=["a neighbour", "a lookup"])
def test_a_private_address_from_a_heartbeat_is_dialled_once_confirmed_by(neighbours, monkeypatch):
    async def scenario():
        async with (
            serving() as hub,
            serving(lambda *call: call[2].send(b"here")) as node,
            Network(Listening()) as asker,
            Network(Listening()) as outsider,
        ):
            heard = await node.addresses()
            asker.addresses_of = outsider.addresses_of = lambda peer: heard
            for each in (node, asker):
                await each.dial(await hub.addresses())
            with pytest.raises(PeerFailed):
                await outsider.call(node.id, Hello(), 4)
            assert await outsider.seek(heard) == [] == outsider.worth_remembering([*heard, "nonsense"])
            assert await asker.call(node.id, Hello(), 4) == b"here" and asker.worth_remembering(heard) == heard

    monkeypatch.setattr(locator, "NEIGHBOURS_ASKED", neighbours)
    uvloop.run(scenario())


def test_a_public_peer_gets_no_private_address_dialled(town):  # noqa: F811
    ann = town.home("ann", listen=FIXED_PORT)
    town.internet.forward_port(ann.host, PORT)
    hub = town.public("hub")
    ann.wait_until(lambda: ann.host.public_ip in "".join(ann.addresses), "her outside address")
    # Ann's DHT and her daemon pass on what Bob says, which in any other home is somebody else's address.
    house, inside = town.internet.housemate("bob", ann.host), for_others(ann.addresses)[1:]
    bob = town.settle(house, FIXED_PORT, [f"/ip4/{house.ip}/tcp/{PORT}"], initial_peers=inside, board={})
    bob.wait_until(lambda: bob.network.has_peers, "Ann")
    bob.run(bob.network.directory.heartbeats(RUN, ROOT))
    ann.wait_until(lambda: bob.id in ann.link.dht_peers(), "Bob as a DHT server")

    place = town.internet.home("cat")
    private_dials = town.internet.count_private_dials(place)
    cat = town.settle(place, initial_peers=hub.addresses[:1], board=(board := {}))
    cat.wait_for_reach("relayed")
    for number, host in enumerate(["ip4/192.168.1.1", "ip4/127.0.0.1", "ip4/0.0.0.0", "dns4/127.1"], 1):
        liar, target = key(number).id, f"/{host}/tcp/80/p2p"
        board[liar] = "direct", [f"{target}/{liar}", f"{target}/{hub.id}/p2p-circuit/p2p/{liar}"]
        assert cat.run(cat.network.seek(board[liar][1])) == []
    cat.run(cat.network.directory.heartbeats(RUN, ROOT))
    assert ann.id in cat.link.dht_peers(), "the hub introduced her, and she has named Bob"
    cat.run(cat.link.daemon.disconnect(ann.id))
    assert cat.fetches_from(ann), "by the addresses in her handshake, which has her private ones too"
    board[bob.id] = bob.board[bob.id]
    assert not cat.fetches_from(bob) and private_dials() == 0
    cat.run(cat.network.dial([f"/ip4/192.168.1.1/tcp/80/p2p/{NOBODY}"]))
    assert private_dials() > 0, "the user's own word"


def test_a_housemate_is_reached_though_the_router_turns_no_dial_back_in(town):  # noqa: F811
    hub, place = town.public("hub"), town.internet.home("ann")
    town.internet.forward_port(place, PORT)
    ann = town.settle(place, FIXED_PORT)
    ann.wait_until(lambda: place.public_ip in "".join(ann.addresses), "her outside address")
    hub.wait_until(lambda: hub.has_direct_connection(ann), "Ann")
    bob = town.settle(town.internet.housemate("bob", place))
    bob.wait_for_reach("relayed")
    bob.wait_until(lambda: bob.fetches_from(ann), "a fetch from Ann")
    assert ann.fetches_from(bob) and not bob.has_direct_connection(ann)


def test_a_runs_mirror_may_not_be_a_neighbour_with_a_public_ipv6_address():
    script = """
import contextlib, socket
from dipaco.storage.mirror_download import _Gate
for address in ("2a00:0:0:1::9", "2a00:0:0:2::9"):
    with contextlib.suppress(PermissionError):
        _Gate(anywhere=False).open_socket((socket.AF_INET6, socket.SOCK_STREAM, 0, "", (address, 80))).close()
        print(address)
"""
    with sealed_internet() as internet:
        host = internet.public("home")
        if subprocess.run(host.command("ip", "address", "add", "2a00:0:0:1::1/48", "dev", "wan", "nodad")).returncode:
            pytest.skip("this system has no IPv6")
        assert subprocess.check_output(host.command(sys.executable, "-c", script), text=True) == "2a00:0:0:2::9\n"
