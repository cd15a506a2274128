"""What only a real card can show. `make gpu` runs these."""

import gc
import shutil

import numpy as np
import pytest
import torch

from benchmarks.speed.adapter_memory import loaded, rows_of
from benchmarks.speed.inner_loop import batches_of, model_of
from benchmarks.speed.large_bases import config_for, save_zeros
from dipaco.model import accumulator, memory
from dipaco.model.device import compute_repeatably
from dipaco.model.inner import InnerLoop
from dipaco.model.sampling import Sampling, sample
from dipaco.run.folder import RunFolder
from dipaco.run.footprint import DRIVER_BYTES, USABLE, least_step_bytes
from dipaco.run.presets import load_config
from dipaco.storage.logs import load_logs
from tests.support.commands import BRIEF
from tests.support.devices import CPU, CUDA, NEEDS_CUDA
from tests.support.pretrained import save_source
from tests.support.processes import digests_of, run_folder_of
from tests.support.slow_swarm import id_of
from tests.support.training import ONE_PATH, assert_trained_alike

pytestmark = NEEDS_CUDA


def trained(config):
    inner = InnerLoop(model := model_of(config, CUDA), config)
    for step, batch in enumerate(batches_of(config) * 3):
        inner.step(batch, 1e-3 * step)
    return model.read(0)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_a_replayed_step_is_the_step_to_the_bit(monkeypatch, precision):
    monkeypatch.setenv("DIPACO_PRECISION", precision)
    config = load_config("demo", [])
    compute_repeatably(config.model, CUDA)
    assert accumulator.cuda_graphs_pay(config, CUDA)
    replayed = trained(config)
    monkeypatch.setattr(accumulator, "MOST_ACTIVATIONS", 0)
    assert np.array_equal(trained(config), replayed)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_a_step_never_waits_for_the_card_and_its_attention_is_fused(monkeypatch, precision):
    monkeypatch.setenv("DIPACO_PRECISION", precision)
    monkeypatch.setattr(accumulator, "MOST_ACTIVATIONS", 0)
    config = load_config("demo", [])
    inner, batches = InnerLoop(model_of(config, CUDA), config), batches_of(config)
    inner.step(batches[0], 1e-3)
    backends = torch.nn.attention.SDPBackend
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.nn.attention.sdpa_kernel([backends.FLASH_ATTENTION, backends.EFFICIENT_ATTENTION]):
            losses = [inner.step(batch, 1e-3) for batch in batches]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(losses).isfinite().all()


def test_when_another_program_takes_the_memory_training_goes_on_in_less():
    config = load_config("demo", ["training.batch_size=128"])
    inner, batch = InnerLoop(model_of(config, CUDA), config), batches_of(config)[-1]
    first, loss = inner.fits[0], inner.step(batch, 0).item()
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(CUDA).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2e8) / total)
    try:
        assert inner.step(batch, 0).item() == pytest.approx(loss, rel=1e-3)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert inner.fits[0].tokens < first.tokens


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_a_base_takes_the_most_bits_that_a_capped_card_holds_and_then_fits(tmp_path, monkeypatch, bits):
    monkeypatch.setenv("DIPACO_COMPILE", "never")
    save_zeros(tmp_path, "Llama-3.1-8B", num_hidden_layers=6)
    config = config_for(tmp_path)
    needed = least_step_bytes(config, memory.kernels_for(config, CUDA), bits)
    gc.collect()  # an earlier test's model would count against the cap
    torch.cuda.empty_cache()
    memory.cap_memory(CUDA, DRIVER_BYTES + 1.01 * needed / USABLE)
    try:
        assert memory.training_bits(config, CUDA) == bits
        inner = InnerLoop(model := loaded(config, CUDA, bits), config)
        first = inner.fits[0]
        losses = [inner.step(rows_of(config, 1), 1e-4).item(), *model.losses(rows_of(config, 3))]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert losses == pytest.approx([np.log(config.model.vocabulary)] * 4, rel=0.01) and inner.fits[0] == first


@pytest.mark.parametrize("bits", [16, 8, 4])
@pytest.mark.parametrize("compiled", ["never", "always"])
def test_adapters_learn_on_a_card_and_a_cpu_agrees(tmp_path, monkeypatch, documents, bits, compiled):
    monkeypatch.setenv("DIPACO_COMPILE", compiled)
    save_source(tmp_path, "llama", documents, hidden_size=64, intermediate_size=128)
    config = config_for(tmp_path, context=64)
    model, on_cpu, rows = loaded(config, CUDA, bits), loaded(config, CPU, bits), rows_of(config, 1)
    inner, before = InnerLoop(model, config), model.losses(rows)
    for _ in range(10):
        inner.step(rows, 1e-3)
    for slot in range(len(model.mounted)):
        on_cpu.write(slot, model.read(slot))
    assert model.losses(rows) < before - 0.1 and model.losses(rows) == pytest.approx(on_cpu.losses(rows), rel=0.02)
    assert len(list(sample(model, [1, 2, 3], 4, -1, Sampling()))) == 4


def test_train_repeats_on_a_card_and_a_cpu_verifies_it(cli, make_run, assert_learned, tmp_path):
    copies = [shutil.copytree(make_run(), tmp_path / name) for name in "ab"]
    for copy in copies:
        cli("train", copy, "--device", "cuda")
    assert digests_of(copies[0]) == digests_of(copies[1]) != {}
    cli("verify", copies[0])
    assert_learned(make_run(), copies[0])
    assert cli("generate", copies[0], "def main(", "--device", "cuda").out


def test_peers_on_a_card_and_on_a_cpu_hold_the_same_digests(make_run, swarm):
    founder, address = swarm.bootstrap(make_run(*BRIEF, "model.experts=[1]", "training.tokens_per_path=1e9"))
    peers = [swarm.join(name, address, "--device", name, cold=True) for name in ("cuda", "cpu")]

    def merged_from_both(status):
        return {peer["id"] for peer in status["peers"] if peer["tokens_merged"] > 5000} == set(map(id_of, peers))

    for peer in peers:
        peer.wait_for("Now training")
    swarm.wait_for_status(address, merged_from_both, "both peers' work")
    for node in (founder, *peers):
        node.kill()
    logs = [next(iter(load_logs(RunFolder.open(run_folder_of(node))).values())) for node in (founder, *peers)]
    common = min(log.round for log in logs) - 1
    assert common > 2 and len({log.prefix(common).head.digest for log in logs}) == 1


@pytest.mark.parametrize("devices", ["cuda:0,cuda:0", "cuda:0,cuda:1"], ids=["gloo", "nccl"])
@pytest.mark.parametrize("flags", [(), ("--synchronous",)], ids=["diloco", "synchronous"])
def test_two_ranks_on_cards_train_as_one_does(cli, make_run, swarm, tmp_path, monkeypatch, devices, flags):
    if torch.cuda.device_count() <= int(devices[-1]):
        pytest.skip("only one card")
    monkeypatch.setenv("DIPACO_PRECISION", "float32")
    start = make_run(*ONE_PATH)
    alone, shared = (shutil.copytree(start, tmp_path / name) for name in "ab")
    cli("train", alone, "--device", "cuda", *flags)
    swarm.start("train", "train", shared, "--device", devices, *flags, cold=True).finish()
    assert_trained_alike(start, shared, alone)
