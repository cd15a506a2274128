"""Scenarios 11 to 21 of docs/design/faults.md, in the simulator. Its checkers watch every promise throughout."""

import math

import pytest

from dipaco.averaging.rules import STALE_AFTER_COMMITS
from dipaco.dht.requests import PutOffer
from dipaco.run.keys import short
from dipaco.storage.states import States
from tests.support.simulator.scenes import SHARED, log_of, notices_of, recover, wait_for_merges, world_with
from tests.support.simulator.toy import toy_run
from tests.support.simulator.verdict import best_on_disk, require_agreement


def test_11_a_peer_that_misses_the_last_update_repairs_before_it_contributes(monkeypatch):
    with world_with("model.experts=[1]") as world:
        founder, *_ = world.found(2)
        world.wait(4)
        joiner, adopt, missed = world.add().start(founder), States.adopt, []

        def lose_the_last_update(states, job, before_saving):
            log = job.log
            if world.scheduler.running.owner is joiner.process and log.round and not missed:
                missed.append(log.round)
                joiner.damage(
                    lambda paths: next(path for path in paths if path.endswith(log.entries[-1].body.update.id))
                )
            return adopt(states, job, before_saving)

        monkeypatch.setattr(States, "adopt", lose_the_last_update)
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
            monkeypatch.setattr(machine.node.replicas[SHARED].holder.proposer.pool, "_capacity", 1)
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


def test_15_volunteers_are_told_when_their_founder_serves_another_run():
    with world_with() as world:
        founder, peer = world.found(1)
        world.wait(2)
        founder.kill()
        founder.disk.watcher = None
        founder.source = toy_run("seed=5")
        founder.start()
        world.wait_until(lambda: peer.said("now serves another run"), 4, "its words")
        wait_for_merges(world, peer)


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
            tasks.append(len(stayer.node.context.tasks))
            visitor.kill()
            visitor = world.add().start(founder)
        assert log_of(stayer).round > 50
        assert (
            max(sizes[20:]) < 1.2 * max(sizes[5:15])
            and max(tasks) < 20
            and len(stayer.node.membership.peer_table.live) < 5
        )


def test_18_a_peer_goes_on_after_its_daemon_dies():
    with world_with() as world:
        founder, peer, _ = world.found(2)
        world.wait(2)
        peer.process.network.directory.lost = True
        world.wait(2)
        assert peer.key.id in founder.node.membership.peer_table.live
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


def test_a_clock_that_jumps_ahead_and_back_between_two_beats_leaves_no_timer_in_the_future():
    with world_with() as world:
        _, peer = world.found(1)
        wait_for_merges(world, peer)
        peer.skew = 300
        world.checkers.unwell.add(peer)
        peer.process.loop.call_soon(peer.node.replicas[SHARED].poll)
        peer.process.loop.call_soon(setattr, peer, "skew", 0)
        world.wait(1)
        assert peer.said("set back by 300 s")
        wait_for_merges(world, peer)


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


def test_20_a_peer_with_a_damaged_manifest_waits_for_someone_who_has_it():
    with world_with() as world:
        founder, peer = world.found(1)
        world.wait(2)
        for machine in world.machines:
            machine.kill()
        manifest = peer.folder().path / "manifest"
        manifest.write_bytes(manifest.read_bytes()[:-1])
        peer.start()
        world.wait(1)
        founder.start()
        wait_for_merges(world, peer)


def test_21_a_goodbye_is_heard_at_once():
    with world_with() as world:
        founder, leaver, _ = world.found(2)
        world.wait(2)
        leaver.interrupt()
        world.wait_until(
            lambda: not leaver.up and leaver.key.id not in founder.node.membership.peer_table.live, 0.25, "it to go"
        )
        assert leaver.process.outcome == "interrupted" and not leaver.process.node.context.tasks
        recover(world)
