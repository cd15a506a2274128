"""The scenarios of docs/faults.md, by number, in the simulator. Its checkers watch every promise throughout."""

import math

import pytest

from dipaco.averaging.rules import STALE_AFTER_COMMITS
from dipaco.dht.requests import GetBlob, PutOffer
from dipaco.peer.states import States
from dipaco.run.keys import short
from dipaco.run.store import CHUNK_BYTES
from tests.simulator.toy import toy_run
from tests.simulator.verdict import best_on_disk, require_agreement, require_progress
from tests.simulator.world import World

SHARED = "level0-expert0"
MERGED = "has our"
LARGE_MODULE = ("model.experts=[1]", "model.vocabulary=40000")  # a snapshot of five chunks


def world_with(*settings, seed=0):
    return World(seed, "model.experts=[1,2]", "training.round_seconds=12", *settings)


def recover(world):
    require_progress(world)
    require_agreement(world)


def wait_for_merges(world, *machines, rounds=6):
    before = {machine: len(machine.said(MERGED)) for machine in machines}
    world.wait_until(lambda: all(len(each.said(MERGED)) > before[each] for each in machines), rounds, "merges")


def log_of(machine, module=SHARED):
    return machine.node.modules[module].holder.log


def notices_of(status, machine):
    return " ".join(next(peer for peer in status.peers if peer.id == machine.key.id).notices)


def test_01_the_swarm_outlives_its_bootstrap_node_and_is_found_through_any_member():
    with world_with() as world:
        founder, first, second, third = world.found(3)
        world.wait(3)
        for machine in (founder, first):
            machine.kill()
        wait_for_merges(world, second, third)
        newcomer, stranger = world.add().start(third), world.add().start(founder)
        wait_for_merges(world, first.start(), newcomer)
        assert len(first.node.roster.live) == 4
        assert len(stranger.said("Check the address, and that its node is running. Trying again")) > 1
        stranger.kill()
        recover(world)


@pytest.mark.parametrize("seed", range(3))
def test_02_eight_peers_that_start_at_once_form_one_swarm(seed):
    with world_with("model.experts=[2,2]", seed=seed) as world:
        _, *peers = world.found(8)
        wait_for_merges(world, *peers)
        assert all(len(peer.node.roster.live) == 9 for peer in peers)
        assert {peer.node.presence.path for peer in peers} == {0, 1, 2, 3}
        recover(world)


@pytest.mark.parametrize("disk_changes", range(0, 16, 3))
def test_03_peers_die_while_they_send_and_while_they_close(disk_changes, monkeypatch):
    with world_with() as world:
        _, sender, *others = world.found(4)
        world.wait(2)
        merge, closers = States._merge, []

        def merge_and_die(states, job):
            if not closers and (closer := world.scheduler.running.owner.machine) in others:
                closers.append(closer)
                closer.crash_after(disk_changes)
            return merge(states, job)

        monkeypatch.setattr(States, "_merge", merge_and_die)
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
        world.wait(STALE_AFTER_COMMITS + 2)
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
        assert sum(sent) >= 20 and max(sent) <= 10 and log_of(founder).round > round
        recover(world)


