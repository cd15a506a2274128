"""Splits and revisions among whole nodes, in the simulator."""

from itertools import pairwise

import pytest

from dipaco.run.events import Topic
from dipaco.run.policy import Rollback, RollbackPoint, Sharding
from dipaco.run.store import Blob
from dipaco.storage.progress import at_milestone, stored_milestones
from tests.support.simulator.faults import simulate
from tests.support.simulator.promises import Promise
from tests.support.simulator.scenes import SHARED, log_of, notices_of, recover, wait_for_merges, world_with
from tests.support.simulator.verdict import require_completion
from tests.support.simulator.world import World

SPLIT = "The experts have split"
ROUND_TOKENS = 99


def growing(*settings, tokens=1500, at=0.2):
    return world_with("model.experts=[2,2]", f"training.tokens_per_path={tokens}", f"growth.at=[{at}]", *settings)


def wait_for_words(world, machines, words, rounds=30):
    world.wait_until(lambda: all(each.said(words) and each.node for each in machines), rounds, words)


def logs_of(machine):
    return {module: held.holder.log for module, held in machine.node.replicas.items()}


def record_steps(world):
    steps, on_step = {}, world.checkers.on_step

    def noting(process, seconds):
        steps.setdefault(process.machine, []).append((world.scheduler.now, seconds))
        on_step(process, seconds)

    world.checkers.on_step = noting
    return steps


def test_a_run_splits_on_its_schedule_without_its_founder_and_loses_no_work():
    with growing(tokens=10**9, at=1000 / 10**9) as world:
        steps = record_steps(world)
        founder, *volunteers = world.found(4)
        world.wait(3)
        assert [path.name for path in world.status(founder).paths] == ["0,0"]
        founder.kill()
        wait_for_words(world, volunteers, SPLIT)
        world.wait(8)
        status = world.status(volunteers[0])
        assert [len(path.trainers) for path in status.paths] == [1, 1, 1, 1] and not status.splits
        assert len({module.digest for module in status.modules}) == 4 and not status.alarms
        assert not any(peer.tokens_lost for peer in status.peers)
        for machine in volunteers:
            pauses = [start - before - seconds for (before, seconds), (start, _) in pairwise(steps[machine])]
            assert max(pauses) < world.round_seconds / 4
        trained = sum(map(len, steps.values())) * world.config.step_tokens
        assert 0.85 * trained < sum(row.tokens for row in status.credit) <= trained  # inherited rounds count once
        recover(world)


def test_new_experts_carry_on_from_the_shared_one_and_a_latecomer_skips_the_first_phase():
    with growing() as world:
        founder, _, _ = world.found(2)
        wait_for_words(world, [founder], SPLIT)
        world.wait(8)
        first, second = log_of(founder), log_of(founder, "level0-expert1")
        fork = first.fork_round(second)
        assert 0 < fork < min(first.round, second.round)
        assert first.prefix(fork).head.tokens >= 0.2 * 4 * 1500
        late = world.add().start(founder)
        wait_for_merges(world, late)
        assert late.output.index(late.said(SPLIT)[0]) < late.output.index(late.said("Chose path")[0])
        require_completion(world, founder)
        assert all(1500 <= path.tokens_merged < 1500 + 4 * ROUND_TOKENS for path in world.status(founder).paths)


def test_a_run_splits_twice_with_private_modules():
    settings = ["model.experts=[2,4]", "model.embedding=private", "growth.experts=[[1,1],[1,2]]", "growth.at=[0.2,0.5]"]
    with World(1, *settings, "training.tokens_per_path=700") as world:
        founder, *_ = world.found(3)
        require_completion(world, founder)
        assert [line.split()[-2] for line in founder.said(SPLIT)] == ["2", "8"]
        assert len({module.digest for module in world.status(founder).modules}) == 2 + 4 + 8


def test_a_node_cannot_make_the_others_split_early():
    with growing(tokens=10**9) as world:
        founder, hasty, other = world.found(2)
        wait_for_merges(world, hasty, other)
        hasty.node.phase._next_paths = 4
        hasty.speed = 3
        world.checkers.exempt(Promise.NO_WORSE_HEAD, hasty)  # it breaks the rules on purpose
        world.wait(12)
        assert hasty.said(SPLIT) and not other.said(SPLIT) and other.said("is of a later phase")
        assert all(entry.body.paths == 1 for machine in (founder, other) for entry in log_of(machine).entries)
        wait_for_merges(world, other)


