"""Whole runs of real processes, with every volunteer behind a masquerading router of its own and given no flag."""

import json

import pytest

from dipaco.dht import relay
from dipaco.run.folder import RunFolder
from dipaco.run.keys import Key
from tests.support.commands import BRIEF
from tests.support.namespaces import sealed_internet
from tests.support.processes import digests_of, run_folder_of, wait_until

LISTEN = "/ip4/0.0.0.0/tcp/41337"
RELAYED = "relays for this node"


@pytest.fixture
def internet():
    with sealed_internet() as internet:
        yield internet


def join_from_four_homes(swarm, internet, address):
    homes = {name: {"netns": internet.home(name).netns, "listen": None} for name in ("ann", "bob", "cat", "dan")}
    return swarm.join_together(address, homes)


def assert_all_contributed(swarm, internet, volunteers, keeper, address):
    for volunteer in volunteers:
        volunteer.finish()
        assert RELAYED in volunteer.output
    observer = swarm.start("status", "status", "--initial-peers", address, "--json", netns=internet.home("eve").netns)
    observer.finish()
    final = json.loads(observer.output)
    authors = {Key.load(each.home / "identity.key").id for each in volunteers}
    assert final["complete"] and {peer["id"] for peer in final["peers"] if peer["tokens_merged"]} == authors
    assert digests_of(run_folder_of(keeper)) == {module["name"]: module["digest"] for module in final["modules"]}


def test_four_homes_and_one_public_node_finish_a_run(make_run, internet, slow_swarm):
    founder, address = slow_swarm.bootstrap(make_run(*BRIEF), listen=LISTEN, netns=internet.public("founder").netns)
    assert_all_contributed(slow_swarm, internet, join_from_four_homes(slow_swarm, internet, address), founder, address)
    assert "private addresses" not in founder.output


def cut_circuits_often():
    relay.CIRCUIT_SECONDS = 3


@pytest.mark.long
def test_a_run_outlives_the_limits_of_its_relays_and_the_loss_of_one(make_run, internet, slow_swarm):
    swarm = slow_swarm

    def public(name):
        return {"name": name, "listen": LISTEN, "netns": internet.public(name).netns, "prepare": cut_circuits_often}

    founder, address = swarm.bootstrap(make_run(), **public("founder"))
    second, second_address = swarm.bootstrap("--initial-peers", address, **public("second"))
    volunteers = join_from_four_homes(swarm, internet, address)
    for volunteer in volunteers:
        volunteer.wait_for(RELAYED, times=2)
    copy = RunFolder.open(run_folder_of(second))
    wait_until(lambda: all(map(copy.store.has, copy.files)), "a second copy of the run")
    founder.kill()
    assert_all_contributed(swarm, internet, volunteers, second, second_address)
    assert all("no longer relays" in volunteer.output for volunteer in volunteers)
