"""New shards for a run that is under way."""

import json
import shutil

import numpy as np
import pytest
import torch

from dipaco.data.preparation import Preparation
from dipaco.data.splits import content_hash
from dipaco.routing.router import Router
from dipaco.run.config import Config
from dipaco.run.errors import DipacoError
from dipaco.run.events import silent
from dipaco.run.folder import RunFolder
from dipaco.run.keys import Key, organiser_key_path
from dipaco.run.manifest import ShardIndex
from dipaco.run.presets import overridden
from dipaco.workflows.load_model import held_out, open_dispatcher, open_model
from dipaco.workflows.prepare import HELD_OUT
from dipaco.workflows.reshard import DRAFT, discard_draft, draft_new_shards, make_new_shards
from tests.support.commands import BRIEF, call_main

CPU = torch.device("cpu")
GROWN = {"model": {"experts": [4, 2]}, "growth": {"at": [0.5], "experts": [[2, 2]]}}
DISCRIMINATIVE = {"router": {"kind": "discriminative"}}


@pytest.fixture(scope="module")
def source(documents, tmp_path_factory):
    file = tmp_path_factory.mktemp("short") / "text.jsonl"
    file.write_text("".join(json.dumps({"text": each[:400]}) + "\n" for each in documents[:240]))
    return file


@pytest.fixture(scope="module")
def original(source):
    run = source.with_name("run")
    given = [f"--set={each}" for each in (BRIEF[0], "training.tokens_per_path=2048", "seed_model.steps=5")]
    assert call_main("init", run, "--config", "tiny", "--data", source, *given) == 0
    shutil.copytree(run, source.with_name("untrained"))
    assert call_main("train", run) == 0
    return run


@pytest.fixture
def folder(original, tmp_path):
    return RunFolder.open(shutil.copytree(original, tmp_path / "run"))


def call(function, folder, changes, sources=None, progress=silent):
    fields = folder.manifest.config.model_dump(mode="json")
    config = Config.parse(json.dumps(fields | {name: fields[name] | each for name, each in changes.items()}))
    return function(folder, config, Key.load_or_create(organiser_key_path()), sources, CPU, progress)


def test_the_em_step_resumes_and_leaves_new_files_in_a_run_that_is_otherwise_as_it_was(cli, folder):
    before, stages = folder.store.names(), []

    def stop(stage, done, total):
        if stage.startswith("Writing"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        call(make_new_shards, folder, DISCRIMINATIVE, progress=stop)
    made = call(make_new_shards, folder, DISCRIMINATIVE, progress=lambda stage, *counts: stages.append(stage))
    assert set(stages) == {"Writing the shards", "Checking the new files"}
    assert made == call(make_new_shards, folder, DISCRIMINATIVE)
    rerouted = open_dispatcher(RunFolder.open(folder.path / DRAFT), CPU)
    discard_draft(folder)
    assert not (folder.path / DRAFT).exists() and before < folder.store.names()
    assert RunFolder.open(folder.path).manifest == folder.manifest
    cli("verify", folder.path)
    files = ShardIndex.parse(folder.store.get(made.index)).files()
    assert all(map(folder.store.has, [made.router, *files, *(shard.probe for shard in made.shards)]))

    model, texts = open_model(folder, CPU), held_out(folder, "validation")
    assert sum(shard.documents for shard in made.shards) == made.tally.kept
    assert made.tally.kept == sum(shard.documents for shard in folder.manifest.shards)
    assert made.tally.left_out[HELD_OUT.reason] >= 3 * len(texts)
    assert 0 < made.comparison.moved < 1 and made.comparison.labelled == len(texts)
    figures, documents = made.comparison.perplexities, model.tokenizer.encode(texts)
    assert figures.best_path <= min(figures.old_router, figures.new_router)
    assert figures.old_router == pytest.approx(model.score(texts).perplexity, rel=1e-5)
    nats = model.losses_by_path(documents)[
        np.arange(len(texts)), rerouted.route([each[:32] for each in documents])
    ].sum()
    assert figures.new_router == pytest.approx(np.exp(nats / sum(len(each) - 32 for each in documents)))


def test_jobs_may_share_the_shards_of_more_paths_which_inherit_their_documents(cli, folder, documents):
    draft = call(draft_new_shards, folder, GROWN)
    cli("prepare", draft, "--num-shards", 2, "--shard-id", 1)
    made = call(make_new_shards, folder, GROWN)
    assert len(made.shards) == 8 and made.tally.read == 240
    starts = open_model(folder, CPU).tokenizer.encode([each[:400] for each in documents[:240]])
    old, new = (np.array(open_dispatcher(each, CPU).route(starts)) for each in (folder, RunFolder.open(draft)))
    assert np.mean(new % 4 != old) == pytest.approx(made.comparison.moved, abs=0.06)
    assert made.comparison.moved < 0.45


def test_without_its_plan_a_run_takes_only_sources_that_give_its_held_out_documents(folder, source, tmp_path):
    held = Preparation(folder).plan_holding_out([]).held_out
    shutil.rmtree(Preparation(folder).path)
    with pytest.raises(DipacoError, match="doesn't say where the run's sources are"):
        call(make_new_shards, folder, {})
    lines = source.read_text().splitlines(keepends=True)
    for lacking in (held[0], held[-1]):  # of the validation split, and of the probe split
        kept = [line for line in lines if content_hash(json.loads(line)["text"]) != lacking]
        (other := tmp_path / "other.jsonl").write_text("".join(kept))
        with pytest.raises(DipacoError, match="couldn't be kept out of training"):
            call(make_new_shards, folder, {}, [str(other)])
    assert not (folder.path / DRAFT).exists()
    made = call(make_new_shards, folder, {}, [str(source)])
    assert (made.index, made.shards, made.comparison.moved) == (folder.manifest.index, folder.manifest.shards, 0)
    random = overridden(folder.manifest.config, ["router.kind=random"]).router.model_dump()
    assert call(make_new_shards, folder, {"router": random}, [str(source)]).comparison.moved > 0.5


def test_new_shards_on_one_kind_of_text_go_by_the_first_tokens_too(folder):
    made = call(make_new_shards, folder, GROWN | {"router": {"features": "auto"}})
    assert made.config.router.features == folder.config.router.features == "tokens"
    Router.decode(folder.store.get(made.router), made.config)


@pytest.mark.parametrize(
    ("run", "changes", "told"),
    [
        ("untrained", DISCRIMINATIVE, "has only the seed model"),
        ("run", GROWN | DISCRIMINATIVE, "only 4 of the 8 exist"),
        ("run", {"model": {"experts": [3, 2]}}, "must be split from those"),
        ("run", {"model": {"width": 64}}, "can't change the model"),
    ],
)
def test_shards_that_could_not_serve_the_run_are_refused(original, run, changes, told):
    with pytest.raises(DipacoError, match=told):
        call(make_new_shards, RunFolder.open(original.with_name(run)), changes)
    assert not (original.with_name(run) / DRAFT).exists()
