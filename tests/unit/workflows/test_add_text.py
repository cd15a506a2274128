"""`amend --data` on one machine."""

import json
import shutil

import numpy as np
import pytest

from dipaco.data.additions import read_additions
from dipaco.data.document_hashes import KnownDocuments, append_hashes
from dipaco.data.plan import Plan
from dipaco.data.splits import content_hash
from dipaco.data.token_files import decode_probe, decode_tokens
from dipaco.run.base_cache import CACHE_VARIABLE
from dipaco.run.folder import RunFolder
from dipaco.run.token_layout import layout_of
from dipaco.run.token_marks import are_targets
from dipaco.workflows import revise
from dipaco.workflows.add_text import mixed_probe
from dipaco.workflows.load_model import added_held_out, held_out, open_tokenizer
from dipaco.workflows.prepare import Preparer
from tests.support.chats import chats_of, save_instruct, turns
from tests.support.commands import call_main
from tests.support.pretrained import settings

SETTINGS = ("seed_model.steps=2", "data.max_epochs=0.2", "data.packing=chunks", "growth.at=[0.5]")


def write(file, texts, field="text"):
    file.parent.mkdir(exist_ok=True)
    file.write_text("".join(json.dumps({field: each}) + "\n" for each in texts))
    return file


@pytest.fixture(scope="module")
def texts(documents):
    """The run's own, and unlike ones to add."""
    different = list(dict.fromkeys(each[:400] for each in documents if len(each) > 400))
    return different[:160], [each.upper()[::-1] for each in different[160:280]]


@pytest.fixture(scope="module")
def original(texts, tmp_path_factory):
    """A run that `init` has shortened. Its sources are gone."""
    home = tmp_path_factory.mktemp("first")
    write(home / "texts" / "first.jsonl", texts[0])
    assert call_main("init", home / "run", "--config", "tiny", "--data", home / "texts", *settings(*SETTINGS)) == 0
    shutil.rmtree(home / "texts")
    return home / "run"


@pytest.fixture
def run(original, copy):
    return copy(original)


@pytest.fixture
def add(cli, run, tmp_path):
    def add(texts, *flags, field="text", code=0):
        return cli("amend", run, "--offline", "--data", write(tmp_path / "new.jsonl", texts, field), *flags, code=code)

    return add


def contents(folder):
    return {file: file.is_file() and file.read_bytes() for file in folder.rglob("*") if file.name != "modules"}


def tokens_in(folder):
    config = folder.config
    layout, files = layout_of(config, config.model.context), map(folder.store.get, folder.index.files())
    return np.concatenate([decode_tokens(each, layout, config.model.vocabulary) for each in files], dtype=np.int64)


def text_in(folder):
    return open_tokenizer(folder).decode(tokens_in(folder).tolist())


