"""`export`, and what using one path costs."""

import html
from dataclasses import replace

import pytest
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from transformers import AutoModelForCausalLM, AutoTokenizer, TokenizersBackend

from dipaco import api
from dipaco.model.sampling import Sampling, sample
from dipaco.run.folder import RunFolder
from dipaco.run.keys import short
from dipaco.storage.logs import load_logs
from dipaco.storage.progress import Credit
from dipaco.storage.states import States
from dipaco.workflows import model_card
from dipaco.workflows.generate import path_named
from dipaco.workflows.load_model import held_out, open_model
from tests.support.commands import BRIEF


def test_plain_transformers_loads_the_path_and_writes_what_it_does(cli, trained_run, documents, tmp_path):
    (out := tmp_path / "empty").mkdir()
    cli("export", trained_run, "--path", "1,0", "--out", out)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    folder = RunFolder.open(trained_run)
    routed = open_model(folder, torch.device("cpu"))
    routed.load_path(path_named(folder.topology, "1,0"))
    texts = [documents[0], " spelled <|end|> out , 日本語"]
    assert tokenizer(texts).input_ids == [each.tolist() for each in routed.tokenizer.encode(texts)]
    assert tokenizer.decode(tokenizer(texts[1]).input_ids) == texts[1]
    end = routed.tokenizer.end_of_document
    assert tokenizer.eos_token_id == model.generation_config.eos_token_id == end and model.config.use_cache
    tokens = torch.tensor([tokenizer(texts[0]).input_ids[:40]])
    assert torch.allclose(model(tokens).logits, routed.model.network(tokens).logits, atol=1e-5)
    ours = list(sample(routed.model, tokens[0].tolist(), 8, end, Sampling(temperature=0)))
    assert model.generate(tokens, max_new_tokens=8)[0, 40:].tolist() == ours
    assert list(tmp_path.iterdir()) == [out] and len({file.stat().st_mode for file in out.iterdir()}) == 1
    card = ModelCard.load(out / "README.md")
    assert card.data.library_name == "transformers" and card.data.base_model is None
    assert "# Path 1,0 " in card.text and "trained on 10,240 tokens" in card.text
    assert f"{short(folder.signed.signer)} | 40,960 |" in card.text


def test_a_merged_model_is_the_mean_of_the_paths_and_has_the_perplexity_that_is_printed(cli, trained_run, tmp_path):
    said, run = cli("export", trained_run, "--merged", "--out", tmp_path / "out"), api.Run(trained_run)
    merged, paths = AutoModelForCausalLM.from_pretrained(tmp_path / "out"), [run.load_path(p)[0] for p in run.paths]
    for name, weight in merged.named_parameters():
        torch.testing.assert_close(weight, torch.stack([each.get_parameter(name) for each in paths]).mean(0))
    folder = RunFolder.open(trained_run)
    model = open_model(folder, torch.device("cpu"))
    model.model.network.load_state_dict(merged.state_dict())
    alone = replace(model, load_path=lambda _: None).score(held_out(folder, "validation")).perplexity
    routed = run.evaluate().perplexity_each_window
    assert f"perplexity is {alone:.2f}, and the routed model's is {routed:.2f}" in said.out
    assert f"| This model | {alone:.2f} |" in (tmp_path / "out/README.md").read_text()
    assert ("Averaging loses much" in said.err) == (alone > 1.05 * routed)


@pytest.mark.long
def test_a_merge_of_paths_that_have_grown_apart_says_so(cli, make_run, tmp_path):
    run = api.Run(make_run(*BRIEF, "seed_model.steps=0", "model.experts=[4]"), "cpu")
    assert run.export(None, tmp_path / "unscored", merged=True, evaluate=False) is None
    before = run.export(None, tmp_path / "before", merged=True)
    assert before.perplexity == pytest.approx(before.routed)
    run.train()
    assert "Averaging loses much" in cli("export", run.folder, "--merged", "--out", tmp_path / "after").err


def test_large_weights_are_written_in_shards(cli, trained_run, tmp_path, monkeypatch):
    monkeypatch.setattr("dipaco.export.plain.SHARD_BYTES", 50_000)
    cli("export", trained_run, "--path", "0,1", "--out", tmp_path / "out")
    assert len(list(tmp_path.glob("out/model-*.safetensors"))) > 2
    exported, (loaded, _) = (
        AutoModelForCausalLM.from_pretrained(tmp_path / "out"),
        api.Run(trained_run).load_path("0,1"),
    )
    torch.testing.assert_close(exported.state_dict(), loaded.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("source", "base"), [("an/example@v1", "an/example"), ("given", None), ("x\n---\n<b>", None)])
def test_the_card_names_a_base_model_on_the_hub(make_run, source, base):
    folder = RunFolder.open(make_run(*BRIEF))
    folder.config = folder.config.model_copy(
        update={"model": folder.config.model.model_copy(update={"init_from": source})}
    )
    card = ModelCard(model_card.model_card(folder, model_card.Contents(0), load_logs(folder)))
    assert card.data.base_model == base and "<b>" not in card.text and "seed model" in card.text


def test_a_contributors_name_is_shown_as_text(trained_run, monkeypatch):
    name, folder = "Zoë <img src=x> | [a](b) *c* `d` &lt;", RunFolder.open(trained_run)
    monkeypatch.setattr(model_card, "credit_table", lambda *_: [Credit(owner="k", name=name, tokens=1, keys={})])
    page = MarkdownIt().enable("table").render(model_card.model_card(folder, model_card.Contents(0), load_logs(folder)))
    assert f"<td>{html.escape(name)}</td>" in page


@pytest.mark.parametrize("command", ["export", "generate"])
def test_only_one_paths_states_are_loaded(cli, trained_run, tmp_path, monkeypatch, command):
    loaded, original = set(), States.at
    monkeypatch.setattr(
        States, "at", lambda self, log, round: loaded.add(log.rules.module) or original(self, log, round)
    )
    if command == "export":
        cli("export", trained_run, "--path", "0,1", "--out", tmp_path / "out")
        name = "0,1"
    else:
        name = cli("generate", trained_run, "def", "--tokens", 1).err.split()[1].rstrip(":")
    topology = RunFolder.open(trained_run).topology
    assert loaded == set(topology.paths[path_named(topology, name)].modules)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--out new", "No space left"),
        ("--path 0,0 --merged --out new", "one or the other"),
        ("--no-eval --out new", "Leave it out"),
        ("--format gguf --out new", "Add --merged for their average, or name one, as in --path 0,0."),
        ("--format peft --merged --out new", "has no adapters"),
        ("--bits 8 --out new", "Add --format gguf"),
        ("--path 0 --out new", "no path '0'"),
        ("--path 0,0 --out .", "not an empty folder"),
        ("--path 0,0 --out mine", "not an empty folder"),
        ("--path 0,0 --out mine/new", "Not a directory"),
        ("--path 0,0 --out new", "No space left"),
    ],
)
def test_an_export_that_fails_changes_nothing(cli, trained_run, tmp_path, monkeypatch, arguments, message):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(TokenizersBackend, "save_pretrained", full)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").write_text("kept")
    assert message in cli("export", trained_run, *arguments.split(), code=1).err
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("mine", "kept")]
