"""However the inner loop saves time or memory, it trains as a plain loop does."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

from benchmarks.speed.inner_loop import batches_of, model_of
from benchmarks.speed.plain import PlainLoop
from dipaco.model import memory, network
from dipaco.model.accumulator import Passes, cross_entropy, tokens_before_compiling
from dipaco.model.inner import InnerLoop
from dipaco.run import footprint
from dipaco.run.errors import DipacoError
from dipaco.run.folder import RunFolder
from dipaco.run.footprint import Fit, Kernels, fits_within, pass_bytes, state_bytes
from dipaco.run.presets import load_config, overridden
from tests.support.devices import CPU, DEVICES, pretend_a_card
from tests.support.training import first_batches


@pytest.fixture(scope="module")
def text(make_run):
    """The run's settings, and real batches of several lengths."""
    folder = RunFolder.open(make_run())
    batches = list(first_batches(folder, 30))
    assert len({batch.shape for batch in batches}) > 1
    return folder.config, batches


def curve(loop, batches, rate=3e-3):
    return [loop.step(batch, rate).item() for batch in batches]


def loop_of(config, device=CPU):
    return InnerLoop(model_of(config, device), config)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_loss_curve_is_the_plain_loops(text, monkeypatch, device, precision):
    monkeypatch.setenv("DIPACO_PRECISION", precision)
    config = overridden(text[0], ["training.optimizer=adamw", "training.embedding_rate_factor=1"])
    batches = text[1][:15]
    plain = curve(PlainLoop(model_of(config, device).network, config.training, torch.float32, 512), batches)
    assert curve(loop_of(config, device), batches) == pytest.approx(plain, rel=1e-4 if precision == "float32" else 3e-3)
    assert plain[-1] < plain[0] - 0.5


@pytest.mark.parametrize("device", DEVICES)
def test_micro_batches_recomputation_and_a_loss_in_pieces_change_nothing(text, monkeypatch, device):
    monkeypatch.setenv("DIPACO_PRECISION", "float32")
    config, batches = text[0], text[1][:4]
    whole = curve(loop_of(config, device), batches)
    monkeypatch.setattr(footprint, "LOGITS_AT_ONCE", 50 * config.model.vocabulary)
    frugal = loop_of(config, device)
    frugal.fits[:] = [Fit(3 * 64, recompute=True)]
    assert curve(frugal, batches) == pytest.approx(whole, rel=1e-4)


@pytest.mark.parametrize("name", ["dipaco_written_out", "dipaco_float32", "dipaco_ungrouped"])
def test_each_attention_is_the_fused_one(name):
    module = SimpleNamespace(num_key_value_groups=2, is_causal=True)
    query, key, value = torch.randn(3, 2, 4, 9, 8, generator=torch.Generator().manual_seed(0))
    ours, fused = (
        network.AttentionInterface()[each](module, query, key[:, :2], value[:, :2], None, scaling=0.3)[0]
        for each in (name, "sdpa")
    )
    assert torch.allclose(ours, fused, atol=1e-5)


def test_a_target_whose_chance_underflows_has_its_true_loss_and_gradient():
    logits, targets = torch.tensor([[0.0, 300, 1], [2, 1, 0]], requires_grad=True), torch.tensor([0, 1])
    (expected := torch.nn.functional.cross_entropy(logits, targets, reduction="sum")).backward(torch.tensor(0.5))
    loss, gradient = cross_entropy(logits.detach(), targets, torch.tensor(0.5))
    assert torch.allclose(loss, expected) and torch.allclose(gradient, logits.grad)


@pytest.mark.parametrize("device", DEVICES)
def test_in_float16_a_step_that_overflows_moves_no_weight_and_lowers_the_scale(text, monkeypatch, device):
    monkeypatch.setenv("DIPACO_PRECISION", "float16")
    config, batches = text
    inner = InnerLoop(model := model_of(config, device), config)
    inner.restore_state({**inner.export_state(), "loss_scale": np.float32([2**25])})
    before = model.read(0)
    first = inner.step(batches[0], 1e-2).item()
    assert np.array_equal(model.read(0), before) and inner.export_state()["loss_scale"] == 2**24
    assert curve(inner, batches[:16], 1e-2)[-1] < first - 0.3
    assert 1 < inner.export_state()["loss_scale"] < 2**24


