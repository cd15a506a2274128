"""Peers lose sight of each other, in real processes. The numbers are those of docs/design/faults.md."""

import math
import re

import pytest

from dipaco.run.keys import short
from tests.support.namespaces import sealed_internet
from tests.support.slow_swarm import (
    ONE_PATH,
    entry_of,
    id_of,
    inputs_of,
    logs_of,
    round_of,
    wait_for_agreement,
    wait_for_merges,
)

MANY_ROUNDS = 20  # past staleness and past both snapshots
SWITCHED = "switched to a better branch"


@pytest.fixture
def internet():
    with sealed_internet() as internet:
        yield internet


@pytest.mark.long
def test_07_a_peer_that_slept_says_so_and_rejoins(make_run, slow_swarm):
    founder, address = slow_swarm.bootstrap(make_run(*ONE_PATH))
    sleeper, *others = (slow_swarm.join(name, address) for name in ("sleeper", "peer0", "peer1"))
    wait_for_merges([sleeper, *others], founder)
    with sleeper.asleep():
        printed = [len(each.output) for each in others]
        for each in others:
            each.wait_for(f"Gone: {short(id_of(sleeper))}")
        wait_for_agreement([founder, *others], round_of(sleeper) + MANY_ROUNDS)
        assert not any("Now waiting" in each.output[start:] for each, start in zip(others, printed, strict=True))
        history = logs_of(founder)

    wait_for_merges([sleeper, *others], founder)
    wait_for_agreement([founder, sleeper, *others])
    assert all(log.fork_round(history[module]) == history[module].round for module, log in logs_of(sleeper).items())
    sleeper.wait_for("was isolated")
    status = slow_swarm.wait_for_status(address, lambda status: has_said(sleeper, "was isolated", status), "its notice")
    assert not any(has_said(each, "was isolated", status) for each in others)


@pytest.mark.long
@pytest.mark.parametrize("left", [3, 2], ids=["three and three", "two and four"])
def test_10_a_split_network_heals_into_one_history(make_run, internet, slow_swarm, left):
    hosts = [internet.public(f"host{number}") for number in range(7)]
    inside = [{"netns": host.netns, "listen": f"/ip4/{host.ip}/tcp/41337"} for host in hosts]
    founder, address = slow_swarm.bootstrap(make_run(*ONE_PATH), **inside[0])
    peers = [slow_swarm.join(f"peer{number}", address, step_seconds=0.5, **inside[number]) for number in range(1, 7)]
    wait_for_merges(peers, founder)

    internet.partition(hosts[: left + 1], hosts[left + 1 :])
    sides = [peers[:left], peers[left:]]
    split_at = max(map(round_of, peers))
    for side in sides:
        wait_for_agreement(side, split_at + 5)
    slow_swarm.bring_to_rest(peers)  # so that the winner is known in advance
    for side in sides:
        wait_for_agreement(side)
    branches = [logs_of(side[0]) for side in sides]

    internet.heal()
    wait_for_agreement([founder, *peers])
    lost = dict.fromkeys(peers, 0)
    for module, log in logs_of(founder).items():
        logs = [branch[module] for branch in branches]
        loser, winner = sorted(logs, key=lambda log: (log.head.tokens, -int(log.head.commit, 16)))
        assert loser.fork_round(winner) <= loser.round - 4, "the sides had not parted"
        assert log.fork_round(winner) == winner.round
        undone = [each for each in inputs_of(loser) if not winner.has_merged(each)]
        for peer in sides[logs.index(loser)]:
            lost[peer] += sum(each.body.tokens for each in undone if each.signer == id_of(peer))
            said = re.findall(rf"{module}: {SWITCHED}.*; ([\d,]+) tokens", peer.output)
            assert 0 < int(said[-1].replace(",", "")) <= sum(each.body.tokens for each in undone)

    losers = [peer for peer in peers if lost[peer]]

    def reported(status):
        return all(has_said(peer, SWITCHED, status) and entry_of(peer, status)["tokens_lost"] for peer in losers)

    slow_swarm.wait_for_status(address, reported, "the losses to be reported", netns=hosts[0].netns)
    slow_swarm.allow_steps(math.inf)
    wait_for_merges(peers, founder)


def has_said(process, words, status):
    return any(words in notice for notice in entry_of(process, status)["notices"])
