"""`init --no-prepare`, `prepare` in independent jobs, and signing what they wrote."""

import errno
import fcntl
import gzip
import json
import os
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest
import torch

from dipaco.data.preparation import Preparation
from dipaco.data.splits import NearCopies
from dipaco.data.token_files import decode_tokens
from dipaco.run.folder import RunFolder
from dipaco.run.token_layout import layout_of
from dipaco.workflows.load_model import held_out, open_dispatcher, open_tokenizer
from tests.support.commands import call_main
from tests.support.hooks import hang_while_preparing
from tests.support.processes import digests_of

SETTINGS = ["seed_model.steps=5", "training.inner_steps=4", "training.tokens_per_path=4096", "data.file_tokens=4000"]
DOCUMENTS = 300


def init(folder, sources, *settings, prepare=False):
    changes = [word for setting in (*SETTINGS, *settings) for word in ("--set", setting)]
    return ["init", folder, "--config", "tiny", "--data", sources, *changes, *([] if prepare else ["--no-prepare"])]


@pytest.fixture(scope="module")
def texts(documents):
    return [text[: 300 + 7 * number] for number, text in enumerate(documents[:DOCUMENTS])]


@pytest.fixture(scope="module")
def sources(texts, tmp_path_factory):
    """Ten files of two kinds."""
    folder = tmp_path_factory.mktemp("sources")
    for number in range(10):
        lines = "".join(json.dumps({"text": text}) + "\n" for text in texts[30 * number : 30 * number + 30]).encode()
        name, content = (".jsonl.gz", gzip.compress(lines)) if number % 2 else (".jsonl", lines)
        (folder / f"{number}{name}").write_bytes(content)
    return folder


@pytest.fixture(scope="module")
def draft(sources, tmp_path_factory):
    folder = tmp_path_factory.mktemp("draft") / "run"
    assert call_main(*init(folder, sources)) == 0
    return folder


@pytest.fixture(scope="module")
def in_one_job(draft, tmp_path_factory):
    folder = shutil.copytree(draft, tmp_path_factory.mktemp("one") / "run")
    assert call_main("prepare", folder) == call_main("train", folder) == 0
    return folder


@pytest.fixture
def folder(draft, tmp_path):
    return shutil.copytree(draft, tmp_path / "run")


@pytest.fixture(autouse=True)
def no_scheduler(monkeypatch):
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)


def job(folder, shard, shards):
    return ["prepare", folder, "--num-shards", shards, "--shard-id", shard]


def shards_of(cli, folder):
    return json.loads(cli("status", folder, "--json").out)["shards"]


def streams_of(path):
    """Every token of each path and bucket, wherever the files end."""
    run = RunFolder.open(path)
    return {
        (number, length): np.concatenate(
            [decode_tokens(run.store.get(file), layout_of(run.config, length), 10**6) for file in files]
        ).tolist()
        for number, buckets in enumerate(run.index.paths)
        for length, files in buckets.items()
    }


@pytest.mark.parametrize("shards", [1, 3, 23])
def test_any_number_of_jobs_in_any_order_and_without_a_key_trains_the_same_model(
    cli, folder, in_one_job, monkeypatch, tmp_path, shards
):
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("XDG_CONFIG_HOME", str(tmp_path / "no keys"))
        for shard in reversed(range(shards)):
            cli(*job(folder, shard, shards))
        assert "needs the key of the run's organiser" in cli("train", folder, code=1).err
    assert not (tmp_path / "no keys").exists()
    assert f"Read {DOCUMENTS} documents" in cli("train", folder).err
    assert streams_of(folder) == streams_of(in_one_job)
    assert digests_of(folder) == digests_of(in_one_job) != {}
    rows = [(each["part"], each["first"], each["end"]) for shard in shards_of(cli, folder) for each in shard["rows"]]
    assert [(part, row) for part, first, end in rows for row in range(first, end)] == [
        divmod(n, 30) for n in range(300)
    ]
    cli("verify", folder)


def test_init_alone_makes_the_same_model(cli, sources, in_one_job, tmp_path):
    cli(*init(tmp_path / "run", sources, prepare=True))
    cli("train", tmp_path / "run")
    assert digests_of(tmp_path / "run") == digests_of(in_one_job)


@pytest.fixture
def large_sources(texts, tmp_path):
    """Fifteen files of one size, of which `init` reads the even ones if it may scan 1 MB."""
    (sources := tmp_path / "sources").mkdir()
    for number in range(15):
        records = (json.dumps({"text": text}).ljust(8000) for text in texts[20 * number : 20 * number + 20])
        (sources / f"{number:02}.jsonl").write_text("\n".join(records))
    return sources


