"""Whole swarms of real processes on loopback."""

import re
import shutil
from importlib import import_module

import pytest

from dipaco.run.folder import RunFolder
from dipaco.storage.logs import load_logs
from tests.support.commands import BRIEF, LEARNING
from tests.support.processes import digests_of, run_folder_of
from tests.support.slow_swarm import id_of


def test_four_volunteers_finish_a_run_and_anyone_pulls_it(
    cli, assert_learned, make_run, trained_run, slow_swarm, tmp_path
):
    swarm, start, pulled = slow_swarm, make_run(*LEARNING), tmp_path / "pulled"
    founder, address = swarm.bootstrap(start)
    cli("pull", pulled, "--initial-peers", address)
    assert not digests_of(pulled)
    dashboard = swarm.start("dashboard", "dashboard", "--initial-peers", address)
    peers = swarm.join_together(address, {f"peer{number}": {} for number in range(4)})
    for peer in peers:
        peer.finish()
    final = swarm.status(address)
    assert final["complete"] and not final["alarms"]
    measured = [point["held_out_perplexity"] for point in final["curve"] if point["held_out_perplexity"]]
    assert final["held_out_perplexity"] == measured[-1] < 0.9 * measured[0]
    assert {peer["id"] for peer in final["peers"] if peer["tokens_merged"]} == set(map(id_of, peers))

    cli("pull", pulled, "--initial-peers", address)
    assert digests_of(pulled) == {module["name"]: module["digest"] for module in final["modules"]}
    held = [digests_of(run_folder_of(node)) for node in (founder, *peers)]
    for module, digest in digests_of(pulled).items():
        copies = [digests[module] for digests in held if module in digests]
        assert len(copies) >= 3 and set(copies) == {digest}
    assert_learned(start, pulled)
    founder.wait_for("has its final model")
    assert digests_of(start) == digests_of(pulled)
    assert "lacks the shards" in cli("train", pulled, code=1).err

    lost = RunFolder.open(pulled)
    lost.store.path(lost.manifest.router).write_bytes(b"damaged")
    cli("pull", pulled, "--initial-peers", address, "--with-data")
    assert "shards are not here" not in cli("verify", pulled).out
    assert "another run" in cli("pull", trained_run, "--initial-peers", address, code=1).err

    dashboard.wait_for("complete, loss")
    swarm.join("latecomer", address).finish()


def test_pull_never_overwrites_what_train_made(cli, make_run, trained_run, swarm, tmp_path):
    _, address = swarm.bootstrap(make_run(*BRIEF))
    trained = shutil.copytree(trained_run, tmp_path / "trained")
    assert "rounds from `train`" in cli("pull", trained, "--initial-peers", address, code=1).err
    assert digests_of(trained) == digests_of(trained_run)


@pytest.mark.long
def test_one_peer_rotates_over_four_paths(cli, assert_learned, make_run, swarm, tmp_path):
    start = make_run(*LEARNING)
    _, address = swarm.bootstrap(start)
    peer = swarm.join("peer", address)
    peer.finish()
    visits = re.findall(r"Now training path (\S+)\.", peer.output)
    assert set(visits) == {"0,0", "0,1", "1,0", "1,1"} and len(visits) > 8
    cli("pull", tmp_path / "pulled", "--initial-peers", address)
    assert_learned(start, tmp_path / "pulled")


@pytest.mark.long
def test_six_peers_share_one_path(cli, assert_learned, make_run, slow_swarm, tmp_path):
    start = make_run("model.experts=[1,1]", "training.inner_steps=10", "training.tokens_per_path=307200")
    _, address = slow_swarm.bootstrap(start)
    peers = slow_swarm.join_together(address, {f"peer{number}": {} for number in range(6)})
    for peer in peers:
        peer.finish()
    cli("pull", tmp_path / "pulled", "--initial-peers", address)
    assert_learned(start, tmp_path / "pulled")
    for log in load_logs(RunFolder.open(tmp_path / "pulled")).values():
        assert max(len(entry.inputs) for entry in log.entries) == 6
    assert all(digests_of(run_folder_of(peer)).items() <= digests_of(tmp_path / "pulled").items() for peer in peers)


def have_two_volunteers():
    """Each is an interpreter of its own, whose imports cost as much as all the training."""
    import_module("dipaco.cli.demo").VOLUNTEERS = 2


def test_demo_trains_a_swarm_and_shows_the_result(cli, corpus, swarm, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (earlier := tmp_path / "dipaco/demos/earlier").mkdir(parents=True)
    arguments = ["--config", "tiny", "--set", "training.tokens_per_path=51200"]
    demo = swarm.start("demo", "demo", *arguments, "--data", corpus, prepare=have_two_volunteers)
    demo.finish()
    output = demo.output
    before, after = map(float, re.search(r"perplexity: (\S+) before, (\S+) after", output).groups())
    assert after < 0.8 * before
    assert output.count(">>>") > 3 and "level1-expert1" in output
    (kept,) = earlier.parent.iterdir()
    assert f"chat {kept}" in output
    cli("verify", kept)
