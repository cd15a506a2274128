"""Pins a release: `python tests/golden/make.py CHECKOUT VERSION` runs that checkout's commands and packs the folders.

| Folder | Made by |
|---|---|
| `init` | `init`, with a split scheduled |
| `split` | `train` on a copy, stopped after the split |
| `pulled` | `pull --with-data`, from a swarm that completed the run |
| `bootstrap`, `volunteer` | The state folders of a second swarm, stopped with Ctrl-C before the split |
| `invited` | `init` of an invited run, then `invite` |
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path

HERE = Path(__file__).parent.resolve()
SETTINGS = [
    *("model.experts=[1,2]", "model.width=8", "model.mlp_width=16", "model.vocabulary=300", "growth.at=[0.5]"),
    *("data.held_out_documents=20", "training.inner_steps=8", "training.batch_size=4", "training.round_seconds=4"),
    "training.tokens_per_path=61440",
]
LOOPBACK = ["--host-maddrs", "/ip4/127.0.0.1/tcp/0"]
PREPARE = """
from pathlib import Path
from dipaco.cli.demo_text import write_python_text
from dipaco.run.keys import Key, organiser_key_path
write_python_text(Path("text.jsonl"), 150_000)
Key(bytes(range(32))).save(organiser_key_path())
"""
TRAIN_PAST_THE_SPLIT = """
from contextlib import suppress
from dipaco.api import Run
def stop(stage, done, total):
    if done > 0.7 * total:
        raise InterruptedError
with suppress(InterruptedError):
    Run("split").train(stop)
"""


def run(*words):
    return subprocess.run([sys.executable, *words], check=True, stdout=subprocess.PIPE, text=True).stdout


def command(*words):
    return run("-m", "dipaco", *words)


def node(kind, state, *words):
    line = [sys.executable, "-m", "dipaco", kind, *words, "--state-dir", state, *LOOPBACK]
    return subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def wait_for(process, words, times=1):
    for _ in range(times):
        line = next(line for line in process.stdout if words in line)
    return line


def stop(*processes):
    for process in processes:
        process.send_signal(signal.SIGINT)
        process.communicate()


def make_folders():
    run("-c", PREPARE)
    settings = [word for setting in SETTINGS for word in ("--set", setting)]
    command("init", "init", "--config", "tiny", "--data", "text.jsonl", *settings)
    command("init", "invited", "--config", "tiny", "--data", "text.jsonl", *settings, "--set", "swarm.access=invited")
    shutil.copytree("init", "split")
    run("-c", TRAIN_PAST_THE_SPLIT)

    founder = node("bootstrap", "first", shutil.copytree("init", "served"))
    address = wait_for(founder, "dipaco-peer join").split()[-1]
    for each in [node("join", name, "--initial-peers", address, "--threads", "1") for name in ("one", "two")]:
        each.communicate()
    command("pull", "pulled", "--initial-peers", address, "--with-data")
    stop(founder)

    founder = node("bootstrap", "bootstrap", shutil.copytree("init", "served again"))
    address = wait_for(founder, "dipaco-peer join").split()[-1]
    volunteer = node("join", "volunteer", "--initial-peers", address, "--threads", "1", "--name", "volunteer")
    wait_for(volunteer, "has our", times=8)
    stop(volunteer, founder)
    return command("invite", "invited", "--days", "3650", "--initial-peers", address).split()[-1]


def report(folder):
    status = json.loads(command("status", str(folder), "--json"))
    return {
        "complete": status["complete"],
        "digests": {each["name"]: each["digest"] for each in status["modules"]},
        "tokens_merged": [each["tokens_merged"] for each in status["paths"]],
        "credit": {each["owner"]: each["tokens"] for each in status["credit"]},
    }


def without_owner(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main(checkout, version):
    os.environ["PYTHONPATH"] = str(Path(checkout).resolve())
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        os.environ.update(HOME=scratch, XDG_CONFIG_HOME=f"{scratch}/config", XDG_DATA_HOME=f"{scratch}/data")
        facts = {"invitation": make_folders()}
        for name in ("init", "split", "pulled"):
            facts[name] = report(name) | {"perplexity": json.loads(command("eval", name, "--json"))["perplexity"]}
        facts |= {name: report(next(Path(name).glob("runs/*"))) for name in ("bootstrap", "volunteer")}
        with tarfile.open(HERE / f"format-{version}.tar.xz", "w:xz") as archive:
            for name in ("init", "split", "pulled", "bootstrap", "volunteer", "invited"):
                archive.add(name, filter=without_owner)
    (HERE / f"format-{version}.json").write_text(json.dumps(facts, indent=2) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