def test_added_text_follows_the_old_files_and_is_trained_on_and_scored_apart(cli, run, add, texts, tmp_path):
    before, held = RunFolder.open(run), held_out(RunFolder.open(run), "validation")
    old_files, near_copy = before.index.paths, f"A preface. {held[0]} And an afterword."
    said = add([*texts[1][:60], held[1], near_copy, texts[0][0], texts[1][0]])
    assert "will go to every volunteer" in said.err and "Signed revision 1. Text is added." in said.out
    assert "3 are in the run already" in said.out and "anew" not in said.out and "it is longer now" in said.out
    assert "60 are in the run already" in add(texts[1], "--set", "data.text_field=body", field="body").out

    after = RunFolder.open(run)
    assert (after.manifest.router, after.manifest.validation) == (before.manifest.router, before.manifest.validation)
    for old, new in zip(old_files, after.index.paths, strict=True):
        assert all(new[length][: len(files)] == files for length, files in old.items())
    additions, spelled = read_additions(run, after.manifest.added), text_in(after)
    hashes = {each for addition in additions for each in addition.record.held_out}
    assert len(hashes) == 18 and "An afterword" not in spelled and held[1] not in spelled
    assert sum(spelled.count(each) for each in texts[1] if content_hash(each) in hashes) == 0
    assert {spelled.count(each) for each in texts[1]} == {0, 1} and sum(each in spelled for each in texts[1]) > 90
    assert {content_hash(each) for each in added_held_out(after, "test")} < hashes
    probes = [decode_probe(after.store.get(shard.probe), after.config) for shard in after.manifest.shards]
    probed = open_tokenizer(after).decode(np.concatenate(probes).ravel().tolist())
    assert any(each[:30] in probed for each in texts[1]) and any(each[:30] in probed for each in texts[0])
    passes = [
        each.config.training.tokens_per_path / each.manifest.corpus_tokens * each.phase.paths
        for each in (before, after)
    ]
    assert passes[0] == pytest.approx(passes[1], rel=0.01)
    assert after.phase.splits_ahead[0][0] == pytest.approx(before.phase.splits_ahead[0][0], abs=1)

    cli("train", run)
    assert "sound" in cli("verify", run).out and not (run / "adding").exists()
    start, end = (json.loads(cli("eval", run, "--json", *when).out) for when in (["--milestone", 0], []))
    assert (end["documents"], end["added"]["documents"]) == (len(held), 6)
    assert end["added"]["perplexity"] < start["added"]["perplexity"]
    cli("publish", run, tmp_path / "mirror", "--expose-text")
    assert all(map(RunFolder.open(tmp_path / "mirror").store.has, RunFolder.open(run).files))
    assert not (tmp_path / "mirror" / "additions").exists()

    complete, one_more = contents(run), ["One more document, after the split. " * 20]
    assert "The run is complete" in add(one_more, code=1).err and contents(run) == complete
    assert "too few to hold any out" in add(one_more, "--set", "training.tokens_per_path=8192").err
    assert RunFolder.open(run).config.training.tokens_per_path == 8192 and one_more[0] in text_in(RunFolder.open(run))


def test_new_shards_have_the_added_text_without_its_sources(cli, run, original, add, texts, tmp_path, request):
    cli("amend", run, "--offline", "--set", "training.tokens_per_path=4096")
    assert "Its length stays" in add(texts[1], "--set", "data.text_field=body", field="body").out
    before, grow = RunFolder.open(run), ("grow", run, "--offline", "--experts", "4,2")
    spelled = text_in(before)
    (tmp_path / "new.jsonl").unlink()
    assert "can't be opened" in cli(*grow, code=1).err
    write(original.with_name("texts") / "first.jsonl", texts[0])
    write(original.with_name("texts") / "later.jsonl", texts[1])  # as if the added file had been put beside it
    request.addfinalizer(lambda: shutil.rmtree(original.with_name("texts")))
    (run / "additions").rename(tmp_path / "additions")
    assert "Copy `additions` from" in cli(*grow, code=1).err
    (tmp_path / "additions").rename(run / "additions")

    cli(*grow, "--no-prepare")
    cli("prepare", run / "resharding", "--num-shards", 2, "--shard-id", 1)
    assert "divided anew" in (said := cli(*grow).out) and "Read 280 documents" in said
    after = RunFolder.open(run)
    assert after.manifest.added == before.manifest.added and len(after.manifest.shards) == 8
    assert list(map(text_in(after).count, texts[1])) == list(map(spelled.count, texts[1]))
    plan = Plan.parse((run / "preparation" / "plan.json").read_bytes())
    assert not plan.added and "nothing to add" in add(texts[1], code=1).err


