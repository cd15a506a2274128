"""Seeds of the simulator, and its command. `make mutate` shows that its checkers can fail."""

import os
import subprocess
import sys

import pytest

from tests.support import REPOSITORY
from tests.support.mutations.table import rules
from tests.support.simulator import batch
from tests.support.simulator.batch import FEATURES, features_of, run_seeds, summary
from tests.support.simulator.faults import simulate
from tests.support.simulator.promises import Promise, Violation
from tests.support.simulator.scenes import log_of, wait_for_merges, world_with

SEEDS = [*range(11), 19, 4699]  # a tree, cheats, and a declined head come last. `make simulate` runs thousands
QUICK_SEEDS = (4, 7)


@pytest.mark.parametrize("seed", SEEDS)
def test_no_seed_breaks_a_promise(seed):
    checkers = simulate(seed).checkers
    assert checkers.sent or checkers.history.commits  # sole trainers of private modules offer nothing


def test_some_seeds_reach_every_feature_at_once():
    assert any(features_of(simulate(seed)) == list(FEATURES) for seed in range(63, 400, 7))


@pytest.mark.parametrize("seed", [243, 338, 487])
def test_a_step_that_outlasts_a_survey_and_two_equal_honest_changes_break_no_promise(seed):
    assert simulate(seed).checkers.history.commits


def test_a_seed_replays_exactly_in_another_process():
    script = "from tests.support.simulator.faults import simulate\n"
    script += f"print(*(simulate(seed).trace.hexdigest() for seed in {QUICK_SEEDS}))"
    other = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": "7"}, capture_output=True, text=True
    )
    for _ in range(2):  # the second time, with warm caches
        traces = [simulate(seed).trace.hexdigest() for seed in QUICK_SEEDS]
    assert other.stdout.split() == traces and len(set(traces)) == 2, other.stderr


def test_a_batch_goes_on_where_it_stopped_and_names_the_seeds_that_failed(tmp_path, monkeypatch):
    world = simulate(QUICK_SEEDS[0])
    monkeypatch.setattr(batch, "simulate", lambda seed: world)
    first = run_seeds(range(2), tmp_path, 1)
    assert "2 passed, 0 failed, 1 not run" in summary(range(3), first)
    (file,) = tmp_path.iterdir()
    file.write_text(f"{file.read_text()}\n[2, nu")  # as a power cut leaves it
    monkeypatch.setattr(batch, "simulate", lambda seed: 1 / 0)
    said = summary(range(3), run_seeds(range(3), tmp_path, 2))
    assert "2 passed, 1 failed, 0 not run" in said and "seed 2: division by zero (ZeroDivisionError" in said
    monkeypatch.setattr(batch, "SOURCES", ("README.md",))  # other code
    assert "0 passed, 3 failed" in summary(range(3), run_seeds(range(3), tmp_path, 1))


def test_trainers_that_see_each_other_but_cant_talk_each_get_commits():
    with world_with("model.experts=[1]") as world:
        founder, fast, slow = world.found(2)
        world.wait(2)
        fast.speed = 3
        world.links.blocked |= {(slow, fast), (fast, slow)}
        founder.upload_rate = 1  # so it passes nothing on
        world.wait(20)
        assert all(log_of(each).entries[-1].signer == each.key.id for each in (fast, slow))


def test_a_volunteer_that_loses_its_disk_with_commits_that_nobody_has_goes_on():
    with world_with("model.experts=[1]") as world:
        _, volunteer = world.found(1)
        wait_for_merges(world, volunteer)
        world.partition([volunteer])
        world.wait(4)
        volunteer.kill()
        volunteer.wipe()
        world.heal()
        wait_for_merges(world, volunteer.start())


def test_the_last_copies_stay_although_nobody_has_room():
    with world_with() as world:
        founder = world.add("bootstrap", source=world.run, keep_bytes=0).start()
        world.add(keep_bytes=0).start(founder)
        world.wait(20)
        assert all(map(world.holders, world.modules))


def test_every_row_of_the_table_of_broken_rules_still_applies():
    for rule in rules():
        function, code = rule.change()
        assert function.__code__.co_name == code.co_name and (rule.test or Promise[rule.breaks])
        if rule.test:
            file, name = rule.test.split("::")
            assert f"def {name}(" in (REPOSITORY / "tests" / file).read_text()


def test_the_simulator_notices_a_contribution_that_is_merged_twice(monkeypatch):
    (rule,) = (each for each in rules() if each.breaks == Promise.MERGED_ONCE.name)
    function, code = rule.change()
    monkeypatch.setattr(function, "__code__", code)
    with pytest.raises(Violation, match=rule.breaks):
        simulate(rule.seed)
