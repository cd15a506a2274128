"""Frozen parameters: every command has them, and nothing trains or sends them."""

import json

import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM

from dipaco.model.inner import InnerLoop
from dipaco.model.path import PathModel
from dipaco.peer.resources import Costs, draft_of
from dipaco.run.errors import DipacoError, Invalid
from dipaco.run.folder import RunFolder
from dipaco.run.footprint import state_bytes
from dipaco.run.keys import Key
from dipaco.run.manifest import Manifest
from dipaco.run.presets import load_config
from dipaco.run.signed import sign
from dipaco.run.topology import build_topology
from dipaco.storage.logs import load_logs
from tests.support.commands import call_main
from tests.support.devices import CPU
from tests.support.pretrained import save_source, settings, write_openings
from tests.support.processes import run_folder_of
from tests.support.ranks import finish, train_on
from tests.support.training import assert_trained_alike

SETTINGS = (
    "model.embedding=frozen",
    "model.experts=[1,1]",
    "outer.payload=float32",
    "training.batch_size=2",
    "training.inner_steps=2",
    "training.tokens_per_path=512",
    "training.warmup_steps=0",
)
FROZEN = {"model.embed_tokens.weight", "model.norm.weight"}  # the head is tied


@pytest.fixture(scope="module")
def source(documents, tmp_path_factory):
    save_source(folder := tmp_path_factory.mktemp("source"), "llama", documents)
    return folder


@pytest.fixture(scope="module")
def start(source, documents, tmp_path_factory):
    place = tmp_path_factory.mktemp("frozen")
    data, chosen = write_openings(place / "few.jsonl", documents), settings(f"model.init_from={source}", *SETTINGS)
    assert call_main("init", place / "run", "--config", "tiny", "--data", data, *chosen) == 0
    return place / "run"


def assert_only_the_blocks_changed(cli, run, source, out):
    cli("export", run, "--out", out)
    before, after = (dict(AutoModelForCausalLM.from_pretrained(each).named_parameters()) for each in (source, out))
    assert {name for name in before if before[name].equal(after[name])} == FROZEN


def test_train_moves_only_the_blocks_on_one_rank_or_two(cli, start, source, copy, swarm, tmp_path):
    alone, together, synchronous = (copy(start, name) for name in ("alone", "together", "synchronous"))
    ranks = train_on(swarm, 2, together)
    cli("train", alone)
    cli("train", synchronous, "--synchronous")
    assert_only_the_blocks_changed(cli, alone, source, tmp_path / "out")
    before, *after = (
        json.loads(cli("eval", *model, "--json").out)["perplexity"]
        for model in ([start, "--milestone", 0], [alone], [synchronous])
    )
    assert max(after) < before
    finish(ranks)
    assert_trained_alike(start, together, alone)


def test_a_volunteer_fetches_them_and_sends_only_the_blocks(cli, start, source, copy, swarm, tmp_path):
    _, address = swarm.bootstrap(copy(start))
    (volunteer := swarm.join("volunteer", address)).finish()
    cli("pull", pulled := tmp_path / "pulled", "--initial-peers", address)
    cli("verify", pulled)
    assert_only_the_blocks_changed(cli, pulled, source, tmp_path / "out")
    folder = RunFolder.open(pulled)
    assert RunFolder.open(run_folder_of(volunteer)).store.has(folder.manifest.frozen)
    sent = sum(log.entries[0].contributions[0].body.payload.size for log in load_logs(folder).values())
    assert sent == pytest.approx(4 * folder.config.model.trainable_parameters, abs=100)
    folder.store.remove([folder.manifest.frozen.id])
    for command in ("verify", "eval"):
        result = cli(command, pulled, code=1)
        assert f"{folder.manifest.frozen.id} is missing" in result.out + result.err


def test_the_optimiser_and_the_estimates_count_only_what_is_trained(cli, start, source):
    folder = RunFolder.open(start)
    config, model = folder.config, PathModel.of_run(folder, CPU)
    assert model.frozen.keys() == FROZEN
    assert config.model.frozen_parameters == sum(each.numel() for each in model.frozen.values())
    optimiser = sum(each.nbytes for each in InnerLoop(model, config).export_state().values())
    weights_and_gradients = 4 * (config.model.path_parameters + config.model.trainable_parameters)
    assert optimiser + weights_and_gradients == pytest.approx(state_bytes(config), rel=0.01)

    whole = load_config("tiny", [f"model.init_from={source}", *SETTINGS, "model.embedding=shared"])
    shapes = {name: tuple(each.shape) for name, each in model.network.named_parameters()}
    ours, theirs = (Costs.of(draft_of(each, build_topology(each, shapes))) for each in (config, whole))
    share = config.model.trainable_parameters / config.model.path_parameters
    assert ours.traffic.round_bytes == pytest.approx(share * theirs.traffic.round_bytes, rel=0.01)
    assert ours.traffic.first_download_bytes == theirs.traffic.first_download_bytes
    assert ours.gpu_bytes < theirs.gpu_bytes and ours.disk_bytes < theirs.disk_bytes
    shown = cli("config", "tiny", *settings(f"model.init_from={source}", *SETTINGS)).out
    assert f"{config.model.trainable_parameters:,} in a path" in shown
    assert f"{config.model.frozen_parameters:,} that are frozen" in shown


@pytest.mark.parametrize("tensors", [{}, {name: torch.zeros(16) for name in FROZEN}, None])
def test_a_file_of_other_tensors_is_refused(start, copy, tensors):
    folder = RunFolder.open(copy(start))
    blob = folder.store.put(b"no tensors" if tensors is None else safetensors.torch.save(tensors))
    forged = RunFolder(folder.path, sign(Key.generate(), folder.manifest.model_copy(update={"frozen": blob})))
    with pytest.raises(Invalid, match="doesn't hold the frozen parameters"):
        PathModel.of_run(forged, CPU)


def test_a_manifest_names_their_file_only_if_there_are_some(start, make_run):
    ours, usual = RunFolder.open(start).manifest, RunFolder.open(make_run()).manifest
    assert b"frozen" not in usual.encode()
    huge = ours.frozen.model_copy(update={"size": 10**7})
    for manifest, blob, words in [(ours, None, "frozen"), (usual, ours.frozen, "frozen"), (ours, huge, "limit")]:
        with pytest.raises(Invalid, match=words):
            Manifest.parse(manifest.model_copy(update={"frozen": blob}).encode())
    with pytest.raises(DipacoError, match="would keep a random embedding"):
        load_config("tiny", ["model.embedding=frozen"])
