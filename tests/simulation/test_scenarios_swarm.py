"""Scenarios 1 to 10 of docs/design/faults.md, in the simulator. Its checkers watch every promise throughout."""

import pytest

from dipaco.dht.requests import GetBlob, PutOffer
from dipaco.run.store import CHUNK_BYTES
from dipaco.storage.states import States
from tests.support.simulator.scenes import (
    LARGE_MODULE,
    SHARED,
    log_of,
    notices_of,
    recover,
    wait_for_merges,
    world_with,
)
from tests.support.simulator.verdict import best_on_disk, require_agreement


def test_01_the_swarm_outlives_its_bootstrap_node_and_is_found_through_any_member():
    with world_with() as world:
        founder, first, second, third = world.found(3)
        world.wait(3)
        for machine in (founder, first):
            machine.kill()
        wait_for_merges(world, second, third)
        newcomer, stranger = world.add().start(third), world.add().start(founder)
        wait_for_merges(world, first.start(), newcomer)
        assert len(first.node.membership.peer_table.live) == 4
        assert len(stranger.said("Check the address, and that its node is running. Trying again")) > 1
        stranger.kill()
        recover(world)


@pytest.mark.parametrize("seed", range(3))
def test_02_eight_peers_that_start_at_once_form_one_swarm(seed):
    with world_with("model.experts=[2,2]", seed=seed) as world:
        _, *peers = world.found(8)
        wait_for_merges(world, *peers)
        assert all(len(peer.node.membership.peer_table.live) == 9 for peer in peers)
        assert {peer.node.heartbeat.presence.path for peer in peers} == {0, 1, 2, 3}
        recover(world)


@pytest.mark.parametrize("disk_changes", range(0, 16, 3))
def test_03_peers_die_while_they_send_and_while_they_close(disk_changes, monkeypatch):
    with world_with() as world:
        _, sender, *others = world.found(4)
        world.wait(2)
        merge, closers = States.merge, []

        def merge_and_die(states, job):
            if not closers and (proposer := world.scheduler.running.owner.machine) in others:
                closers.append(proposer)
                proposer.crash_after(disk_changes)
            return merge(states, job)

        monkeypatch.setattr(States, "merge", merge_and_die)
        sender.process.network.on_request = lambda _, peer, request: (
            isinstance(request, PutOffer) and sender.process.loop.call_later(0.05, sender.kill)
        )
        world.wait_until(lambda: closers and not closers[0].up and not sender.up, 5, "two deaths")
        recover(world)


def test_04_a_joiner_whose_download_lasts_three_rounds_catches_up():
    with world_with("model.experts=[1]") as world:
        founder, *_ = world.found(2)
        world.wait(10)
        joiner, started = world.add(), world.now
        joiner.download_rate = log_of(founder).state_at(8).size / (3 * world.round_seconds)
        joiner.start(founder)
        world.wait_until(lambda: joiner.said("Now training"), 15, "the joiner to begin")
        assert world.now > started + 3
        wait_for_merges(world, joiner)
        assert log_of(founder).tokens_by_key[joiner.key.id]


def test_05_twenty_join_three_holders_of_which_one_is_behind():
    with world_with("model.experts=[1]") as world:
        founder, laggard, _ = holders = world.found(2)
        world.wait(2)
        laggard.freeze()
        world.wait_until(lambda: log_of(founder).older_snapshot_round, 20, "a log that needs a snapshot")
        snapshot = log_of(founder).head_blobs()[0]
        laggard.download_rate = snapshot.size / (2 * world.round_seconds)
        laggard.thaw()
        joiners = [world.add().start(holders[number % 3]) for number in range(20)]
        for machine in world.machines:
            machine.upload_rate = 4 * snapshot.size / world.round_seconds
        round = log_of(founder).round
        wait_for_merges(world, *joiners, rounds=12)
        assert all(log_of(joiner).commit_at(round) == log_of(founder).commit_at(round) for joiner in joiners)
        sent = [machine.process.network.snapshots_sent for machine in world.machines]
        # How many take a snapshot, and not the seed with all updates, depends on whose head they see first.
        assert sum(sent) >= 10 and max(sent) <= 0.6 * sum(sent) and log_of(founder).round > round
        recover(world)


