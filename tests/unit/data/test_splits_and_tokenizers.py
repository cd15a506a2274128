"""Splits, tokenizers, and how much of the sources `init` reads."""

import json
import random

import pytest
import tokenizers

from dipaco.data.sources import Sources
from dipaco.data.splits import choose_splits, content_hash
from dipaco.data.survey import Survey, documents_within
from dipaco.data.tokenizer import Tokenizer
from dipaco.run.errors import DipacoError
from dipaco.run.events import silent
from dipaco.run.presets import load_config

CONFIG = load_config("tiny", [])
ODD_TEXT = "def naïve(日本):\n\t<|end|> 🙂"


def test_splits_follow_content_so_neither_order_nor_copies_matter(documents):
    first = choose_splits(documents, CONFIG, "the corpus")
    second = choose_splits([*documents[::-1], *documents], CONFIG, "the corpus")
    assert first == second
    held_out = {*first.validation, *first.test, *first.probe}
    assert len(held_out) == 3 * len(first.validation) > 0
    assert held_out.isdisjoint(first.sample)
    assert {text for text in documents if content_hash(f"{text}\n") in first.held_out_hashes()} == held_out


def test_a_setting_sizes_the_held_out_splits_and_another_the_sample():
    config = load_config("tiny", ["data.held_out_documents=200", "data.sample_mb=1"])
    splits = choose_splits((f"{number:02000}" for number in range(5000)), config, "the corpus")
    assert len(splits.validation) == len(splits.test) == 200
    assert 1_000_000 < sum(map(len, splits.sample)) < 1_100_000


@pytest.mark.parametrize(("kind", "model"), [("bpe", "BPE"), ("unigram", "Unigram")])
def test_a_trained_tokenizer_round_trips_any_text(documents, kind, model):
    tokenizer = Tokenizer.train(documents[:10], 400, kind)
    (tokens,) = tokenizer.encode([ODD_TEXT])
    assert json.loads(tokenizer.content)["model"]["type"] == model
    assert tokenizer.decode(tokens.tolist()) == ODD_TEXT
    assert tokenizer.end_of_document not in tokens
    assert len(tokenizer.encode(documents[:1])[0]) < 0.8 * len(documents[0]) and tokenizer.size <= 400


@pytest.mark.parametrize("marker", ["</s>", None])
def test_a_named_tokenizer_keeps_its_ids_and_never_cuts_a_document(documents, tmp_path, marker):
    theirs = tokenizers.ByteLevelBPETokenizer()
    theirs.train_from_iterator(documents[:10], 300, show_progress=False, special_tokens=["<s>", marker or "<pad>"])
    expected = theirs.encode(documents[0]).ids
    theirs.enable_truncation(8)
    (tmp_path / "tokenizer.json").write_text(theirs.to_str(), "utf-16")
    ours = Tokenizer.named(str(tmp_path / "tokenizer.json"))
    assert ours.encode(documents[:1])[0].tolist() == expected
    assert (ours.end_of_document, ours.size) == ((1, 300) if marker else (300, 301))


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "does not exist"), ("{\n]", "line 2"), ("{}", "can't be loaded")]
)
def test_a_bad_tokenizer_is_named(tmp_path, content, cause):
    if content:
        (tmp_path / "mine.json").write_text(content)
    with pytest.raises(DipacoError, match=f"mine.json.*{cause}"):
        Tokenizer.named(str(tmp_path / "mine.json"))


@pytest.fixture
def parts(tmp_path):
    """Forty files of ten documents, each of which starts with its file's number."""
    for file in range(40):
        records = (json.dumps({"text": f"{file} {row} {random.Random(row).random():.30f}"}) for row in range(10))
        (tmp_path / f"{file:02}.jsonl").write_text("\n".join(records))
    return Sources([str(tmp_path)], CONFIG.data).parts


def test_sources_too_large_to_scan_are_sampled_from_end_to_end(parts):
    survey = Survey(parts, silent, scan_bytes=sum(part.size for part in parts) / 4)
    assert sorted({int(text.split()[0]) for text in survey}) == list(range(2, 40, 4))
    assert survey.estimated_characters == pytest.approx(sum(map(len, Survey(parts, silent))), rel=0.02)


def test_a_large_file_among_small_ones_has_its_share_of_the_sample(parts, tmp_path):
    (tmp_path / "large.jsonl").write_text("\n".join(json.dumps({"text": f"large {row:031}"}) for row in range(400)))
    parts = Sources([str(tmp_path)], CONFIG.data).parts
    sample = list(Survey(parts, silent, scan_bytes=sum(part.size for part in parts) / 10))
    rows = [int(text.split()[1]) for text in sample if text.startswith("large")]
    assert len(rows) / len(sample) == pytest.approx(0.5, abs=0.05) and min(rows) < 20 < 380 < max(rows)


def test_caps_take_whole_documents_from_the_start(parts, documents):
    every, tokenizer = list(Survey(parts, silent)), Tokenizer.train(documents[:2], 300)
    survey = Survey(parts, silent, max_documents=25)
    assert (list(survey), survey.capped) == (every[:25], True)
    tokens = sum(map(len, tokenizer.encode(every[:25])))
    assert [documents_within(cap, Survey(parts, silent), tokenizer) for cap in (tokens - 1, tokens)] == [24, 25]
