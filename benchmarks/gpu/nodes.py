"""What the parts with real nodes share."""

import json
import math
import sysconfig
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.processes import Swarm, wait_until

MERGED = "has our"  # in a volunteer's log
DOCUMENT_CHARACTERS = 20_000
ENDLESS = ["training.tokens_per_path=1e9", "model.experts=auto"]
# The preset's rounds and warm-up would outlast the test.
CONSUMER = [
    *ENDLESS,
    "seed_model.steps=10",
    "training.warmup_steps=30",
    "data.held_out_documents=200",
    "data.sample_mb=16",
]
TOY = [*ENDLESS, "seed_model.steps=0", "training.least_rounds=1000000", "training.round_seconds=2"]


@contextmanager
def new_swarm(rehearsal):
    """Yield a swarm in a scratch folder. CUDA can't start in a fork."""
    with tempfile.TemporaryDirectory() as scratch, Swarm(Path(scratch), cold=not rehearsal) as swarm:
        yield swarm
        swarm.show_output()


def output_of(swarm, command, *arguments):
    (process := swarm.start(command, command, *arguments)).finish(seconds=None)
    return process.output


def start_run(swarm, preset, settings, megabytes):
    """Make a run on the source of the installed packages, and return its bootstrap node's process and address."""
    left = megabytes * 1e6
    with (corpus := swarm.folder / "python.jsonl").open("w") as out:
        for file in Path(sysconfig.get_path("purelib")).rglob("*.py"):
            left -= out.write(json.dumps({"text": file.read_text("utf-8", "ignore")[:DOCUMENT_CHARACTERS]}) + "\n")
            if left < 0:
                break
    changes = [f"--set={each}" for each in settings]
    output_of(swarm, "init", swarm.folder / "run", "--config", preset, "--data", corpus, *changes)
    return swarm.bootstrap(swarm.folder / "run")


def wait_for(process, text, times=1, meanwhile=lambda: None):
    """Wait for as long as the part's limit allows."""

    def printed():
        assert process.popen.poll() is None, f"{process.home.name} ended without printing {text!r}"
        meanwhile()
        return process.output.count(text) >= times

    wait_until(printed, text, seconds=math.inf, pause=0.25)
