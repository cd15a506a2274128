"""Real cards, drivers and builds of torch: what each gets, and what its owner is told."""

import importlib.util
import math
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.speed.inner_loop import model_of
from dipaco.cli import demo
from dipaco.model import gpu_inventory
from dipaco.model import network as attention
from dipaco.model.accumulator import tokens_before_compiling
from dipaco.model.adapters import checked_empty_base
from dipaco.model.device import check_for_idle_gpu, choose_device, device_names, precision_for
from dipaco.model.gpu_support import CUDA_BUILDS, RELEASE, ROCM_BUILD, Build, Gpu, obstacle_to
from dipaco.model.inner import InnerLoop
from dipaco.model.memory import fits_for, kernels_for
from dipaco.run.errors import DipacoError
from dipaco.run.footprint import Fit, Kernels, pass_bytes
from dipaco.run.presets import load_config
from tests.support.devices import AMPERE, CPU, DEVICES, pretend_cards
from tests.support.pretrained import SOURCES, write_openings
from tests.support.processes import LOOPBACK
from tests.support.protocol_world import key

CERTIFICATE = torch.device("cuda:0")
CU130, CU126 = CUDA_BUILDS
PYPI = Build("2.16.0+cu132", "13.2", [*CU130.kernels, "compute_120"])
NO_GPU = Build("2.13.0+cpu", None, [])
PASCAL, TURING = Gpu("NVIDIA GeForce GTX 1080 Ti", "sm_61"), Gpu("NVIDIA GeForce RTX 2060", "sm_75")
BLACKWELL, KEPLER = Gpu("NVIDIA GeForce RTX 5090", "sm_120"), Gpu("NVIDIA GeForce GT 710", "sm_35")
RDNA_2, SMALL_RDNA_2 = Gpu("AMD Radeon RX 6800 XT", "gfx1030"), Gpu("AMD Radeon RX 6700 XT", "gfx1031")
RDNA_3, RYZEN = Gpu("AMD Radeon RX 7900 XTX", "gfx1100"), Gpu("AMD Radeon Graphics", "gfx1036")
# The name, the architecture, the precision, the attention kernel, and the builds that have kernels for it.
CARDS = """
    NVIDIA GeForce GTX 750 Ti     | sm_50   | float32  | efficient | cu126
    NVIDIA GeForce GTX 970        | sm_52   | float32  | efficient | cu126
    Tesla P100-PCIE-16GB          | sm_60   | float32  | efficient | cu126
    NVIDIA GeForce GTX 1060 6GB   | sm_61   | float32  | efficient | cu126
    Tesla V100-SXM2-16GB          | sm_70   | float16  | efficient | cu126
    NVIDIA GeForce GTX 1650       | sm_75   | float32  | efficient | cu130 cu126
    NVIDIA GeForce GTX 1660 SUPER | sm_75   | float32  | efficient | cu130 cu126
    NVIDIA GeForce MX450          | sm_75   | float32  | efficient | cu130 cu126
    NVIDIA T400 4GB               | sm_75   | float32  | efficient | cu130 cu126
    NVIDIA T1200 Laptop GPU       | sm_75   | float32  | efficient | cu130 cu126
    Quadro T2000                  | sm_75   | float32  | efficient | cu130 cu126
    Tesla T4                      | sm_75   | float16  | efficient | cu130 cu126
    Quadro RTX 4000               | sm_75   | float16  | efficient | cu130 cu126
    NVIDIA GeForce RTX 2080 Ti    | sm_75   | float16  | efficient | cu130 cu126
    NVIDIA A100-SXM4-80GB         | sm_80   | bfloat16 | flash     | cu130 cu126
    NVIDIA RTX A2000              | sm_86   | bfloat16 | flash     | cu130 cu126
    NVIDIA GeForce RTX 4090       | sm_89   | bfloat16 | flash     | cu130 cu126
    NVIDIA H200                   | sm_90   | bfloat16 | flash     | cu130 cu126
    NVIDIA B200                   | sm_100  | bfloat16 | flash     | cu130
    NVIDIA GeForce RTX 5060 Ti    | sm_120  | bfloat16 | flash     | cu130
    Radeon RX 580 Series          | gfx803  | float32  | math      |
    Radeon RX Vega                | gfx900  | float32  | math      | rocm7.2
    AMD Radeon VII                | gfx906  | float16  | math      | rocm7.2
    AMD Instinct MI100            | gfx908  | bfloat16 | math      | rocm7.2
    AMD Instinct MI210            | gfx90a  | bfloat16 | flash     | rocm7.2
    AMD Instinct MI300X           | gfx942  | bfloat16 | flash     | rocm7.2
    AMD Radeon RX 5700 XT         | gfx1010 | float32  | math      |
    AMD Radeon RX 6900 XT         | gfx1030 | float16  | math      | rocm7.2
    AMD Radeon RX 6600            | gfx1032 | float16  | math      |
    AMD Radeon RX 7900 XTX        | gfx1100 | bfloat16 | flash     | rocm7.2
    AMD Radeon RX 7600            | gfx1102 | bfloat16 | math      | rocm7.2
    AMD Radeon RX 9070 XT         | gfx1201 | bfloat16 | flash     | rocm7.2
"""
ROWS = [[cell.strip() for cell in row.split("|")] for row in CARDS.strip().splitlines()]