def test_after_running_out_of_memory_the_step_is_done_again_in_less(text, monkeypatch, caplog):
    config, batches = text[0], text[1][:3]
    expected, add, most = curve(loop_of(config), batches), Passes.add_gradients, 100

    def on_a_small_card(passes, inputs, targets, weight, recompute):
        loss = add(passes, inputs, targets, weight, recompute)
        if inputs.numel() > most or not recompute:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return loss

    monkeypatch.setattr(Passes, "add_gradients", on_a_small_card)
    inner = loop_of(config)
    assert curve(inner, batches) == pytest.approx(expected, rel=1e-4)
    assert "Going on with 64 tokens at once, recomputing" in caplog.text
    most = 0
    with pytest.raises(DipacoError, match="doesn't fit in the memory of cpu"):
        inner.step(batches[0], 0)


def test_a_larger_card_takes_more_at_once_and_one_too_small_or_too_busy_is_refused(monkeypatch):
    config = load_config("consumer", [])
    chosen = [memory.fits_for(config, pretend_a_card(monkeypatch, size))[0] for size in (4, 6, 24)]
    assert [each.recompute for each in chosen] == [True, False, False] and chosen[1].tokens < chosen[2].tokens
    memory.require_room(config, pretend_a_card(monkeypatch, 6))
    for size, free in [(2, None), (24, 10**9)]:
        with pytest.raises(DipacoError, match=r"needs about \d\.\d GB, and has 1\.\d"):
            memory.require_room(config, pretend_a_card(monkeypatch, size, free))


def test_the_reckoned_memory_is_what_the_state_takes_and_each_way_back_takes_less(text):
    config = text[0]
    held = sum(each.nbytes for each in loop_of(config).export_state().values()) + 8 * config.model.path_parameters
    assert state_bytes(config) == pytest.approx(held, rel=0.01)
    large = load_config("consumer", [])
    needs = [pass_bytes(large, fit, Kernels(True)) for fit in fits_within(large, math.inf, 16_384, Kernels(True))]
    assert len(needs) > 5 and needs == sorted(set(needs), reverse=True)


def test_only_a_long_job_is_compiled_and_a_volunteer_steps_first(monkeypatch):
    monkeypatch.delenv("DIPACO_COMPILE")
    config = load_config("demo", [])
    short = config.model.path_count * config.training.tokens_per_path
    assert tokens_before_compiling(config, CPU, short, repeatable=True) == math.inf
    assert tokens_before_compiling(config, CPU, 15 * short, repeatable=True) == 0
    assert 0 < tokens_before_compiling(config, CPU, 15 * short, repeatable=False) <= short


def test_a_compiler_that_fails_is_named_and_training_goes_on(text, monkeypatch, caplog):
    config, batches = text[0], text[1][:2]
    expected, compile = curve(loop_of(config), batches), torch.compile

    def broken(graph, inputs):
        raise RuntimeError("no working C++ compiler")

    monkeypatch.setenv("DIPACO_COMPILE", "always")
    monkeypatch.setattr(torch, "compile", lambda function, options, **how: compile(function, backend=broken, **how))
    assert curve(loop_of(config), batches) == expected
    assert caplog.text.count("goes on uncompiled") == 1 and "no working C++ compiler" in caplog.text


@pytest.mark.long
@pytest.mark.parametrize("device", DEVICES[:2])
def test_compiled_it_trains_alike_and_one_compilation_serves_all_blocks_and_lengths(text, monkeypatch, device):
    config, batches = text
    expected = curve(loop_of(config, device), batches)
    monkeypatch.setenv("DIPACO_COMPILE", "always")
    torch.compiler.reset()
    counters.clear()
    inner = loop_of(config, device)
    assert curve(inner, batches) == pytest.approx(expected, rel=1e-2)
    curve(inner, batches_of(config))
    assert inner.compiled and counters["stats"]["unique_graphs"] == 2  # a block, and the loss