def test_conversations_are_added_to_adapters_whose_base_is_only_in_the_folder(cli, documents, tmp_path, monkeypatch):
    save_instruct(tmp_path / "source", documents)
    chats, run = chats_of(documents, 90), tmp_path / "run"
    first, more = write(tmp_path / "a.jsonl", chats[:50], "messages"), write(tmp_path / "b.jsonl", chats, "messages")
    model = (f"model.init_from={tmp_path / 'source'}", "model.adapter_rank=2", "model.context=256", "model.experts=[2]")
    cli("init", run, "--config", "tiny", "--data", first, *settings(*model))
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "empty-cache"))
    cli("amend", run, "--offline", "--data", more)
    folder = RunFolder.open(run)
    (addition,) = read_additions(run, folder.manifest.added)
    assert [each.turns for each in addition.text.documents()] == [each for each in chats[50:] if each not in chats[:50]]
    tokens = tokens_in(folder)
    learned = open_tokenizer(folder).decode(tokens[are_targets(tokens)].tolist())
    assert sum(answer["content"] in learned for _, answer in chats[50:]) >= 30 and "assistant" not in learned
    assert json.loads(cli("eval", run, "--json").out)["added"]["assistant"]["conversations"] > 0
    cli(*(grow := ("grow", run, "--offline", "--experts", 4)), "--no-prepare")
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "another-machine"))
    cli("prepare", run / "resharding")
    assert "Read 90 documents" in cli(*grow).out
    assert "sound" in cli("verify", run).out


def test_a_command_that_is_stopped_changes_no_run_and_resumes(run, add, texts, monkeypatch):
    files = RunFolder.open(run).store.names()

    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Preparer, "probe_files", stop)
        add(texts[1][:30], code=130)
        add(texts[1], code=130)
    assert not RunFolder.open(run).policy.revisions and RunFolder.open(run).store.names() == files
    with monkeypatch.context() as patch:
        patch.setattr(Preparer, "prepare", stop)  # the token files are there
        with monkeypatch.context() as full:
            full.setattr(revise, "MAX_REVISIONS", 0)
            assert "revisions" in add(texts[1], code=1).err
        assert RunFolder.open(run).store.names() == files and not (run / "additions").exists()
        assert "Read 120 documents" in add(texts[1]).out


def test_a_refusal_changes_nothing(cli, run, add, texts, tmp_path):
    before, near_copies = contents(run), [f"{each} The end." for each in held_out(RunFolder.open(run), "test")]
    for told, given, flags in [
        ("160 are in the run already", texts[0], ()),
        ("repeat much of a held-out document", near_copies[:2], ()),
        ("line 3", [*texts[1][:2], 7], ()),
        ("no setting that can be amended", texts[1], ("--set", "data.packing=buckets")),
        ("can hold only text", [turns("Hello?", "Hello."), *texts[1]], ()),
        ("To train on, add --resume", texts[1], ("--end",)),
    ]:
        assert told in add(given, *flags, code=1).err and contents(run) == before
    assert "does not exist" in cli("amend", run, "--offline", "--data", tmp_path / "none", code=1).err
    assert "give it with that" in cli("amend", run, "--offline", "--set", "data.text_field=body", code=1).err
    assert "No address" in cli("amend", run, "--data", tmp_path / "new.jsonl", code=1).err
    assert contents(run) == before
    shutil.rmtree(run / "preparation")
    assert "couldn't be kept out" in add(texts[1], code=1).err


@pytest.mark.parametrize(
    ("old", "new", "share", "wanted"),
    [
        (256, 256, 0.25, (192, 64)),
        (256, 0, 0.01, (256, 0)),
        (256, 3, 0.5, (253, 3)),
        (10, 256, 0.99, (3, 253)),
        (0, 50, 0.5, (0, 32)),
        (40, 40, 0.5, (40, 40)),
    ],
)
def test_a_probe_has_new_text_in_its_share_and_never_shrinks(old, new, share, wanted):
    rows = mixed_probe(np.zeros((old, 5), np.uint16), np.ones((new, 5), np.uint16), share)
    assert tuple(np.bincount(rows[:, 0], minlength=2)) == wanted


def test_hashes_are_known_after_a_write_that_was_cut_short(tmp_path):
    first, second, third = map(content_hash, "abc")
    append_hashes(file := tmp_path / "hashes", [first])
    file.write_bytes(file.read_bytes() + b"cut")
    append_hashes(file, [second])
    assert list(map(KnownDocuments([file]).add, [first, second, third, third])) == [False, False, True, False]
