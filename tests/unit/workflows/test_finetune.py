"""The `finetune` preset: what it chooses, what it exports, and what it says of a run that did harm."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from dipaco.run.auto_settings import longer_rounds, with_auto_settings
from dipaco.run.config import LEAST_ROUND_SEQUENCES, Config
from dipaco.run.folder import RunFolder
from dipaco.run.presets import load_config
from dipaco.workflows.load_model import open_model
from tests.support.commands import call_main
from tests.support.pretrained import save_source, settings, write_openings


@pytest.fixture(scope="module")
def source(documents, tmp_path_factory):
    save_source(folder := tmp_path_factory.mktemp("base"), "llama", documents, max_position_embeddings=1024)
    return folder


@pytest.fixture(scope="module")
def start(source, documents, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finetune")
    data = write_openings(folder / "few.jsonl", documents, 60)
    changes = settings(f"model.init_from={source}", "model.context=64", "data.max_epochs=0.5")
    assert call_main("init", folder / "run", "--config", "finetune", "--data", data, *changes) == 0
    return folder / "run"


@pytest.fixture(scope="module")
def run(start):
    trained = shutil.copytree(start, start.with_name("trained"))
    assert call_main("train", trained) == 0
    return trained


def chosen(source, tokens, *changes):
    config = with_auto_settings(load_config("finetune", [f"model.init_from={source}", *changes]), tokens)
    return Config.parse(config.encode())


@pytest.mark.parametrize("tokens", [50_000, 1e6, 3e7, 5e8, 1e11])
def test_any_amount_of_text_gets_many_rounds_few_epochs_and_work_for_four(source, tokens):
    config = chosen(source, tokens)
    length = config.training.tokens_per_path
    assert 0.99 * min(tokens, 1e9) <= length <= 3 * tokens and not config.training.auto
    assert length / config.round_tokens >= 4 * config.training.least_rounds
    assert config.probes_changes == (tokens >= 1e6)


def test_a_setting_that_is_given_is_kept_and_the_others_follow_it(source):
    config = chosen(source, 1e9, "training.learning_rate=1e-5", "training.tokens_per_path=100000")
    assert (config.training.learning_rate, config.training.tokens_per_path) == (1e-5, 100_000)
    assert config.training.batch_size == 1 < chosen(source, 1e9).training.batch_size


def test_a_very_short_run_is_possible_and_gets_probes_when_it_grows(source):
    config = chosen(source, 1e5, "training.tokens_per_path=2048")
    assert not config.probes_changes and not longer_rounds(config, 4096)
    assert longer_rounds(config, 10**8)["inner_steps"] >= LEAST_ROUND_SEQUENCES


def test_the_preset_asks_for_a_model(cli):
    assert "--set model.init_from=NAME" in cli("config", "finetune", code=1).err


def test_training_lowers_held_out_loss_and_an_export_is_an_ordinary_model_with_the_same_logits(cli, run, tmp_path):
    before, after = (cli("eval", run, "--json", *words) for words in (["--milestone", 0], []))
    assert json.loads(after.out)["perplexity"] < 0.95 * json.loads(before.out)["perplexity"]
    assert "worse" not in after.err
    cli("verify", run)
    cli("export", run, "--out", tmp_path / "out")
    routed, tokens = open_model(RunFolder.open(run), torch.device("cpu")), torch.arange(1, 40)[None]
    routed.load_path(0)
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32)
    assert "LoRA adapters of rank 16" in (tmp_path / "out/README.md").read_text()
    assert not any("lora" in name for name in exported.state_dict())
    torch.testing.assert_close(exported(tokens).logits, routed.model.network(tokens).logits, atol=0.02, rtol=0)


@pytest.mark.parametrize(("excess", "code"), [(0.05, 1), (-0.05, 0)])
def test_a_run_that_ends_a_little_worse_than_its_base_says_so(cli, start, copy, monkeypatch, excess, code):
    """The trainer's base is quantised, so its losses are higher than any other machine's."""
    monkeypatch.setattr("dipaco.training.trainer.held_out_losses", lambda *_: (9 + excess, 9.0))
    said = cli("train", run := copy(start), code=code).err
    for text in said, cli("generate", run, "def", "--tokens", 1).err:
        assert ("ended worse on held-out text than it began" in text and "--milestone 0" in text) == bool(code)


def test_a_machine_without_room_for_16_bits_says_how_it_holds_the_base(cli, start, monkeypatch):
    monkeypatch.setattr("dipaco.model.memory.machine_memory_bytes", lambda: 1)
    shown = cli("generate", start, "def main(", "--tokens", "2").err
    assert "Holding the base in 4 bits" in shown
