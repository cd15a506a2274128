"""Seeds of the simulator, and proof that its checkers can fail: each rule is broken in turn."""

import os
import subprocess
import sys

import pytest

from dipaco.averaging import catch_up, fork_choice
from dipaco.averaging.anchor import Anchor
from dipaco.averaging.contributor import Contributor
from dipaco.averaging.holder import Holder
from dipaco.averaging.log import Log, outranks
from dipaco.averaging.proposer import Proposer
from dipaco.averaging.state import State
from dipaco.peer import keeper, path_choice
from dipaco.peer.notices import Notices
from dipaco.peer.path_choice import Choice
from dipaco.peer.path_worker import PathWorker
from dipaco.peer.tasks import next_change
from dipaco.run import files
from dipaco.storage import outbox, states
from tests.support.simulator.faults import CHEATS_EVERY_SEEDS, simulate
from tests.support.simulator.promises import Promise, Violation
from tests.support.simulator.scenes import world_with

SEEDS = 30  # `make simulate` runs thousands
SEEDS_PER_TEST = 10
SEEDS_TO_CATCH = 60


@pytest.mark.parametrize("first", range(0, SEEDS, SEEDS_PER_TEST))
def test_no_seed_breaks_a_promise(first):
    for seed in range(first, first + SEEDS_PER_TEST):
        print(f"python -m tests.support.simulator {seed}")
        checkers = simulate(seed).checkers
        assert checkers.sent or checkers.history.commits  # sole trainers of private modules offer nothing


@pytest.mark.parametrize("seed", [243, 338, 487])
def test_a_step_that_outlasts_a_survey_and_two_equal_honest_changes_break_no_promise(seed):
    assert simulate(seed).checkers.history.commits


def test_a_seed_replays_exactly_in_another_process():
    script = (
        "from tests.support.simulator.faults import simulate; print(*(simulate(s).trace.hexdigest() for s in range(2)))"
    )
    other = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": "7"}, capture_output=True, text=True
    )
    for _ in range(2):  # the second time, with warm caches
        traces = [simulate(seed).trace.hexdigest() for seed in range(2)]
    assert other.stdout.split() == traces and len(set(traces)) == 2, other.stderr


def wrapping(owner, name, change):
    """Return a patch that calls `change` with the true function, then the arguments."""
    true = getattr(owner, name)
    return owner, name, lambda *arguments, **keywords: change(true, *arguments, **keywords)


def send_but_hold_it_all_back(pseudo_gradient, anchor, weights):
    change = weights - anchor._anchor
    sent = pseudo_gradient(anchor, weights)
    anchor.residual += change
    return sent


def count_from_one(contributor, now, work):
    merged = contributor._holder.log.sequences.get((contributor._key.id, 0), 0)
    return 1 + max(merged, contributor.last.body.sequence if contributor.last else 0)


def close_only_as_first_rank(next_job, proposer, now, log, group, catching_up):
    first = group.ranked(log)[0] == proposer._key.id
    return next_job(proposer, now, log, group, catching_up) if first else None


def wait_for_everyone(next_job, proposer, now, log, group, catching_up):
    return None if proposer.pool.absent(group) else next_job(proposer, now, log, group, catching_up)


def step_twice(outer_step, rules, state, inputs, update, in_place=False):
    return outer_step(rules, outer_step(rules, state, inputs, update), inputs, update)


def believe_announcements(merging, self, now):
    return (
        merging(self, now) if self._catch_up._best is None or not outranks(self._catch_up._best, self.log.head) else []
    )


def drop_unsent_work(apply, anchor, weights, state):
    apply(anchor, weights, state)
    return state


def replay_without_momentum(replay, store, rules, state, entry, in_place=False):
    return states.outer_step(rules, State(state.weights), entry.inputs, store.get(entry.body.update))


def longer_wins(head, other):
    return (head.round, head.commit) > (other.round, other.commit)


async def wait_for_the_merge(step, worker):
    changed = worker.replicas[0]._changed.subscribe()
    while worker.awaits_a_merge():
        await next_change(changed)
    await step(worker)


def move_without_syncing(source, target):
    source.replace(target)


