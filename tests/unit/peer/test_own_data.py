"""The process that tokenizes a volunteer's files, and what the node believes of it."""

import json
import subprocess
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
import uvloop

from dipaco.data.conversation import Conversation
from dipaco.data.own_text import OwnBatches, OwnText
from dipaco.data.tokenizer import Tokenizer
from dipaco.peer import own_data
from dipaco.peer.own_data import OwnData
from dipaco.peer.resources import ResourceLimits
from dipaco.run.errors import DipacoError, Invalid
from dipaco.run.folder import RunFolder
from dipaco.run.manifest import ShardIndex
from dipaco.run.signed import sign
from dipaco.workflows.tokenize_own import _bytes_in
from tests.support.own_text import own_text_of
from tests.support.protocol_world import ORGANISER, small_run


@cache
def local_run():
    """A run whose files aren't here."""
    sizes = ("model.experts=[1]", "model.vocabulary=257", "model.context=33", "training.batch_size=1")
    data = ("data.allow_local=true", "data.packing=chunks", "data.text_field=password")
    return RunFolder(Path("absent"), small_run(*sizes, *data, shard_tokens=(1000,)))


@pytest.fixture
def prepare(tmp_path, documents):
    """Has `OwnData` read some records in a run with a tokenizer of bytes, as a node that starts would."""
    source = tmp_path / "own.jsonl"

    async def fetch(blob):
        """The folder has every file."""

    def prepare(texts=tuple(each[:300] for each in documents[:20]), normalizer=None, disk_bytes=1e9, data=None):
        inner = tokenizers.Tokenizer.from_str(Tokenizer.train(["a"], 257).content.decode())
        inner.normalizer = normalizer
        store = RunFolder(tmp_path / "run", local_run().signed).store
        changes = {"tokenizer": store.put(inner.to_str().encode()), "router": store.put(repr(normalizer).encode())}
        folder = RunFolder(tmp_path / "run", sign(ORGANISER, local_run().manifest.model_copy(update=changes)))
        folder.save_manifest()
        if data is None:
            source.write_text("".join(json.dumps({"text": each, "password": "x"}) + "\n" for each in texts))
            prepare.data = data = OwnData([str(source)], [], tmp_path)
            data.open_for(folder.id, folder.config)
        node = SimpleNamespace(
            context=SimpleNamespace(folder=folder),
            heartbeat=SimpleNamespace(presence=SimpleNamespace()),
            fetcher=SimpleNamespace(fetch=fetch),
        )
        return uvloop.run(data.text_for(node, ResourceLimits(disk_bytes=disk_bytes)))

    return prepare


def in_place_of_the_child(monkeypatch, code):
    monkeypatch.setattr(own_data, "COMMAND", (sys.executable, "-c", code))


def test_a_conversations_reasoning_counts_among_its_bytes():
    turns = [{"role": "user", "content": "17*23?"}, {"role": "assistant", "content": "391", "thinking": "so " * 2000}]
    assert _bytes_in(Conversation(turns)) > 6000


def test_a_tokenizer_can_neither_repeat_a_secret_nor_drop_the_rest(prepare, documents):
    texts = [each[:300] for each in documents[:20]]
    text = prepare([*texts, "my pin is 4711"], tokenizers.normalizers.Replace("4711", "4711" * 1000))
    assert text.tokenized.documents == (20,) and "distrust the run's tokenizer" in text.tokenized.notes[1]
    assert text.tokens_of(local_run().phase, 0) > 5000  # so it read `text`, and not the field that the run names
    with pytest.raises(DipacoError, match="The tokenizer loses"):
        prepare(texts, tokenizers.normalizers.Replace(tokenizers.Regex("[^0-9]"), ""))


@pytest.mark.long
def test_too_much_text_or_too_little_is_refused_with_a_remedy(prepare):
    with pytest.raises(DipacoError, match="--max-disk-gb"):
        prepare(disk_bytes=100)
    with pytest.raises(DipacoError, match="too little text"):
        prepare(["one document " * 100])


