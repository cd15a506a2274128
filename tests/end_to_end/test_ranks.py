"""`train` on several real ranks."""

import os
import signal
import subprocess
import sys
from functools import partial

import pytest

from dipaco.model.device import device_of_rank
from dipaco.run.errors import DipacoError
from dipaco.run.folder import RunFolder
from dipaco.training.rounds import LanePlacement, blocks_of, lanes_of
from tests.support.commands import BRIEF
from tests.support.devices import AMPERE, pretend_cards
from tests.support.hooks import die_at_call, note_modules
from tests.support.processes import digests_of
from tests.support.ranks import call_on_ranks, environments, errors_of, finish, start_rank, train_on
from tests.support.training import ONE_PATH, assert_trained_alike

FOUR_ROUNDS = ("training.inner_steps=2", "training.tokens_per_path=4096")


def test_four_ranks_give_the_digests_of_one_and_each_reads_only_its_own_modules(
    cli, make_run, trained_run, copy, swarm
):
    folder = copy(make_run(*BRIEF))
    ranks = train_on(swarm, 4, folder, prepare=lambda rank: partial(note_modules, folder.with_name(f"read{rank}")))
    finish(ranks)
    assert digests_of(folder) == digests_of(trained_run)
    cli("verify", folder)
    for rank, path in enumerate(RunFolder.open(folder).topology.paths):
        assert set(folder.with_name(f"read{rank}").read_text().split()) == set(path.modules)
    assert "The run is complete" in ranks[0].output and not any(each.output for each in ranks[1:])


def test_when_a_rank_is_killed_all_say_so_and_other_numbers_of_ranks_resume(make_run, trained_run, copy, swarm):
    folder = copy(make_run(*BRIEF))
    for size, function, call in [
        (3, "dipaco.storage.logs.save_log", 3),
        (2, "dipaco.training.trainer.Trainer.save", 6),
    ]:
        killed = partial(die_at_call, function, call)
        first, _, *others = train_on(swarm, size, folder, prepare={1: killed}.get)
        assert all("Rank 1, on" in each and "has died" in each for each in errors_of([first, *others]))
        assert digests_of(folder) not in ({}, digests_of(trained_run))
    finish(train_on(swarm, 2, folder))
    assert digests_of(folder) == digests_of(trained_run)


def test_a_run_that_splits_twice_gives_the_same_digests_on_ranks_that_are_killed(cli, make_run, copy, swarm):
    start = make_run(*FOUR_ROUNDS, "model.experts=[4,1]", "growth.experts=[[1,1],[2,1]]", "growth.at=[0.25,0.5]")
    cli("train", alone := copy(start, "alone"))
    killed = partial(die_at_call, "dipaco.storage.logs.save_log", 2)
    errors_of(train_on(swarm, 3, folder := copy(start), prepare={2: killed}.get)[:2])
    finish(train_on(swarm, 2, folder))
    assert digests_of(folder) == digests_of(alone) and len(digests_of(alone)) == 5


def test_ranks_that_share_a_path_train_it_as_one_process_does(cli, make_run, copy, swarm):
    start = make_run(*ONE_PATH, "training.trainers_per_path=2")
    cli("train", alone := copy(start, "alone"))
    finish(train_on(swarm, 4, shared := copy(start)))
    assert_trained_alike(start, shared, alone)
    cli("verify", shared)


@pytest.mark.long
def test_torchrun_itself_starts_the_ranks(make_run, trained_run, copy):
    folder, port = copy(make_run(*BRIEF)), environments(1)[0]["MASTER_PORT"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*torchrun, f"--master-port={port}", "-m", "dipaco", "train", folder]
    ended = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"})
    assert ended.returncode == 0, ended.stderr
    assert digests_of(folder) == digests_of(trained_run) and ended.stdout.count("The run is complete") == 1


@pytest.mark.parametrize(
    ("changes", "words", "message"),
    [
        ([{}, {"WORLD_SIZE": "3"}], [(), ()], "disagree on the world size"),
        ([{"WORLD_SIZE": "3", "DIPACO_RANK_TIMEOUT": "5"}] * 2, [(), ()], "only 2 came within 5 s. Missing: rank 2"),
        ([{}, {"RANK": "2"}], [(), ()], "There is no rank 2"),
        ([{}, {}], [(), ("--synchronous",)], "disagree on the job"),
        ([{}, {}], [(), ("--device", "cuda:99")], "has no device 'cuda:99'"),
    ],
)
def test_a_wrong_launch_gets_its_message_on_every_rank(make_run, copy, swarm, changes, words, message):
    folder = copy(make_run(*BRIEF))
    ranks = [
        start_rank(partial(swarm.start, "rank", "train", folder, *more), usual | change)
        for usual, change, more in zip(environments(2), changes, words, strict=True)
    ]
    assert all(message in each for each in errors_of(ranks)) and not digests_of(folder)


