"""`join --data`: real volunteers train on their own files, and nothing of those leaves them."""

import hashlib
import json
import re
import signal
import urllib.request
from contextlib import suppress
from functools import partial

import pytest
import uvloop

from dipaco.data.own_text import Tokenized
from dipaco.dht.daemon import Listening
from dipaco.dht.network import Network
from dipaco.dht.transfer import Downloads
from dipaco.dht.wire import PeerFailed
from dipaco.run.folder import RunFolder
from dipaco.run.keys import Key
from dipaco.run.store import Store
from dipaco.run.token_layout import HEADER_BYTES, bucket_tokens
from dipaco.storage.logs import load_logs
from tests.support.chats import chats_of, save_instruct
from tests.support.own_text import leak, record_all_that_is_sent
from tests.support.pretrained import settings
from tests.support.processes import free_port, run_folder_of, wait_until

LOCAL = ("data.allow_local=true", "swarm.access=open", "training.round_seconds=2")
SPENT = "The run needs more"


def write_records(file, records):
    file.parent.mkdir(exist_ok=True)
    file.write_text("".join(json.dumps(each) + "\n" for each in records))
    return file


def work_of(process):
    logs = load_logs(RunFolder.open(run_folder_of(process)))
    return [each.body for log in logs.values() if log.rules.slot == 0 for each in log.contributions_after(0)]


def tokenized_by(process):
    (folder,) = (process.home / "own-text").iterdir()
    return Tokenized.parse((folder / "tokenized.json").read_bytes()), Store(folder / "blobs")


class Search:
    """Finds pieces of a volunteer's text and token files, hashes of them, and its files' names."""

    def __init__(self, volunteer, source, texts, public):
        tokenized, store = tokenized_by(volunteer)
        files = tokenized.index.files()
        contents = [store.get(file) for file in files]
        digests = [hashlib.sha256(each).digest() for each in (source.read_bytes(), *contents)]
        digests += [bytes.fromhex(each) for each in (tokenized.origin, *(file.id for file in files))]
        needles = {
            "text": [text[at : at + 24].encode() for text in texts for at in range(0, len(text) - 24, 24)],
            "tokens": [each[at : at + 32] for each in contents for at in range(HEADER_BYTES, len(each) - 32, 128)],
            "hash": [form for each in digests for form in (each[:8], each.hex()[:16].encode())],
            "name": [source.stem.encode(), source.parent.name.encode()],
        }
        self._needles = {kind: [each for each in found if each not in public] for kind, found in needles.items()}
        assert all(len(self._needles[kind]) > len(found) / 2 for kind, found in needles.items())

    def __call__(self, *haystacks):
        return {kind for kind, found in self._needles.items() if any(n in each for n in found for each in haystacks)}


def bytes_under(folder):
    return b"".join(str(file).encode() + file.read_bytes() for file in folder.rglob("*") if file.is_file())


def ask_for(blobs, listen, home, target):
    """Return those that the node hands out to somebody who knows their hashes."""

    async def ask():
        peer = Key.load(home / "identity.key").id
        async with Network(Listening()) as network:
            await network.dial([f"{listen}/p2p/{peer}"])
            for blob in blobs:
                with suppress(PeerFailed):
                    await Downloads(network, Store(target)).fetch(blob, [peer])

    uvloop.run(ask())
    return set(filter(Store(target).has, blobs))


def test_no_text_token_hash_or_name_leaves_a_volunteer(cli, swarm, documents, tmp_path):
    sample = write_records(tmp_path / "sample.jsonl", ({"text": each[:200]} for each in documents[:40]))
    changes = settings(*LOCAL, "model.experts=[1]", "seed_model.steps=2", "training.inner_steps=8")
    made = cli("init", run := tmp_path / "run", "--config", "tiny", "--data", sample, *changes)
    assert "goes to every volunteer" in made.out and "by heart" not in made.err
    assert "learn it by heart" in cli("train", run, code=1).err
    texts = [" ".join(each[300:700].split()) for each in documents[-60:] if len(each) > 700][:12]
    source = write_records(tmp_path / "my-diaries" / "never-tell.jsonl", [*({"entry": t} for t in texts), {"entry": 7}])
    public = bytes_under(run / "blobs") + sample.read_bytes()
    founder, address = swarm.bootstrap(run)
    journal, listen, port = tmp_path / "sent", free_port(), free_port().rpartition("/")[2]
    recording = {"listen": listen, "prepare": partial(record_all_that_is_sent, journal)}
    reading = settings("data.text_field=entry", "data.skip_bad_records=true")
    volunteer = swarm.join("volunteer", address, "--data", source, *reading, "--metrics", port, **recording)
    volunteer.wait_for(SPENT)
    assert "never-tell.jsonl, line 13" in volunteer.output and "can still reveal" in volunteer.output
    metrics = (
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics").read()
    )
    assert b"step_loss" not in metrics

    # It has read its text four times without telling the loss, and then the sample four times. A contribution with
    # steps on both tells no loss either, and how many of the sample's it has depends on how soon merges come.
    (tokenized, store), folder = tokenized_by(volunteer), RunFolder.open(run)
    config, own = folder.config, tokenized.index.files()
    trained = float(re.search(rb"^dipaco_trained_tokens_total\S* (\S+)", metrics, re.MULTILINE)[1])
    wait_until(lambda: config.step_tokens * sum(each.steps for each in work_of(founder)) == trained, "the last merge")
    private, sampled = 4 * sum(bucket_tokens(config, tokenized.index.paths[0])), 4 * folder.phase.shard_tokens(0)
    assert config.training.tokens_per_path == 102_400
    assert private + sampled <= trained <= private + sampled + 2 * config.step_tokens
    assert config.step_tokens * sum(each.steps for each in work_of(founder) if each.loss is None) >= private

    search = Search(volunteer, source, texts, public)
    asked = partial(ask_for, [*own, folder.manifest.tokenizer], listen, volunteer.home)
    kinds = (SPENT.encode(), b"DPCU", b"dipaco/2 contribution", b"dipaco/2 heartbeat")
    wait_until(lambda: all(each in journal.read_bytes() for each in kinds), "messages of every kind")
    sent = journal.read_bytes()  # a refusal may repeat the hash that was asked for
    assert search(sent, metrics) == set()
    assert asked(tmp_path / "got") == {folder.manifest.tokenizer}
    volunteer.signal(signal.SIGINT)
    volunteer.popen.wait()

    cli("publish", run_folder_of(volunteer), tmp_path / "mirror")
    server, _ = swarm.bootstrap(name="volunteer", **recording)
    assert asked(tmp_path / "got again") == {folder.manifest.tokenizer}
    server.signal(signal.SIGINT)
    server.finish()
    assert search(bytes_under(tmp_path / "mirror"), bytes_under(run_folder_of(volunteer))) == set()
    assert search(journal.read_bytes()) <= {"hash"}

    # A bare `join` has the same text, still spent. With a leak planted in it, the search finds every kind.
    words, journal = f"{source} {texts[0][:200]} {own[0].id}", tmp_path / "leaked"
    again = swarm.node("volunteer", "join", listen=listen, prepare=partial(leak, journal, words))
    again.wait_for(SPENT)
    assert "leaves 0 to train on" in again.output and "Tokenizing" not in again.output
    assert asked(tmp_path / "got at last") >= set(own)
    wait_until(lambda: search(journal.read_bytes()) == {"text", "tokens", "hash", "name"}, "the planted leak")
    assert store.folder.parent.parent.stat().st_mode & 0o077 == 0


