"""`init`, `train`, `eval`, `generate`, `status` and `verify` on one machine, and bad input to any command."""

import json
import shutil
import signal
import socket
from functools import partial

import pytest

from dipaco.run.folder import RunFolder
from dipaco.storage.states import States
from dipaco.training.trainer import Trainer
from tests.support.commands import BRIEF, LEARNING, call_main
from tests.support.hooks import slow_training
from tests.support.processes import digests_of, wait_until
from tests.support.protocol_world import key

SHORT = ("training.inner_steps=4", "training.tokens_per_path=5120")  # two and a half rounds
PEER = key(0).id


@pytest.fixture(scope="module")
def unbroken(make_run, tmp_path_factory):
    folder = shutil.copytree(make_run(*SHORT), tmp_path_factory.mktemp("unbroken") / "run")
    assert call_main("train", folder) == 0
    return folder


def perplexity(cli, *arguments):
    return json.loads(cli("eval", *arguments, "--json").out)["perplexity"]


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_init_shows_progress_starves_no_shard_and_ends_with_the_next_command(cli, corpus, tmp_path):
    folder = tmp_path / "new place" / "run"
    result = cli("init", folder, "--config", "tiny", "--data", corpus)
    assert "Training the seed model: 40 of 40" in result.err and "0.06 Mbit/s each way" in result.out
    assert result.out.splitlines()[-1] == f"dipaco-peer bootstrap '{folder}'"
    tokens = [shard.tokens for shard in RunFolder.open(folder).manifest.shards]
    assert len(tokens) == 4 and min(tokens) > 0.7 * sum(tokens) / 4  # so that each has held-out text
    assert sorted(child.name for child in folder.iterdir()) == ["blobs", "manifest", "preparation", "ticket"]
    cli("verify", folder)


def test_train_lowers_perplexity_and_eval_repeats_exactly(cli, make_run, copy, corpus):
    cli("train", trained := copy(make_run(*LEARNING)))
    score = perplexity(cli, trained)
    assert score == perplexity(cli, trained) < 0.7 * perplexity(cli, make_run(*LEARNING))
    assert perplexity(cli, trained, "--split", "test") != score
    (part := trained.with_name("part.jsonl")).write_text("".join(corpus.read_text().splitlines(True)[:50]))
    assert json.loads(cli("eval", trained, "--data", part, "--json").out)["documents"] == 50
    assert len(cli("generate", trained, "def ", "--tokens", 20).out) > 20


def test_status_of_a_folder_comes_from_its_logs(cli, make_run, trained_run):
    before, after = (json.loads(cli("status", folder, "--json").out) for folder in (make_run(*BRIEF), trained_run))
    assert (before["complete"], after["complete"], before["run"]) == (False, True, after["run"])
    assert [module["round"] for module in before["modules"] + after["modules"]] == [0] * 4 + [10] * 4
    assert [peer["tokens_merged"] for peer in after["peers"]] == [4 * 10_240]
    assert "level1-expert1" in cli("status", trained_run).out


def test_train_killed_and_stopped_gives_the_digests_of_an_unbroken_run(cli, make_run, trained_run, copy, swarm):
    folder = copy(make_run(*BRIEF))
    allowance = folder.with_name("allowance")
    allowance.write_text("30")  # steps, of 80: neither process can finish before its signal
    for rounds, how, code in [(2, signal.SIGKILL, -9), (4, signal.SIGINT, 130)]:
        process = swarm.start("train", "train", folder, prepare=partial(slow_training, folder, 0, allowance))
        wait_until(lambda n=rounds: len(list(folder.glob("modules/level0-expert0/commits/*"))) >= n, "commits")
        process.signal(how)
        assert process.popen.wait() == code
        assert "Traceback" not in process.output
    assert digests_of(folder) != digests_of(trained_run)
    cli("train", folder)
    assert digests_of(folder) == digests_of(trained_run)
    cli("verify", folder)


