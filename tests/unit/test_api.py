"""The public Python API, its examples, and early stopping."""

import json
import re
import runpy
import shutil
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from dipaco import api
from tests.support import REPOSITORY
from tests.support.commands import BRIEF


def test_the_examples_run(corpus, tmp_path, monkeypatch, capsys):
    for name, argument in (("train_and_use", corpus), ("load_a_path", "def main(")):
        monkeypatch.setattr(sys, "argv", [name, str(tmp_path / "run"), str(argument)])
        runpy.run_path(str(REPOSITORY / "examples" / f"{name}.py"))
    printed = capsys.readouterr().out
    before, after = map(float, re.findall(r"(?:1 path|4 paths), perplexity ([\d.]+)", printed))
    assert after < before and re.search(r"Path [01],[01]: .def main\(.", printed)


def test_the_manual_has_every_public_name():
    manual = (REPOSITORY / "docs/reference/python.md").read_text()
    members = [f"run.{name}" for name in vars(api.Run) if not name.startswith("_")]
    assert [name for name in (*api.__all__, *members) if f"`{name}" not in manual] == []


def test_it_agrees_with_the_commands(cli, trained_run, documents):
    run = api.Run(trained_run)
    assert (
        run.evaluate(split="test").perplexity
        == json.loads(cli("eval", trained_run, "--split", "test", "--json").out)["perplexity"]
    )
    texts = list({path: text for text, path in zip(documents, run.route(documents), strict=True)}.values())
    for text, path in zip(texts[:2], run.route(texts[:2]), strict=True):
        assert f"Path {path}:" in cli("generate", trained_run, "--tokens", 1, "--", text).err
    assert len(texts) == 4 == sum(each.documents for each in run.evaluate(texts).paths)
    for call in (lambda: run.route("text"), lambda: run.route([""]), lambda: run.load_path("9,9"), run.load_path):
        with pytest.raises(api.DipacoError):
            call()


def test_early_stopping_takes_each_path_from_before_it_got_worse(cli, make_run, trained_run, tmp_path):
    run = api.Run(shutil.copytree(trained_run, tmp_path / "run"))
    good = run.evaluate().perplexity
    ruin = ["training.learning_rate=1", "outer.learning_rate=5", "training.tokens_per_path=12288"]
    cli("amend", run.folder, "--offline", *(word for each in ruin for word in ("--set", each)))
    run.train()
    stopped = cli("eval", run.folder, "--early-stop", "--json")
    assert json.loads(stopped.out)["perplexity"] < 1.02 * good < run.evaluate().perplexity / 1.2
    milestones = dict(re.findall(r"Path (\S+) is best at milestone (\d+)", stopped.err))
    used = {each["path"] for each in json.loads(stopped.out)["paths"] if each["tokens"]}
    assert used <= set(milestones) and len(used) > 1 and max(map(int, milestones.values())) <= 10

    cli("export", run.folder, "--path", path := max(used), "--out", tmp_path / "out", "--early-stop")
    assert f"trained on {1024 * int(milestones[path]):,} tokens" in (tmp_path / "out" / "README.md").read_text()
    exported, loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out"), run.load_path(path, early_stop=True)[0]
    assert torch.equal(exported.lm_head.weight, loaded.lm_head.weight)
    assert not torch.equal(exported.lm_head.weight, run.load_path(path)[0].lm_head.weight)
    assert "--with-milestones" in cli("eval", make_run(*BRIEF), "--early-stop", code=1).err
