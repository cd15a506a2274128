"""Which branch wins, and that a complete one is final."""

import pytest

from dipaco.averaging.fork_choice import wins
from dipaco.averaging.log import Log
from dipaco.run.errors import Invalid
from dipaco.run.events import Topic
from tests.support.logs import FULL, ROUND_MS, after_calm_rounds, closed, work
from tests.support.protocol_world import ORGANISER, commit, contribution, key, rules_with
from tests.support.simulator.scenes import SHARED, log_of, recover, world_with

ONE_MODULE = "model.experts=[1]"


def grown(log, keys, times_ms, **fields):
    for time_ms in times_ms:
        log = closed(log, *(work(log, number, time_ms, **fields) for number in keys), proposer=key(keys[0]))
    return log


def rounds(first, last, each_ms=ROUND_MS):
    return range(first * ROUND_MS, last * ROUND_MS + 1, each_ms)


def winner(one, other, heads=None):
    assert wins(one, other, heads or {}) != wins(other, one, heads or {})
    return one if wins(one, other, heads or {}) else other


def test_two_keys_that_commit_as_fast_as_they_may_with_invented_tokens_dont_outgrow_six():
    start = after_calm_rounds(8)
    honest = grown(start, range(6), rounds(5, 6))
    private = grown(
        start, (6, 7), range(start.latest_ms + 5000, honest.latest_ms + 30_001, 5000), tokens=4 * FULL, norm=2.0
    )
    assert private.head.tokens > 5 * honest.head.tokens
    assert winner(honest, private) is honest