def line(suffix, installer="pip install"):
    return f"`{installer} torch==2.13.0+{suffix} --index-url https://download.pytorch.org/whl/{suffix}`"


@pytest.fixture(autouse=True)
def system(monkeypatch, tmp_path):
    """A machine with no card, and a function that gives it NVIDIA's or AMD's as their drivers show them."""
    monkeypatch.setattr(gpu_inventory, "SYSFS", tmp_path / "sys")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "DIPACO_PRECISION"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")

    def install(gpu=None, driver=None, amd=None):
        answers = {"name": gpu.name, "driver_version": driver} if driver else {}
        if driver and driver >= "510":
            answers["compute_cap"] = f"{gpu.architecture[3:-1]}.{gpu.architecture[-1]}"
        cases = "".join(f"--query-gpu={field}) echo '{value}';;\n" for field, value in answers.items())
        write("nvidia-smi", f"#!/bin/sh\ncase $1 in\n{cases}*) echo 'It has failed'; exit 2;;\nesac")
        (tmp_path / "nvidia-smi").chmod(0o755)
        if gpu:
            write("sys/bus/pci/devices/0000:01:00.0/vendor", "0x10de")
            write("sys/bus/pci/devices/0000:01:00.0/class", "0x030000")
        for node, version in enumerate([0, amd] if amd else []):
            write(f"sys/class/kfd/kfd/topology/nodes/{node}/properties", f"simd_count 4\ngfx_target_version {version}")

    install()
    return install


@pytest.mark.parametrize(("name", "architecture", "precision", "kernel", "builds"), ROWS, ids=[row[0] for row in ROWS])
def test_each_card_gets_what_it_is_good_at(monkeypatch, name, architecture, precision, kernel, builds):
    gpu, config = Gpu(name, architecture), load_config("consumer", [])
    pretend_cards(monkeypatch, [gpu], ROCM_BUILD if gpu.is_amd else CU126)
    assert precision_for(config.model, CERTIFICATE) == getattr(torch, precision)
    assert (attention.attention_for(CERTIFICATE, gpu.precision, 1024) == "dipaco_ungrouped") == (kernel != "flash")
    assert attention.attention_for(CERTIFICATE, torch.float32, 1024) == "dipaco_ungrouped"
    assert kernels_for(config, CERTIFICATE) == Kernels(precision != "float32", kernel == "math")
    having = [each.version.partition("+")[2] for each in (*CUDA_BUILDS, ROCM_BUILD) if gpu.runs(each.kernels)]
    assert having == builds.split()


@pytest.mark.skipif(not torch.__version__.startswith(RELEASE), reason="another release of torch")
def test_the_builds_are_those_that_torch_lists():
    for build in CUDA_BUILDS:
        listed = torch.cuda.PYTORCH_RELEASES_CODE_CC[build.cuda]["x86_64"]
        assert set(build.kernels) == {f"sm_{each}" for each in listed}