def test_a_failure_after_a_reshard_leaves_the_volunteer_on_the_sample(prepare, monkeypatch):
    assert prepare()
    in_place_of_the_child(monkeypatch, "raise SystemExit(3)")
    assert prepare(normalizer=tokenizers.normalizers.NFC(), data=prepare.data) is None


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import signal; signal.pause()", "took over"),
        ("import os; os.abort()", "died"),
        ("print('x' * 100_000)", "something else than a report"),
        ("pass", "handed back can't be used"),
        ("""print('{"error": "\\\\u001b[2Jbad"}')""", r"^\?\[2Jbad$"),
        ("import os; print('{\"error\": \"%s\"}' % ('HF_TOKEN' in os.environ))", "^False$"),
    ],
)
def test_a_child_that_hangs_dies_or_lies_gives_one_message(prepare, monkeypatch, code, message):
    monkeypatch.setenv("HF_TOKEN", "made up")
    monkeypatch.setattr(own_data, "BATCH_SECONDS", 0.2 if "pause" in code else 60)
    in_place_of_the_child(monkeypatch, code)
    with pytest.raises(DipacoError, match=message):
        prepare()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit on memory")
def test_the_child_has_no_network_and_limited_memory():
    code = """
import socket
from dipaco.workflows.tokenize_own import confine
server = socket.create_server(("127.0.0.1", 0))
confine(2 * 10**9)
for attempt in (lambda: socket.socket().connect(server.getsockname()), lambda: bytes(3 * 10**9)):
    try:
        attempt()
    except (PermissionError, MemoryError) as error:
        print(type(error).__name__)
"""
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert output.split() == ["PermissionError", "MemoryError"]


def some_documents(numbers, length=98):
    return [np.random.default_rng(number).integers(1, 257, length) for number in numbers]


def test_token_files_that_dont_fit_the_run_are_refused(tmp_path):
    config = local_run().config
    text = own_text_of(tmp_path, config, some_documents(range(10)), [0] * 10)
    (file,) = text.tokenized.index.files()
    text.tokenized.check(text.store, config, file.size)
    outside = text.store.put(text.store.get(file)[:-2] + b"\xff\xff")
    for paths, most in [(({33: (file,)},), 10), (({33: (outside,)},), 1e9), (({64: (file,)},), 1e9), (({}, {}), 1e9)]:
        with pytest.raises(Invalid):
            text.tokenized.model_copy(update={"index": ShardIndex(paths=paths)}).check(text.store, config, most)


def test_passes_outlast_a_restart_and_stay_with_the_documents_that_stay(tmp_path):
    run = local_run()
    text = own_text_of(tmp_path, run.config, some_documents(range(10)), [0] * 10)
    batches, seen = OwnBatches(text, run.phase, 0), []
    while batches.has_more:
        seen.append(batches.take())
    assert len(seen) in (4 * 29, 4 * 29 + 1)
    assert not OwnBatches(OwnText(tmp_path, text.tokenized, run.config), run.phase, 0).has_more
    for numbers, epochs in [(range(10), 4), (range(40), 1), (range(40, 50), 0)]:
        edited = own_text_of(tmp_path, run.config, some_documents(numbers), [0] * len(numbers), origin=str(numbers))
        assert edited.epochs_of(run.phase, 0) == pytest.approx(epochs, abs=0.05)


def test_the_order_of_batches_is_a_secret_of_the_machine(tmp_path):
    run = local_run()
    made = own_text_of(tmp_path, run.config, some_documents(range(30)), [0] * 30)
    readers = [OwnBatches(OwnText(tmp_path, made.tokenized, run.config), run.phase, 0) for _ in range(2)]
    one, other = (np.concatenate([each.take() for _ in range(4)]) for each in readers)
    assert not np.array_equal(one, other)
