"""Whole nodes that misbehave, in the simulator. Its checkers hold the honest ones to every promise."""

from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

import pytest

from dipaco.averaging.actions import MergedPart, Offer
from dipaco.averaging.codec import FOUR_BIT, norm_of
from dipaco.averaging.pool import Pool
from dipaco.run.events import silent
from dipaco.run.evidence import Evidence
from dipaco.run.heartbeat import Holding
from dipaco.run.signed import sign
from dipaco.workflows.verify import verify
from tests.support.simulator import cheats
from tests.support.simulator.scenes import SHARED, log_of, wait_for_merges, world_with

ONE_MODULE = "model.experts=[1]"


def swarm_with(world, way, honest=4, cheating=1):
    """Returns the founder, the honest volunteers and the cheats."""
    founder, *peers = world.found(honest)
    return founder, peers, [way(world.add()).machine.start(founder) for _ in range(cheating)]


def wait_until_banned(world, nodes, cheaters, rounds=20):
    def banned():
        return all(node.bans(each) for node in nodes for each in cheaters)

    world.wait_until(banned, rounds, "the cheats to be banned")


def settle(world, founder, peers):
    """Returns the log that all honest nodes end with."""
    wait_for_merges(world, *peers, rounds=10)
    for machine in peers:
        machine.speed = 0
    world.wait(4)
    assert len({log_of(machine).head for machine in (founder, *peers)}) == 1
    return log_of(founder)


def work_of(log, machines, after=0):
    return [each for each in log.contributions_after(after) if each.signer in {one.key.id for one in machines}]


@pytest.mark.parametrize("way", [cheats.FlippedSign, cheats.OutOfTurn, cheats.Noise, cheats.HonestAtFirst])
def test_two_cheats_in_league_are_shunned_by_trainers_and_keepers_alike(way):
    with world_with(ONE_MODULE, "training.batch_size=8", "training.inner_steps=6") as world:
        founder, peers, cheaters = swarm_with(world, way, honest=5, cheating=2)
        wait_until_banned(world, [founder, *peers], cheaters, rounds=20 + 12 * (way is cheats.HonestAtFirst))
        world.wait(2)
        round = max(log_of(each).round for each in (founder, *peers))  # a keeper may lag, as it declines their work
        status = world.status(founder)
        assert not work_of(settle(world, founder, peers), cheaters, after=round)
        assert all(each.said("Trainers that refuse this node's work") for each in cheaters)
        assert {each.id for each in status.peers if len(each.shunned_by) > 2} <= {each.key.id for each in cheaters}


def test_a_newcomer_leaves_the_commits_that_a_cheat_made_before_it_came_and_sends_no_work_made_on_them():
    with world_with(ONE_MODULE, "training.batch_size=8", "training.inner_steps=6") as world:
        founder, _, (cheat,) = swarm_with(world, cheats.OutOfTurn, honest=0)
        world.wait_until(lambda: founder.node and log_of(founder).round >= 3, 10, "the cheat's commits")
        cheat.speed = 0
        newcomer = world.add().start(founder)
        world.wait_until(lambda: newcomer.said("has proved harmful"), 5, "the newcomer to go back")
        world.wait(8)
        log = log_of(newcomer)
        assert log.round > 6 and not work_of(log, [cheat])
        assert newcomer.said("We had followed commits that proved harmful")
        assert all(each.body.base == log.commit_at(each.body.base_round) for each in work_of(log, [newcomer]))


def test_going_back_from_a_founder_that_turns_cheat_keeps_all_but_the_last_commits():
    with world_with(ONE_MODULE, "training.batch_size=8", "training.inner_steps=6") as world:
        founder, _, (cheat,) = swarm_with(world, cheats.FlippedSign, honest=0)
        cheat.cheat.change = lambda change, module: change * (-2 if log_of(founder).round >= 17 else 1)
        world.wait_until(lambda: founder.node and log_of(founder).round >= 23, 40, "the cheat's commits")
        newcomer, rounds = world.add().start(founder), []
        world.wait_until(lambda: newcomer.said("has proved harmful"), 5, "the newcomer to go back")
        for _ in range(24):
            rounds.append(newcomer.node.replicas[SHARED].log.round)
            world.wait(0.25)
        assert min(rounds) >= 23 - 8


@pytest.mark.parametrize("way", [cheats.NotANumber, cheats.Zero, cheats.HugeScale, cheats.Copy])
def test_changes_that_are_not_finite_zero_huge_or_copied_earn_nothing(way):
    with world_with(ONE_MODULE) as world:
        founder, peers, (cheat,) = swarm_with(world, way)
        cheat.speed = 0.8  # so that there is always something to copy
        world.wait(12)
        log = settle(world, founder, peers)
        assert cheat.cheat.contributions > 1 and log.tokens_by_key[cheat.key.id] == 0