def test_ptx_and_generic_targets_count_as_kernels():
    assert BLACKWELL.runs(["sm_90", "compute_90"]) and not TURING.runs(["sm_80", "compute_80"])
    assert SMALL_RDNA_2.runs(["gfx10-3-generic"]) and not RDNA_3.runs(["gfx10-3-generic", "gfx90a:xnack+"])
    assert Gpu("NVIDIA H100", "sm_90").runs(["sm_90a"]) and Gpu("MI210", "gfx90a").runs(["gfx90a:xnack+"])


@pytest.mark.parametrize(
    ("gpu", "driver", "build", "is_fault", "words"),
    [
        (PASCAL, 580, PYPI, True, ["no kernels for NVIDIA GeForce GTX 1080 Ti (sm_61). Run", line("cu126")]),
        (PASCAL, 550, PYPI, True, ["no kernels", line("cu126")]),
        (PASCAL, 510, PYPI, True, ["driver from 510 to 525 or newer", line("cu126")]),
        (PASCAL, 580, NO_GPU, False, ["2.13.0+cpu has no kernels", line("cu126")]),
        (AMPERE, 550, PYPI, True, ["driver 580 or newer", "has 550. Update the driver, or run", line("cu126")]),
        (AMPERE, 515, PYPI, True, ["driver 580 or newer", "Update the driver."]),
        (AMPERE, 590, NO_GPU, False, [line("cu130")]),
        (AMPERE, 590, ROCM_BUILD, False, [line("cu130")]),
        (AMPERE, 590, PYPI, False, ["can't start CUDA"]),
        (BLACKWELL, 570, PYPI, True, ["driver 580 or newer", "Update the driver."]),
        (BLACKWELL, 570, CU126, True, ["driver from 570 to 580", line("cu130")]),
        (BLACKWELL, 580, CU126, True, [". Run", line("cu130")]),
        (KEPLER, 580, PYPI, False, ["No build of torch"]),
        (RDNA_3, None, PYPI, False, [line("rocm7.2")]),
        (RDNA_3, None, ROCM_BUILD, False, ["groups render and video"]),
        (SMALL_RDNA_2, None, PYPI, False, [line("rocm7.2"), "HSA_OVERRIDE_GFX_VERSION=10.3.0"]),
        (SMALL_RDNA_2, None, ROCM_BUILD, True, ["Set HSA_OVERRIDE_GFX_VERSION=10.3.0"]),
        (RYZEN, None, ROCM_BUILD, False, ["No build of torch"]),
    ],
)
def test_the_cause_and_the_remedy(gpu, driver, build, is_fault, words):
    obstacle = obstacle_to(gpu, driver, build, "pip install")
    assert obstacle.is_fault == is_fault and [each for each in words if each not in obstacle.text] == []
    assert ("pip install" in obstacle.text) == any("pip install" in each for each in words)


@pytest.mark.parametrize(
    ("gpu", "driver", "cause"), [(PASCAL, "580.95.05", "no kernels"), (AMPERE, "550.163.01", "driver 580 or newer")]
)
def test_join_and_doctor_give_the_line_that_mends_a_card(cli, monkeypatch, system, tmp_path, gpu, driver, cause):
    system(gpu, driver)
    pretend_cards(monkeypatch, [gpu], PYPI, starts=gpu is PASCAL)
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: True)
    join = ["join", "--initial-peers", f"/ip4/127.0.0.1/tcp/1/p2p/{key(0).id}", "--state-dir", tmp_path / "state"]
    said = [cli(*join, "--device", wish, code=1).err for wish in ("auto", "all", "cuda", "cuda:0")]
    said += [each for each in cli("doctor", "--host-maddrs", LOOPBACK, code=1).out.splitlines() if "FAIL" in each]
    assert len(said) == 5
    for text in said:
        assert cause in text and line("cu126", f"{sys.executable} -m pip install") in text and "--device cpu" in text
    assert check_for_idle_gpu("cpu") is None and choose_device("cpu") == CPU