def test_a_key_that_was_fast_before_the_fork_outweighs_three_slow_ones():
    start = after_calm_rounds(4, rounds=1)
    for time_ms in rounds(2, 6):
        fast = work(start, 0, time_ms, tokens=8 * FULL, norm=3.0, steps=160)
        start = closed(start, fast, *(work(start, number, time_ms) for number in (1, 2, 3)))
    fast, slow = grown(start, [0], rounds(7, 30, ROUND_MS // 8)), grown(start, (1, 2, 3), rounds(7, 30))
    assert winner(fast, slow) is fast


def test_dates_before_a_fork_earn_nothing():
    start = after_calm_rounds(2, rounds=20)
    assert winner(honest := grown(start, (0, 1), rounds(21, 22)), grown(start, [5], rounds(1, 20))) is honest


@pytest.mark.parametrize("cheat", [1, 5])
@pytest.mark.parametrize("forked_before_the_gap", [0, 2])
def test_one_key_cant_fill_idle_time_with_backdated_commits(cheat, forked_before_the_gap):
    start = after_calm_rounds(3, rounds=6)
    honest = grown(start, (0, 2), rounds(100, 104))
    backdated = grown(start.prefix(6 - forked_before_the_gap), [cheat], rounds(7, 104))
    assert backdated.head.tokens > 3 * honest.head.tokens
    assert winner(honest, backdated) is honest


def test_neither_a_copied_contribution_nor_a_fork_from_the_seed_gets_idle_time_believed():
    start = after_calm_rounds(3, rounds=6)
    honest = grown(start, (0, 2), rounds(100, 104))
    with_a_copy = start.extended([commit(start, honest.entries[6].inputs[0], proposer=key(5), time_ms=7 * ROUND_MS)])
    assert winner(honest, grown(with_a_copy, [5], rounds(8, 99))) is honest
    assert winner(start, grown(start.prefix(0), [5], rounds(1, 70))) is start


def test_a_lone_keys_work_stands_if_a_holder_followed_it_or_the_module_was_waiting_for_it():
    start = after_calm_rounds(3)
    lone, late = grown(start, [1], rounds(5, 104)), grown(start, (0, 2), rounds(100, 104))
    assert winner(lone, late, {key(9).id: lone.head}) is lone
    start = after_calm_rounds(1)
    lone, late = grown(start, [0], rounds(5, 104)), grown(start, (1, 2), rounds(100, 104))
    assert winner(lone, late) is lone


SHORT = rules_with("model.experts=[4,1]", f"training.tokens_per_path={3 * FULL}")  # the module has one path


def by_train(log, rounds):
    for _ in range(rounds):
        lane = contribution(log.rules, ORGANISER, lane=1, sequence=log.round + 1, base_round=log.round)[0]
        log = log.extended([commit(log, lane, proposer=ORGANISER, lock_step=True, time_ms=0)])
    return log


def test_no_commit_follows_a_complete_log_and_none_goes_back_to_the_rules_that_allowed_it():
    complete = grown(Log(SHORT), [0], rounds(1, 3))
    assert complete.is_complete and not complete.prefix(2).is_complete
    with pytest.raises(Invalid, match="the module is complete"):
        grown(complete, [0], rounds(4, 4))
    with pytest.raises(Invalid, match="older rules"):
        complete.extended([commit(complete, work(complete, 0), rules=1, time_ms=4 * ROUND_MS)])


def test_a_complete_log_wins_over_less_work_from_train_and_over_an_end_that_came_later():
    complete = grown(Log(SHORT), [0], [ROUND_MS, ROUND_MS + 2000, ROUND_MS + 4000])  # far over the nominal speed
    for rival in (by_train(Log(SHORT), 2), by_train(Log(SHORT), 3)):
        assert winner(complete, rival) is complete
    assert winner(complete, grown(complete.prefix(2), [4], rounds(9, 9), tokens=2 * FULL)) is complete
    slower = grown(Log(SHORT), [4], rounds(1, 2))
    assert winner(complete, slower, {key(9).id: complete.head, key(4).id: slower.head}) is complete


def test_one_key_cant_replace_an_ending_that_a_keeper_has():
    honest, forged = grown(Log(SHORT), [0], rounds(2, 4)), grown(Log(SHORT), [4], rounds(1, 3))
    heads = {key(9).id: honest.head, key(4).id: forged.head}
    assert winner(honest, forged) is forged and winner(honest, forged, heads) is honest
    assert winner(honest, forged, heads | {key(8).id: forged.head}) is forged


def test_after_a_partition_the_side_with_more_tokens_wins_however_few_it_is():
    with world_with(ONE_MODULE, "training.inner_steps=12") as world:
        founder, *slow = world.found(3, speed=0.8)
        fast = world.add(speed=8).start(founder)
        world.wait(5)
        world.partition([fast])
        world.wait(20)
        ahead = log_of(fast)
        assert ahead.head.tokens > log_of(founder).head.tokens and log_of(founder).round > ahead.fork_round(
            log_of(founder)
        )
        world.heal()
        world.wait_until(lambda: all(log_of(each).has(ahead.head) for each in (founder, *slow)), 8, "its branch to win")


def test_a_key_that_alone_fills_idle_time_gives_way_and_status_agrees():
    with world_with(ONE_MODULE) as world:
        founder, lone, *others = world.found(3)
        world.wait(4)
        world.partition([lone])
        for each in others:
            each.kill()
        world.wait(30)
        for each in others:
            each.start()
        world.wait(5)
        later = log_of(founder)
        assert log_of(lone).head.tokens > later.head.tokens
        world.heal()
        world.wait_until(lambda: lone.key.id in founder.node.membership.peer_table.live, 3, "them to meet")
        assert world.status(founder).modules[0].digest in {each.body.state.id for each in log_of(founder).entries}
        world.wait_until(lambda: log_of(lone).has(later.head), 6, "the lone key to give way")
        assert log_of(founder).has(later.head) and lone.said("are undone")
        recover(world)


def test_a_newcomer_takes_no_snapshot_that_one_key_alone_has():
    with world_with(ONE_MODULE) as world:
        founder, *peers = world.found(2)
        world.wait(10)
        stranger = world.add(speed=10).start(founder)
        world.wait(3)
        world.partition([stranger])
        world.wait(4)
        world.heal()
        world.links.blocked |= {pair for each in (founder, *peers) for pair in ((each, stranger), (stranger, each))}
        newcomer = world.add(speed=0).start(founder, stranger)
        world.wait(6)
        assert stranger.key.id in newcomer.node.membership.peer_table.holdings(SHARED)
        assert log_of(stranger).head.tokens > log_of(founder).head.tokens
        assert log_of(newcomer).fork_round(log_of(founder)) > log_of(newcomer).fork_round(log_of(stranger))
        # It may have just closed a round itself.
        assert log_of(newcomer).fork_round(log_of(founder)) >= log_of(newcomer).round - 1
        assert newcomer.said("is on no other holder")


@pytest.mark.parametrize("seed", range(4))
def test_a_volunteer_that_wakes_after_the_end_changes_nothing(seed):
    with world_with("training.tokens_per_path=2400", seed=seed) as world:
        founder, sleeper, _ = world.found(2)
        world.wait_until(
            lambda: world.now > 1 and min(log_of(founder).tokens_by_path.values(), default=0) > 2100, 40, "88%"
        )
        sleeper.freeze()
        world.wait_until(lambda: founder.count(Topic.COMPLETE), 30, "the run's end")
        final = {module: log_of(founder, module).head for module in world.modules}
        sleeper.thaw()
        world.wait_until(lambda: not sleeper.up, 30, "it to leave")
        assert final == {module: log_of(founder, module).head for module in world.modules}


def test_a_trainer_lets_go_of_a_branch_that_lost_once_all_work_on_it_is_stale():
    with world_with(ONE_MODULE) as world:
        _, *peers = world.found(3)
        world.wait(3)
        world.partition(peers[:1])
        world.wait(3)
        world.heal()
        branches = peers[0].node.validator._branches[SHARED]
        world.wait_until(lambda: len(branches) > 1, 6, "it to hear of the other branch")
        world.wait_until(lambda: len(branches) == 1, 30, "it to forget its own")
