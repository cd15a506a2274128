"""Hub datasets, through the real `datasets` client and a stand-in on loopback."""

import gzip
import io
import json
import random
import socket
import tarfile
import zipfile
from collections import Counter
from unittest import mock

import pytest

from dipaco.data.sources import Sources
from dipaco.run.errors import DipacoError
from tests.support.hub import Hub
from tests.support.hub_client import client_of, read, rows_of
from tests.support.source_files import DEFAULTS, parquet, sources_of

C4_CARD = b"""---
configs:
- config_name: en
  data_files:
  - {split: train, path: "en/c4-train.*.json.gz"}
  - {split: validation, path: "en/c4-validation.*.json.gz"}
- config_name: realnewslike
  data_files:
  - {split: train, path: "news/*.json.gz"}
---
"""


def lines(*texts):
    return "".join(json.dumps({"text": text, "url": "u"}) + "\n" for text in texts).encode()


C4_FILES = {
    "README.md": C4_CARD,
    "en/c4-train.00000-of-00002.json.gz": gzip.compress(lines("one", "two")),
    "en/c4-train.00001-of-00002.json.gz": gzip.compress(lines("three")),
    "en/c4-validation.00000-of-00001.json.gz": gzip.compress(lines("held out")),
    "news/0.json.gz": gzip.compress(lines("news")),
}


def described(*names):
    sources = sources_of(*names)
    parts = [(part.name, part.size, part.modified_ns, part.fingerprint(True)) for part in sources.parts]
    return sources.pinned, sources.notes, parts


@pytest.fixture(scope="module")
def hub():
    with Hub() as hub:
        hub.publish("allenai/c4", C4_FILES)
        yield hub


@pytest.fixture(scope="module")
def client(hub, tmp_path_factory):
    with client_of(hub.environment(tmp_path_factory.mktemp("hf"))) as process:
        yield lambda function, *arguments: process.submit(function, *arguments).result()


def test_c4_is_its_english_training_split_and_listing_it_downloads_no_data(hub, client):
    commit, paths = hub.publish("allenai/c4", C4_FILES), list(C4_FILES)[1:3]
    hub.downloads.clear()
    pinned, notes, parts = client(described, "c4", "hf://datasets/allenai/c4@main:en:train")
    assert pinned == [f"hf://allenai/c4@{commit}:en:train"] * 2
    assert notes[0] == "Of hf://allenai/c4:en, the split 'train' is read, and not: validation."
    assert [part[:3] for part in parts] == [
        (f"hf://datasets/allenai/c4@{commit}/{path}", len(C4_FILES[path]), 0) for path in paths
    ]
    assert parts[0][3] != parts[1][3]
    assert {path for path, _ in hub.downloads} <= {"README.md"}
    assert client(read, "c4") == ["one", "two", "three"]


def labels(name, field):
    return [row.label for part in Sources([name], DEFAULTS, by=field).parts for row in part.rows()]


def test_documents_are_labelled_whether_we_or_datasets_read_the_file(hub, client):
    card = b"---\nconfigs:\n- config_name: default\n  data_files: a.csv\n  quotechar: '~'\n---\n"
    hub.publish("ada/years", {"README.md": card, "a.csv": b"text,year\n~a,b~,2024\nc,\n"})
    assert client(labels, "hf://ada/years", "Year") == ["2024", None]
    assert client(labels, "c4", "url") == ["u"] * 3


def test_a_config_and_a_split_can_be_named(client):
    assert client(read, "c4::validation") == ["held out"]
    assert client(read, "hf://allenai/c4:realnewslike") == ["news"]


def test_a_pinned_name_outlasts_a_new_commit(hub, client):
    hub.publish("ada/notes", {"a.jsonl": lines("old")})
    (pinned,), _, before = client(described, "hf://ada/notes")
    hub.publish("ada/notes", {"a.jsonl": lines("new")})
    hub.publish("ada/notes", {"a.jsonl": lines("draft")}, "refs/pr/1")
    names = [pinned, "hf://ada/notes", "hf://ada/notes@refs/pr/1"]
    assert [client(read, name) for name in names] == [["old"], ["new"], ["draft"]]
    assert client(described, pinned)[2] == before != client(described, "hf://ada/notes")[2]


def test_a_shard_is_streamed_without_the_others_or_its_own_end(hub, client):
    large = lines("first", *[random.Random(0).randbytes(5000).hex()] * 1500)
    hub.publish("ada/large", {"0.jsonl": lines("zero"), "1.jsonl": large})
    listing = client(sources_of, "hf://ada/large")
    hub.downloads.clear()
    assert client(rows_of, listing.parts[1], 1) == ["first"]
    assert {path for path, _ in hub.downloads} == {"1.jsonl"}
    assert sum(size for _, size in hub.downloads) < len(large) / 2


@pytest.mark.long
@pytest.mark.parametrize("suffix", ["parquet", "zip"])  # read here, and by `datasets`
def test_a_dataset_may_hold_conversations(hub, client, suffix):
    record = {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}]}
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("inner.jsonl", json.dumps(record))
    hub.publish(f"ada/chats-{suffix}", {f"a.{suffix}": file.getvalue() if suffix == "zip" else parquet([record])})
    (row,) = client(read, f"hf://ada/chats-{suffix}")
    assert row.turns == [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]


def columns(*texts):
    return parquet({"id": range(len(texts)), "content": texts})


def zipped(*texts):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("inner.jsonl", lines(*texts))
    return file.getvalue()


def web_dataset(*texts):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for index, text in enumerate(texts):
            entry = tarfile.TarInfo(f"{index}.txt")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return file.getvalue()


def headless_csv(*texts):
    return "".join(f"1,{text}\n" for text in texts).encode()


