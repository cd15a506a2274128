"""A run that chooses its own shape, under `train` and the organiser's commands."""

import json
import shutil

import pytest

from dipaco.run.errors import Invalid
from dipaco.run.folder import RunFolder
from dipaco.run.manifest import Manifest
from dipaco.run.policy import Revision, revised
from dipaco.storage.logs import load_logs
from dipaco.training.rounds import Rounds
from tests.support.commands import call_main
from tests.support.kinds import make_auto_run, write_kinds
from tests.support.processes import digests_of

WHOLE = 122_880


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return make_auto_run(tmp_path_factory.mktemp("auto"), "training.trainers_per_path=4")


@pytest.fixture(scope="module")
def trained(start):
    folder = shutil.copytree(start, start.with_name("trained"))
    assert call_main("train", folder) == 0
    return folder


def status_of(cli, folder):
    return json.loads(cli("status", folder, "--json").out)


def test_train_splits_into_the_kinds_and_gives_each_its_share_of_the_tokens(cli, start, trained):
    assert "one path until 50% of its tokens" in status_of(cli, start)["shape"]
    status, folder = status_of(cli, trained), RunFolder.open(trained)
    why = "It split into 3 paths: about 4 volunteers were training, and its text has 3 kinds."
    assert status["complete"] and status["shape"] == why and why in cli("status", trained).out
    shares, logs = folder.phase.tree.shares, list(load_logs(folder).values())
    assert max(shares) >= 2 * min(shares) and logs[0].prefix(logs[0].fork_round(logs[2])).head.tokens == 65_536
    for share, log, path in zip(shares, logs, status["paths"], strict=True):
        assert path["target_tokens"] == pytest.approx(WHOLE * share / sum(shares), abs=1)
        assert log.head.tokens - 65_536 == pytest.approx((WHOLE - 65_536) * share / sum(shares), abs=2048)
    assert sum(path["tokens_merged"] for path in status["paths"]) == pytest.approx(status["credit"][0]["tokens"], 0.001)
    assert "sound" in cli("verify", trained).out


def test_train_that_is_stopped_between_the_choice_and_the_split_gives_the_same_digests(
    cli, start, trained, copy, monkeypatch
):
    folder, enter = copy(start), Rounds._enter

    def stop_at_the_split(rounds, folder, paths):
        if paths > 1:
            raise KeyboardInterrupt
        enter(rounds, folder, paths)

    with monkeypatch.context() as patch:
        patch.setattr(Rounds, "_enter", stop_at_the_split)
        cli("train", folder, code=130)
    assert list(digests_of(folder)) == ["level0-expert0"]
    cli("train", folder)
    assert digests_of(folder) == digests_of(trained)


def test_grow_orders_a_split_among_the_kinds_and_no_other(cli, start, trained, copy):
    folder = copy(start)
    for experts in ("1", "4", "2,2"):
        said = cli("grow", folder, "--offline", "--experts", experts, code=1).err
        assert "1 path for the 3 kinds" in said and "one of: 2, 3." in said
    assert "`dipaco-peer grow --experts 3`" in cli("reshard", folder, "--offline", code=1).err
    assert "can only refine" in cli("reshard", folder, "--offline", "--set", "router.kind=kmeans", code=1).err
    said = cli("grow", folder, "--offline").out
    assert "2 paths from now on, and ends when together they have 122,880" in said and "tree" not in said
    assert status_of(cli, folder)["shape"] == "It splits into 2 paths at 0% of its tokens: the organiser asked for it."
    assert "3 paths from now on" in cli("grow", folder, "--offline", "--experts", 3).out
    assert "can't have more" in cli("grow", trained, "--offline", code=1).err


def test_a_split_that_the_organiser_has_prevented_stays_so_in_a_longer_run(cli, trained, copy):
    cli("amend", folder := copy(trained), "--offline", "--back-to", 2, "--set", "growth.at=[0.9]")
    cli("amend", folder, "--offline", "--set", f"training.tokens_per_path={2 * WHOLE}")
    assert status_of(cli, folder)["shape"].startswith("It stays one path: growth.at is 0.9")


