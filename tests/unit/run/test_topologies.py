"""Which paths share which parameters."""

import json
from collections import defaultdict

import pytest
import torch

from dipaco.run import presets
from dipaco.run.errors import DipacoError
from dipaco.run.folder import RunFolder
from dipaco.run.presets import load_config
from dipaco.workflows.load_model import open_model
from tests.support.pretrained import settings, write_openings

SMALL = (
    *("model.width=16", "model.mlp_width=16", "model.vocabulary=300", "seed_model.steps=0"),
    *("training.batch_size=2", "training.inner_steps=1", "training.tokens_per_path=256", "training.warmup_steps=0"),
)
ALL, OWN, FIRST, LAST = (lambda _: 0), (lambda experts: experts), (lambda each: each[0]), (lambda each: each[-1])
# The settings; then, for the embedding, each block and the head, what paths that share it have in common.
TOPOLOGIES = {
    "DiLoCo, tied": (["model.experts=[1]", "training.trainers_per_path=2", "model.tie_embeddings=true"], [ALL] * 4),
    "flat mixture": (["model.experts=[3]"], [OWN] * 4),
    "uneven levels": (
        ["model.experts=[1,2]", "model.blocks=4", "model.level_blocks=[1,3]"],
        [ALL, ALL, LAST, LAST, LAST, LAST],
    ),
    "private blocks at both ends": (
        ["model.blocks=4", "model.private_blocks=[3,0]"],
        [FIRST, OWN, FIRST, LAST, OWN, LAST],
    ),
    "a private block between, and a shared tied embedding": (
        ["model.blocks=3", "model.private_blocks=[1]", "model.embedding=shared", "model.tie_embeddings=true"],
        [ALL, FIRST, OWN, LAST, ALL],
    ),
    "private embedding": (["model.experts=[2,1]", "model.embedding=private"], [OWN, FIRST, ALL, OWN]),
}


@pytest.mark.parametrize(("changes", "sharing"), TOPOLOGIES.values(), ids=TOPOLOGIES)
def test_it_trains_and_paths_share_just_what_it_says(cli, documents, tmp_path, changes, sharing):
    run, data = tmp_path / "run", write_openings(tmp_path / "data.jsonl", documents, 100)
    cli("init", run, "--config", "tiny", "--data", data, *settings(*SMALL, *changes))
    before = json.loads(cli("eval", run, "--json").out)["perplexity"]
    cli("train", run)
    cli("verify", run)
    assert json.loads(cli("eval", run, "--json").out)["perplexity"] < before
    folder = RunFolder.open(run)
    routed = open_model(folder, torch.device("cpu"))
    network, found = routed.model.network, defaultdict(set)
    assert (network.lm_head.weight is network.model.embed_tokens.weight) == ("model.tie_embeddings=true" in changes)
    for number, path in enumerate(folder.topology.paths):
        routed.load_path(number)
        for part, common in zip(
            [network.model.embed_tokens, *network.model.layers, network.lm_head], sharing, strict=True
        ):
            for parameter in part.parameters():
                found[part, id(parameter)].add((common(path.experts), parameter.detach().numpy().tobytes()))
    for pairs in found.values():
        groups, weights = map(set, zip(*pairs, strict=True))
        assert len(groups) == len(weights) == len(pairs)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ([f"model.experts={[1] * 17}", "model.blocks=17"], "has 17 levels; the limit is 16"),
        (["model.level_blocks=[2]"], r"a number for each level of model.experts \(2\)"),
        (["model.level_blocks=[]"], "a number for each level"),
        (["model.level_blocks=[1,2]"], r"add up to model.blocks \(2\)"),
        (["model.level_blocks=[0,2]"], "model.level_blocks can't be 0"),
        (["model.private_blocks=[2]"], "numbered from 0 to 1"),
        (["model.private_blocks=[1,1]"], "different blocks"),
        (["model.private_blocks=[0]", "model.embedding=shared"], "leaves level 0 nothing to share"),
        (["model.experts=[2,2,2]", "model.blocks=3", "model.private_blocks=[1]"], "leaves level 1 nothing to share"),
        (["model.experts=[4]", "model.private_blocks=[0]"], "no two paths would share anyway"),
        (["model.tie_embeddings=true"], 'set model.embedding to "shared" or "private"'),
    ],
)
def test_a_topology_that_cannot_take_effect_is_refused(changes, message):
    with pytest.raises(DipacoError, match=message):
        load_config("tiny", changes)


def test_a_presets_growth_falls_away_for_a_single_path_but_the_organisers_does_not(monkeypatch):
    growing = presets._preset("consumer") | {"growth.at": [0.5]}
    monkeypatch.setattr(presets, "_preset", lambda _: growing)
    assert load_config("consumer", ["model.experts=[1,2]"]).growth.at == (0.5,)
    assert load_config("consumer", ["model.experts=[1]"]).growth.at == ()
    with pytest.raises(DipacoError, match="can't split"):
        load_config("consumer", ["model.experts=[1]", "growth.at=[0.5]"])