def test_06_a_joiner_keeps_its_chunks_when_its_donor_dies():
    with world_with(*LARGE_MODULE) as world:
        founder, donor = world.found(1)
        world.wait_until(
            lambda: founder.node and SHARED in founder.node.replicas and log_of(founder).round > 8, 12, "a snapshot"
        )
        donor.speed, snapshot, joiner = 0, log_of(founder).head_blobs()[0], world.add(speed=0)
        world.links.blocked |= {(joiner, founder)}
        donor.upload_rate = CHUNK_BYTES / 4
        partial = joiner.start(donor).folder().store.folder / f"{snapshot.id}.part"
        world.wait_until(lambda: partial.is_file() and partial.stat().st_size >= 2 * CHUNK_BYTES, 10, "two chunks")
        donor.kill()
        asked = []
        joiner.process.network.on_request = lambda _, peer, request: (
            isinstance(request, GetBlob)
            and (peer, request.blob) == (founder.key.id, snapshot)
            and asked.append(request)
        )
        world.links.blocked.clear()
        world.wait_until(lambda: joiner.folder().store.has(snapshot), 10, "the rest")
        assert min(request.first_chunk for request in asked if request.chunks) >= 2


@pytest.mark.parametrize("asleep", [True, False])
def test_07_an_isolated_peer_says_so_and_rejoins(asleep):
    with world_with() as world:
        founder, absent, *_ = world.found(4)
        world.wait(3)
        absent.freeze() if asleep else world.partition([absent])
        round = log_of(founder).round
        world.wait(20)
        assert log_of(founder).round >= round + 18
        absent.thaw() if asleep else world.heal()
        world.wait_until(lambda: absent.said("was isolated"), 3, "its words")
        wait_for_merges(world, absent)
        assert "was isolated" in notices_of(world.status(founder), absent)
        recover(world)


def test_08_peers_that_only_dial_out_contribute_and_a_failed_lookup_moves_nobody():
    with world_with("model.experts=[2,2]") as world:
        _, *homes = world.found(4, behind_nat=True)
        wait_for_merges(world, *homes)
        choices = [len(home.said("Chose path")) for home in homes]
        for home in homes:
            home.process.network.directory.failures_to_come = 1
        world.wait(3)
        assert [len(home.said("Chose path")) for home in homes] == choices
        recover(world)


def test_09_a_module_outlives_all_its_trainers_and_is_taken_up():
    with world_with("model.experts=[2,2]") as world:
        founder, *peers = world.found(4)
        world.wait(4)
        founder.kill()
        world.wait(3)
        before = best_on_disk(world, SHARED)
        for peer in peers:
            if peer.node.heartbeat.presence.path in (0, 1):
                peer.kill()
        assert len(world.up()) == 2
        recover(world)
        after = best_on_disk(world, SHARED)
        assert after.descends_from(before) and after is not before


@pytest.mark.parametrize("smaller", [2, 3])
def test_10_a_split_heals_into_the_history_with_more_work_and_tells_the_loss(smaller):
    with world_with("model.experts=[1]") as world:
        founder, *peers = world.found(6)
        world.wait(3)
        world.partition(peers[:smaller])
        world.wait(5)
        for peer in peers:
            peer.speed = 0
        world.wait(4)
        sides = sorted(
            [peers[:smaller], peers[smaller:]], key=lambda side: world.checkers.heads[side[0]][SHARED].chain_weight
        )
        lost, won = (world.checkers.heads[side[0]][SHARED] for side in sides)
        world.heal()
        require_agreement(world)
        final = best_on_disk(world, SHARED)
        assert final.descends_from(won) and not final.descends_from(lost)
        world.wait(0.5)
        status = world.status(founder)
        for peer in sides[0]:
            undone = sum(each.body.tokens for each in lost.merged() - final.merged() if each.signer == peer.key.id)
            assert next(each.tokens_lost for each in status.peers if each.id == peer.key.id) == undone > 0
            assert "tokens of the old one are undone" in notices_of(status, peer)
