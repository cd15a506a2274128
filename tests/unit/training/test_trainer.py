"""The inner loop, and what becomes of its state."""

import numpy as np
import pytest

from dipaco.averaging.anchor import Diverged
from dipaco.averaging.codec import TWO_BIT
from dipaco.averaging.probe import SAMPLES, ProbeResult
from dipaco.data.token_files import decode_probe
from dipaco.model.inner import InnerLoop
from dipaco.model.path import PathModel
from dipaco.model.schedule import learning_rate
from dipaco.run.folder import RunFolder
from dipaco.run.presets import load_config
from dipaco.storage.logs import load_log
from dipaco.storage.states import States
from dipaco.training.trainer import Trainer
from tests.support.devices import CPU, DEVICES
from tests.support.training import batches_of, first_batches


@pytest.fixture
def folder(make_run):
    return RunFolder.open(make_run())


def enter(trainer, folder, path):
    modules = folder.topology.paths[path].modules
    trainer.enter(
        path, batches_of(folder, path), [States(folder).at_head(load_log(folder, m)).weights for m in modules]
    )


def inner_loop(folder, *changes, device=CPU):
    model = PathModel(folder.config.model, folder.topology, device)
    return model, InnerLoop(model, load_config("tiny", changes))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_path_learns_real_text_through_its_flat_buffers(folder, device, optimizer):
    model, inner = inner_loop(folder, f"training.optimizer={optimizer}", device=device)
    start, batches = [model.read(slot) for slot in (0, 1)], list(first_batches(folder, 40))
    losses = [inner.step(batch, 1e-2).item() for batch in batches]
    assert np.mean(losses[-5:]) < losses[0] - 0.8
    inner.restore_state(inner.export_state())
    for slot, weights in enumerate(start):
        model.write(slot, weights)
    assert inner.step(batches[0], 1e-2).item() == pytest.approx(losses[0], rel=1e-3)


@pytest.mark.parametrize(("schedule", "at_half", "at_three_quarters"), [("hold", 1, 0.5), ("cosine", 0.5, 0.1464)])
def test_the_schedule_warms_up_and_decays(schedule, at_half, at_three_quarters):
    config = load_config("tiny", [f"training.schedule={schedule}", "training.learning_rate=1"])
    rates = [learning_rate(config, step * config.step_tokens, 1000 * config.step_tokens) for step in range(1001)]
    assert rates[0] < rates[2] < rates[5] == pytest.approx(1, abs=1e-3)
    assert (rates[500], rates[750]) == pytest.approx((at_half, at_three_quarters), abs=1e-3)
    assert 0 < rates[1000] < 0.01


def test_a_change_of_path_clears_momentum_only_where_the_module_changes(folder, tmp_path):
    from safetensors.numpy import load_file

    trainer = Trainer(folder, CPU)
    enter(trainer, folder, 0)
    trainer.step(0)
    trainer.save(tmp_path / "before")
    enter(trainer, folder, 1)  # keeps the first level's expert
    trainer.save(tmp_path / "after")
    before, after = load_file(tmp_path / "before"), load_file(tmp_path / "after")
    assert {name for name in before if not np.array_equal(before[name], after[name])} == {"momenta/1"}
    assert len(after["momenta/1"]) == folder.topology.slots[1].size and not after["momenta/1"].any()


def test_a_restored_trainer_goes_on_as_the_saved_one_would(folder, tmp_path):
    scratch = RunFolder(tmp_path, folder.signed)
    original, restored, fresh = (Trainer(scratch, CPU) for _ in range(3))
    enter(original, folder, 0)
    for _ in range(3):
        original.step(0)
    for slot, module in enumerate(folder.topology.paths[0].modules):
        original.pseudo_gradient(slot)
        original.apply(slot, States(folder).at_head(load_log(folder, module)).weights)
    original.save(tmp_path / "saved")
    restored.restore(tmp_path / "saved")
    for trainer in (original, restored, fresh):
        enter(trainer, folder, 0)
        trainer.step(0)
    assert original.pseudo_gradient(0) == restored.pseudo_gradient(0) != fresh.pseudo_gradient(0)


def test_a_trainer_that_diverged_sends_nothing_and_can_go_on(folder, tmp_path):
    trainer = Trainer(scratch := RunFolder(tmp_path, folder.signed), CPU)
    enter(trainer, folder, 0)
    trainer.apply(1, np.full(folder.topology.slots[1].size, np.nan, np.float32))
    with pytest.raises(Diverged):
        trainer.step(0)
    with pytest.raises(Diverged):
        trainer.pseudo_gradient(0)
    assert not scratch.store.names()
    trainer.roll_back()
    enter(trainer, folder, 0)
    trainer.step(0)
    assert trainer.pseudo_gradient(0).loss < 10


@pytest.mark.parametrize("device", DEVICES)
def test_a_probe_tells_an_honest_change_from_its_opposite_and_leaves_training_as_it_was(folder, tmp_path, device):
    scratch, module = RunFolder(tmp_path, folder.signed), folder.topology.paths[0].modules[0]
    author, checker = (Trainer(scratch, device) for _ in range(2))
    for path, trainer in enumerate([author, checker]):
        enter(trainer, folder, path)
        for _ in range(10):
            trainer.step(folder.config.round_tokens)
    base = States(folder).at_head(load_log(folder, module)).weights
    change = TWO_BIT.decode(scratch.store.get(author.pseudo_gradient(0).payload), len(base))
    rows = decode_probe(folder.store.get(folder.manifest.shards[0].probe), folder.config)[: SAMPLES[-1]]
    before = [checker._model.read(slot) for slot in range(2)]
    shuffled = [np.random.default_rng(seed).permutation(change) for seed in range(10)]
    readings = [
        ProbeResult.of(checker.gains(module, base, each, rows), 1) for each in (change, -change, 0 * change, *shuffled)
    ]
    verdicts = [each.verdict(readings[0].slope) for each in readings]
    assert verdicts[:3] == ["helps", "harms", "unclear"]
    # A random direction may truly help a little, but never as an honest change does.
    assert verdicts[3:].count("helps") <= 1 and max(each.slope for each in readings[3:]) < readings[0].slope / 4
    assert all(np.array_equal(weights, checker._model.read(slot)) for slot, weights in enumerate(before))
    assert checker.gains("level0-expert1", base, change, rows) is None
