"""The organiser gets the result, and no command loses one. Two real swarms finish the same run apart."""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import pytest

from dipaco import api
from dipaco.run.folder import RunFolder
from dipaco.storage import switching
from dipaco.storage.logs import load_logs, save_log
from dipaco.storage.progress import stored_milestones
from dipaco.storage.replaced import COMPLETE_LOST, KEPT_DAYS, Replaced
from dipaco.workflows.open_result import opened
from tests.support.processes import Swarm, digests_of, run_folder_of, wait_until

# It ends before a snapshot, and its seed model is so young that a few steps surely improve it.
RUN = ("model.experts=[1,1]", "training.inner_steps=2", "training.tokens_per_path=6144", "seed_model.steps=2")
MODULES = ("level0-expert0", "level1-expert0")


@pytest.fixture(scope="module")
def finished(make_run, tmp_path_factory):
    """Two served folders with their state folders. Each node was stopped as soon as its volunteer had left."""
    home = tmp_path_factory.mktemp("finished")
    with Swarm(home) as swarm:
        sides = []
        for name in ("left", "right"):
            founder, address = swarm.bootstrap(shutil.copytree(make_run(*RUN), home / f"{name}-run"), name=name)
            sides.append((founder, swarm.join(f"{name}-peer", address)))
        for founder, peer in sides:
            peer.finish()
            founder.signal(signal.SIGINT)
            founder.finish()
    return home


@pytest.fixture
def sides(finished, tmp_path):
    """Copies of them, under the names of `swarm`'s nodes."""
    for name in ("left", "right", "left-run", "right-run"):
        shutil.copytree(finished / name, tmp_path / name)
    return tmp_path / "left-run", tmp_path / "right-run"


def contents_of(folder):
    return {str(file.relative_to(folder)): file.is_file() and file.read_bytes() for file in folder.rglob("*")}


def perplexity(cli, folder, *flags):
    return json.loads(cli("eval", folder, "--json", *flags).out)["perplexity"]


def train_for(rounds, folder):
    def stop(stage, done, total):
        if min(log.round for log in load_logs(RunFolder.open(folder)).values()) >= rounds:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        api.Run(folder).train(stop)
    return folder


def test_the_served_folder_ends_with_the_final_model_and_still_has_the_first(cli, make_run, finished, tmp_path):
    served = finished / "left-run"
    assert digests_of(served) == digests_of(next((finished / "left").glob("runs/*"))) != {}
    assert json.loads(cli("status", served, "--json").out)["complete"] and "is sound" in cli("verify", served).out
    folders = (RunFolder.open(each) for each in (served, next((finished / "left").glob("runs/*"))))
    here, on_the_node = (stored_milestones(each.store, load_logs(each).values()) for each in folders)
    assert here == on_the_node and len(here) > 2
    fresh = cli("eval", make_run(*RUN), "--json")
    assert "This is the starting model" in fresh.err and "starting model" not in cli("eval", served).err
    assert perplexity(cli, served) < perplexity(cli, served, "--milestone", 0) == json.loads(fresh.out)["perplexity"]
    cli("export", served, "--out", tmp_path / "out")
    assert "Nobody's training" not in (tmp_path / "out" / "README.md").read_text()


def test_less_work_never_replaces_a_finished_run(cli, make_run, sides, swarm, copy, tmp_path):
    final, partial = digests_of(sides[0]), train_for(3, make_run(*RUN))
    trained = digests_of(partial)
    founder, address = swarm.bootstrap(partial, name="left")
    founder.wait_for("has its final model")
    assert digests_of(run_folder_of(founder)) == digests_of(partial) == final
    cli("pull", sides[0], "--initial-peers", address)
    assert digests_of(sides[0]) == final
    cli("recover", partial, "--out", tmp_path / "trained")
    assert digests_of(tmp_path / "trained") == trained

    founder.kill()
    _, address = swarm.bootstrap(tmp_path / "trained", name="elsewhere")
    before = contents_of(sides[0])
    assert "more work than the swarm's" in cli("pull", sides[0], "--initial-peers", address, code=1).err
    assert (
        "hasn't reached"
        in cli("pull", tmp_path / "new" / "early", "--milestone", 9, "--initial-peers", address, code=1).err
    )
    assert contents_of(sides[0]) == before and not (tmp_path / "new").exists()


