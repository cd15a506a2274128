"""`model.init_from`."""

import json
import math
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from dipaco.model.inner import InnerLoop
from dipaco.model.path import PathModel, parameter_shapes
from dipaco.model.warm_start import load_pretrained
from dipaco.run.errors import DipacoError, Invalid
from dipaco.run.folder import RunFolder
from dipaco.run.manifest import Manifest
from dipaco.run.presets import load_config, overridden
from dipaco.workflows.load_model import open_seed_model, open_tokenizer
from tests.support.commands import call_main
from tests.support.pretrained import SOURCES, VOCABULARY, save_source, settings, write_openings
from tests.support.processes import digests_of

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 160000\n"
SHORT = ("training.batch_size=2", "training.inner_steps=2", "training.tokens_per_path=256", "training.warmup_steps=0")


@pytest.fixture(scope="module")
def few(documents, tmp_path_factory):
    return write_openings(tmp_path_factory.mktemp("few") / "few.jsonl", documents)


@pytest.fixture(scope="module")
def started(documents, few, tmp_path_factory):
    """A family's source, its folder, and a run straight after `init`."""
    made = {}

    def start(family, *changes):
        if (family, changes) not in made:
            place = tmp_path_factory.mktemp(family)
            source = save_source(place / "source", family, documents)
            chosen = settings(f"model.init_from={place / 'source'}", *SHORT, *changes)
            assert call_main("init", place / "run", "--config", "tiny", "--data", few, *chosen) == 0
            made[family, changes] = source, place / "source", RunFolder.open(place / "run")
        return made[family, changes]

    return start


@pytest.mark.parametrize(
    ("family", "changes", "tied"),
    [
        *[(family, (), False) for family in SOURCES],
        ("llama", ("model.embedding=shared", "model.level_blocks=[1,2]", "model.private_blocks=[1]"), True),
        ("gpt2", ("model.experts=[2]",), True),
    ],
)
def test_an_export_straight_after_init_is_the_source(cli, started, documents, tmp_path, family, changes, tied):
    source, source_folder, run = started(family, *changes)
    cli("export", run.path, "--path", run.topology.paths[-1].name, "--out", tmp_path / "out")
    exported, tokenizer = (kind.from_pretrained(tmp_path / "out") for kind in (AutoModelForCausalLM, AutoTokenizer))
    text = f"{documents[0][:200]} <|end|> 12345 naïve"
    tokens = tokenizer(text, return_tensors="pt").input_ids
    assert tokens[0].tolist() == open_tokenizer(run).encode([text])[0].tolist()
    assert torch.allclose(exported(tokens[:, :64]).logits, source(tokens[:, :64]).logits, atol=1e-5)
    assert (exported.lm_head.weight is exported.get_input_embeddings().weight) == tied
    assert run.config.model.path_parameters == exported.num_parameters()
    assert tokenizer.eos_token_id == exported.generation_config.eos_token_id == run.manifest.end_of_document
    assert source_folder.parent.name not in run.signed.text + (tmp_path / "out" / "README.md").read_text()


@pytest.mark.parametrize("family", SOURCES)
def test_a_path_has_no_dropout_and_muon_finds_its_blocks(started, documents, family):
    run = started(family)[2]
    model = open_seed_model(run, torch.device("cpu"))
    batch = open_tokenizer(run).encode(documents[:1])[0][None, :65]
    assert model.losses(batch) == model.losses(batch)
    inner = InnerLoop(model, overridden(run.config, ["training.optimizer=muon"]))
    assert model.losses(batch) == pytest.approx(inner.step(batch, 1e-3).item(), rel=1e-5)
    under_adamw = sum(len(each) for name, each in inner.export_state().items() if name.startswith("steps/"))
    assert len(list(model.network.parameters())) - under_adamw == 3 * (4 if family == "gpt2" else 7)


def test_a_warm_start_trains_repeatably_and_generates_without_its_source(cli, started, tmp_path):
    _, source_folder, run = started("gpt2", "model.experts=[2]")
    shutil.rmtree(source_folder)
    first, second = (shutil.copytree(run.path, tmp_path / name) for name in ("first", "second"))
    for folder in (first, second):
        cli("train", folder)
    assert digests_of(first) == digests_of(second) != digests_of(run.path)
    cli("verify", first)
    before, after = (json.loads(cli("eval", folder, "--json").out)["perplexity"] for folder in (run.path, first))
    assert after < before
    assert len(cli("generate", first, "def f(x): " * 12, "--tokens", 8).out) > 122  # past its learned positions


