"""`amend`, `grow` and milestones on one machine, and what a revision may not do."""

import json
import shutil

import pytest

from dipaco.averaging.log import Log
from dipaco.averaging.rules import Rules
from dipaco.run.errors import DipacoError, Invalid
from dipaco.run.folder import RunFolder
from dipaco.run.phase import Phase
from dipaco.run.policy import Amendment, Policy, Revision, Rollback, RollbackPoint
from dipaco.run.presets import load_config, overridden
from dipaco.run.signed import sign
from dipaco.run.topology import path_experts
from dipaco.storage import logs as logbook
from dipaco.storage.logs import load_logs, save_log
from dipaco.storage.progress import stored_milestones
from tests.support.commands import BRIEF
from tests.support.protocol_world import MODULE, ORGANISER, commit, contribution, key, small_run

RUN = small_run("growth.at=[0.5]")


def amendment(number, *settings, signer=ORGANISER, **more):
    revision = Revision(number=number, config=overridden(RUN.body.config, settings), **more)
    return sign(signer, Amendment(run=RUN.id, term=0, revisions=(revision,)))


@pytest.fixture
def growing(make_run, tmp_path):
    return shutil.copytree(make_run(*BRIEF, "growth.at=[0.5]"), tmp_path / "run")


def status_of(cli, folder):
    return json.loads(cli("status", folder, "--json").out)


def test_train_splits_on_schedule_goes_back_before_the_split_and_is_lengthened(cli, growing):
    start = status_of(cli, growing)
    assert [path["name"] for path in start["paths"]] == ["0,0"]
    assert start["splits"] == [{"tokens_per_path": 20480, "paths": 4}]
    cli("train", growing)
    done, logs = status_of(cli, growing), load_logs(folder := RunFolder.open(growing))
    assert done["complete"] and [path["tokens_merged"] for path in done["paths"]] == [10240] * 4
    assert logs["level1-expert0"].fork_round(logs["level1-expert1"]) == 5
    assert [row["tokens"] for row in done["credit"]] == [4 * 10240]
    assert list(stored_milestones(folder.store, logs.values())) == list(range(1, 11))

    assert "hasn't reached milestone 11" in cli("amend", growing, "--offline", "--back-to", 11, code=1).err
    said = cli("amend", growing, "--offline", "--back-to", 3, "--set", "outer.momentum=0.5").out
    assert "taken back" in said and "outer.momentum" in said
    back = status_of(cli, growing)
    assert [(each["name"], each["round"]) for each in back["modules"]] == [("level0-expert0", 3), ("level1-expert0", 3)]
    assert back["modules"][0]["digest"] == logs["level0-expert0"].state_at(3).id

    assert "has 4 paths from now on" in cli("grow", growing, "--offline").out
    assert "no split scheduled" in cli("grow", growing, "--offline", code=1).err
    cli("amend", growing, "--offline", "--set", "training.tokens_per_path=12288", "--rotate-key")
    cli("train", growing)
    longer, logs = status_of(cli, growing), load_logs(RunFolder.open(growing))
    assert longer["revision"] == 3 and [path["tokens_merged"] for path in longer["paths"]] == [12288] * 4
    assert logs["level1-expert0"].fork_round(logs["level1-expert1"]) == 3
    assert RunFolder.open(growing).config.growth.at == (pytest.approx(3 / 12),)
    assert "sound" in cli("verify", growing).out


def test_a_split_that_is_cut_short_is_made_again(cli, growing, monkeypatch):
    def save_only_one(folder, *logs):
        if (folder.module_folder("level0-expert1") / "head").exists():
            raise KeyboardInterrupt
        save_log(folder, *logs)

    with monkeypatch.context() as patch:
        patch.setattr(logbook, "save_log", save_only_one)
        cli("train", growing, code=130)
    assert len(status_of(cli, growing)["paths"]) == 1
    cli("amend", growing, "--offline", "--set", "training.tokens_per_path=20480")
    assert [each["round"] for each in status_of(cli, growing)["modules"]] == [5] * 4
    assert "is past" in cli("amend", growing, "--offline", "--set", "growth.at=[0.5]", code=1).err