def test_06_a_joiner_keeps_its_chunks_when_its_donor_dies():
    with world_with(*LARGE_MODULE) as world:
        founder, donor = world.found(1)
        world.wait_until(
            lambda: founder.node and SHARED in founder.node.modules and log_of(founder).round > 8, 12, "a snapshot"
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
            if peer.node.presence.path in (0, 1):
                peer.kill()
        assert len(world.up()) == 2
        recover(world)
        after = best_on_disk(world, SHARED)
        assert after.descends_from(before) and after is not before


@pytest.mark.parametrize("smaller", [2, 3])
def test_10_a_split_heals_into_the_history_with_more_tokens_and_tells_the_loss(smaller):
    with world_with("model.experts=[1]") as world:
        founder, *peers = world.found(6)
        world.wait(3)
        world.partition(peers[:smaller])
        world.wait(5)
        for peer in peers:
            peer.speed = 0
        world.wait(4)
        sides = sorted([peers[:smaller], peers[smaller:]], key=lambda side: world.checkers.heads[side[0]][SHARED].merit)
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


def test_11_a_peer_that_misses_the_last_update_repairs_before_it_contributes(monkeypatch):
    with world_with("model.experts=[1]") as world:
        founder, *_ = world.found(2)
        world.wait(4)
        joiner, at_head, missed = world.add().start(founder), States.at_head, []

        def lose_the_last_update(states, log):
            if world.scheduler.running.owner is joiner.process and log.round and not missed:
                missed.append(log.round)
                joiner.damage(
                    lambda paths: next(path for path in paths if path.endswith(log.entries[-1].body.update.id))
                )
            return at_head(states, log)

        monkeypatch.setattr(States, "at_head", lose_the_last_update)
        wait_for_merges(world, joiner)
        assert joiner.said("couldn't catch up")
        assert min(each.body.base_round for each in world.checkers.sent if each.signer == joiner.key.id) >= missed[0]


@pytest.mark.parametrize("seed", range(4))
def test_12_every_peer_loses_power_at_once_and_the_run_resumes_in_any_order(seed):
    with world_with(seed=seed) as world:
        founder, *peers = world.found(3)
        world.wait(3)
        for machine in world.machines:
            machine.crash_after(world.random.randrange(40))
        world.wait_until(lambda: len(world.up()) < 4, 4, "the power to fail")
        for machine in world.machines:
            machine.kill(power_cut=True)
        before = {each for each in world.checkers.sent if each.signer != founder.key.id}
        for machine in world.random.sample(peers, 3):
            machine.start()
            world.wait(0.3)
        recover(world)
        merged = set().union(*(best_on_disk(world, module).merged() for module in world.run.modules))
        for peer in peers:
            assert sum(each.signer == peer.key.id and each.body.module == SHARED for each in before - merged) <= 1


def test_13_a_peer_whose_training_gives_nan_rolls_back_at_once():
    with world_with() as world:
        founder, peer, _ = world.found(2)
        world.wait(2)
        peer.process.trainer.model.poisoned = True
        world.wait_until(lambda: not peer.process.trainer.model.poisoned, 1, "the bad step")
        world.wait_until(lambda: peer.said("not finite"), 0.5, "its words")
        wait_for_merges(world, peer)
        assert "not finite" in notices_of(world.status(founder), peer)
        recover(world)


def test_14_late_and_stale_work_is_explained_and_everyone_computes_the_same_credit():
    with world_with("model.experts=[1]") as world:
        founder, peer, *_ = world.found(3)
        for rounds_away, words in [(2.5, "too late for round"), (STALE_AFTER_COMMITS + 4, "too stale")]:
            world.wait(2)
            peer.process.network.on_request = lambda _, to, request: isinstance(request, PutOffer) and peer.freeze()
            world.wait_until(lambda: peer.process.frozen, 3, "its next offer")
            peer.process.network.on_request = world.checkers.on_request
            world.partition([peer])
            world.wait(rounds_away)
            world.links.blocked.clear()
            peer.thaw()
            world.wait_until(lambda words=words: peer.said(words), 4, words)
        assert "too stale" in notices_of(world.status(founder), peer)
        require_agreement(world)
        credit = [{each.id: each.tokens_merged for each in world.status(through).peers} for through in (founder, peer)]
        assert credit[0] == credit[1] == {founder.key.id: 0, **log_of(peer).tokens_by_key}


def test_14_a_refusal_reaches_its_author_in_the_refusers_words(monkeypatch):
    with world_with("model.experts=[1]") as world:
        founder, *peers = world.found(3)
        world.wait(2)
        for machine in world.machines:
            monkeypatch.setattr(machine.node.modules[SHARED].holder.closing.pool, "_capacity", 1)
        world.wait_until(lambda: any(peer.said("refused our work, as this round is full") for peer in peers), 3, "it")
        world.wait(0.3)
        assert any("this round is full" in notices_of(world.status(founder), peer) for peer in peers)
        recover(world)


def test_15_initial_peers_of_different_runs_are_refused_in_one_line():
    with world_with() as world:
        (founder,) = world.found()
        world.checkers.on_disk_change = lambda *change: None
        other = world.add("bootstrap", source=toy_run("seed=5")).start()
        world.wait(0.2)
        peer = world.add().start(founder, other)
        world.wait_until(lambda: not peer.up, 1, "its exit")
        assert "different runs" in peer.process.outcome and short(other.key.id) in peer.process.outcome


def test_16_a_restored_key_restores_its_credit_and_a_copy_of_it_elsewhere_is_refused():
    with world_with() as world:
        founder, peer, _ = world.found(2)
        world.wait(4)
        credit = log_of(founder).tokens_by_key[peer.key.id]
        peer.kill()
        peer.wipe()
        wait_for_merges(world, peer.start())
        world.wait(1)
        assert log_of(peer).tokens_by_key[peer.key.id] > credit > 0
        twin = world.add(key=peer.key, speed=0).start(founder)
        world.links.machines[peer.key.id] = peer
        world.wait_until(lambda: not twin.up, 4, "the second process to stop")
        assert "the same key" in twin.process.outcome and peer.up


def test_17_under_churn_only_the_logs_grow():
    def weigh(machine):
        return sum(len(file.content) for path, file in machine.disk.files() if "/commits/" not in path)

    with world_with("model.experts=[1]", "training.round_seconds=4") as world:
        founder, stayer, visitor = world.found(2)
        sizes, tasks = [], []
        for _ in range(30):
            world.wait(4)
            sizes.append(weigh(stayer))
            tasks.append(len(stayer.node._tasks))
            visitor.kill()
            visitor = world.add().start(founder)
        assert log_of(stayer).round > 50
        assert max(sizes[20:]) < 1.2 * max(sizes[5:15]) and max(tasks) < 20 and len(stayer.node.roster.live) < 5


def test_18_a_peer_goes_on_after_its_daemon_dies():
    with world_with() as world:
        founder, peer, _ = world.found(2)
        world.wait(2)
        peer.process.network.directory.lost = True
        world.wait(2)
        assert peer.key.id in founder.node.roster.live
        recover(world)


@pytest.mark.parametrize("skew", [-300, 300])
def test_19_a_wrong_clock_is_named_and_harms_nobody(skew):
    with world_with() as world:
        founder, drifter, *others = world.found(3)
        joiner, words = world.add(), "clock is 300 s ahead" if skew > 0 else "clock is 300 s behind"
        joiner.skew = skew
        world.wait(3)
        joiner.start(founder)
        drifter.skew, round, switches = skew, log_of(founder).round, len(world.checkers.switches)
        world.wait(6)
        assert words in joiner.process.outcome and drifter.said(words)
        assert log_of(founder).round >= round + 5
        assert not any(machine in others for _, machine, _ in world.checkers.switches[switches:])
        drifter.skew = 0
        world.checkers.excuse(drifter)
        wait_for_merges(world, drifter)
        recover(world)


def test_20_a_full_disk_pauses_a_peer_and_damage_is_repaired():
    with world_with() as world:
        founder, peer, _ = world.found(2)
        world.wait(10)
        peer.disk.capacity = peer.disk.used_bytes()
        world.wait_until(lambda: peer.said("The disk is full"), 2, "its words")
        world.wait(0.1)
        assert "The disk is full" in notices_of(world.status(founder), peer)
        peer.disk.capacity = math.inf
        world.checkers.excuse(peer)
        wait_for_merges(world, peer)
        for machine in world.machines:
            machine.speed = 0
        world.wait(3)
        snapshot = log_of(peer).head_blobs()[0]
        content = peer.folder().store.get(snapshot)
        peer.damage(lambda paths: next(path for path in paths if path.endswith(snapshot.id)))
        stored = peer.folder().store.path(snapshot)
        world.wait_until(lambda: stored.is_file() and stored.read_bytes() == content, 200, "the repair")
        assert peer.said("damaged")


def test_21_a_goodbye_is_heard_at_once():
    with world_with() as world:
        founder, leaver, _ = world.found(2)
        world.wait(2)
        leaver.interrupt()
        world.wait_until(lambda: not leaver.up and leaver.key.id not in founder.node.roster.live, 0.25, "it to go")
        assert leaver.process.outcome == "interrupted" and not leaver.process.node._tasks
        recover(world)
