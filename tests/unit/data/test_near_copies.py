"""Text that repeats a held-out document stays out of training."""

import json
import random

import pytest

from dipaco.cli.prepare import open_prepared
from dipaco.data.preparation import Preparation
from dipaco.data.splits import NearCopies, choose_splits, without_near_copies
from dipaco.data.token_files import decode_tokens
from dipaco.run.errors import DipacoError
from dipaco.run.folder import RunFolder
from dipaco.run.presets import load_config
from dipaco.run.token_layout import layout_of
from dipaco.workflows.load_model import held_out, open_tokenizer

CONFIG = load_config("tiny")


def prose(seed, letters="abcdefghijklmnopqrstuvwxyz", words=80):
    draw = random.Random(seed)
    return " ".join("".join(draw.choices(letters, k=5)) for _ in range(words))


def pages(count, copies):
    return [f"Copy {copy}. {prose(number)}" for number in range(count) for copy in range(copies)]


def bodies(documents):
    return {document.partition(". ")[2] for document in documents}


@pytest.mark.parametrize("letters", ["abcdefghijklmnopqrstuvwxyz", "абвгдежзиклмнопрстуф", "日本語中文字山川田人"])
@pytest.mark.parametrize(
    "copy_of",
    [
        lambda text: f"Home | News\n{text}\nPosted on Monday",
        lambda text: text.upper().replace(" ", "\r\n"),
        lambda text: f"{text[:150]}?{text[151:300]}!{text[301:]}",
        lambda text: prose("before", words=5000) + text[len(text) // 3 :],
    ],
    ids=["framed", "reformatted", "edited", "quoted"],
)
def test_a_near_copy_is_found_and_other_text_is_not(letters, copy_of):
    ours, other = prose(0, letters), [prose(1, letters), prose(0, letters)[:40], "short", ""]
    kept, sketches = without_near_copies([copy_of(ours), *other], [ours, "short too"])
    assert kept == other
    assert copy_of(ours) in NearCopies(sketches) and not any(each in NearCopies(sketches) for each in other)


def test_documents_that_share_only_a_template_all_stay():
    documents = [f"{prose('licence')} {prose(number, words=10)}" for number in range(200)]
    splits = choose_splits(documents, CONFIG, "the corpus")
    assert (len(splits.test), len(splits.sample)) == (10, 170)
    assert f"{prose('licence')} {prose('new', words=10)}" not in NearCopies(splits.sketches)


def test_a_corpus_full_of_near_copies_holds_out_fewer_and_gives_the_same_splits_again():
    documents = pages(100, 6)
    splits = choose_splits(documents, CONFIG, "the corpus")
    assert bodies(splits.sample).isdisjoint(bodies([*splits.validation, *splits.test, *splits.probe]))
    assert len(splits.sample) > 0.75 * len(documents)
    assert choose_splits(documents, CONFIG, "the corpus", len(splits.test)) == splits


def test_a_corpus_with_nothing_else_is_refused():
    with pytest.raises(DipacoError, match="near-copies of three"):
        choose_splits(pages(3, 6)[6:], load_config("tiny", ["model.experts=[1]"]), "the corpus")


@pytest.fixture
def draft(cli, tmp_path):
    (file := tmp_path / "pages.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in pages(60, 2)))
    settings = ["--set", "seed_model.steps=1", "--set", "data.packing=chunks"]
    cli("init", tmp_path / "run", "--config", "tiny", "--data", file, *settings, "--no-prepare")
    return tmp_path / "run"


def trained_text(path):
    run = RunFolder.open(path)
    tokens = [decode_tokens(run.store.get(file), layout_of(run.config, 64), 512) for file in run.index.files()]
    return "".join(open_tokenizer(run).decode(each.tolist()) for each in tokens)


def test_no_shard_has_a_near_copy_and_the_report_counts_them(cli, draft):
    report = cli("prepare", draft).out
    open_prepared(draft, "train")
    run, text = RunFolder.open(draft), trained_text(draft)
    assert not any(body in text for body in bodies([*held_out(run, "validation"), *held_out(run, "test")]))
    assert sum(body in text for body in bodies(pages(60, 1))) >= 60 - 3 * len(held_out(run, "test"))
    assert "repeat much of a held-out document" in report


def test_a_plan_of_the_first_release_is_finished_as_it_was_begun(cli, draft):
    file = Preparation(RunFolder.open(draft)).path / "plan.json"
    plan = json.loads(file.read_text())
    del plan["sketches"]
    file.write_text(json.dumps(plan))
    assert f"kept {120 - len(plan['held_out'])}," in cli("prepare", draft).out
