"""Runs whose volunteers bring their own text, in the simulator."""

from collections import Counter

import numpy as np

from dipaco.peer.text_supply import NO_TEXT_LEFT
from dipaco.storage.logs import load_logs
from tests.support.own_text import Tokenizing, own_text_of
from tests.support.simulator.disk import Disk, Mount
from tests.support.simulator.promises import Promise
from tests.support.simulator.scenes import world_with

LOCAL = ("data.allow_local=true", "training.inner_steps=10", "data.max_epochs=1")


def with_text(world, documents_by_shard):
    machine = world.add()
    paths = [shard for shard, count in enumerate(documents_by_shard) for _ in range(count)]
    documents = list(np.random.default_rng(len(world.machines)).integers(1, 257, (len(paths), 98)))
    machine.data = Tokenizing(own_text_of(Mount(Disk()).root / machine.name, world.config, documents, paths))
    return machine


def merged_tokens(founder):
    """By path, and by whether they were of own text."""
    logs = [log for log in load_logs(founder.folder()).values() if log.rules.slot == 0]
    tokens = Counter()
    for each in {each for log in logs for each in log.contributions_after(0)}:
        tokens[each.body.path, each.body.loss is None] += each.body.tokens
    return tokens


def wait_until_spent(world, *machines):
    world.wait_until(lambda: all(each.said(NO_TEXT_LEFT) for each in machines), 60, "the text to run out")


def test_a_volunteer_reads_its_text_where_it_has_enough_and_only_then_the_sample():
    with world_with(*LOCAL, "model.experts=[1,3]", "data.max_epochs=0.5") as world:
        (founder,) = world.found()
        volunteer = with_text(world, [7, 20, 30]).start(founder)
        world.checkers.exempt(Promise.NOBODY_WAITS, volunteer)
        world.wait_until(lambda: len(volunteer.said("as often as is safe")) == 2, 20, "its text to run out")
        wait_until_spent(world, volunteer)
        world.wait(2)
        tokens = merged_tokens(founder)
        assert tokens[0, True] == 0 and 950 <= tokens[1, True] <= 1400 and 1400 <= tokens[2, True] <= 1900
        assert all(1000 <= tokens[path, False] <= 2100 for path in range(3))
        assert not volunteer.said("Chose path")[0].startswith("Chose path 0,0")


def test_newcomers_without_text_leave_a_sample_alone_that_others_have_used_up():
    with world_with(*LOCAL, "model.experts=[1]") as world:
        founder, *volunteers = world.found(3)
        wait_until_spent(world, *volunteers)
        late, bringer = world.add().start(founder), with_text(world, [10]).start(founder)
        wait_until_spent(world, late, bringer)
        world.wait(2)
        tokens = merged_tokens(founder)
        assert 3000 <= tokens[0, False] <= 3000 + 2 * 3 * world.config.round_tokens
        assert late.tokens_trained == 0 and tokens[0, True] == bringer.tokens_trained == 990


def test_a_split_and_a_restart_give_own_text_no_more_passes():
    with world_with(*LOCAL, "model.experts=[2]", "growth.at=[0.0000003]") as world:
        (founder,) = world.found()
        volunteer = with_text(world, [20, 20]).start(founder)
        world.checkers.exempt(Promise.NOBODY_WAITS, volunteer)
        world.wait_until(lambda: volunteer.said("The experts have split"), 20, "the split")
        world.wait(1)
        volunteer.interrupt()
        world.wait_until(lambda: not volunteer.up, 5, "it to leave")
        volunteer.start()
        world.wait_until(lambda: len(volunteer.said("Your text for path")) == 2, 40, "its text to run out")
        world.wait(3)
        own = sum(count for (_, is_own), count in merged_tokens(founder).items() if is_own)
        assert abs(own - 40 * 99) <= 2 * world.config.round_tokens