def test_ranks_with_other_folders_are_all_told(make_run, copy, swarm, tmp_path):
    folder = copy(make_run(*BRIEF))
    for other, message in [
        (make_run(), "The ranks have different runs"),
        (copy(folder, "twin"), "Rank 1 has a copy of the run"),
        (tmp_path / "absent", "does not exist"),
    ]:
        starts = (partial(swarm.start, "rank", "train", each) for each in (folder, other))
        assert all(message in each for each in errors_of(list(map(start_rank, starts, environments(2)))))


@pytest.mark.parametrize(
    ("variable", "value"), [("RANK", "first"), ("MASTER_ADDR", ""), ("DIPACO_RANK_TIMEOUT", "nan")]
)
def test_a_bad_variable_is_named(cli, make_run, monkeypatch, variable, value):
    for name, text in (environments(2)[0] | {variable: value}).items():
        monkeypatch.setenv(name, text)
    assert variable in cli("train", make_run(), code=1).err


@pytest.mark.parametrize("how", [signal.SIGINT, pytest.param(signal.SIGSTOP, marks=pytest.mark.long)])
def test_a_rank_that_is_stopped_or_frozen_ends_them_all(make_run, copy, swarm, monkeypatch, how):
    monkeypatch.setenv("DIPACO_RANK_TIMEOUT", "10" if how == signal.SIGSTOP else "120")
    first, second = train_on(swarm, 2, copy(make_run("training.tokens_per_path=1e9")))
    first.wait_for("Training tokens")
    second.signal(how)
    if how == signal.SIGSTOP:
        assert "gave no answer for 10 s" in errors_of([first])[0]
    else:
        assert [each.popen.wait() for each in (first, second)] == [130, 130] and "Stopped" in first.output


@pytest.mark.parametrize(("lanes", "ranks"), [(4, 1), (4, 3), (4, 4), (64, 5), (3, 8), (1, 4)])
def test_every_rank_has_work_and_the_loads_differ_by_one_at_most(lanes, ranks):
    blocks = blocks_of(lanes, ranks)
    loads, sizes = [sum(rank in each for each in blocks) for rank in range(ranks)], list(map(len, blocks))
    assert min(loads) >= 1 and max(loads) - min(loads) <= 1 and max(sizes) - min(sizes) <= 1
    assert min(max(loads), max(sizes)) == 1


def test_holders_share_the_closing_and_too_many_ranks_are_refused(make_run):
    phase = RunFolder.open(make_run()).phase
    placement = LanePlacement(phase, lanes_of(phase), 2)
    assert all(proposer in placement.holders_of[module] for module, proposer in placement.proposer_of.items())
    assert sorted(placement.proposer_of.values()) == [0, 0, 1, 1]
    with pytest.raises(DipacoError, match="at most 32 ranks"):
        LanePlacement(phase, lanes_of(phase), 33)


def interfaces_of(world):
    return os.environ["GLOO_SOCKET_IFNAME"], os.environ.get("NCCL_SOCKET_IFNAME")


@pytest.mark.parametrize(("on_this_machine", "loopback"), [("2", True), ("1", False)])
def test_ranks_keep_to_loopback_if_all_are_on_one_machine(monkeypatch, on_this_machine, loopback):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", on_this_machine)
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    assert call_on_ranks(2, interfaces_of) == [("lo", "lo" if loopback else None)] * 2


def test_each_rank_gets_a_card_of_its_own(monkeypatch):
    pretend_cards(monkeypatch, [AMPERE] * 3)
    for wish, expected in [("auto", [0, 1]), ("all", [0, 1]), ("cuda:2,cuda:0", [2, 0]), ("cuda:1", [1, 1])]:
        assert [device_of_rank(wish, rank, 2).index for rank in range(2)] == expected
    for wish, ranks in [("auto", 4), ("cuda:0,cuda:1,cuda:2", 2)]:
        with pytest.raises(DipacoError, match=f"This machine has {ranks} ranks"):
            device_of_rank(wish, 0, ranks)
