"""How many bits a base is held in, and what it then takes."""

import re

import pytest
import torch

from benchmarks.speed.adapter_memory import CARD, training_peaks
from benchmarks.speed.large_bases import SHAPES, config_for, save_shape, save_zeros, settings_for
from benchmarks.speed.live_tensors import LiveTensors
from dipaco.averaging.codec import CODECS
from dipaco.model import memory, quantised
from dipaco.model.path import parameter_shapes
from dipaco.model.quantised import FrozenLinear
from dipaco.peer.resources import Costs, draft_of
from dipaco.run.errors import DipacoError
from dipaco.run.footprint import Fit, Kernels, step_bytes
from dipaco.run.presets import load_config
from dipaco.run.topology import build_topology
from dipaco.workflows.forecast import Crowd, Forecast
from tests.support.devices import CPU, pretend_a_card
from tests.support.pretrained import settings


def draft_for(config):
    return draft_of(config, build_topology(config, parameter_shapes(config.model)))


@pytest.mark.parametrize("name", SHAPES)
def test_an_8b_base_fits_8_gb_and_takes_more_bits_where_there_is_room(tmp_path, monkeypatch, name):
    def card_of(gigabytes, free=None):
        return pretend_a_card(monkeypatch, gigabytes * 1e9 / 2**30, free)

    save_shape(tmp_path, name)
    config = config_for(tmp_path)
    model, costs = config.model, Costs.of(draft_for(config))
    assert costs.gpu_bytes < 7.3e9 and costs.memory_bytes["training on a GPU"] < 8e9
    assert CODECS[config.outer.payload].size(model.trainable_parameters) <= 25e6
    assert 16e9 < costs.traffic.first_download_bytes < costs.disk_bytes < 25e9
    assert [memory.training_bits(config, card_of(size)) for size in (8, 11, 16, 24)] == [4, 4, 8, 16]
    assert [memory.inference_bits(model, card_of(size)) for size in (8, 11, 24)] == [4, 8, 16]
    assert 2048 < memory.window_for(model, card_of(8), 4) < memory.window_for(model, card_of(11), 4) < model.positions
    memory.require_room(config, card_of(8))
    with pytest.raises(DipacoError, match="in 4 bits, it needs about 6"):
        memory.require_room(config, card_of(6))
    with pytest.raises(DipacoError, match=r"in 16 bits.* set DIPACO_BASE_BITS=8"):
        memory.require_room_to_infer(model, card_of(24, free=10e9))
    monkeypatch.setattr(memory, "machine_memory_bytes", lambda: 64e9)
    assert [memory.training_bits(config, CPU, limit) for limit in (64e9, 13e9, 9e9)] == [16, 8, 4]
    monkeypatch.setenv("DIPACO_BASE_BITS", "8")
    assert memory.training_bits(config, card_of(24)) == memory.inference_bits(model, CPU) == 8


def test_the_estimate_bounds_the_live_tensors(tmp_path, monkeypatch):
    monkeypatch.setenv("DIPACO_PRECISION", "float32")
    sizes = {"hidden_size": 1024, "num_attention_heads": 8, "intermediate_size": 4096, "vocab_size": 8192}
    save_zeros(tmp_path, "Llama-3.1-8B", num_hidden_layers=2, **sizes)
    config, fit = config_for(tmp_path), Fit(2048, True)
    with LiveTensors(skipping=True) as tensors:
        peak = max(training_peaks(config, CARD, 4, fit, tensors.peak_of))
    assert peak < step_bytes(config, fit, Kernels(mixed=False), 4) < 2 * peak


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_a_frozen_layer_is_a_linear_one_and_keeps_no_unpacked_weight_even_if_compiled(monkeypatch, bits):
    monkeypatch.setattr(quantised, "UNPACKED_AT_ONCE", 40 * 64)
    layer, weight, kept = FrozenLinear(bits), torch.randn(96, 64).bfloat16(), []
    layer.packed.hold(weight, CPU)
    assert (layer.weight - weight).norm() <= {16: 0, 8: 0.01, 4: 0.1}[bits] * weight.float().norm()
    inputs = torch.randn(1, 3, 64, requires_grad=True)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager_decomp_partition")
    compiled(inputs)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each):
        ours = compiled(inputs)
    assert not any(each.dtype == torch.float32 and each.numel() > 1000 for each in kept)
    results = [(each, *torch.autograd.grad(each.square().sum(), inputs)) for each in (ours, inputs @ layer.weight.T)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-2)


def test_more_volunteers_finish_sooner_up_to_the_useful_crowd_or_their_links():
    draft = draft_for(load_config("consumer", []))

    def forecast(volunteers, mbit=20):
        return Forecast.of(draft, Crowd(volunteers, 8e9, 15e12, mbit))

    one, crowd = forecast(1), forecast(1000)
    assert one.seconds == pytest.approx(4 * 3e9 / one.tokens_per_second, rel=0.01)
    assert forecast(2).seconds == pytest.approx(one.seconds / 2, rel=0.01)
    assert forecast(round(one.useful_volunteers) + 1).seconds == crowd.seconds < forecast(1000, 1).seconds / 2


def test_config_says_whether_a_run_fits_and_how_long_it_takes(cli, tmp_path):
    def days(*flags):
        return int(re.search(r"Estimated time +(\d+) days", cli("config", "consumer", *flags).out)[1])

    save_shape(tmp_path, "Llama-3.1-8B")
    adapters = ["config", "consumer", *settings(*settings_for(tmp_path))]
    assert re.search("yes, with the base in 4 bits.*are sound", cli(*adapters).out, re.DOTALL)
    assert "doesn't fit one of 6 GB" in cli(*adapters, "--gpu-gb", "6", code=1).err
    shown = cli("config", "consumer", "--set", "model.blocks=96").out
    assert "doesn't fit one of 8 GB" in shown and "sound" not in shown
    assert days("--volunteers", "1", "--corpus-tokens", "1e9") < days("--volunteers", "1") / 2
    fixed = ["--set", "training.tokens_per_path=1e9", "--corpus-tokens", "1e6"]
    assert "would change nothing" in cli("config", "consumer", *fixed, code=1).err
