"""Does DiPaCo pay? Held-out perplexity against dense training, DiLoCo and two controls. The same command resumes."""

import argparse
import gzip
import json
import math
import queue
import sys
from pathlib import Path

from benchmarks.alone import a_worker_on_each_core
from benchmarks.quality.grid import SWEEP, Grid
from benchmarks.quality.report import plot, tables
from benchmarks.quality.trial import Laboratory
from dipaco.data.sources import Sources
from dipaco.data.survey import Survey
from dipaco.model.device import cores
from dipaco.run.errors import DipacoError
from dipaco.run.events import silent
from dipaco.run.files import write_atomically
from dipaco.run.presets import load_config


def parse():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    add = parser.add_argument
    add("--data", nargs="+", required=True, help="any sources that `init` takes")
    add("--out", type=Path, default=Path("quality"), help="for the runs, results, table and plot")
    add("--config", default="demo", help="a preset or a file")
    add("--set", action="append", default=[], help="change a setting of every arm")
    add("--tokens", type=int, default=600_000, help="for each peer")
    add("--seeds", type=int, default=3)
    add("--trials", type=int, default=3, help="to tune each arm")
    add("--domain", nargs=2, metavar=("NAME", "FILE"), help="also score the JSON lines of FILE whose source is NAME")
    add("--full", action="store_true", help="every arm and seed in every cell, each tuned by itself: for a GPU")
    add("--arms", nargs="*", help="run only these now; with none, just write the table and plot")
    add("--peers", nargs="+", type=int, default=SWEEP, choices=SWEEP, help="run only these now")
    add("--device", default="cpu")
    return parser.parse_args()


def main():
    arguments = parse()
    settings = (f"training.tokens_per_path={arguments.tokens}", "growth.at=[]", *arguments.set)
    config = load_config(arguments.config, settings)
    documents = sum(1 for _ in Survey(Sources(arguments.data, config.data).parts, silent, math.inf))
    domain, file = arguments.domain or (None, None)
    texts = texts_of(domain, Path(file)) if domain else ()
    require_same(arguments.out, [arguments.config, *settings, documents, domain, len(texts)])
    laboratory = Laboratory(arguments.out, arguments.config, tuple(arguments.data), texts, arguments.device)
    grid = Grid(laboratory, settings, documents, arguments.seeds, arguments.trials, arguments.full)
    known = list(grid.arms(SWEEP[0]))
    if unknown := set(arguments.arms or ()) - set(known):
        raise DipacoError(f"There is no arm {min(unknown)!r}. Give some of: {', '.join(known)}.")
    run_all(grid, known if arguments.arms is None else arguments.arms, arguments.peers)
    (arguments.out / "table.md").write_text(table := tables(grid, domain))
    print(table)
    plot(grid, arguments.out / "plot.png")


def texts_of(domain, file):
    with (gzip.open if file.suffix == ".gz" else open)(file, "rb") as lines:
        texts = tuple(each["text"] for each in map(json.loads, lines) if each.get("source") == domain)
    if not texts:
        raise DipacoError(f"No line of {file} has the source {domain!r}. Check the name.")
    return texts


def require_same(out, question):
    file = out / "question.json"
    if not file.exists():
        write_atomically(file, json.dumps(question).encode())
    if (before := json.loads(file.read_text())) != question:
        raise DipacoError(f"{out} has results for other settings or data ({before}). Give those, or another --out.")


def run_all(grid, arms, peers):
    """Tuning decides what comes next, so the list of trials is made anew after each."""
    laboratory, running, ended = grid.laboratory, set(), queue.SimpleQueue()
    workers = cores()  # on a GPU too, as most of a small model's round is the processor's work
    with a_worker_on_each_core(workers) as pool:
        while True:
            for trial in grid.next_trials(arms, peers):
                being_founded = not laboratory.is_founded(trial) and any(each.shape == trial.shape for each in running)
                if len(running) < workers and trial not in running and not being_founded:
                    running.add(trial)
                    print(f"Running {trial.name}", file=sys.stderr, flush=True)
                    pool.apply_async(laboratory.run, [trial], callback=ended.put, error_callback=ended.put)
            if not running:
                return
            if isinstance(outcome := ended.get(), BaseException):
                raise outcome
            running.remove(outcome)


if __name__ == "__main__":
    try:
        main()
    except DipacoError as error:
        sys.exit(f"error: {error}")