def test_of_two_complete_histories_the_loser_is_kept_and_pull_says_so(cli, sides, swarm, copy, tmp_path):
    histories = {side: digests_of(side) for side in sides}
    left, address = swarm.bootstrap(sides[0], name="left")
    right, _ = swarm.bootstrap(sides[1], "--initial-peers", address, name="right")
    places = [*sides, run_folder_of(left), run_folder_of(right)]

    def agree():
        with opened(sides[0]) as (_, one), opened(sides[1]) as (_, other):
            return [log.head for log in one.values()] == [log.head for log in other.values()]

    wait_until(agree, "the two to agree", pause=0.3)
    assert COMPLETE_LOST in cli("pull", tmp_path / "pulled", "--initial-peers", address).err
    losers = [side for side in sides if histories[side] != digests_of(tmp_path / "pulled")]
    assert losers
    for side in losers:
        for number, place in enumerate([side, places[2 + sides.index(side)].parent.parent]):
            assert "complete, lost a fork" in cli("recover", place).out
            cli("recover", place, "--out", out := tmp_path / f"{side.name}-{number}")
            assert digests_of(out) == histories[side] and "is sound" in cli("verify", out).out
    assert perplexity(cli, out) < perplexity(cli, out, "--milestone", 0)
    cli("export", out, "--out", tmp_path / "exported")


def test_a_pull_takes_all_of_a_history_or_none(cli, make_run, sides, swarm, copy, tmp_path, monkeypatch):
    def cut_back(folder, module):
        log = load_logs(folder := RunFolder.open(folder))[module]
        save_log(folder, log.prefix(log.round - 1), log)

    mixed, backup = copy(sides[1], "mixed"), sides[1]
    cut_back(sides[0], MODULES[0])
    cut_back(mixed, MODULES[1])
    _, address = swarm.bootstrap(sides[0], name="fresh")
    before = contents_of(mixed)
    assert "rounds of another history" in cli("pull", mixed, "--initial-peers", address, code=1).err
    swarm.processes[0].kill()
    refused = swarm.node("fresh", "bootstrap", mixed)
    assert refused.popen.wait() == 1 and "two histories" in refused.output
    assert contents_of(mixed) == before

    for module in MODULES:
        cut_back(backup, module)
    lost, (_, address) = digests_of(backup), swarm.bootstrap(name="left")

    def save_only_one(folder, log, previous):
        assert log.rules.module == MODULES[0], "cut short"
        save_log(folder, log, previous)

    with monkeypatch.context() as patch:
        patch.setattr(switching, "save_log", save_only_one)
        cli("pull", backup, "--initial-peers", address, code=1)
    assert "two histories" in cli("eval", backup, code=1).err
    cli("pull", backup, "--initial-peers", address)
    assert digests_of(backup) == digests_of(next((tmp_path / "left").glob("runs/*")))
    cli("recover", backup, "--out", tmp_path / "lost")
    assert digests_of(tmp_path / "lost") == lost


def test_what_is_taken_back_can_be_recovered_for_a_time_and_within_a_bound(cli, make_run, tmp_path):
    run = make_run(*RUN, "model.experts=[1,2]", "growth.at=[0.5]")
    cli("train", run)
    final = digests_of(run)
    cli("amend", run, "--offline", "--back-to", 2)
    train_for(3, run)  # which clears away the states that it has no use for
    assert "complete, was taken back" in cli("recover", run).out
    cli("recover", run, "--out", tmp_path / "undone")
    assert digests_of(tmp_path / "undone") == final and "is sound" in cli("verify", tmp_path / "undone").out
    assert "never overwritten" in cli("recover", run, "--out", tmp_path / "undone", code=1).err

    for _ in range(3):
        cli("amend", train_for(3, run), "--offline", "--back-to", 2)
    replaced = Replaced(RunFolder.open(run))
    assert [each.complete for each in replaced.kept] == [True, False, False]
    assert "several histories" in cli("recover", run, "--out", tmp_path / "which", code=1).err
    replaced.prune(time.time() + (KEPT_DAYS - 1) * 86_400, most_bytes=replaced.kept[0].size)
    assert [each.complete for each in replaced.kept] == [True]
    replaced.prune(time.time() + (KEPT_DAYS + 1) * 86_400)
    assert not list((run / "private" / "replaced").iterdir())


def test_a_history_that_lacks_modules_is_filled_only_when_asked(cli, sides, tmp_path):
    folder = RunFolder.open(sides[0])
    held = {MODULES[0]: load_logs(folder)[MODULES[0]]}
    Replaced(folder).keep(held, {MODULES[0]: 0}, time.time(), taken_back=False)
    assert "--rest-from" in cli("recover", sides[0], "--out", out := tmp_path / "out", code=1).err and not out.exists()
    assert MODULES[1] in cli("recover", sides[0], "--out", out, "--rest-from", sides[1]).out
    assert digests_of(out) == {module: digests_of(side)[module] for module, side in zip(MODULES, sides, strict=True)}