def test_the_sole_trainer_of_a_private_module_closes_its_rounds_and_offers_them_to_nobody():
    with world_with("model.embedding=private") as world:
        founder, *volunteers = world.found(2)
        world.wait(4)
        before, start = set(world.checkers.sent), log_of(founder, "private-path0").round
        world.wait(6)
        assert {each.body.module for each in world.checkers.sent.keys() - before} == {SHARED}
        commits = log_of(founder, "private-path0").entries[start:]
        assert len(commits) >= 5 and all(entry.signer == entry.inputs[0].signer for entry in commits)
        assert len(world.holders("private-path0")) == 1 + len(volunteers)


def test_a_run_is_paused_resumed_lengthened_and_ended():
    with world_with("training.tokens_per_path=1000") as world:
        steps = record_steps(world)
        founder, *volunteers = world.found(2)
        wait_for_merges(world, *volunteers)
        world.revise(founder, state="paused")
        wait_for_words(world, volunteers, "waiting: the organiser has paused the run", 3)
        world.wait(2)
        paused = world.status(founder)
        world.wait(4)
        assert paused.state == "paused" and not paused.complete and world.status(founder).modules == paused.modules
        assert sum(row.tokens for row in paused.credit) == sum(map(len, steps.values())) * world.config.step_tokens
        world.revise(volunteers[0], "training.tokens_per_path=100000")
        world.wait_until(lambda: min(log_of(founder).tokens_by_path.values()) > 1500, 25, "the longer run")
        world.revise(founder, "training.tokens_per_path=100000", state="ended")
        require_completion(world, founder)
        assert world.status(founder).complete


def test_a_volunteer_that_slept_through_the_organisers_end_changes_nothing():
    with world_with("model.experts=[1]") as world:
        founder, sleeper, other = world.found(2)
        wait_for_merges(world, sleeper, other)
        world.partition([sleeper])
        sleeper.freeze()
        world.revise(founder, state="ended", ended_ms=int(1000 * world.scheduler.now))
        world.wait(6)
        final = log_of(founder).head
        world.checkers.exempt(Promise.NO_WORSE_HEAD, sleeper)  # the end voids the commits that it makes alone
        sleeper.thaw()
        world.wait_until(lambda: log_of(sleeper).head.tokens > final.tokens, 10, "it to train on alone")
        world.heal()
        world.wait_until(lambda: not sleeper.up, 20, "it to leave")
        assert sleeper.process.outcome == "complete" and log_of(founder).head == final
        assert sleeper.said("The history that is replaced is kept")


def test_backdated_commits_dont_extend_a_run_that_has_ended():
    with world_with("model.experts=[1]") as world:
        founder, cheat, other = world.found(2)
        wait_for_merges(world, cheat, other)
        world.partition([cheat])
        world.revise(founder, state="ended", ended_ms=int(1000 * world.scheduler.now))
        other.kill()
        world.wait(3)
        cheat.speed, cheat.node.gossip.amend = 0, lambda amendments: None
        world.wait(8)
        final = log_of(founder).head
        assert log_of(cheat).has(final) and log_of(cheat).round > final.round
        world.heal()
        world.wait_until(lambda: founder.said("is on no other holder"), 6, "the founder to decline")
        assert log_of(founder).head == final and world.status(founder).modules[0].digest == final.digest


def test_a_revision_leaves_everyone_on_their_paths():
    with world_with("model.experts=[2,2]") as world:
        founder, *volunteers = world.found(4)
        world.wait(8)
        paths = [each.node.heartbeat.presence.path for each in volunteers]
        world.revise(founder, "training.learning_rate=0.03", "training.inner_steps=4")
        wait_for_words(world, volunteers, "Changed: training.inner_steps, training.learning_rate.", 2)
        world.wait(3)
        assert [each.node.heartbeat.presence.path for each in volunteers] == paths
        assert all(each.said("has our 132 tokens") and not each.node.context.notices.tokens_lost for each in volunteers)


def test_a_volunteer_comes_back_to_a_finished_run_that_was_lengthened():
    with world_with("training.tokens_per_path=200") as world:
        founder, volunteer = world.found(1)
        require_completion(world, founder)
        world.revise(founder, "training.tokens_per_path=100000")
        world.wait(1)
        wait_for_merges(world, volunteer.start())