def test_data_is_refused_unread_in_a_run_that_does_not_allow_it(swarm, make_run, tmp_path):
    _, address = swarm.bootstrap(make_run())
    volunteer = swarm.join("volunteer", address, "--data", tmp_path / "absent")
    assert volunteer.popen.wait() == 1
    assert "data.allow_local=true" in volunteer.output and "absent" not in volunteer.output
    assert not (volunteer.home / "last-join.json").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--set", "data.text_field=body"], "Give both"),
        (["--data", "texts", "--set", "training.learning_rate=1"], "only data.text_field"),
        (["--data", "hf://owner/name"], "Download it first"),
    ],
)
def test_bad_flags_are_refused_before_any_connection(cli, tmp_path, words, message):
    address = f"{free_port()}/p2p/{Key.generate().id}"
    assert message in cli("join", "--initial-peers", address, "--state-dir", tmp_path, *words, code=1).err


@pytest.mark.long
def test_own_text_lasts_through_a_split_a_pause_an_edit_and_a_reshard(cli, swarm, make_run, documents, tmp_path):
    run = make_run(
        *LOCAL, "model.experts=[2]", "growth.at=[0.0001]", "training.tokens_per_path=1e8", "data.max_epochs=1"
    )
    records = [{"text": each[:400][::-1]} for each in documents[:200]]
    source = write_records(tmp_path / "own.jsonl", records[:150])
    _, address = swarm.bootstrap(run)
    volunteer = swarm.join("volunteer", address, "--data", source)
    volunteer.wait_for("The experts have split")
    volunteer.wait_for("has been read as often as is safe")
    assert volunteer.output.count("Tokenizing") == 1
    cli("pause", "--state-dir", volunteer.home)
    volunteer.wait_for("Now paused")
    write_records(source, records)
    cli("resume", "--state-dir", volunteer.home)
    volunteer.wait_for("Read 200 documents")
    cli("reshard", run, "--set", "router.features=tokens")
    volunteer.wait_for("Read 200 documents", times=2)
    source.unlink()
    cli("reshard", run, "--set", "router.features=embeddings")
    volunteer.wait_for("only the run's public sample is read")
    volunteer.wait_for("has our", times=volunteer.output.count("has our") + 1)
    assert sum(each.tokens for each in work_of(volunteer) if each.loss is None) < 200 * 400 + 4 * 10_240


@pytest.mark.long
def test_own_conversations_train_adapters(cli, swarm, documents, tmp_path):
    save_instruct(tmp_path / "base", documents)
    chats = [{"messages": each} for each in chats_of(documents, 200)]
    sample, own = (
        write_records(tmp_path / "sample.jsonl", chats[:100]),
        write_records(tmp_path / "own.jsonl", chats[100:]),
    )
    changes = settings(
        *LOCAL,
        f"model.init_from={tmp_path / 'base'}",
        "model.adapter_rank=2",
        "model.experts=[2]",
        "model.context=256",
        "training.batch_size=2",
        "training.tokens_per_path=10240",
    )
    cli("init", tmp_path / "run", "--config", "tiny", "--data", sample, *changes)
    _, address = swarm.bootstrap(tmp_path / "run")
    volunteer = swarm.join("volunteer", address, "--data", own)
    volunteer.finish()
    assert "Read 100 documents of yours, and kept 100" in volunteer.output
    assert any(each.loss is None for each in work_of(volunteer))