def test_a_job_can_skip_a_bad_record_that_init_never_saw_and_outlives_its_sources(cli, large_sources, tmp_path):
    damaged, folder = large_sources / "01.jsonl", tmp_path / "run"
    damaged.write_text(damaged.read_text().replace('\n{"text"', '\n{!text"', 1))
    cli(*init(folder, large_sources, "data.scan_mb=1"))
    assert "--set data.skip_bad_records=true" in cli(*job(folder, 0, 2), code=1).err
    assert "01.jsonl" in cli(*job(folder, 0, 2), "--set", "data.skip_bad_records=true").out
    shutil.rmtree(large_sources)
    assert "already finished" in cli(*job(folder, 0, 2)).out
    assert "can't be opened" in cli(*job(folder, 1, 2), code=1).err


def test_jobs_divide_sources_that_init_only_sampled(cli, large_sources, tmp_path):
    sources = large_sources
    one, many = tmp_path / "one", tmp_path / "many"
    assert "from 8 of the 15 files" in cli(*init(one, sources, "data.scan_mb=1")).out
    shutil.copytree(one, many)
    cli("prepare", one)
    os.utime(sources / "01.jsonl")
    assert "01.jsonl was modified" in cli(*job(many, 0, 4), code=1).err
    for shard in range(4):
        cli(*job(many, shard, 4), "--data", sources)
    for folder in (one, many):
        assert f"Read {DOCUMENTS} documents" in cli("publish", folder, f"{folder}-mirror", "--expose-text").err
    assert streams_of(one) == streams_of(many)


def test_each_document_is_in_its_path_once_unless_it_is_held_out(cli, in_one_job, texts):
    run, cpu = RunFolder.open(in_one_job), torch.device("cpu")
    tokenizer, dispatcher = open_tokenizer(run), open_dispatcher(run, cpu)
    starts = [
        (path, tokens[at : at + 64])
        for (path, length), tokens in streams_of(in_one_job).items()
        if length == 64
        for at in range(0, len(tokens), 65)
    ]
    found = {
        text: [path for path, start in starts if start == document[:64].tolist()] == dispatcher.route([document])
        for text, document in zip(texts, tokenizer.encode(texts), strict=True)
        if sum(other[:80] == text[:80] for other in texts) == 1
    }
    absent = {text for text, is_there in found.items() if not is_there}
    validation, test = (set(held_out(run, split)) & found.keys() for split in ("validation", "test"))
    near_copies = NearCopies(Preparation(run).plan_holding_out([]).sketches)
    assert validation | test <= absent and len(absent) <= 4 * len(held_out(run, "test"))
    assert all(text in near_copies for text in absent)
    status = json.loads(cli("status", in_one_job, "--json").out)
    assert [each["sequences"] * (each["length"] + 1) for each in status["buckets"]] == [
        len(tokens) for tokens in streams_of(in_one_job).values()
    ]


@pytest.mark.parametrize("loses", ["nothing", "its spool", "its record"])
def test_a_killed_job_shows_no_half_shard_and_is_resumed_or_rebuilt(cli, folder, in_one_job, swarm, loses):
    cli(*job(folder, 0, 2))
    running = swarm.start("job", *job(folder, 1, 2), prepare=hang_while_preparing)
    running.wait_for("hanging")
    assert [(each["state"], each["bytes"] > 0) for each in shards_of(cli, folder)] == [
        ("finished", True),
        ("running", True),
    ]
    assert "Another job is preparing shard 1" in cli(*job(folder, 1, 2), code=1).err
    assert "still to finish: 1." in cli("prepare", folder).out
    assert "(running: 1)" in cli("train", folder, code=1).err
    running.kill()
    for command in (["train", folder], ["bootstrap", folder], ["publish", folder, folder.with_name("mirror")]):
        assert "(missing: 1)" in cli(*command, code=1).err
    work = folder / "preparation" / "shard-00001.part"
    assert {file.suffix for file in work.rglob("*") if file.is_file()} == {".part"}
    if loses == "its spool":
        shutil.rmtree(*work.glob("spool-*"))
    elif loses == "its record":
        os.truncate(work / "record.json.part", 100)
    cli(*job(folder, 1, 2))
    record = json.loads((folder / "preparation" / "shard-00001.json").read_text())
    assert len(record["earlier_jobs"]) == (loses == "nothing")
    assert f"Read {DOCUMENTS} documents" in cli("train", folder).err
    assert streams_of(folder) == streams_of(in_one_job)
    assert not list(folder.rglob("*.part"))
    cli("verify", folder)


def test_without_locks_a_second_job_on_a_shard_still_gives_the_right_tokens(
    cli, folder, in_one_job, swarm, monkeypatch
):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    swarm.start("job", "prepare", folder, prepare=hang_while_preparing).wait_for("hanging")
    monkeypatch.setattr(fcntl, "flock", no_locks)
    cli("prepare", folder)
    cli("train", folder)
    assert streams_of(folder) == streams_of(in_one_job)


