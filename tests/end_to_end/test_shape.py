"""Real volunteers and real ranks, in a run that chooses its own shape."""

import json

import pytest

from tests.support.kinds import make_auto_run
from tests.support.processes import digests_of
from tests.support.ranks import finish, train_on

pytestmark = pytest.mark.long


def test_volunteers_split_a_run_and_complete_it_and_anyone_pulls_it(cli, swarm, tmp_path):
    longer = ("training.tokens_per_path=700000", "training.inner_steps=10", "training.least_rounds=10")
    run, pulled = make_auto_run(tmp_path, *longer), tmp_path / "pulled"
    founder, address = swarm.bootstrap(run)
    peers = [swarm.join(f"peer{number}", address) for number in range(3)]
    for peer in peers:
        peer.wait_for("up to 3 paths")
        peer.wait_for("The experts have split")
    for peer in peers:
        peer.finish()
    final = swarm.status(address)
    assert final["complete"] and not final["alarms"] and final["shape"].startswith("It split into")

    cli("pull", pulled, "--initial-peers", address)
    founder.wait_for("has its final model")
    assert digests_of(run) == digests_of(pulled) == {each["name"]: each["digest"] for each in final["modules"]}
    assert "sound" in cli("verify", pulled).out
    assert len(json.loads(cli("eval", pulled, "--json").out)["paths"]) == len(final["paths"]) > 1


def test_ranks_that_shared_one_trainer_part_when_a_split_adds_trainers(cli, copy, swarm, tmp_path):
    cli("train", run := make_auto_run(tmp_path))
    cli("amend", run, "--offline", "--back-to", 4)
    cli("grow", run, "--offline", "--experts", 3)
    cli("amend", run, "--offline", "--back-to", 3)  # so that the split comes while the ranks train
    assert len(digests_of(run)) == 1
    for arguments in ((), ("--synchronous",)):
        finish(train_on(swarm, 2, folder := copy(run, f"copy{len(arguments)}"), *arguments))
        assert len(set(digests_of(folder).values())) == 3 and "sound" in cli("verify", folder).out