def test_a_commit_that_doesnt_recompute_is_void_and_the_evidence_reaches_a_later_joiner():
    with world_with(ONE_MODULE) as world:
        founder, peers, (cheat,) = swarm_with(world, cheats.BadCommits)
        wait_until_banned(world, [founder, *peers], [cheat])
        peers.append(world.add().start(founder))
        wait_until_banned(world, peers, [cheat], rounds=3)
        assert peers[-1].said(f"We shun {cheat.key.id[-8:]}, as it signed a merge that doesn't recompute")
        assert not any(entry.signer == cheat.key.id for entry in settle(world, founder, peers).entries)
        founder.kill()
        assert not verify(founder.folder(), silent).faults and len(founder.folder().stored_evidence()) == 1
        world.partition([founder])
        before = founder.bans(cheat)
        founder.start()
        world.wait_until(lambda: founder.bans(cheat) > before, 1, "the ban to outlast a restart")


def test_a_commit_that_names_a_state_that_holders_already_have_is_replayed_all_the_same():
    with world_with(ONE_MODULE) as world:
        founder, peers, cheaters = swarm_with(world, cheats.OldDigest, honest=2)
        wait_until_banned(world, [founder, *peers], cheaters)
        assert any(each.said("doesn't lead to its digest") for each in peers)


class BadPartials(cheats.Cheat):
    """Passes up the opposite of its cell's merge."""

    def corrupt_node(self, node):
        super().corrupt_node(node)
        honest_merge, store = node.replicas._states.merge_part, node.context.folder.store

        def merge_part(job):
            result = honest_merge(job)
            wrong = FOUR_BIT.encode(-FOUR_BIT.decode(store.get(result.payload), job.log.rules.size))
            return MergedPart(store.put(wrong), norm_of(FOUR_BIT.decode(wrong, job.log.rules.size)))

        node.replicas._states.merge_part = merge_part


def test_a_partial_merge_that_doesnt_recompute_convicts_its_merger_and_voids_nothing():
    with world_with(ONE_MODULE, "swarm.cell_size=2") as world:
        founder, *peers = world.found(8)
        world.wait(3)
        groups = {each: each.node.replicas[SHARED].holder.group for each in peers}
        cheat = next(each for each, group in groups.items() if group.digits and len(group.trainers) > 1)
        BadPartials(cheat).corrupt_node(cheat.node)
        peers.remove(cheat)
        wait_until_banned(world, [founder, *peers], [cheat])
        assert founder.said("doesn't recompute") and not any(each.said("so we go back") for each in (founder, *peers))
        wait_for_merges(world, *peers)


class TwoContributions(cheats.Cheat):
    def corrupt_module(self, held):
        honest_tell = held._offer

        async def tell(action):
            await honest_tell(action)
            if isinstance(action, Offer):
                twin = sign(self.machine.key, action.input.body.model_copy(update={"loss": 0.0}))
                await honest_tell(Offer(action.peer, twin))

        held._offer = tell


class TwoCommits(cheats.Cheat):
    """Once the others have its commit, it swaps that for a better one on the same parent."""

    def corrupt_module(self, held):
        holder, honest_close = held.holder, held.holder.proposer.with_commit

        def close(now, job, merged):
            first, round = honest_close(now, job, merged), job.log.round
            for later in range(1, 100):
                holder.proposer._closed_round = round
                second = honest_close(now + later / 1000, job, merged)
                if second.head.commit < first.head.commit:
                    self.machine.process.loop.call_later(1, swap, first, second)
                    break
            return first

        def swap(first, second):
            if holder.log.head == first.head:
                holder.log = second
                self.machine.node.heartbeat.publish_soon()

        holder.proposer.with_commit = close


@pytest.mark.parametrize(("way", "deed"), [(TwoContributions, "under one number"), (TwoCommits, "on one parent")])
def test_a_key_that_signs_twice_is_shunned_by_all_and_no_history_is_voided(way, deed):
    with world_with(ONE_MODULE) as world:
        founder, peers, (cheat,) = swarm_with(world, way)
        wait_until_banned(world, [founder, *peers], [cheat])
        assert founder.said(deed) and not any(each.said("so we go back") for each in (founder, *peers))
        settle(world, founder, peers)