@pytest.mark.parametrize(("owner", "step", "call"), [(Trainer, "save", 6), (States, "adopt", 6), (States, "adopt", 7)])
def test_train_resumes_from_the_middle_of_a_round(cli, make_run, unbroken, copy, monkeypatch, owner, step, call):
    broken = copy(make_run(*SHORT))
    original, calls = getattr(owner, step), []

    def crashing(self, first, *rest):
        calls.append(first)
        if len(calls) > call:
            raise KeyboardInterrupt
        return original(self, first, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(owner, step, crashing)
        cli("train", broken, code=130)
    cli("train", broken)
    assert digests_of(broken) == digests_of(unbroken)


@pytest.mark.long
@pytest.mark.parametrize(
    "changes",
    [
        ["model.experts=[1]", "training.trainers_per_path=3", "training.tokens_per_path=25600"],
        ["model.experts=[2,1,3]", "model.blocks=3", "model.embedding=private"],
        [
            *["model.embedding=shared", "router.balance=false", "training.optimizer=adamw", "training.schedule=cosine"],
            *["outer.payload=float32", "outer.learning_rate=0.5", "outer.momentum=0.5", "outer.sqrt_paths=true"],
        ],
    ],
    ids=["plain DiLoCo", "three levels", "the paper's choices"],
)
def test_other_shapes_and_recipes_train(cli, make_run, copy, changes):
    start = make_run("training.inner_steps=10", "training.tokens_per_path=12800", *changes)
    cli("train", folder := copy(start))
    cli("verify", folder)
    status = json.loads(cli("status", folder, "--json").out)
    assert {path["tokens_merged"] for path in status["paths"]} == {status["tokens_per_path"]}
    assert perplexity(cli, folder) < 0.95 * perplexity(cli, start)


def test_train_says_when_it_lacks_the_key_or_the_shards(cli, make_run, copy, monkeypatch, tmp_path):
    folder = RunFolder.open(copy(make_run()))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "another machine"))
    assert "needs the key of the run's organiser" in cli("train", folder.path, code=1).err
    folder.store.remove(blob.id for blob in folder.index.files())
    assert "lacks the shards" in cli("train", folder.path, code=1).err


