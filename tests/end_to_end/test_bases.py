"""An adapter run's base gets to volunteers whose caches are empty. Every process has a cache of its own."""

import os
from unittest.mock import patch

import pytest

from dipaco.run.base_cache import CACHE_VARIABLE
from tests.support.commands import call_main
from tests.support.pretrained import save_source, settings, write_openings
from tests.support.processes import digests_of, run_folder_of

ADAPTERS = ("model.adapter_rank=2", "model.experts=[1]", "training.inner_steps=2", "training.tokens_per_path=3072")


@pytest.fixture(scope="module")
def source(documents, tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    model = save_source(folder, "qwen3", documents)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="40KB")
    return folder


@pytest.fixture(scope="module")
def text(documents, tmp_path_factory):
    return write_openings(tmp_path_factory.mktemp("text") / "text.jsonl", documents)


def init_words(folder, source, text, *changes):
    return "init", folder, "--config", "tiny", "--data", text, *settings(f"model.init_from={source}", *changes)


@pytest.fixture(scope="module")
def from_a_folder(source, text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("init") / "run"
    assert call_main(*init_words(folder, source, text, *ADAPTERS)) == 0
    return folder


@pytest.fixture
def on(tmp_path):
    """Processes that start in its block have that machine's caches."""

    def machine(name, **more):
        caches = {CACHE_VARIABLE: str(tmp_path / f"{name}-bases"), "HF_HOME": str(tmp_path / f"{name}-hf")}
        return patch.dict(os.environ, caches | more)

    return machine


def test_a_volunteer_gets_a_folders_base_from_its_peers(from_a_folder, source, copy, swarm, on, cli, tmp_path):
    run = copy(from_a_folder)
    with on("founder"):
        _, address = swarm.bootstrap(run)
    with on("volunteer"):
        volunteer = swarm.join("volunteer", address)
    volunteer.finish()
    with on("reader"):
        swarm.start("reader", "pull", tmp_path / "pulled", "--initial-peers", address).finish()
    assert digests_of(tmp_path / "pulled") == digests_of(run_folder_of(volunteer)) != {}
    with on("a third"):
        assert "wasn't checked" not in cli("verify", tmp_path / "pulled").out
        cli("generate", tmp_path / "pulled", "def", "--tokens", 2)
