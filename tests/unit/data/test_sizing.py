"""`init` fits the packing and a preset's length to the corpus, unless they are set."""

import json

import pytest

from dipaco.run.folder import RunFolder
from dipaco.run.presets import load_config

QUICK = "seed_model.steps=1"


@pytest.fixture
def init(cli, tmp_path):
    def make(texts, *settings):
        (file := tmp_path / "texts.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
        changes = [word for setting in settings for word in ("--set", setting)]
        result = cli("init", tmp_path / "run", "--config", "tiny", "--data", file, *changes)
        return RunFolder.open(tmp_path / "run"), result

    return make


@pytest.fixture
def little(documents):
    return [text[500:1000] for text in documents[:240:4]]


def test_a_small_corpus_is_not_learned_by_heart(cli, init, little):
    run, said = init(little)
    before = json.loads(cli("eval", run.path, "--json").out)["perplexity"]
    cli("train", run.path)
    assert json.loads(cli("eval", run.path, "--json").out)["perplexity"] < before
    stored = sum(shard.tokens for shard in run.manifest.shards)
    assert 3.5 < 4 * run.config.training.tokens_per_path / stored < 4.5
    assert run.config.seed_model.steps * run.config.step_tokens < 1.1 * stored
    assert "The corpus is small" in said.err and "by heart" not in said.err


def test_a_shortened_run_still_trains_its_paths_after_a_split(cli, init, little):
    run, _ = init(little, "growth.at=[0.5]")
    cli("train", run.path)
    modules = json.loads(cli("status", run.path, "--json").out)["modules"]
    assert len({module["digest"] for module in modules}) == 4


def test_a_length_that_is_set_is_kept(init, little):
    run, said = init(little, QUICK, "training.tokens_per_path=102400")
    assert run.config.training.tokens_per_path == 102_400 and "by heart" in said.err


def test_enough_long_documents_keep_the_presets_length_and_buckets(make_run):
    run, preset = RunFolder.open(make_run()), load_config("tiny")
    assert (run.config.training, run.config.seed_model) == (preset.training, preset.seed_model)
    assert run.config.data.packing == "buckets" and "max_epochs" not in (run.path / "manifest").read_text()


@pytest.mark.parametrize(
    ("length", "settings"), [(25, []), (500, ["model.context=512"])], ids=["under a bucket", "under the context"]
)
def test_short_documents_are_all_trained_on_at_every_position(init, documents, length, settings):
    run, said = init([text[500 : 500 + length] for text in documents], QUICK, *settings)
    assert run.config.buckets == (run.config.model.context,)
    assert "least bucket" not in said.out and "so they are joined" in said.err


@pytest.mark.parametrize("setting", ["data.packing=buckets", "data.least_bucket=8", "curriculum.cycles=2"])
def test_a_setting_for_buckets_keeps_them(setting):
    assert load_config("consumer", [setting]).data.packing == "buckets"


def test_a_preset_with_a_least_bucket_takes_chunks():
    assert load_config("consumer", ["data.packing=chunks"]).buckets == (1024,)