def test_verify_names_any_file_that_is_altered_or_lost(cli, trained_run, copy):
    folder = copy(trained_run)
    for never_served in ("private", "preparation"):
        shutil.rmtree(folder / never_served)
    (folder / "ticket").unlink()
    assert "the 32 merges" in cli("verify", folder).out
    needed = {blob.id for blob in RunFolder.open(folder).files} | {"head", "manifest"}
    for file, content in sorted(contents(folder).items())[::3]:
        middle = len(content) // 2
        file.write_bytes(content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :])
        assert file.name in cli("verify", folder, code=1).err
        if file.name in needed or file.parent.name == "commits":
            file.unlink()
            cli("verify", folder, code=1)
        file.write_bytes(content)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("init NEW --config tiny --data TMP/absent.jsonl", "absent.jsonl does not exist"),
        ("init NEW --config tiny --data CORPUS TMP/empty.txt", "empty.txt is empty"),
        ("init NEW --config tiny --data TMP/few.txt", "few.txt gave 1 different ones, and 4 paths need"),
        ("init NEW --config tiny --data TMP/alike.jsonl --set router.features=tokens", "Too few documents for path"),
        ("init NEW --config tiny --data CORPUS --set model.depth=3", "'model.depth'"),
        ("init NEW --config tiny --data CORPUS --set model.heads=5", "model.heads (5)"),
        ("init NEW --config tiny --data CORPUS --device tpu", "'tpu'"),
        ("init NEW --config huge --data CORPUS", "'huge' is neither a file nor a preset"),
        ("init NEW --config TMP/few.txt --data CORPUS", "few.txt is not valid TOML"),
        ("init NEW --config TMP/empty.txt --data CORPUS", "empty.txt has no settings"),
        ("init RUN --config tiny --data CORPUS", "already holds a run"),
        ("init TMP --config tiny --data CORPUS", "not an empty folder"),
        ("init TMP/few.txt/run --config tiny --data CORPUS", "few.txt"),
        ("demo --out RUN", "already holds a run"),
        ("demo --out NEW --data TMP/absent", "absent does not exist"),
        ("join --initial-peers localhost:1234", "'localhost:1234'"),
        ("join --initial-peers /ip4/127.0.0.1/tcp/1", "'/ip4/127.0.0.1/tcp/1'"),
        ("join --initial-peers /ip4/127.0.0.1/tcp/1/p2p/12D3KooW", "/p2p/12D3KooW'"),
        (f"join --initial-peers /ip4/127.0.0.999/tcp/1/p2p/{PEER}", "127.0.0.999"),
        (f"join --initial-peers /ip4/127.0.0.1/tcp/1/p2p/{PEER} --host-maddrs 8080", "--host-maddrs can't be '8080'"),
        ("bootstrap RUN --announce-maddrs /ip4/127.0.0.1/tcp/0", "--announce-maddrs can't be"),
        ("bootstrap RUN --host-maddrs /ip4/127.0.0.1/tcp/0 /ip4/127.0.0.1/udp/0/quic-v1", "over QUIC"),
        ("bootstrap RUN --announce-maddrs /ip4/127.0.0.1/udp/9/quic-v1/webtransport", "over QUIC"),
        ("bootstrap RUN --host-maddrs /ip4/127.0.0.1/tcp/0,/ip4/127.0.0.1/tcp/0/http", "tcp/0/http'. Give a host"),
        (f"pull NEW --initial-peers /ip4/127.0.0.1/udp/1/quic-v1/p2p/{PEER}", "over QUIC"),
        ("bootstrap --host-maddrs /ip4/127.0.0.1/tcp/0", "holds no run yet"),
        ("dashboard --initial-peers nonsense", "'nonsense'"),
        ("pull NEW --initial-peers nonsense", "'nonsense'"),
        (f"pull NEW --initial-peers /ip4/127.0.0.1/tcp/CLOSED/p2p/{PEER}", "Nobody answered at /ip4/127.0.0.1"),
        ("invite RUN", "needs no invitations"),
        ("revoke RUN 12345678 --offline", "no known key ends in it"),
        ("amend RUN --rotate-key --state-dir TMP", "--initial-peers or --offline"),
        ("status RUN --run 0123456789abcdef", "not 0123456789abcdef"),
        (f"join --initial-peers /ip4/127.0.0.1/tcp/1/p2p/{PEER} --invitation dpi1-AAAA", "cut short or altered"),
        ("bootstrap RUN --host-maddrs /ip4/127.0.0.1/tcp/0 --max-memory-gb 0.1", "--max-memory-gb allows 0.10"),
        ("status RUN --plot TMP/loss.bmp", "End its name in .png"),
        ("config TMP/few.txt", "few.txt is not valid TOML"),
        ("config tiny --write TMP/few.txt", "is never overwritten"),
        ("config tiny --set model.heads=5 --write NEW", "model.heads (5)"),
        ("pause --state-dir NEW", "No volunteer has used"),
        ("doctor --initial-peers nonsense", "'nonsense'"),
        (f"join --initial-peers /ip4/127.0.0.1/tcp/1/p2p/{PEER} --device cpu --max-gpu-gb 4", "caps a CUDA card"),
        ("status", "either a run's DIR or --initial-peers"),
        ("eval RUN --data TMP/one.txt", "two tokens or more"),
        *[(f"{name} TMP", "holds no run") for name in ("train", "eval", "status", "verify", "bootstrap")],
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(cli, corpus, make_run, tmp_path, arguments, named):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "few.txt").write_text("One short document.")
    (tmp_path / "one.txt").write_text("a")
    (tmp_path / "alike.jsonl").write_text("".join(f'{{"text": "{"a b " * 50}{number}"}}\n' for number in range(60)))
    places = {"NEW": tmp_path / "new" / "run", "TMP": tmp_path, "CORPUS": corpus, "RUN": make_run()}
    before = contents(tmp_path), contents(places["RUN"])
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name, value in {**places, "CLOSED": closed.getsockname()[1]}.items():
            arguments = arguments.replace(name, str(value))
        result = cli(*arguments.split(), code=1)
    assert result.err.count("error: ") == 1 and named in result.err.splitlines()[-1]
    assert (contents(tmp_path), contents(places["RUN"])) == before
    assert not (tmp_path / "new").exists()


def test_an_init_that_is_stopped_or_killed_leaves_no_run(cli, corpus, tmp_path, swarm):
    folder = tmp_path / "run"
    arguments = ["init", folder, "--config", "tiny", "--data", corpus]
    for how in (signal.SIGTERM, signal.SIGKILL):
        process = swarm.start("init", *arguments, "--set", "seed_model.steps=100000")
        wait_until(lambda: list(folder.glob("*/sample/*")), "the seed model's data")
        process.signal(how)
        process.popen.wait()
        assert folder.exists() == (how == signal.SIGKILL)
        assert "holds no run" in cli("status", folder, code=1).err
    cli(*arguments)
    cli("verify", folder)