def test_the_source_brings_its_sizes_and_gentle_rates_unless_the_organiser_sets_them(started):
    chosen = f"model.init_from={started('llama')[1]}"
    config = load_config("demo", [chosen])
    assert (config.model.width, config.model.blocks, config.model.vocabulary) == (16, 3, VOCABULARY)
    assert config.model.context == 64  # the preset has 128, and the source 100
    assert (config.seed_model.steps, config.training.optimizer, config.training.learning_rate) == (0, "adamw", 1e-4)
    assert (config.outer.learning_rate, config.outer.momentum) == (1, 0)
    own = ["seed_model.steps=3", "training.learning_rate=0.01", "model.width=16", "model.experts=[2,1,2]"]
    config = load_config("tiny", [chosen, *own, "model.embedding=shared", "model.tie_embeddings=false"])
    assert (config.seed_model.steps, config.training.learning_rate, config.model.tie_embeddings) == (3, 0.01, False)
    assert config.model.path_parameters == sum(map(math.prod, parameter_shapes(config.model).values()))


def test_a_source_is_read_without_the_hubs_kernels(started, monkeypatch):
    _, source, run = started("llama")
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda *_, **__: pytest.fail("it may fetch code"))
    load_pretrained(PathModel(run.config.model, run.topology, torch.device("cpu")).network, str(source))


def test_seed_steps_that_the_organiser_sets_are_trained(started):
    assert started("qwen3", "seed_model.steps=1")[2].manifest.seeds != started("qwen3")[2].manifest.seeds


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.width=64", r"model.width can't be set with model.init_from, which brings its own \(16\)"),
        ("data.tokenizer=bpe", "data.tokenizer can't be set with model.init_from"),
        ("model.context=128", "attends to 64 tokens"),
        ("model.tie_embeddings=true", "has a head of its own"),
        ("model.experts=[1,1,1,2]", "use fewer levels"),
        ("model.experts=2", "model.experts can't be 2"),
        ("model.architecture=gpt2", "There is no setting"),
        ("model.init_from=./absent", "is not a folder"),
    ],
)
def test_a_setting_that_conflicts_with_the_source_is_refused(started, change, message):
    with pytest.raises(DipacoError, match=message):
        load_config("tiny", [f"model.init_from={started('mistral')[1]}", change])


def configured(**changes):
    def change(folder):
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))

    return change


def replaced(name, text):
    return lambda folder: (folder / name).write_text(text)


def only(name, text=""):
    def change(folder):
        for file in folder.iterdir():
            file.unlink()
        (folder / name).write_text(text)

    return change


def without_a_shard(folder):
    (folder / "model.safetensors").rename(folder / "model-1.safetensors")
    index = {"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def pickled(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def without_a_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["transformer.ln_f.bias"]
    save_file(tensors, folder / "other")
    (folder / "other").replace(folder / "model.safetensors")


def without_a_tokenizer(folder):
    for file in folder.glob("tokenizer*"):
        file.unlink()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (configured(model_type="bert"), "is a bert model"),
        (configured(model_type="own", auto_map={"AutoConfig": "own.Config"}), "can't be loaded"),
        (configured(activation_function="mish"), "activation is 'mish'"),
        (configured(quantization_config={"quant_method": "gptq"}), "is quantised"),
        (configured(scale_attn_weights=False), "doesn't give its logits"),
        (configured(vocab_size=260), "the model has only 260"),
        (pickled, "weights in a pickle"),
        (without_a_tensor, "lack transformer.ln_f.bias"),
        (without_a_tokenizer, "tokenizer"),
        (configured(vocab_size=324), "a vocabulary of 320, but its config.json says 324"),
        (configured(n_inner=8), "has the shape [64], but its config.json makes it [8]"),
        (replaced("model.safetensors", POINTER), "model.safetensors is a Git LFS pointer"),
        (replaced("tokenizer.json", POINTER), "`git lfs pull`"),
        (replaced("model.safetensors", "\0" * 100), "cut short or damaged"),
        (replaced("config.json", "{,"), "can't be loaded"),
        (without_a_shard, "model-2.safetensors is missing"),
        (only("model.gguf"), "has no config.json"),
        (only("adapter_config.json", '{"base_model_name_or_path": "a/base"}'), "an adapter for a/base"),
        (replaced("chat_template.jinja", "x" * 50_001), "can't carry its special tokens or chat template"),
    ],
)
def test_a_source_that_cannot_be_used_gets_one_message(cli, started, few, tmp_path, spoil, message):
    spoil(source := shutil.copytree(started("gpt2")[1], tmp_path / "source"))
    result = cli(
        "init", tmp_path / "run", "--config", "tiny", "--data", few, "--set", f"model.init_from={source}", code=1
    )
    assert result.err.count("error: ") == 1 and message in result.err.splitlines()[-1]
    assert "This is a bug" not in result.err and not (tmp_path / "run").exists()


