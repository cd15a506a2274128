"""Folders that a release wrote open, verify, evaluate, resume and finish."""

import json

import pytest

from dipaco.run.folder import RunFolder
from dipaco.run.keys import Key, organiser_key_path
from dipaco.storage.logs import load_logs
from tests.golden import ORGANISER, unpack


@pytest.fixture
def facts(tmp_path):
    ORGANISER.save(organiser_key_path(ORGANISER.id))
    return unpack(1, tmp_path)


def run_in(folder):
    return next(folder.glob("runs/*"), folder)


def report(cli, folder):
    status = json.loads(cli("status", folder, "--json").out)
    return {
        "complete": status["complete"],
        "digests": {each["name"]: each["digest"] for each in status["modules"]},
        "tokens_merged": [each["tokens_merged"] for each in status["paths"]],
        "credit": {each["owner"]: each["tokens"] for each in status["credit"]},
    }


def commits_in(folder):
    return {entry.id for log in load_logs(RunFolder.open(folder)).values() for entry in log.entries}


def perplexity(cli, folder):
    return json.loads(cli("eval", folder, "--json").out)["perplexity"]


@pytest.mark.parametrize("name", ["init", "split", "pulled", "bootstrap", "volunteer"])
def test_a_stored_folder_reads_as_its_release_read_it(cli, facts, tmp_path, name):
    folder, expected = run_in(tmp_path / name), facts[name]
    assert "is sound" in cli("verify", folder).out
    if "perplexity" in expected:
        assert perplexity(cli, folder) == pytest.approx(expected.pop("perplexity"), rel=1e-3)
    assert report(cli, folder) == expected


@pytest.mark.parametrize("name", ["init", "split"])
def test_train_finishes_a_stored_run(cli, facts, tmp_path, name):
    folder = tmp_path / name
    before = commits_in(folder)
    assert not facts[name]["complete"]
    cli("train", folder)
    cli("verify", folder)
    assert report(cli, folder)["complete"] and before < commits_in(folder)
    assert perplexity(cli, folder) < facts[name]["perplexity"]


def test_a_stopped_swarm_goes_on_from_its_state_folders(cli, facts, swarm, tmp_path):
    before, key = commits_in(run_in(tmp_path / "bootstrap")), Key.load(tmp_path / "volunteer" / "identity.key")
    assert before and not facts["bootstrap"]["complete"]
    _, address = swarm.bootstrap(name="bootstrap")
    swarm.join("volunteer", address).finish()
    cli("pull", tmp_path / "result", "--initial-peers", address)
    cli("verify", tmp_path / "result")
    status = json.loads(cli("status", tmp_path / "result", "--json").out)
    assert status["complete"] and before < commits_in(tmp_path / "result")
    assert [(each["name"], list(each["keys"])) for each in status["credit"]] == [("volunteer", [key.id])]
    assert perplexity(cli, tmp_path / "result") < facts["init"]["perplexity"]


def test_a_stored_complete_run_is_served_as_it_is(cli, facts, swarm, tmp_path):
    _, address = swarm.bootstrap(tmp_path / "pulled")
    swarm.join("latecomer", address).finish()
    cli("pull", tmp_path / "again", "--initial-peers", address)
    assert report(cli, tmp_path / "again")["digests"] == facts["pulled"]["digests"]


def test_a_stored_invitation_still_admits(cli, facts, swarm, tmp_path):
    _, address = swarm.bootstrap(tmp_path / "invited")
    cli("pull", tmp_path / "guest", "--initial-peers", address, "--invitation", facts["invitation"], "--with-data")
    assert "shards are not here" not in cli("verify", tmp_path / "guest").out
