"""An organiser reshapes a run while real volunteers train it."""

import json
import shutil

import pytest

from dipaco.run.folder import RunFolder
from dipaco.storage.logs import load_logs
from tests.support.processes import digests_of

pytestmark = pytest.mark.long
ENDLESS = ("training.inner_steps=5", "training.tokens_per_path=256000", "training.milestones=100", "growth.at=[0.9]")


@pytest.fixture
def live(cli, make_run, swarm, tmp_path):
    """The organiser's folder, the volunteers, and a way to run a command on the swarm."""
    run = shutil.copytree(make_run(*ENDLESS), tmp_path / "run")
    _, address = swarm.bootstrap(run)
    peers = [swarm.join(f"peer{number}", address) for number in range(2)]
    for peer in peers:
        peer.wait_for("has our")

    def command(*arguments, code=0):
        return cli(*arguments, "--initial-peers", address, code=code)

    return run, peers, command


def wait_for_work_after(peers, words, times=1):
    for peer in peers:
        peer.wait_for(words, times)
        peer.wait_for("has our", peer.output.count("has our") + 3)


def test_a_swarm_grows_is_resharded_and_ends_without_a_restart(cli, live, tmp_path):
    run, peers, command = live
    assert "has 4 paths from now on" in command("grow", run).out
    wait_for_work_after(peers, "The experts have split, into 4 paths")
    assert "of the documents change their path" in command("reshard", run).out
    wait_for_work_after(peers, "The documents are divided anew")
    command("amend", run, "--end")
    for peer in peers:
        peer.finish()

    command("pull", pulled := tmp_path / "pulled", "--with-milestones")
    folder = RunFolder.open(pulled)
    assert folder.config.router.kind == "discriminative" and folder.manifest.index != folder.signed.body.index
    assert 2 in {entry.body.revision for log in load_logs(folder).values() for entry in log.entries}
    assert "sound" in cli("verify", pulled).out
    assert len(json.loads(cli("eval", pulled, "--json").out)["paths"]) == 4

    command("pull", early := tmp_path / "early", "--milestone", 1)
    log = load_logs(folder)["level0-expert0"]
    assert digests_of(early)["level0-expert0"] == log.state_at(log.milestones[0]).id != log.head.digest
    assert "never overwritten" in command("pull", pulled, "--milestone", 1, code=1).err


def test_a_swarm_gets_more_experts_than_planned_is_paused_and_is_taken_back(cli, live, tmp_path):
    run, peers, command = live
    assert "has 8 paths from now on" in command("grow", run, "--experts", "2,4").out
    wait_for_work_after(peers, "into 8 paths")
    command("amend", run, "--pause")
    for peer in peers:
        peer.wait_for("waiting: the organiser has paused the run")
    before = json.loads(command("status", "--json").out)
    assert (before["state"], len(before["paths"])) == ("paused", 8)

    command("amend", run, "--back-to", 1, "--set", "training.learning_rate=0.005")
    for peer in peers:
        peer.wait_for("taken back to a milestone")
    command("pull", pulled := tmp_path / "pulled")
    assert digests_of(pulled) == digests_of(run) != {each["name"]: each["digest"] for each in before["modules"]}
    command("amend", run, "--resume")
    wait_for_work_after(peers, "The run is running")
    command("amend", run, "--end")
    for peer in peers:
        peer.finish()
    command("pull", pulled, "--with-data")
    assert "sound" in cli("verify", pulled).out


def test_a_swarm_takes_up_added_text_before_and_after_a_split_and_through_a_reshard(cli, live, documents, tmp_path):
    run, peers, command = live
    unlike = [each.upper()[::-1] for each in documents]

    def add(texts, times):
        (file := tmp_path / "new.jsonl").write_text("".join(json.dumps({"text": each}) + "\n" for each in texts))
        assert "Text is added" in command("amend", run, "--data", file).out
        file.unlink()
        wait_for_work_after(peers, "Text is added", times)

    add(unlike[::2], 1)
    command("grow", run)
    wait_for_work_after(peers, "The experts have split")
    add(unlike[1::2], 2)
    documents_in_all = sum(shard.documents for shard in RunFolder.open(run).manifest.shards)
    command("pull", pulled := tmp_path / "pulled", "--with-data")
    assert "sound" in cli("verify", pulled).out and RunFolder.open(pulled).index == RunFolder.open(run).index
    command("reshard", run)
    wait_for_work_after(peers, "The documents are divided anew")
    status = json.loads(command("status", "--json").out)
    assert not status["diverged"] and not any(peer["shunned_by"] or peer["tokens_lost"] for peer in status["peers"])
    command("amend", run, "--end")
    for peer in peers:
        peer.finish()

    command("pull", pulled)
    assert sum(each.documents for each in RunFolder.open(pulled).manifest.shards) == pytest.approx(
        documents_in_all, rel=0.05
    )
    start, end = (json.loads(cli("eval", pulled, "--json", *when).out) for when in (["--milestone", 0], []))
    assert end["added"]["perplexity"] < 0.5 * start["added"]["perplexity"]
