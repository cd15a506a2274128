"""`prepare` on ever more copies of a corpus, and then a volunteer's wait for data on the largest.

Exits non-zero if memory or time per byte grows by over 20% with the corpus, if `prepare` has under 70% of the speed
per core of tokenizing and featurising alone, or if the volunteer waits for data over 1% of its time.
"""

import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.alone import CPU, a_worker_on_each_core
from benchmarks.common import parser_for, print_header, print_row, text_for
from benchmarks.speed.feeding import shares_of_waiting
from dipaco.data.sources import Sources
from dipaco.data.survey import Survey
from dipaco.model.device import compute_repeatably, cores
from dipaco.routing.router import featurise
from dipaco.run.events import silent
from dipaco.run.folder import RunFolder
from dipaco.run.presets import load_config
from dipaco.workflows.load_model import open_seed_model, open_tokenizer
from tests.support.processes import command

SETTINGS = ("training.tokens_per_path=1000000000",)
BASELINE_CHARACTERS = 15_000_000
PRINT_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
MOST_GROWTH, LEAST_SPEED, MOST_WAITING = 1.2, 0.7, 0.01


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--copies", nargs="+", type=int, default=[1, 3, 10])
    parser.add_argument("--seconds", type=float, default=120, help="to watch each volunteer")
    arguments = parser.parse_args()
    changes = [word for setting in [*SETTINGS, *arguments.set] for word in ("--set", setting)]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["XDG_CONFIG_HOME"] = name
        files, megabytes, sample = write_copies(text_for(arguments, scratch), max(arguments.copies), scratch)
        columns = ["`init`, s", "Its peak, MB", "`prepare`, s", "Its peak, MB", "MB/s a core", "Alone", "Ratio"]
        print_header("Text, MB", *columns)
        rows = []
        for copies in sorted(arguments.copies):
            run, size = scratch / f"run{copies}", copies * megabytes
            init = measure("init", run, "--no-prepare", "--config", "demo", *changes, "--data", *files[:copies])
            before = speed_alone(run, sample)
            seconds, peak = measure("prepare", run)
            speed, alone = size / seconds / cores(), (before + speed_alone(run, sample)) / 2
            print_row(
                *(f"{each:,.0f}" for each in (size, *init, seconds, peak)),
                *(f"{each:.2f}" for each in (speed, alone, speed / alone)),
            )
            rows.append((peak, speed / alone))
        waiting = max(shares_of_waiting(run, arguments.seconds))
    checks = {
        "flat memory": rows[-1][0] <= MOST_GROWTH * rows[0][0],
        "linear time": MOST_GROWTH * rows[-1][1] >= max(ratio for _, ratio in rows),
        "speed per core": rows[-1][1] >= LEAST_SPEED,
        "waiting for data": waiting < MOST_WAITING,
    }
    if missed := [name for name, met in checks.items() if not met]:
        sys.exit(f"Missed: {', '.join(missed)}.")


def write_copies(data, copies, scratch):
    """Each copy's documents end in its number, so that none is a duplicate."""
    texts = list(Survey(Sources(data, load_config("demo", []).data).parts, silent))
    files = [scratch / f"copy{copy}.jsonl.gz" for copy in range(copies)]
    for copy, file in enumerate(files):
        with gzip.open(file, "wt", compresslevel=1, encoding="utf-8") as out:
            out.writelines(json.dumps({"text": f"{text} {copy}"}, ensure_ascii=False) + "\n" for text in texts)
    return files, _megabytes(texts), texts[:: max(1, sum(map(len, texts)) // BASELINE_CHARACTERS)]


def measure(*arguments):
    """Seconds, with the start of Python, and peak memory in MB. A small parent, as its child inherits its peak."""
    started = time.monotonic()
    result = subprocess.run([sys.executable, "-c", PRINT_PEAK, *command(*arguments)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return time.monotonic() - started, int(result.stdout.split()[-1]) * 1024 / 1e6


def speed_alone(run, texts):
    """MB a second on one core, from text in memory to features in memory."""
    with a_worker_on_each_core(most=1) as pool:
        return _megabytes(texts) / pool.apply(_seconds_alone, [run, texts])


def _seconds_alone(run, texts):
    folder = RunFolder.open(run)
    compute_repeatably(folder.config.model, CPU)
    tokenizer, model, started = open_tokenizer(folder), open_seed_model(folder, CPU), time.monotonic()
    for documents in tokenizer.encode_in_batches(texts):
        featurise(model, documents)
    return time.monotonic() - started


def _megabytes(texts):
    return sum(len(text.encode()) for text in texts) / 1e6


if __name__ == "__main__":
    main()
