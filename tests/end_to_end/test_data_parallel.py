"""One volunteer with several devices, and runs that move between `train` and a swarm."""

import json
import re
import shutil
import signal
from functools import partial

import psutil
import pytest

from dipaco.run.folder import RunFolder
from dipaco.storage.logs import load_logs
from tests.support.hooks import all_of, check_replicas, slow_passes
from tests.support.processes import digests_of, wait_until
from tests.support.ranks import environments, errors_of, start_rank
from tests.support.slow_swarm import alive, entry_of, inputs_of, logs_of, outbox_of, wait_for_merges
from tests.support.training import TWO_ROUNDS

ENDLESS = ("training.tokens_per_path=1000000000", "training.inner_steps=3", "training.stay_rounds=1")


def join_as_team(swarm, address, *hooks):
    return [
        start_rank(partial(swarm.join, f"rank{rank}", address, prepare=hook), environment)
        for rank, (hook, environment) in enumerate(zip(hooks, environments(len(hooks)), strict=True))
    ]


def test_unequal_ranks_are_one_peer_beside_an_ordinary_one_until_a_rank_dies(cli, make_run, swarm, tmp_path):
    founder, address = swarm.bootstrap(make_run(*ENDLESS))
    ordinary = swarm.join("ordinary", address, prepare=partial(slow_passes, 0.03))
    hooks = [
        partial(all_of, partial(slow_passes, each), partial(check_replicas, tmp_path / "alike")) for each in (0.03, 0.2)
    ]
    leader, follower = join_as_team(swarm, address, *hooks)
    leader.wait_for("by their speeds")
    assert int(re.search(r"by their speeds: (\d+)%", leader.output)[1]) > 60
    wait_for_merges([leader, ordinary], founder)
    leader.wait_for("Now training", times=2)
    wait_for_merges([leader], founder)
    status = swarm.status(address)
    assert len(status["peers"]) == 3 and entry_of(leader, status)["device"] == "2 x cpu"
    assert not any(follower.home.iterdir()) and not follower.output
    follower.kill()
    assert "Rank 1, on" in errors_of([leader])[0]
    assert set((tmp_path / "alike").read_text().split()) == {"True"}
    sent = [
        *outbox_of(leader).values(),
        *(each for log in logs_of(founder).values() for each in inputs_of(log, leader)),
    ]
    assert all(0 < each.body.loss < 7 and each.body.tokens == 512 * each.body.steps for each in sent)
    wait_for_merges([ordinary], founder)


@pytest.mark.parametrize("how", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.long)])
def test_a_list_of_devices_needs_no_launcher_and_leaves_no_process_behind(make_run, swarm, how):
    _, address = swarm.bootstrap(make_run(*ENDLESS))
    peer = swarm.join("rig", address, "--device", "cpu,cpu")
    peer.wait_for("has our")
    children = psutil.Process(peer.popen.pid).children()
    assert any("cpu,cpu" in each.cmdline() for each in children)
    peer.signal(how)
    assert peer.popen.wait() == (130 if how == signal.SIGINT else -9)
    wait_until(lambda: not any(map(alive, children)), "the other rank to end")
    assert peer.output.count("Joined run") == 1 and "error" not in peer.output


def test_when_the_leader_is_refused_the_others_say_why(make_run, swarm):
    _, address = swarm.bootstrap(make_run(*ENDLESS))
    ranks = [start_rank(partial(swarm.join, "rank", address, "--max-memory-gb", 0.1), each) for each in environments(2)]
    assert all("--max-memory-gb allows" in each for each in errors_of(ranks))


def test_a_run_goes_from_train_to_a_swarm_and_back(cli, make_run, swarm, tmp_path):
    folder = shutil.copytree(make_run(*TWO_ROUNDS), tmp_path / "begun")

    def lengthen(folder, tokens):
        cli("amend", folder, "--offline", "--set", f"training.tokens_per_path={tokens}")

    cli("train", folder)
    lengthen(folder, 3072)
    cli("train", folder, "--synchronous")
    lengthen(folder, 5120)
    trained = digests_of(folder)
    founder, address = swarm.bootstrap(folder)
    for each in join_as_team(swarm, address, None, None):
        each.finish()
    founder.wait_for("The run is complete")
    cli("pull", pulled := tmp_path / "pulled", "--initial-peers", address, "--with-data")
    founder.kill()
    lengthen(pulled, 20_480)
    cli("train", pulled)
    cli("verify", pulled)
    assert json.loads(cli("status", pulled, "--json").out)["complete"]
    for module, log in load_logs(RunFolder.open(pulled)).items():
        assert log.prefix(3).head.digest == trained[module]
        assert re.fullmatch("TTTF+T+", "".join(str(each.body.lock_step)[0] for each in log.entries))