class FalseAccuser(cheats.Cheat):
    def corrupt_node(self, node):
        super().corrupt_node(node)

        def doubts():
            honest = [entry for held in node.replicas.values() for entry in held.holder.log.entries[-2:]]
            node.gossip._evidence.against = {each.signer: Evidence(texts=(each.text,)) for each in honest}
            return dict.fromkeys(node.gossip._evidence.against.keys() - {node.context.id}, "evidence")

        node.reputation.doubts = doubts


def test_a_sound_commit_passed_off_as_evidence_convicts_nobody():
    with world_with(ONE_MODULE) as world:
        founder, peers, _ = swarm_with(world, FalseAccuser)
        world.wait(8)
        settle(world, founder, peers)
        assert all(each.node.gossip._asked_at and not each.node.reputation.convicted for each in (founder, *peers))


class LeavesOut(cheats.Cheat):
    def corrupt_module(self, held):
        honest_next, victim = held.holder.proposer.next_job, self.world.machines[1].key.id

        def next_job(now, log, *others):
            job = honest_next(now, log, *others)
            inputs = job and tuple(each for each in job.inputs if each.signer != victim)
            return inputs and replace(job, inputs=inputs, weighing=log.weigh(inputs))

        held.holder.proposer.next_job = next_job


def test_a_commit_that_leaves_someone_out_delays_them_a_round_and_no_more():
    with world_with(ONE_MODULE) as world:
        founder, peers, (cheat,) = swarm_with(world, LeavesOut)
        peers[0].speed = 1.3
        world.wait(20)
        log, victim = settle(world, founder, peers), peers[0]
        made = {
            each: entry.body.round for entry in log.entries for each in entry.inputs if each.signer == victim.key.id
        }
        missed = {
            tuple(entry.signer for entry in log.entries[: round - 1] if entry.body.time_ms > work.body.sequence + 1000)
            for work, round in made.items()
        }
        assert missed == {(), (cheat.key.id,)}
        assert not victim.node.context.notices.tokens_lost


def test_a_silent_closer_soon_costs_no_more_turns():
    with world_with(ONE_MODULE) as world:
        founder, _, _ = swarm_with(world, cheats.Silence, honest=2)
        world.wait(24)
        entries, turn_ms = log_of(founder).entries, world.round_seconds * 250
        late = [each for each in entries if each.body.time_ms > max(w.body.sequence for w in each.inputs) + turn_ms]
        assert len(entries) > 20 and 1 <= len(late) <= 3


@pytest.mark.parametrize(("way", "waits"), [(cheats.Freeloader, range(1, 5)), (cheats.NotANumber, [0])])
def test_rounds_soon_stop_waiting_for_a_trainer_that_sends_nothing(way, waits):
    with world_with(ONE_MODULE) as world:
        founder, _, _ = swarm_with(world, way, honest=2)
        world.wait(10)
        entries, turn_ms = log_of(founder).entries, world.round_seconds * 250
        late = [each for each in entries if each.body.time_ms > max(w.body.sequence for w in each.inputs) + turn_ms]
        assert len(entries) > 8 and len(late) in waits


def test_a_quick_module_waits_for_a_trainer_a_turn_beyond_its_pace_and_not_for_a_round_length():
    with world_with(ONE_MODULE) as world:
        founder, *peers = world.found(3)
        for each in peers:
            each.speed = 4
        world.wait(4)
        cheats.Freeloader(peers[0]).corrupt_module(peers[0].node.replicas[SHARED])
        world.wait(4)
        times = [each.body.time_ms / 1000 / world.round_seconds for each in log_of(founder).entries[8:]]
        assert 0.4 < max(later - earlier for earlier, later in pairwise(times)) < 0.75


def test_a_path_whose_trainer_sends_nothing_soon_gets_another():
    with world_with("model.experts=[1,2]", "training.stay_rounds=1000") as world:
        founder, *_ = world.found(3)
        world.wait(3)
        by_path = defaultdict(list)
        for each in log_of(founder).newest_contributions:
            by_path[each.body.path].append(each.signer)
        path, (key,) = min(by_path.items(), key=lambda pair: len(pair[1]))
        cheat = cheats.Freeloader(next(each for each in world.machines if each.key.id == key))
        for held in cheat.machine.node.replicas.values():
            cheat.corrupt_module(held)
        world.wait(2)
        before = log_of(founder).tokens_by_path[path]
        world.wait_until(lambda: log_of(founder).tokens_by_path[path] > before, 8, "work on its path")


def test_slander_gets_no_honest_key_shunned_even_as_the_honest_leave():
    with world_with(ONE_MODULE) as world:
        founder, peers, _ = swarm_with(world, cheats.Cheat, honest=5, cheating=3)
        world.wait(6)
        for peer in peers[1:]:
            peer.interrupt()
        world.wait(2)
        assert peers[0].key.id in founder.node.membership.peer_table.live