def test_a_read_only_folder_serves_and_its_seed_is_not_passed_off_as_the_result(
    cli, make_run, sides, swarm, tmp_path, monkeypatch
):
    run = make_run(*RUN)
    before, state = contents_of(run), RunFolder.open(next((tmp_path / "left").glob("runs/*")))
    state.store.path(state.manifest.index).write_bytes(bytes(state.manifest.index.size))  # it is copied again
    run.chmod(0o555)
    founder, _ = swarm.bootstrap(run, name="left")
    founder.wait_for("The run is complete.")
    run.chmod(0o755)  # as under the systemd unit, the organiser can write where the node can't
    with monkeypatch.context() as another_user:
        another_user.setenv("XDG_DATA_HOME", str(tmp_path / "another user"))
        assert "only the starting model" in cli("eval", run, code=1).err
    founder.kill()
    for command in (["eval"], ["generate", "Once"], ["export", "--out", tmp_path / "out"]):
        assert "dipaco-peer pull" in cli(command[0], run, *command[1:], code=1).err
    with pytest.raises(api.DipacoError, match="only the starting model"):
        api.Run(run).load_path()
    assert api.Run(run).evaluate(milestone=0).perplexity == perplexity(cli, sides[0], "--milestone", 0)
    assert contents_of(run) == before


def test_commands_find_the_node_and_work_while_the_folder_follows(cli, make_run, swarm, tmp_path):
    run = make_run(*RUN, "training.tokens_per_path=40960", "training.milestones=0")
    founder, address = swarm.bootstrap(run, "--keep-gb", 0)
    assert "serves" in cli("train", run, code=1).err
    peer, rounds = swarm.join("peer", address), set()
    while peer.popen.poll() is None:
        with opened(run) as (folder, logs):
            rounds.add(logs[MODULES[0]].round)
        cli("verify", run)
    peer.finish()
    founder.wait_for("has its final model")
    assert len(rounds) > 2

    with opened(run) as (folder, logs):  # a reader that the folder leaves more than two snapshots behind
        cli("amend", run, "--set", "training.tokens_per_path=71680")
        swarm.join("peer", address).finish()
        founder.wait_for("has its final model", times=2)
        assert all(folder.store.has(blob) for log in logs.values() for blob in log.head_blobs())
    wait_until(lambda: not folder.store.has(logs[MODULES[0]].head_blobs()[0]), "the old state to be cleared away")
    cli("pull", run, "--initial-peers", address)
    assert "untrained copies" in cli("grow", run, "--experts", "1,2").out
    assert "untrained copies" in cli("eval", run).err
    (note,) = Path(os.environ["XDG_DATA_HOME"]).glob(f"dipaco/served/{folder.id[:32]}*")
    assert note.stat().st_mode & 0o777 == 0o600


def test_a_refused_command_changes_nothing(cli, make_run, sides, swarm, tmp_path):
    _, address = swarm.bootstrap(sides[0], name="left")
    cli("amend", sides[0], "--set", "outer.momentum=0.5")  # which the other folder has yet to hear of
    run, other = make_run(*RUN), tmp_path / "other.txt"
    other.write_text("\n\n".join(f"Document {number} is of other sources. " * 20 for number in range(200)))
    before = contents_of(run)
    for command, *flags in [
        ["reshard", "--data", other],
        ["grow"],
        ["amend", "--set", "outer.momentum=0.5"],
        ["amend", "--back-to", 1, "--set", "training.learning_rate=7"],
        ["revoke", "nobody-at-all"],
        ["pull", "--milestone", 99],
    ]:
        cli(command, run, *flags, "--initial-peers", address, code=1)
        assert contents_of(run) == before, command


def test_a_reshard_that_nobody_serves_holds_up_neither_a_pull_nor_a_later_revision(
    cli, make_run, swarm, copy, tmp_path
):
    run = make_run(*RUN, "model.experts=[1,2]")
    elsewhere, (founder, address) = copy(run, "elsewhere"), swarm.bootstrap(run)
    cli("reshard", elsewhere, "--set", "router.kind=random")
    cli("pull", pulled := tmp_path / "pulled", "--initial-peers", address)
    assert RunFolder.open(pulled).manifest.index == RunFolder.open(run).signed.body.index
    cli("amend", elsewhere, "--pause")
    founder.wait_for("The run is paused")
    assert "divided anew" not in founder.output
    swarm.bootstrap(elsewhere, "--initial-peers", address, name="second")
    founder.wait_for("divided anew")
    wait_until(lambda: RunFolder.open(run).config.router.kind == "random", "the served folder to get the new router")
    assert RunFolder.open(run).phase.state == "paused" and "is sound" in cli("verify", run).out
