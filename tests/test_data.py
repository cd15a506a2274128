"""From files to batches."""

import gzip
import json

import numpy as np
import pytest

from dipaco.data.batches import Batches
from dipaco.data.shards import ShardWriter, read_rows
from dipaco.data.sources import Sources
from dipaco.data.splits import choose_splits
from dipaco.data.tokenizer import END_OF_DOCUMENT, Tokenizer
from dipaco.run.errors import DipacoError, Missing
from dipaco.run.presets import load_config
from dipaco.run.progress import silent
from dipaco.run.store import Store

TEXTS = ["Première ligne\nand a second", "A separator \u2028 is no line end", "日本語"]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
CONFIG = load_config("tiny", ["data.file_tokens=1000"])


def read(*files, field="text"):
    return list(Sources(list(map(str, files)), field))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES.encode()),
        ("a.JSONL.GZ", gzip.compress(LINES.encode())),
        ("c4.json.gz", gzip.compress(LINES.encode("utf-16"))),
        ("no suffix [1]", LINES.encode()),
        ("windows.jsonl", LINES.replace("}\n", "}\r\n\r\n").encode("utf-8-sig")),
        ("unended.jsonl", LINES.rstrip().encode("utf-16")),
    ],
)
def test_json_lines_read_alike_however_they_were_saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path / name) == TEXTS


def test_running_text_is_cut_at_blank_lines_and_loses_nothing(tmp_path):
    paragraphs = [f"Paragraph {number} " + "word " * 100 + "end." for number in range(30)]
    (tmp_path / "book.txt").write_text("\n\n".join(paragraphs))
    documents = read(tmp_path / "book.txt")
    assert len(documents) == 5
    assert "\n\n".join(documents) == "\n\n".join(paragraphs)


def test_folders_and_patterns_are_read_in_order_once_and_omissions_are_counted(tmp_path):
    (tmp_path / "b.md").write_text("second")
    (tmp_path / "a.jsonl").write_text('{"body": "first"}\n{"body": " "}\n{"body": null}\n')
    (tmp_path / "photo.png").write_bytes(b"\x89PNG")
    sources = Sources([str(tmp_path), str(tmp_path / "*.md")], "body")
    assert list(sources) == ["first", "second"]
    assert (sources.empty_records, sources.skipped_files) == (2, [tmp_path / "photo.png"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"", "is empty"),
        ("a.txt", b" \n\n", "is empty"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b', "line 2 is not valid JSON"),
        ("a.jsonl", b'{"body": "a"}', "line 1 has no field 'text', only: body"),
        ("a.jsonl", b'"a"', "line 1 is not a JSON object"),
        ("a.json", b'[\n{"text": "a"}\n]', "line 1 starts a JSON array"),
        ("a.txt", b"a\0", "line 1 has a NUL byte"),
        ("a.jsonl", b'{"text": 5}', "'text' is not valid text"),
        ("a.jsonl", b'{"text": "\\ud800"}', "'text' is not valid text"),
        ("a.jsonl", b'{"a":' * 100_000, "line 1 is not valid JSON"),
        ("a.txt", "fine\ncafé".encode("cp1252"), "line 2 is not UTF-8"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-12], "is damaged"),
        ("a.csv", b"text\nhello", "can't be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DipacoError, match=f"{name}.*{message}"):
        read(tmp_path / name)


def test_splits_follow_content_so_neither_order_nor_copies_matter(tmp_path, corpus):
    lines = corpus.read_text().splitlines(keepends=True)
    (tmp_path / "other.jsonl").write_text("".join(lines[::-1] + lines))
    first, second = (
        choose_splits(Sources([str(file)], "text"), CONFIG, silent) for file in (corpus, tmp_path / "other.jsonl")
    )
    assert (first.validation, first.test) == (second.validation, second.test)
    held_out = {*first.validation, *first.test, *first.probe}
    assert len(held_out) == 3 * len(first.validation) > 0
    assert {text for text in read(corpus) if not first.is_for_training(text)} == held_out
    assert held_out.isdisjoint(first.sample)


def test_the_tokenizer_round_trips_any_text_and_counts_its_bytes(corpus):
    tokenizer, text = Tokenizer.train(read(corpus)[:20], 400), "def naïve(日本):\n\t<|end|> 🙂"
    (tokens,) = tokenizer.encode([text])
    assert tokenizer.decode(tokens.tolist()) == text
    assert tokenizer.byte_count(tokens) == len(text.encode())
    assert END_OF_DOCUMENT not in tokens


@pytest.fixture
def shard(tmp_path):
    store = Store(tmp_path)
    writer, random = ShardWriter(store, CONFIG), np.random.default_rng(0)
    documents = [random.integers(1, 512, random.integers(1, 2500)) for _ in range(20)]
    for document in documents:
        writer.add(document)
    writer.finish()
    return store, writer.files, np.concatenate([np.append(document, END_OF_DOCUMENT) for document in documents])


def test_bounded_files_hold_every_token_in_order(shard):
    store, files, tokens = shard
    rows = np.concatenate([read_rows(store, file, CONFIG) for file in files])
    assert max(file.sequences * file.length for file in files) <= 1000
    assert len(tokens) - rows[:, 1:].size <= CONFIG.model.context
    assert np.array_equal(rows[:, :-1].ravel(), tokens[: rows[:, 1:].size])
    assert np.array_equal(rows[:, 1:].ravel(), tokens[1 : rows[:, 1:].size + 1])


def test_an_epoch_gives_each_sequence_once_in_an_order_that_follows_from_stream_and_step(shard):
    store, files, _ = shard
    rows = np.concatenate([read_rows(store, file, CONFIG) for file in files])
    batches = Batches(store, files, CONFIG, 0, "ours")
    given = np.concatenate([batches.batch(step) for step in range(len(rows) // 4 + 1)])
    first, second = given[: len(rows)], given[len(rows) : 2 * len(rows)]
    assert sorted(first.tolist()) == sorted(second.tolist()) == sorted(rows.tolist())
    assert first.tolist() != second.tolist()
    assert np.array_equal(Batches(store, files, CONFIG, 0, "ours").batch(31), given[31 * 8 : 32 * 8])
    assert not np.array_equal(Batches(store, files, CONFIG, 0, "theirs").batch(0), given[:8])


def test_a_step_needs_only_the_files_that_it_names(shard):
    store, files, _ = shard
    batches = Batches(store, files, CONFIG, 0, "ours")
    store.remove(store.unused(batches.files_for(0)))
    assert batches.batch(0).shape == (8, 65)
    assert not any(map(store.has, batches.files_after(0)))
    with pytest.raises(Missing):
        batches.batch(20)