def renamed(rename):
    def change(folder):
        tensors = {rename(name): each.clone() for name, each in load_file(folder / "model.safetensors").items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    return change


@pytest.mark.parametrize(
    "change",
    [
        renamed(lambda name: f"_orig_mod.{name}"),
        renamed(lambda name: f"module._orig_mod.{name}"),
        renamed(lambda name: name.replace(".mlp.", "._orig_mod.mlp.")),
        replaced("adapter_config.json", '{"peft_type": "LORA"}'),  # left beside the merged weights
    ],
)
def test_weights_that_were_saved_in_a_wrapper_load(started, tmp_path, change):
    _, source, run = started("qwen3")
    change(source := shutil.copytree(source, tmp_path / "source"))
    model = PathModel(load_config("tiny", [f"model.init_from={source}"]).model, run.topology, torch.device("cpu"))
    load_pretrained(model.network, str(source))
    expected = open_seed_model(run, torch.device("cpu"))
    assert all((model.read(slot) == expected.read(slot)).all() for slot in range(len(run.topology.slots)))


def test_a_head_that_the_config_wrongly_calls_tied_is_kept(cli, started, few, tmp_path):
    model, source, _ = started("qwen3")
    configured(tie_word_embeddings=True)(source := shutil.copytree(source, tmp_path / "source"))
    chosen = [f"model.init_from={source}", "model.embedding=shared"]
    cli("init", tmp_path / "run", "--config", "tiny", "--data", few, *settings(*chosen))
    path = open_seed_model(RunFolder.open(tmp_path / "run"), torch.device("cpu"))
    assert not path.config.tie_embeddings and path.network.lm_head.weight.equal(model.lm_head.weight)
    with pytest.raises(DipacoError, match="has a head of its own"):
        load_config("tiny", [*chosen, "model.tie_embeddings=true"])


@pytest.mark.parametrize(
    "change",
    [
        {"auto_map": {"AutoModel": "own.Model"}},
        {"attn_implementation": "someone/kernel"},
        {"family": "bert"},
        {"activation": "xielu"},
        {"rope": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}},
        {"rope": {"rope_type": "llama3", "rope_theta": 1e4}},
        {"rope": None},
        {"key_value_heads": 3},
        {"positions": 40},
        {"head_width": 1024},  # far more than the table of parameters admits
        {"mlp_bias": True},
    ],
    ids=str,
)
def test_a_manifest_carries_only_an_architecture_that_is_known_and_of_its_stated_size(started, change):
    manifest = json.loads(started("qwen3")[2].manifest.encode())
    Manifest.parse(json.dumps(manifest))
    manifest["config"]["model"]["architecture"] |= change
    with pytest.raises(Invalid):
        Manifest.parse(json.dumps(manifest))


def test_a_manifest_is_sized_without_torch_or_transformers(started):
    program = """
import pathlib, sys
from dipaco.run.folder import RunFolder
model = RunFolder.open(pathlib.Path(sys.argv[1])).config.model
print(model.path_parameters, model.token_activations > 0, "torch" in sys.modules, "transformers" in sys.modules)
"""
    source, _, run = started("qwen3")
    printed = subprocess.check_output([sys.executable, "-c", program, run.path], text=True)
    assert printed.split() == [str(source.num_parameters()), "True", "False", "False"]