@pytest.mark.parametrize(
    ("suffix", "write", "options"),
    [
        ("parquet", columns, ""),
        ("zip", zipped, ""),
        ("tar", web_dataset, ""),
        ("csv", headless_csv, "column_names: [id, text]"),
    ],
)
def test_whatever_datasets_can_stream_is_read_a_shard_at_a_time(hub, client, suffix, write, options):
    card = f"---\nconfigs:\n- config_name: default\n  data_files: 'data/*'\n  {options}\n---\n".encode()
    shards = {f"data/0.{suffix}": write("a b", "c d"), f"data/1 [x].{suffix}": write("e f")}
    hub.publish(f"ada/{suffix}", {"README.md": card, **shards})
    assert client(read, f"hf://ada/{suffix}") == ["a b", "c d", "e f"]
    assert client(read, f"hf://ada/{suffix}", slice(1, 2)) == ["e f"]


def test_files_that_are_in_no_split_are_mentioned(hub, client):
    hub.publish("ada/stray", {"README.md": b"About", "train.jsonl": lines("a"), "books.jsonl": lines("b")})
    _, (note,), _ = client(described, "hf://ada/stray")
    assert "(in no split): books.jsonl. " in note


def test_words_that_pandas_takes_for_nothing_are_text_in_a_zipped_table(hub, client):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("a.csv", "id,text\n1,NA\n2,None\n,null\n")
    hub.publish("ada/words", {"train.zip": file.getvalue()})
    assert client(read, "hf://ada/words") == ["NA", "None", "null"]


def test_a_config_may_keep_its_files_in_a_folder_of_its_own(hub, client):
    card = b"---\nconfigs:\n- {config_name: en, data_dir: en}\n- {config_name: fr, data_dir: fr}\n---\n"
    hub.publish("ada/folders", {"README.md": card, "en/a.zip": zipped("one"), "fr/a.zip": zipped("un")})
    assert client(read, "hf://ada/folders:fr") == ["un"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hf://ada/absent", "is not on the hub"),
        ("c4@nope", "names a revision that the dataset doesn't have"),
        ("c4:fr", "needs one of its configs named: 'en', 'realnewslike'"),
        ("hf://ada/two", "needs one of its configs named: 'en', 'realnewslike'"),
        ("c4:en:test", "has no split 'test', only: train, validation"),
        ("hf://ada/gated", "is gated"),
        ("hf://ada/scripted", "no dataset's code is run"),
        ("hf://ada/photos", "does not hold text"),
        ("hf://ada/cut", "a.jsonl.gz is damaged"),
        ("hf://ada/bad", "a.jsonl, line 2 is not valid JSON"),
        ("hf://ada/failing", "failing.parquet can't be fetched from http://127.0.0.1"),
        ("hf://ada/prying", "has data outside its repository"),
        ("hf://ada", "is not the name of a dataset"),
    ],
)
def test_a_dataset_that_cannot_be_read_is_explained(hub, client, tmp_path, name, message):
    (tmp_path / "private.jsonl").write_bytes(lines("private"))
    prying = f"---\nconfigs:\n- config_name: default\n  data_files: {tmp_path}/private.jsonl\n---\n"
    hub.publish("ada/prying", {"README.md": prying.encode()})
    hub.publish("ada/two", C4_FILES)
    hub.publish("ada/gated", {"a.jsonl": lines("a")})
    hub.publish("ada/scripted", {"scripted.py": b"raise SystemExit", "a.jsonl": lines("a")})
    hub.publish("ada/photos", {"a.png": b"\x89PNG"})
    hub.publish("ada/cut", {"a.jsonl.gz": gzip.compress(lines("a"))[:-5]})
    hub.publish("ada/bad", {"a.jsonl": lines("a") + b"{"})
    hub.publish("ada/failing", {"failing.parquet": columns("a")})
    hub.gated.add("ada/gated")
    hub.refused.add("failing.parquet")
    with pytest.raises(DipacoError, match=message):
        client(read, name)


def read_without_sleeping(name):
    with mock.patch("time.sleep") as sleep:
        return read(name), [call.args[0] for call in sleep.call_args_list]


@pytest.mark.parametrize(
    ("file", "content", "headers"),
    [("a.jsonl", lines("a"), {"RateLimit": '"api";r=0;t=40'}), ("a.zip", zipped("a"), {"Retry-After": "40"})],
    ids=["streamed", "built"],
)
def test_every_request_waits_as_long_as_a_429_asks(hub, client, monkeypatch, file, content, headers):
    hub.publish(f"ada/limited-{file}", {"README.md": b"About", file: content})
    refusals, answered = Counter(), []

    def limit(request):
        refusals[request] += 1
        if refusals[request] <= (2 if request[0] == "HEAD" else 1):  # the client repeats a HEAD once before it waits
            return headers
        answered.append(refusals.pop(request))
        return None

    monkeypatch.setattr(hub, "limit", limit)
    rows, waits = client(read_without_sleeping, f"hf://ada/limited-{file}")
    assert rows == ["a"]
    assert len(waits) >= len(answered) > 5 and all(40 <= wait <= 45 for wait in waits)


def test_a_limit_that_never_ends_is_explained(hub, client, monkeypatch):
    monkeypatch.setattr(hub, "limit", lambda each: {"Retry-After": "40"})
    with pytest.raises(DipacoError, match=r"keeps limiting your requests.*HF_TOKEN"):
        client(read_without_sleeping, "c4")


@pytest.mark.long  # needs a client of its own
def test_a_hub_out_of_reach_is_explained_without_retries(hub, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        with client_of(hub.environment(tmp_path) | {"HF_ENDPOINT": url}) as process:
            assert f"can't be fetched from {url}" in str(process.submit(read, "c4").exception())