BROKEN_RULES = {
    "1, error feedback keeps what was sent": (
        Promise.WORK_SENT_ONCE,
        wrapping(Anchor, "pseudo_gradient", send_but_hold_it_all_back),
    ),
    "1, a contribution is sent unsaved": (
        Promise.SAVED_BEFORE_SENT,
        (outbox, "write_atomically", lambda *arguments: None),
    ),
    "1, sequence numbers ignore the clock": (
        Promise.SEQUENCE_USED_ONCE,
        (Contributor, "_next_sequence", count_from_one),
    ),
    "2, only the first rank may close": (
        Promise.ROUNDS_CLOSE,
        wrapping(Proposer, "next_job", close_only_as_first_rank),
    ),
    "3, there is no deadline": (Promise.ROUNDS_CLOSE, wrapping(Proposer, "next_job", wait_for_everyone)),
    "4, what was merged is forgotten": (
        Promise.MERGED_ONCE,
        *((Log, name, lambda *arguments: None) for name in ("has_merged", "duplicate_of")),
    ),
    "4, the outer step is taken twice": (Promise.DIGEST_FOLLOWS, wrapping(states, "outer_step", step_twice)),
    "5, an announcement stops the timers": (Promise.ROUNDS_CLOSE, wrapping(Holder, "_merging", believe_announcements)),
    "5, a commit is applied wrongly and unchecked": (
        Promise.TRAINER_AT_COMMIT,
        wrapping(states, "replay", replay_without_momentum),
    ),
    "6, applying a commit drops unsent work": (Promise.TRAINER_AT_COMMIT, wrapping(Anchor, "apply", drop_unsent_work)),
    "7, better heads are ignored": (Promise.PROGRESS, (Holder, "hear", lambda *arguments: None)),
    "the longer branch wins": (
        Promise.NO_WORSE_HEAD,
        (fork_choice, "outranks", longer_wins),
        (catch_up, "outranks", longer_wins),
    ),
    "everyone takes the first path": (
        Promise.PROGRESS,
        (path_choice, "choose_path", lambda *arguments: Choice(0, "it is first")),
    ),
    "nobody keeps anything for others": (Promise.PROGRESS, (keeper, "duties_of", lambda *arguments: set())),
    "the last copy may go": (
        Promise.LAST_COPY_KEPT,
        (keeper, "to_release", lambda spares, _: [each.name for each in spares]),
    ),
    "files aren't synced": (Promise.SAVED_BEFORE_SENT, (files, "move_into_place", move_without_syncing)),
    "trainers wait for merges": (Promise.NOBODY_WAITS, wrapping(PathWorker, "step", wait_for_the_merge)),
    "troubles aren't told": (Promise.SWITCH_TOLD, (Notices, "warn", lambda *arguments, **keywords: None)),
}


def cut_links_but_not_heartbeats(seed):
    """Two trainers see each other through the DHT, and can't talk. The founder is too slow to pass anything on."""
    with world_with("model.experts=[1]", seed=seed) as world:
        founder, fast, slow = world.found(2)
        world.wait(2)
        fast.speed = 3
        world.links.blocked |= {(slow, fast), (fast, slow)}
        founder.upload_rate = 1
        world.wait(20)


def leave_nobody_room(seed):
    with world_with(seed=seed) as world:
        founder = world.add("bootstrap", source=world.run, keep_bytes=0).start()
        world.add(keep_bytes=0).start(founder)
        world.wait(20)


# Few random seeds reach the places where these rules matter.
SCENES = {
    "2, only the first rank may close": cut_links_but_not_heartbeats,
    "5, an announcement stops the timers": cut_links_but_not_heartbeats,
    "the last copy may go": leave_nobody_room,
}
# Where the search starts, to save time. If a change to the node moves the seed that catches a rule, it goes on.
FIRST_SEEDS = {
    "1, sequence numbers ignore the clock": 49,
    "3, there is no deadline": 5,
    "the longer branch wins": 18,
    "everyone takes the first path": 1,
    "troubles aren't told": 1,
}


@pytest.mark.parametrize("scene", dict.fromkeys(SCENES.values()))
def test_the_scenes_break_no_promise_while_the_rules_are_whole(scene):
    scene(0)


def require_caught(promise, changes, scene, seeds, monkeypatch):
    for change in changes:
        monkeypatch.setattr(*change)
    for seed in seeds:
        try:
            scene(seed)
        except Violation as violation:
            if violation.promise is promise:
                print(f"seed {seed}: {violation}")
                return
    pytest.fail(f"no seed broke {promise.name}")


@pytest.mark.parametrize("rule", BROKEN_RULES)
def test_the_checkers_catch_a_broken_rule(rule, monkeypatch):
    (promise, *changes), first = BROKEN_RULES[rule], FIRST_SEEDS.get(rule, 0)
    require_caught(promise, changes, SCENES.get(rule, simulate), range(first, first + SEEDS_TO_CATCH), monkeypatch)


def seeds_with_cheats(first=CHEATS_EVERY_SEEDS - 1):
    return range(first, first + SEEDS_TO_CATCH * CHEATS_EVERY_SEEDS, CHEATS_EVERY_SEEDS)


@pytest.mark.parametrize(
    "rule",
    [
        "1, a contribution is sent unsaved",
        "4, what was merged is forgotten",
        "4, the outer step is taken twice",
        "6, applying a commit drops unsent work",
        "trainers wait for merges",
        "troubles aren't told",
    ],
)
def test_the_checkers_catch_a_broken_rule_among_cheats(rule, monkeypatch):
    promise, *changes = BROKEN_RULES[rule]
    require_caught(promise, changes, simulate, seeds_with_cheats(), monkeypatch)


def test_a_holder_that_could_have_recomputed_a_cheats_commit_is_not_excused(monkeypatch):
    unchecked = states, "recompute_merge", lambda *arguments: False
    require_caught(Promise.UPDATE_IS_MEAN, [unchecked], simulate, seeds_with_cheats(first=119), monkeypatch)