def test_work_from_before_a_much_lower_rate_is_merged_and_blamed_on_nobody():
    with world_with() as world:
        founder, *volunteers = world.found(3)
        world.wait(3.5)
        world.partition(volunteers[:1])
        world.revise(founder, "training.learning_rate=0.001")
        world.wait(0.75)
        world.heal()
        world.wait(3)
        assert not any(each.said("larger than its steps") or each.count(Topic.BANNED_A_PEER) for each in world.machines)


def unserved(world):
    manifest = world.run.manifest
    return Sharding(router=manifest.router, index=Blob.of(b"lost"), shards=manifest.shards)


def test_nodes_keep_to_the_old_shards_while_nobody_has_the_new_ones():
    with world_with() as world:
        founder, staying, restarted = world.found(2)
        wait_for_merges(world, staying, restarted)
        world.revise(founder, sharding=unserved(world))
        world.wait(1)
        restarted.kill()
        wait_for_merges(world, staying, restarted.start())
        assert "no node in reach has the new shards" in notices_of(world.status(founder), staying)


def test_a_newcomer_joins_and_finishes_a_run_whose_new_shards_nobody_has():
    with world_with("training.tokens_per_path=1000") as world:
        (founder,) = world.found()
        world.wait(1)
        world.revise(founder, sharding=unserved(world))
        world.wait(1)
        wait_for_merges(world, world.add().start(founder))
        require_completion(world, founder)


def test_status_and_newcomers_wait_for_the_slowest_path_before_a_second_split():
    settings = ["model.experts=[2,4]", "growth.experts=[[1,1],[1,2]]", "growth.at=[0.001,0.003]"]
    with world_with(*settings, "training.tokens_per_path=62500", "training.stay_rounds=30") as world:
        founder, volunteer = world.found(1)
        wait_for_words(world, [founder, volunteer], SPLIT)
        world.wait_until(lambda: founder.node and log_of(founder).head.tokens > 1500, 20, "half of them on average")
        late = world.add().start(founder)
        wait_for_words(world, [late], "Chose path")
        assert len(world.status(founder).paths) == late.node.context.folder.phase.paths == 2


@pytest.mark.parametrize("seed", [478, 543])
def test_work_that_a_fault_cut_short_is_not_carried_into_the_next_phase(seed):
    assert simulate(seed).revisions


def test_a_volunteer_that_hears_of_a_revision_as_it_finishes_moves_on():
    assert simulate(853).revisions


@pytest.mark.parametrize(("milestone", "paths"), [(1, 1), pytest.param(3, 4, marks=pytest.mark.long)])
def test_a_run_goes_back_to_a_milestone_that_only_the_bootstrap_node_has_kept(milestone, paths):
    with growing("training.round_seconds=4", tokens=4000) as world:
        founder, *volunteers, absent = world.found(4)
        world.wait_until(lambda: founder.node and len(logs_of(founder)) == 4, 30, "the split")
        world.wait_until(lambda: all(len(log.milestones) > 7 for log in logs_of(founder).values()), 60, "milestones")
        assert set(stored_milestones(founder.node.context.folder.store, logs_of(founder).values())) >= set(range(1, 8))
        back, undone = at_milestone(logs_of(founder), milestone), log_of(founder).head
        assert not any(all(map(each.node.context.folder.store.has, back[SHARED].head_blobs())) for each in volunteers)
        absent.kill()
        world.checkers.exempt(Promise.NO_WORSE_HEAD, *world.machines)  # going back is what the organiser asks for
        world.checkers.exempt(Promise.SWITCH_TOLD, *world.machines)  # it is told as a new phase, and not as a fork
        if paths == 1:  # and before the split, the new experts don't exist
            world.checkers.exempt(Promise.LAST_COPY_KEPT, *world.machines)
        points = {module: RollbackPoint(round=log.round, commit=log.head.commit) for module, log in back.items()}
        world.revise(volunteers[0], rollback=Rollback(paths=paths, points=points))
        wait_for_words(world, [founder, *volunteers], "taken back to a milestone", 3)
        assert len(world.status(founder).paths) == paths
        absent.start()
        wait_for_merges(world, absent, *volunteers, rounds=8)
        require_completion(world, founder)
        final, start = log_of(founder), back[SHARED]
        assert final.commit_at(start.round) == start.head.commit and final.entries[start.round].body.revision == 1
        assert undone.commit not in {entry.id for entry in final.entries}