def test_a_paused_or_ended_run_is_not_trained(cli, growing):
    cli("amend", growing, "--offline", "--pause")
    assert "paused" in cli("status", growing).out and "--resume" in cli("train", growing, code=1).err
    assert "would change nothing" in cli("amend", growing, "--offline", "--pause", code=1).err
    cli("amend", growing, "--offline", "--end")
    assert status_of(cli, growing)["complete"]


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("model.width=64", "Make a new run"),
        ("model.experts=[4,4]", "grow --experts"),
        ("router.balance=false", "reshard"),
        ("training.learning_rate=7", "less than or equal to 1"),
        ("growth.at=[]", "more or fewer splits"),
        ("growth.at=[0.8]", "leave out --offline"),
    ],
)
def test_amend_refuses_what_is_not_safe_and_signs_nothing(cli, growing, setting, words):
    assert words in cli("amend", growing, "--offline", "--set", setting, code=1).err
    assert not (growing / "amendments").exists()


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (amendment(1, "model.width=16"), "changes model.width"),
        (amendment(1, "swarm.screening=false"), "changes swarm.screening"),
        (amendment(1, "growth.at=[]"), "undoes a split"),
        (amendment(1, signer=key(3)), "didn't sign"),
        (
            amendment(1, rollback=Rollback(paths=4, points={MODULE: RollbackPoint(round=0, commit="0" * 64)})),
            "never had",
        ),
    ],
)
def test_nodes_refuse_it_too(bad, words):
    policy = Policy(RUN)
    with pytest.raises(Invalid, match=words):
        policy.amend([bad])
    assert not policy.amendments and not policy.revisions


def test_revisions_take_effect_in_order_and_a_rival_is_refused():
    policy = Policy(RUN)
    policy.amend([amendment(2, state="paused")])
    assert Phase(policy).state == "running"
    policy.amend([amendment(1, "outer.momentum=0.5")])
    assert (Phase(policy).revision, Phase(policy).state) == (2, "paused")
    with pytest.raises(Invalid, match="different folders"):
        policy.amend([amendment(2, state="ended")])
    with pytest.raises(Invalid, match="lacks some of the run's revisions"):
        policy.amend([sign(ORGANISER, Amendment(run=RUN.id, term=0, successor=key(5).id))])


def test_a_commit_is_checked_by_the_phase_that_it_names():
    policy = Policy(RUN)
    rules = Rules.of(Phase(policy), MODULE)
    work, later = contribution(rules, key(1))[0], contribution(rules, key(2), path=3)[0]
    split = Log(rules).extended([commit(Log(rules), work)])
    for log, entry, words in [
        (Log(rules), commit(Log(rules), later, paths=1), "its path doesn't use this module"),
        (Log(rules), commit(Log(rules), work, paths=2), "2 paths, which the run never has"),
        (Log(rules), commit(Log(rules), work, revision=1), "hasn't arrived here"),
        (split, commit(split, contribution(rules, key(2))[0], paths=1), "earlier phase"),
    ]:
        with pytest.raises(Invalid, match=words):
            log.extended([entry])
    seed = {module: RollbackPoint(round=0, commit="0" * 64) for module in Phase(policy, 1).modules}
    policy.amend([amendment(1, rollback=Rollback(paths=1, points=seed))])
    fresh = Log(Rules.of(Phase(policy), MODULE))
    assert "before the organiser took the run back" in str(fresh.refusal(work))
    with pytest.raises(Invalid, match="taken back"):
        fresh.extended(split.entries)


def test_shards_weigh_by_their_size_unless_that_is_turned_off():
    weights = []
    for setting in ("true", "false"):
        run = small_run(f"outer.weigh_shards={setting}", shard_tokens=(3000, 1000, 1000, 1000))
        rules = Rules.of(Phase(Policy(run)), MODULE)
        weights.append(Log(rules).weigh([contribution(rules, key(path), path=path)[0] for path in (0, 1)]).weights)
    assert weights == [(0.75, 0.25), (0.5, 0.5)]


def test_a_split_renames_no_path_and_each_heir_shares_its_ancestors_experts():
    shapes = [(1, 2), (2, 2), (4, 6)]
    final = path_experts(shapes)
    assert len(set(final)) == 24
    for end, shape in enumerate(shapes, 1):
        earlier = path_experts(shapes[:end])
        assert final[: len(earlier)] == earlier
        for number, experts in enumerate(final):
            assert (
                tuple(each % count for each, count in zip(experts, shape, strict=True))
                == earlier[number % len(earlier)]
            )


@pytest.mark.parametrize(
    "settings", [["growth.at=[0.2,0.5]"], ["growth.at=[0.5]", "growth.experts=[[3,1]]"], ["growth.experts=[[1,1]]"]]
)
def test_an_impossible_schedule_is_refused(settings):
    with pytest.raises(DipacoError, match=r"growth\.at|can.t split"):
        load_config("tiny", settings)