def test_work_that_was_mostly_done_before_a_commit_names_the_state_before_it(monkeypatch):
    monkeypatch.setattr(Pool, "awaited", lambda *arguments: [])  # so commits come at any point of a slow round
    with world_with(ONE_MODULE, "training.inner_steps=9") as world:
        _, _, slow = world.found(2)
        slow.speed, rounds, lags = 0.9, [0], []
        world.wait(1)
        trainer, held = slow.process.trainer, slow.node.replicas[SHARED]
        step, apply, take_unsent, sign_work = trainer.step, trainer.apply, trainer.take_unsent, held.contributor.sign
        taken_up, taken = [held.holder.log.round], []

        def noting_apply(slot, state):
            taken_up.append(held.holder.log.round)
            apply(slot, state)

        def noting_step(tokens):
            rounds.append(taken_up[-1])
            step(tokens)

        def noting_take(*arguments):
            taken[:] = rounds  # steps go on while the work is packed
            return take_unsent(*arguments)

        def noting_sign(now, base, work):
            steps = taken[-work.steps :]
            lags.append((steps[len(steps) // 2] - base.round, held.holder.log.round - base.round))
            return sign_work(now, base, work)

        trainer.step, trainer.apply, trainer.take_unsent = noting_step, noting_apply, noting_take
        held.contributor.sign = noting_sign
        world.wait(20)
        assert {middle for middle, _ in lags[1:]} == {0} and {head for _, head in lags} == {0, 1}


def accuse(accusers, victim):
    for each in accusers:
        each.node.reputation.doubts = lambda: {victim.key.id: "suspect"}


def test_a_keeper_follows_the_work_of_a_key_that_as_many_vouch_for_as_doubt():
    with world_with(ONE_MODULE) as world:
        founder, victim, *peers = world.found(8)
        world.wait(10)
        accuse(peers[:3], victim)
        world.wait(4)
        founder.output.clear()
        world.wait(4)
        assert not founder.said("several trainers doubt") and log_of(founder).round >= log_of(victim).round - 1


def test_a_keeper_that_declined_a_runs_last_commits_has_them_before_the_volunteers_leave():
    with world_with(ONE_MODULE, "training.tokens_per_path=4000", "training.least_rounds=1") as world:
        founder, victim, *peers = world.found(4)
        world.wait(4)
        for each in peers:
            each.node.reputation.proven_keys = tuple
        accuse(peers, victim)
        world.wait_until(lambda: not any(each.up for each in (victim, *peers)), 30, "the run's end")
        assert founder.said("several trainers doubt") and not victim.said("No bootstrap node confirmed")
        assert log_of(founder).tokens_by_path[0] >= 4000


def test_a_keeper_passes_its_turn_until_a_trainer_vouches_for_the_work():
    with world_with(ONE_MODULE) as world:
        founder, *peers = world.found()
        peers = [cheats.Silence(world.add()).machine.start(founder)]
        world.wait(8)
        assert founder.node.replicas[SHARED].holder.proposer.pool.offered() and log_of(founder).round == 0
        peers += [world.add().start(founder) for _ in range(2)]
        world.wait(8)
        for peer in peers[1:]:
            peer.node.replicas[SHARED].holder.proposer.next_job = lambda *arguments: None
        world.wait_until(lambda: log_of(founder).entries[-1].signer == founder.key.id, 8, "the keeper to close")


class Boaster(cheats.Cheat):
    """Says that every module is finished, and answers nothing."""

    def corrupt_node(self, node):
        honest_describe, target = node.heartbeat.describe, node.context.folder.config.training.tokens_per_path

        def describe(expires_ms):
            self.machine.process.network.handler, beat = None, honest_describe(expires_ms)
            head = node.replicas.hold(SHARED).holder.log.head.model_copy(update={"chain_weight": 10**9})
            boast = Holding(head=head, contributing=False, tokens_by_path={0: target})
            return beat.model_copy(update={"holdings": {SHARED: boast}, "path": None})

        node.heartbeat.describe = describe


def test_a_claim_that_the_run_is_finished_holds_it_up_for_a_bounded_time():
    with world_with(ONE_MODULE, "training.tokens_per_path=1500") as world:
        founder, peers, (cheat,) = swarm_with(world, Boaster, honest=2)
        cheat.speed = 0
        world.wait_until(lambda: not any(each.up for each in peers), 40, "the run's end")
        assert log_of(founder).tokens_by_path[0] >= 1500