def test_other_commands_say_why_they_take_the_cpu_and_uv_gets_its_own_line(cli, monkeypatch, system, trained_run):
    system(PASCAL, "580.95.05")
    pretend_cards(monkeypatch, [PASCAL], PYPI)
    monkeypatch.setitem(sys.modules, "pip", None)
    said = cli("generate", trained_run, "def", "--tokens", 1).err
    assert "Using the CPU" in said and line("cu126", f"uv pip install --python {sys.executable}") in said


@pytest.mark.parametrize(
    ("machine", "build", "words"),
    [
        ({"gpu": AMPERE, "driver": "580.95.05"}, NO_GPU, "whl/cu130"),
        ({"gpu": KEPLER, "driver": "470.256.02"}, PYPI, "driver 470 is too old"),
        ({"gpu": AMPERE}, PYPI, "no driver answers"),
        ({"amd": 110000}, PYPI, "(gfx1100). Run"),
        ({"amd": 90010}, NO_GPU, "(gfx90a). Run"),
        ({"amd": 90012}, PYPI, "No build of torch"),
    ],
)
def test_a_card_that_may_be_meant_to_idle_is_named_and_stops_nothing(monkeypatch, system, machine, build, words):
    pretend_cards(monkeypatch, [], build)
    assert check_for_idle_gpu("auto") is None
    system(**machine)
    assert words in check_for_idle_gpu("auto") and choose_device() == CPU
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert check_for_idle_gpu("auto") is None


def test_doctor_finds_an_amd_card(cli, monkeypatch, system):
    pretend_cards(monkeypatch, [], PYPI)
    system(amd=100300)
    (found,) = (each for each in cli("doctor", "--host-maddrs", LOOPBACK).out.splitlines() if " device " in each)
    assert found.startswith("warn") and "gfx1030" in found and "torch==2.13.0+rocm7.2" in found