@pytest.mark.long
def test_a_run_is_lengthened_and_taken_back_across_its_split(cli, trained, copy):
    folder, before = copy(trained), digests_of(trained)
    assert "can't be put off" in cli("amend", folder, "--offline", "--set", "growth.at=[0.7]", code=1).err
    cli("amend", folder, "--offline", "--set", f"training.tokens_per_path={WHOLE + 20_000}")
    assert not status_of(cli, folder)["complete"]
    cli("train", folder)
    assert digests_of(folder).keys() == before.keys() and set(digests_of(folder).values()).isdisjoint(before.values())

    cli("amend", folder, "--offline", "--back-to", 7)
    assert len(status_of(cli, folder)["paths"]) == 3
    cli("amend", folder, "--offline", "--back-to", 4, "--set", "training.tokens_per_path=131072")
    assert list(digests_of(folder)) == ["level0-expert0"]
    cli("train", folder)
    status = status_of(cli, folder)
    assert status["complete"] and len(status["paths"]) == 3 and not status["alarms"]
    assert "sound" in cli("verify", folder).out


@pytest.mark.long
@pytest.mark.parametrize("split", [False, True])
def test_text_is_added_to_every_shard_before_the_split_or_after(cli, start, trained, copy, tmp_path, split):
    folder, more = copy(trained if split else start), write_kinds(tmp_path / "more.jsonl", 60_000, skip=300_000)
    if split:
        assert "that all paths together have had" in cli("amend", folder, "--offline", "--data", more, code=1).err
    cli("amend", folder, "--offline", "--data", more, "--set", f"training.tokens_per_path={WHOLE + 20_000}")
    old, new = RunFolder.open(folder).policy.manifests
    assert new.config.tree == old.config.tree
    assert all(after.tokens > before.tokens for before, after in zip(old.shards, new.shards, strict=True))
    cli("train", folder)
    assert len(digests_of(folder)) == 3 and "sound" in cli("verify", folder).out


@pytest.mark.long
def test_reshard_refines_the_shards_of_a_run_that_has_split_fully(cli, trained, copy):
    cli("reshard", folder := copy(trained), "--offline", "--set", f"training.tokens_per_path={WHOLE + 20_000}")
    cli("train", folder)
    assert status_of(cli, folder)["complete"] and RunFolder.open(folder).config.router.kind == "discriminative"


@pytest.mark.long
def test_synchronous_paths_of_unequal_shares_keep_level_as_they_have_one_learning_rate(cli, start, copy, monkeypatch):
    folder, run_round, gaps = copy(start), Rounds.run_round, []

    def measuring(rounds, lanes):
        run_round(rounds, lanes)
        merged = list(map(rounds.tokens_merged, rounds._lanes))
        gaps.append((max(merged) - min(merged)) / max(rounds._advances))

    monkeypatch.setattr(Rounds, "run_round", measuring)
    cli("train", folder, "--synchronous")
    assert 0 < max(gaps) <= 1 and status_of(cli, folder)["complete"] and len(digests_of(folder)) == 3


@pytest.mark.parametrize(
    "change",
    [
        {"parents": [0, 1, 0]},  # its own parent, for an endless loop
        {"parents": [0, 0, 7]},
        {"parents": [0, 0]},
        {"sizes": []},
        {"sizes": [1, 3, 2]},
        {"sizes": [1, 2, 3, 4]},
        {"shares": [1, 1]},
        {"shares": [1, 0, 1]},
        {"shares": [1, 1, 10**9]},
        {"needs": [[1], [1], [1, 1, 1]]},
        {"needs": [[1], [1, 10**9], [1, 1, 1]]},
        {"ordered": 4},
        {"finding": "alike"},
        {"finding": "pending", "parents": [0], "sizes": [1], "needs": [], "shares": [1]},
    ],
)
def test_a_manifest_with_an_impossible_tree_is_refused(start, change):
    manifest = json.loads(RunFolder.open(start).manifest.encode())
    Manifest.parse(json.dumps(manifest))
    manifest["config"]["growth"]["tree"] |= change
    with pytest.raises(Invalid):
        Manifest.parse(json.dumps(manifest))


def test_a_revision_cannot_change_the_shares_that_the_logs_rest_on(start):
    config = (manifest := RunFolder.open(start).manifest).config
    growth = config.growth.model_copy(update={"tree": config.tree.model_copy(update={"shares": (9, 1, 1)})})
    with pytest.raises(Invalid, match=r"growth\.tree\.shares"):
        revised(manifest, Revision(number=1, config=config.model_copy(update={"growth": growth})))