def test_jobs_run_side_by_side(cli, folder, in_one_job, swarm):
    for process in [swarm.start(f"job{shard}", *job(folder, shard, 3)) for shard in range(3)]:
        process.finish()
    cli("train", folder)
    assert digests_of(folder) == digests_of(in_one_job)


def test_a_finished_shard_is_left_alone_until_a_file_of_it_is_lost(cli, folder):
    def files():
        return {file: file.stat().st_mtime_ns for file in folder.rglob("*") if file.is_file()}

    before = files()
    cli(*job(folder, 0, 4))
    made = files()
    assert "already finished" in cli(*job(folder, 0, 4)).out
    assert files() == made
    next(file for file in made.keys() - before.keys() if file.parent.name == "blobs").unlink()
    assert "Shards missing: 0-3." in cli("status", folder).out
    cli(*job(folder, 0, 4))
    assert files().keys() == made.keys()


def test_slurm_names_the_shard_and_the_job(cli, folder, monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "1")
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    cli("prepare", folder, "--num-shards", 8)
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "5")
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "70")
    cli("prepare", folder, "--num-shards", 8)
    made = {each["id"]: (each["job"], each["host"]) for each in shards_of(cli, folder) if each["state"] == "finished"}
    assert made == {1: ("Slurm job 77", socket.gethostname()), 5: ("Slurm job 70_5 (77)", socket.gethostname())}
    assert "(missing: 0,2-4,6,7)" in cli("train", folder, code=1).err


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("--num-shards 4 --shard-id 4", "numbered from 0 to 3"),
        ("--set data.least_bucket=32", "all shards must agree"),
        ("--num-shards 4", "Give --shard-id"),
        ("--shard-id 2", "Give --num-shards"),
        ("--num-shards 90000 --shard-id 0", "the limit is 100,000"),
    ],
)
def test_a_job_that_is_not_one_of_the_shards_is_refused(cli, folder, arguments, named):
    assert named in cli("prepare", folder, *arguments.split(), code=1).err
    assert "All shards are missing" in cli("status", folder).out


def test_a_job_with_other_settings_is_refused(cli, folder, in_one_job, sources, tmp_path):
    cli(*job(folder, 0, 4))
    assert "begun with --num-shards 4, not 5" in cli(*job(folder, 1, 5), code=1).err
    assert "already prepared" in cli(*job(in_one_job, 1, 5), code=1).err
    cli(*init(tmp_path / "other", sources, "data.least_bucket=32"))
    shutil.copy(tmp_path / "other" / "manifest", folder)
    assert "of another run" in cli(*job(folder, 1, 4), code=1).err


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda file: file.write_bytes(file.read_bytes().replace(b"def", b"fed")), "8.jsonl is not what"),
        (lambda file: file.write_bytes(file.read_bytes() + b'{"text": "more"}'), "8.jsonl is not what"),
        (Path.unlink, "there were 10 files and now are 9"),
    ],
    ids=["same size", "longer", "gone"],
)
def test_moved_sources_are_taken_and_changed_ones_refused(cli, folder, sources, tmp_path, change, named):
    moved = shutil.copytree(sources, tmp_path / "moved", copy_function=shutil.copy)
    cli(*job(folder, 0, 10), "--data", moved)
    change(moved / "8.jsonl")
    assert named in cli(*job(folder, 1, 10), "--data", moved, code=1).err


def test_init_accounts_for_every_record_and_stops_at_a_cap(cli, texts, tmp_path):
    lines = ['{"text": " "}', '{"text": "short"}', "{broken", *(json.dumps({"text": text}) for text in texts)]
    (file := tmp_path / "a.jsonl").write_text("\n".join(lines))
    assert "line 3" in cli(*init(tmp_path / "run", file), code=1).err
    settings = ["data.skip_bad_records=true", "data.max_documents=201", "data.held_out_documents=2"]
    report = cli(*init(tmp_path / "run", file, *settings, prepare=True)).out
    assert "Reading stopped at data.max_documents" in report
    assert "Read 203 documents: kept 193, left out 10." in report and "1 repeat much of a held-out" in report
    assert "6 are held out" in report and "1 have fewer than 16 tokens" in report


def test_a_named_tokenizer_sets_the_vocabulary_and_counts_the_cap(cli, in_one_job, sources, texts, tmp_path):
    tokenizer = open_tokenizer(RunFolder.open(in_one_job))
    (tmp_path / "mine.json").write_bytes(tokenizer.content)
    cap = sum(map(len, tokenizer.encode(texts[:150]))) + 1
    settings = [f"data.tokenizer={tmp_path}/mine.json", f"data.max_tokens={cap}"]
    assert "Read 150 documents" in cli(*init(tmp_path / "run", sources, *settings, prepare=True)).out
    assert open_tokenizer(RunFolder.open(tmp_path / "run")).content == tokenizer.content
    assert "mine.json" not in (tmp_path / "run" / "manifest").read_text()