def test_the_best_device_is_one_that_works(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    for gpus, expected in [([AMPERE, PASCAL], "cuda"), ([PASCAL, AMPERE], "cuda:1"), ([], "mps")]:
        pretend_cards(monkeypatch, gpus)
        assert str(choose_device()) == expected and check_for_idle_gpu("auto") is None
    pretend_cards(monkeypatch, [RDNA_3, RYZEN, RDNA_2], ROCM_BUILD)
    assert device_names("all") == ["cuda:0", "cuda:2"]
    with pytest.raises(DipacoError, match="no device 'cuda:3'"):
        choose_device("cuda:3")


@pytest.mark.parametrize(
    ("published", "on_cards", "on_a_cpu"),
    [
        ("float16", ["float16", "float16", "float32"], "float32"),
        ("bfloat16", ["bfloat16", "float16", "float32"], "bfloat16"),
        ("float32", ["bfloat16", "float16", "float32"], "bfloat16"),
    ],
)
def test_a_base_in_float16_never_trains_in_bfloat16(monkeypatch, tmp_path, published, on_cards, on_a_cpu):
    sizes = {"hidden_size": 128, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    source = AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt_neox", vocab_size=300, **sizes))
    source.to(getattr(torch, published)).save_pretrained(tmp_path)
    model = load_config("finetune", [f"model.init_from={tmp_path}", "model.experts=[1]"]).model
    model = type(model).model_validate_json(model.model_dump_json())  # as a volunteer gets it
    checked_empty_base(model)
    monkeypatch.delenv("DIPACO_PRECISION", raising=False)
    monkeypatch.setattr("dipaco.model.device.has_bfloat16_instructions", lambda: True)
    assert precision_for(model, CPU) == getattr(torch, on_a_cpu)
    for gpu, expected in zip([AMPERE, TURING, PASCAL], on_cards, strict=True):
        pretend_cards(monkeypatch, [gpu])
        assert precision_for(model, CERTIFICATE) == getattr(torch, expected)


def test_a_precision_can_be_forced_and_a_card_without_triton_is_not_compiled_for(monkeypatch):
    config = load_config("consumer", [])
    monkeypatch.delenv("DIPACO_COMPILE")
    for gpu, expected in [(PASCAL, math.inf), (TURING, 0)]:
        pretend_cards(monkeypatch, [gpu])
        assert tokens_before_compiling(config, CERTIFICATE, 10**10, repeatable=True) == expected
    monkeypatch.setenv("DIPACO_PRECISION", "float32")
    assert precision_for(config.model, CERTIFICATE) == torch.float32
    monkeypatch.setenv("DIPACO_PRECISION", "fp8")
    with pytest.raises(DipacoError, match="one of: auto, float32"):
        precision_for(config.model, CERTIFICATE)


def test_the_demo_does_everything_on_the_device_in_the_environment(cli, monkeypatch, documents, tmp_path):
    asked, corpus = [], write_openings(tmp_path / "few.jsonl", documents)

    async def train(run, scratch, out, device):
        asked.append(device)
        return run

    pretend_cards(monkeypatch, [AMPERE])  # which this torch can't really use
    monkeypatch.setattr(demo, "_train", train)
    monkeypatch.setenv("DIPACO_DEVICE", "cpu")
    assert "Held-out perplexity" in cli("demo", "--config", "tiny", "--data", corpus).out and asked == [CPU]
    assert "no device 'tpu'" in cli("demo", "--device", "tpu", code=1).err


@pytest.mark.parametrize("family", SOURCES)
def test_on_a_card_evaluation_is_the_same_and_torch_never_gets_grouped_heads(monkeypatch, family):
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
    network = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | SOURCES[family])).eval()
    tokens, real, heads = torch.randint(50, (2, 9)), functional.scaled_dot_product_attention, set()
    padding = torch.arange(9) >= torch.tensor([[0], [3]])

    def logits():
        start = network(tokens[:, :5], use_cache=True)
        later = [network(part, cache=start.past_key_values) for part in tokens[:, 5:].split([3, 1], 1)]
        return torch.cat([each.logits for each in (start, *later, network(tokens, attention_mask=padding))], 1)

    def watched(query, key, value, **options):
        heads.add((query.shape[1], key.shape[1], value.shape[1], options.get("enable_gqa", False)))
        return real(query, key, value, **options)

    expected = logits()
    monkeypatch.setattr(functional, "scaled_dot_product_attention", watched)
    network.config._attn_implementation = attention.evaluation_attention_for(CERTIFICATE)
    assert torch.allclose(logits(), expected, atol=1e-5) and heads == {(4, 4, 4, False)}


@pytest.mark.parametrize("device", DEVICES[:2])
def test_grouped_heads_need_no_math_kernel_in_float32(device):
    query = torch.randn(2, 8, 32, 16, device=device, requires_grad=True)
    key, value = torch.randn(2, 2, 2, 32, 16, device=device)
    attend = attention.AttentionInterface()[attention.attention_for(device, torch.float32, 32)]
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        attend(SimpleNamespace(num_key_value_groups=4), query, key, value, None)[0].sum().backward()
    assert query.grad.isfinite().all() and query.grad.any()


def test_the_estimate_covers_what_the_math_kernel_keeps():
    config = load_config("tiny", ["model.context=1024", "model.heads=4"])
    batch, kept = np.zeros((1, 1025), np.int64), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with sdpa_kernel(SDPBackend.MATH), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        InnerLoop(model_of(config, CPU), config).step(batch, 0)
    fused, unfused = (pass_bytes(config, Fit(1024, False), Kernels(False, each)) for each in (False, True))
    assert fused < sum(each.nbytes() for each in kept.values()) < unfused


def test_a_card_that_keeps_its_scores_takes_less_at_once(monkeypatch):
    config, tokens = load_config("consumer", []), []
    for gpu in (RDNA_3, RDNA_2):
        pretend_cards(monkeypatch, [gpu], ROCM_BUILD, gigabytes=16)
        tokens.append(fits_for(config, CERTIFICATE)[0].tokens)
    assert tokens[0] > tokens[1]
    assert not TURING.fuses_attention(torch.float16, 100) and AMPERE.fuses_attention(torch.bfloat16, 100)
