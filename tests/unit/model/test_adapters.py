"""LoRA adapters on a frozen base: any family, at any bits, and from a manifest that may be hostile."""

import json
import sys

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from dipaco.model.adapters import read_base
from dipaco.model.inner import InnerLoop
from dipaco.model.path import PathModel, parameter_shapes
from dipaco.model.quantised import FrozenLinear
from dipaco.model.sampling import Sampling, sample
from dipaco.run.base_model import Base
from dipaco.run.errors import DipacoError, Invalid
from dipaco.run.presets import load_config
from dipaco.run.topology import build_topology
from tests.support.pretrained import VOCABULARY

CPU = torch.device("cpu")
TOKENS = torch.randint(1, VOCABULARY, (2, 65), generator=torch.Generator().manual_seed(0))
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 64}
_GATED = {"intermediate_size": 48, "num_key_value_heads": 2, "pad_token_id": 0}
FAMILIES = {
    "llama": _GATED,
    "gemma2": {**_GATED, "head_dim": 8, "sliding_window": 8, "final_logit_softcapping": 0.5},
    "phi3": _GATED,
    "gpt2": {},  # transposed weights, and dropout
    "mixtral": {**_GATED, "num_local_experts": 2},  # experts that are no linear layers
}
OTHERS = {
    "gemma3_text": {**_GATED, "head_dim": 8, "sliding_window": 8},
    "phi": {"intermediate_size": 48},
    "granite": {**_GATED, "logits_scaling": 4.0},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "falcon": {},
    "mamba": {},
}


def saved(folder, family):
    settings = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, **_SIZES, **(FAMILIES | OTHERS)[family]}
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings)).bfloat16().save_pretrained(folder)
    return load_config("tiny", [f"model.init_from={folder}", "model.adapter_rank=4", "training.batch_size=2"])


def loaded(folder, config):
    model = PathModel(config.model, build_topology(config, parameter_shapes(config.model)), CPU)
    model.adapted.load(read_base(config.model.base, [folder / "model.safetensors"]))
    return model


def logits_of(model):
    return model.logits(model.hidden_states(TOKENS[:, :-1]).flatten(0, 1))


@pytest.mark.parametrize("family", [*FAMILIES, *(pytest.param(each, marks=pytest.mark.long) for each in OTHERS)])
def test_a_path_starts_as_its_base_trains_every_adapter_and_generates(tmp_path, family):
    config = saved(tmp_path, family)
    model, source = loaded(tmp_path, config), AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    expected, slack = source(input_ids=TOKENS[:, :-1]).logits.flatten(0, 1), 1e-5
    if family.startswith("gemma"):  # it scales its embeddings in their own 16 bits, as when it was trained
        slack = 0.01 * expected.abs().max().item()
    torch.testing.assert_close(logits_of(model), expected, atol=slack, rtol=0)
    loop, before = InnerLoop(model, config), model.losses(TOKENS.numpy()).mean()
    for _ in range(3):
        loop.step(TOKENS.numpy(), 1e-2)
    assert model.losses(TOKENS.numpy()).mean() < before == pytest.approx(model.base_loss(TOKENS.numpy()))
    assert all(each.any() and ".lora_" in name for slot in model.mounted for name, each in slot.parameters.items())
    written = list(sample(model, [1, 2], 12, -1, Sampling(temperature=0)))
    logits = model.network(input_ids=torch.tensor([[1, 2, *written]])).logits[0, 1:-1]
    behind = logits.max(-1).values - logits[range(12), written]  # generation multiplies in the base's 16 bits
    assert behind.max() <= 0.01 * logits.abs().max()
    with_peft = logits_of(model)
    model.adapted.bypass_peft()
    torch.testing.assert_close(logits_of(model), with_peft)


def test_fewer_bits_change_the_loss_a_little_and_no_weight_is_kept_in_float32(tmp_path, monkeypatch):
    config, errors, sizes = saved(tmp_path, "llama"), [], []
    exact = logits_of(loaded(tmp_path, config))
    for bits in (16, 8, 4):
        monkeypatch.setenv("DIPACO_BASE_BITS", str(bits))
        model = loaded(tmp_path, config)
        errors.append(((logits_of(model) - exact).norm() / exact.norm()).item())
        layers = [each for each in model.network.modules() if isinstance(each, FrozenLinear)]
        sizes.append(sum(each.packed.values.nbytes for each in layers[:-1]))
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda each, kept=kept: kept.append(each.shape), id):
            logits_of(model)
        assert not {shape for each in layers for shape in (each.packed.shape, each.packed.shape[::-1])} & set(kept)
    assert errors[0] == 0 < errors[1] < errors[2] < 0.2 and errors[1] < 0.02
    assert sizes == [bits * config.model.base.packed // 8 for bits in (16, 8, 4)]


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_a_frozen_layer_has_the_gradient_of_its_unpacked_weight(bits, monkeypatch):
    monkeypatch.setattr("dipaco.model.quantised.UNPACKED_AT_ONCE", 1024)
    layer, inputs = FrozenLinear(bits), torch.randn(5, 64, requires_grad=True)
    layer.packed.hold(torch.randn(48, 64).bfloat16(), CPU)
    ours, plain = (
        torch.autograd.grad(each.square().sum(), inputs)[0] for each in (layer(inputs), inputs @ layer.weight.T)
    )
    torch.testing.assert_close(ours, plain, rtol=1e-4, atol=1e-2)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("base"), "llama")


@pytest.mark.parametrize(
    "setting",
    [
        {"_attn_implementation_internal": "sdpa"},
        {"attn_implementation": "flash_attention_2"},
        {"hidden_act": "someone/kernel"},
        {"auto_map": {"AutoModel": "code"}},
        {"text_config": {"quantization_config": {}}},
        {"transformers_weights": "other"},
        {"num_hidden_layers": 10**9},
    ],
)
def test_a_manifest_cant_make_transformers_fetch_run_or_open_anything(config, setting):
    base = config.model.base
    assert Base.parse(base.encode()) == base
    with pytest.raises(Invalid, match="malformed base"):
        Base.parse(base.model_copy(update={"settings": json.dumps(json.loads(base.settings) | setting)}).encode())


@pytest.mark.parametrize(
    ("change", "words"),
    [({"parameters": 1000}, "sizes that its manifest states"), ({"family": "t5x"}, "doesn't have")],
)
def test_a_base_that_isnt_what_its_manifest_states_is_refused(config, change, words):
    with pytest.raises(Invalid, match=words):
        parameter_shapes(config.model.model_copy(update={"base": config.model.base.model_copy(update=change)}))


def test_the_seed_alone_decides_the_first_adapters(config):
    topology = build_topology(config, parameter_shapes(config.model))
    first, again, other = (PathModel(config.model, topology, CPU, seed).read(0) for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    assert sum(slot.size for slot in topology.slots) == config.model.trainable_parameters


def test_without_peft_the_message_has_the_line_that_installs_it(config, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(DipacoError, match=r"install.* peft bitsandbytes"):
        parameter_shapes(config.model)
