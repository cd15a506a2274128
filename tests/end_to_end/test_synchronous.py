"""`train --synchronous`, and its checkpoint commits."""

from functools import partial

import numpy as np
import pytest
import torch

from dipaco.averaging.log import Log
from dipaco.model.inner import InnerLoop, ModuleBuffers
from dipaco.model.optimiser import Optimiser
from dipaco.model.path import PathModel
from dipaco.run.errors import Invalid
from dipaco.run.events import silent
from dipaco.run.folder import RunFolder
from dipaco.run.keys import Key, organiser_key_path
from dipaco.run.messages import sign_bundle
from dipaco.run.presets import overridden
from dipaco.storage.logs import load_logs
from dipaco.training import synchronous
from dipaco.training.lock_step import LockStep
from tests.support.devices import CPU
from tests.support.hooks import die_at_call
from tests.support.processes import digests_of
from tests.support.ranks import errors_of, finish, train_on
from tests.support.training import ONE_PATH, TWO_ROUNDS, assert_trained_alike, first_batches, weights_of

MIXED = (*TWO_ROUNDS, "model.embedding=shared", "model.tie_embeddings=true", "training.optimizer=adamw")


def test_a_step_on_several_paths_gives_each_module_the_mean_gradient_of_its_tokens(make_run, monkeypatch):
    folder = RunFolder.open(make_run(*MIXED))
    config, routes = overridden(folder.config, ["training.clip_norm=1000"]), [p.modules for p in folder.topology.paths]
    batches = [batch[: 1 + number] for number, batch in enumerate(first_batches(folder, 4))]
    model, single, seeds = *(PathModel(config.model, folder.topology, CPU) for _ in range(2)), weights_of(folder.path)
    weights = {module: model.blank(slot) for module, slot in folder.modules.items()}
    for module, each in weights.items():
        each.write(seeds[module])
    monkeypatch.setattr(Optimiser, "step", lambda *_: None)
    InnerLoop(model, config, modules=ModuleBuffers(weights, dict.fromkeys(weights), None)).step_paths(
        routes, batches, 0
    )
    sums, tokens = dict.fromkeys(weights, 0), dict.fromkeys(weights, 0)
    for route, batch in zip(routes, map(single.tensor, batches), strict=True):
        for slot, module in enumerate(route):
            single.write(slot, seeds[module])
        single.network.zero_grad()
        logits = single.network(input_ids=batch[:, :-1]).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten(), reduction="sum").backward()
        for module, mounted in zip(route, single.mounted, strict=True):
            sums[module] += gradient_of(mounted)
            tokens[module] += batch[:, 1:].numel()
    for module, each in weights.items():
        assert torch.allclose(gradient_of(each), sums[module] / tokens[module], atol=1e-6)


def gradient_of(weights):
    return torch.cat([each.grad.flatten() for each in weights.parameters.values()])


def test_with_one_path_it_is_ordinary_training_whatever_the_outer_settings(cli, make_run, copy):
    start = make_run(*ONE_PATH, "outer.momentum=0", "outer.learning_rate=1", "swarm.screening=false")
    cli("train", ordinary := copy(start, "ordinary"))
    joint = copy(start)
    cli("amend", joint, "--offline", "--set", "outer.momentum=0.9", "--set", "outer.learning_rate=0.3")
    cli("train", joint, "--synchronous")
    assert_trained_alike(start, joint, ordinary)


@pytest.mark.parametrize(
    ("size", "last_call"),
    [
        (3, ("dipaco.storage.logs.save_log", 1)),
        pytest.param(6, ("dipaco.model.inner.InnerLoop.step_paths", 3), marks=pytest.mark.long),  # it saves no log
    ],
)
def test_ranks_train_as_one_process_does_and_another_number_resumes(cli, make_run, copy, swarm, size, last_call):
    start = make_run(*MIXED)
    cli("train", alone := copy(start, "alone"), "--synchronous")
    killed = partial(die_at_call, *last_call)
    ranks = train_on(swarm, size, folder := copy(start), "--synchronous", prepare={size - 1: killed}.get)
    errors_of(ranks[:-1])
    finish(train_on(swarm, 2, folder, "--synchronous"))
    assert_trained_alike(start, folder, alone)
    cli("verify", folder)


def test_a_rank_whose_paths_are_done_still_takes_part(cli, make_run, copy, swarm):
    start = make_run(*MIXED)
    rounds = LockStep(RunFolder.open(alone := copy(start, "alone")), Key.load(organiser_key_path()), CPU, silent)
    for _ in range(2):
        rounds.run_round(rounds.unfinished()[:2])
    finish(train_on(swarm, 2, folder := copy(alone), "--synchronous"))
    cli("train", alone, "--synchronous")
    assert_trained_alike(start, folder, alone)


def test_it_splits_and_resumes_to_the_bit_from_any_point_of_a_checkpoint(cli, make_run, copy, monkeypatch):
    start = make_run("training.inner_steps=2", "training.tokens_per_path=4096", "growth.at=[0.5]")
    cli("train", unbroken := copy(start, "unbroken"), "--synchronous")
    folder, write = copy(start), synchronous.write_arrays
    for calls in (2, 3, 5, 3):  # a round writes each module's optimiser, then the record
        left = iter(range(calls - 1))

        def write_and_stop(*arguments, left=left):
            write(*arguments)
            if next(left, None) is None:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(synchronous, "write_arrays", write_and_stop)
            cli("train", folder, "--synchronous", code=130)
    cli("train", folder, "--synchronous")
    assert digests_of(folder) == digests_of(unbroken) and len(digests_of(folder)) == 4
    assert len(list(folder.glob("private/synchronous/*"))) == 1


def test_a_run_changes_between_the_two_ways_and_only_lock_step_may_write_a_checkpoint(cli, make_run, copy):
    start = make_run(*TWO_ROUNDS)
    folder = copy(start)
    for tokens, flags in [(4096, ["--synchronous"]), (6144, []), (8192, ["--synchronous"])]:
        cli("amend", folder, "--offline", "--set", f"training.tokens_per_path={tokens}")
        cli("train", folder, *flags)
    cli("verify", folder)
    log = next(iter(load_logs(RunFolder.open(folder)).values()))
    assert [each.body.checkpoint for each in log.entries] == [True] * 4 + [False] * 2 + [True] * 2
    losses = [np.mean([each.body.loss for each in entry.contributions]) for entry in log.entries]
    assert np.mean(losses[-2:]) < np.mean(losses[:2])
    first = log.entries[0]
    for key, lock_step, problem in [
        (Key.load(organiser_key_path()), False, "checkpoint outside lock-step"),
        (Key(bytes(32)), True, "without the organiser's key"),
    ]:
        with pytest.raises(Invalid, match=problem):
            Log(log.rules).extended(
                [sign_bundle(key, first.body.model_copy(update={"lock_step": lock_step}), first.inputs)]
            )
