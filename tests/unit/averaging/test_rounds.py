"""Rules 1 to 7, with several holders of one module on a fake clock and network."""

import numpy as np
import pytest

from dipaco.averaging.actions import Merged
from dipaco.averaging.codec import FOUR_BIT
from dipaco.averaging.contributor import Contributor, PseudoGradient
from dipaco.averaging.merge import outer_step
from dipaco.run.store import Blob
from dipaco.storage.logs import load_log
from dipaco.storage.states import States
from tests.support.protocol_world import MODULE, ROUND_SECONDS, World


def assert_one_history(world):
    peers = list(world.peers.values())
    assert len({peer.log.head for peer in peers}) == 1
    for peer in peers:
        from_disk = States(peer.folder).at_head(load_log(peer.folder, MODULE))
        assert world.rules.digest_of(from_disk, peers[0].log.round).id == peers[0].log.head.digest
    merged = merged_ids(peers[0])
    assert len(merged) == len(set(merged))


def merged_ids(peer):
    return [each.id for entry in peer.log.entries for each in entry.inputs]


def all_sent(world):
    return sorted(each.id for peer in world.peers.values() for each in peer.sent)


def test_a_calm_group_merges_everything_once_and_takes_turns_to_close(tmp_path):
    world = World(tmp_path)
    trainers, keeper = [world.add() for _ in range(4)], world.add(steps_per_second=0)
    world.run_for(500)
    rounds = list(keeper.log.entries)
    world.settle()
    assert_one_history(world)
    assert sorted(merged_ids(keeper)) == all_sent(world)
    assert len(rounds) >= 12, "a full round closes at once, without waiting for the deadline"
    assert all(len(entry.inputs) == 4 for entry in rounds)
    assert {entry.signer for entry in rounds} == {trainer.id for trainer in trainers}


def test_a_slow_trainer_gives_fewer_steps_and_still_counts(tmp_path):
    world = World(tmp_path)
    fast, slow = world.add(), world.add(steps_per_second=0.05)
    world.run_for(6 * ROUND_SECONDS)
    assert all(len(entry.inputs) == 2 for entry in fast.log.entries)
    assert all(each.body.steps < 10 for each in slow.sent)
    assert fast.log.round >= 15, "once the log shows their speeds, the slow one keeps to the other's rounds"
    assert fast.log.tokens_by_key[fast.id] > 0.95 * 6 * ROUND_SECONDS * world.rules.config.step_tokens


def test_a_slightly_faster_trainer_stays_in_step_instead_of_running_ever_further_ahead(tmp_path):
    world = World(tmp_path)
    fast, _ = world.add(steps_per_second=0.33), world.add(steps_per_second=0.3)
    world.run_for(1500)
    waits_ms = [entry.body.time_ms - min(each.body.sequence for each in entry.inputs) for entry in fast.log.entries]
    assert len(waits_ms) > 15
    assert max(waits_ms) < 25_000, "a round takes 67 s"


def test_rounds_go_on_past_a_frozen_peer_that_is_still_listed_even_on_its_turn(tmp_path):
    world = World(tmp_path)
    peers = [world.add() for _ in range(3)]
    world.run_for(1)
    frozen, first, _ = (world.peers[peer] for peer in peers[0].holder.group.ranked(peers[0].log))
    frozen.frozen, world.listed = True, {frozen.id}
    world.run_for(15 * ROUND_SECONDS)
    assert first.log.round >= 9
    world.settle()
    assert_one_history(world)


def test_after_a_partition_the_side_with_more_work_wins_and_the_loss_is_told(tmp_path):
    world = World(tmp_path)
    *many, alone = (world.add() for _ in range(4))
    world.run_for(100)
    alone.side = 1
    world.run_for(500)
    winner, loser = many[0].log.head, alone.log.head
    assert loser.round > 16, "the fork is deeper than any snapshot"
    world.settle()
    assert_one_history(world)
    assert alone.log.commit_at(winner.round) == winner.commit
    assert any("switched to a better branch" in line for line in alone.said)


def test_a_newcomer_catches_up_from_a_snapshot_and_is_merged(tmp_path):
    world = World(tmp_path)
    veteran = world.add()
    world.run_for(600)
    assert not veteran.folder.store.has(veteran.log.entries[0].body.update)
    newcomer = world.add()
    world.run_for(100)
    world.settle()
    assert_one_history(world)
    assert veteran.log.tokens_by_key[newcomer.id] > 0


def test_a_contribution_that_waited_too_long_is_dropped_with_its_reason(tmp_path):
    world = World(tmp_path)
    sleeper, other = world.add(), world.add()
    while not sleeper.sent:
        world.run_for(1)
    sleeper.frozen, sleeper.side = True, 1
    world.run_for(400)
    world.settle()
    assert_one_history(world)
    assert sleeper.sent[0].id not in merged_ids(other)
    assert sleeper.contributor.dropped == 1
    assert any("too stale" in line for line in sleeper.said)


def test_the_runner_up_refuses_a_commit_that_is_not_the_merge_of_its_inputs(tmp_path):
    world = World(tmp_path)
    peers = [world.add(), world.add()]
    world.run_for(1)
    cheat, honest = (world.peers[peer] for peer in peers[0].holder.group.ranked(peers[0].log))
    honestly = cheat.states.merge, cheat.states.adopt

    def forge(job):
        update = FOUR_BIT.encode(np.full(world.rules.size, 9, np.float32))
        state = outer_step(world.rules, cheat.states.at_head(job.log), job.inputs, update)
        return Merged(cheat.folder.store.put(update), world.rules.digest_of(state, job.log.round + 1))

    cheat.states.merge, cheat.states.adopt = forge, lambda job: []
    while not cheat.log.round:
        world.run_for(1)
    forged = cheat.log.head.commit
    (cheat.states.merge, cheat.states.adopt), cheat.steps_per_second = honestly, 0
    world.run_for(3 * ROUND_SECONDS)
    assert honest.log.round > 0
    assert honest.log.commit_at(1) != forged
    assert any("is not the merge of its inputs" in line for line in honest.said)


def test_a_head_that_nobody_can_serve_stops_no_timer(tmp_path):
    world = World(tmp_path)
    trainer, boaster = world.add(), world.add(steps_per_second=0)
    boaster.side = 1
    for _ in range(5 * ROUND_SECONDS):
        trainer.holder.hear(boaster.id, trainer.log.head.model_copy(update={"chain_weight": 10**12}))
        world.run_for(1)
    assert trainer.log.round >= 5


def test_a_commit_from_the_future_waits(tmp_path):
    world = World(tmp_path)
    ahead = world.add()
    world.now += 1000
    world.run_for(30)
    ahead.steps_per_second = ahead.steps = 0
    world.now -= 1000
    punctual = world.add(steps_per_second=0)
    world.run_for(100)
    assert ahead.log.round > punctual.log.round == 0
    assert any("dated in the future" in line for line in punctual.said)
    world.run_for(1000)
    assert_one_history(world)


def test_a_newcomer_that_cant_reach_the_history_waits_before_it_uses_the_seed(tmp_path):
    world = World(tmp_path)
    veteran = world.add()
    world.run_for(300)
    newcomer = world.add(steps_per_second=0)
    newcomer.side = 1
    newcomer.holder.lose_state()
    newcomer.holder.hear(veteran.id, veteran.log.head)
    world.run_for(4 * ROUND_SECONDS)
    assert newcomer.holder.cut_off(world.now) and not newcomer.holder.usable(world.now)
    world.run_for(2 * ROUND_SECONDS)
    assert newcomer.holder.usable(world.now) and not newcomer.holder.cut_off(world.now)


@pytest.mark.parametrize(("lost", "rounds_lost"), [("snapshot", 0), ("update", 1)])
def test_the_only_holder_of_a_damaged_state_goes_on_from_the_best_that_it_can_rebuild(tmp_path, lost, rounds_lost):
    world = World(tmp_path)
    peer = world.add()
    world.run_for(260)
    world.settle()
    before = peer.log
    assert before.round > before.snapshot_round > 0
    peer.folder.store.remove([before.head_blobs()[0 if lost == "snapshot" else -1].id])
    peer.sent.clear()
    peer.start(world.now)
    peer.holder.lose_state()
    world.run_for(4 * ROUND_SECONDS)
    assert peer.log.head == before.head, "others get time to bring a copy"
    world.run_for(2 * ROUND_SECONDS)
    assert peer.holder.has_state and peer.log.head == before.prefix(before.round - rounds_lost).head
    assert_one_history(world)


def test_a_node_that_lost_its_disk_and_whose_clock_was_ahead_reuses_no_sequence_number(tmp_path):
    world = World(tmp_path)
    peer = world.add()
    world.run_for(ROUND_SECONDS)
    works = [PseudoGradient(0, 1, 1.0, Blob.of(payload), 1.0) for payload in (b"before", b"after")]
    before, after = (Contributor(peer.key, peer.holder).sign(0, peer.log, work).body.sequence for work in works)
    assert before != after and min(before, after) > peer.log.sequences[peer.id, 0]
