"""Do paths pay? A run that chooses its shape, against tuned DiLoCo with the same peers and tokens. It resumes."""

import argparse
import json
import queue
import sys
from pathlib import Path

from benchmarks.alone import a_worker_on_each_core
from benchmarks.quality.grid import CASES, Grid
from benchmarks.quality.report import tables
from benchmarks.quality.trial import Laboratory, by_source
from dipaco.model.device import cores
from dipaco.run.errors import DipacoError
from dipaco.run.files import write_atomically


def parse():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    add, names = parser.add_argument, [case.name for case in CASES]
    add("--data", nargs="+", required=True, help="JSON Lines with the fields text and source")
    add("--test", type=Path, required=True, help="the same, held out")
    add("--alone", metavar="SOURCE", default="wikipedia", help="for the case with one source")
    add("--out", type=Path, default=Path("quality"), help="for the runs, the results and the tables")
    add("--config", default=str(Path(__file__).with_name("paths.toml")), help="paths_gpu.toml beside it is for a GPU")
    add("--set", action="append", default=[], help="change a setting of both arms")
    add("--seeds", type=int, default=3)
    add("--trials", type=int, nargs=2, default=(4, 3), help="to tune DiLoCo with 4 peers, and from there with 16")
    add("--auto-trials", type=int, default=1, help="for the other arm; the first has the preset's rates")
    add("--cases", nargs="*", default=names, choices=names, help="run only these now; with none, just write the tables")
    add("--device", default="cpu")
    return parser.parse_args()


def main():
    arguments = parse()
    if not 0 < arguments.auto_trials <= min(arguments.trials):
        raise DipacoError(
            "DiLoCo must get at least as many trials. Give --auto-trials from 1 to the least of --trials."
        )
    sizes = [
        {name: len(texts) for name, texts in by_source(*each).items()} for each in (arguments.data, [arguments.test])
    ]
    if "alone" in arguments.cases and not all(arguments.alone in each for each in sizes):
        raise DipacoError(f"--data or --test has no source {arguments.alone!r}. Give --alone one that both have.")
    laboratory = Laboratory(arguments.out, arguments.config, tuple(arguments.data), arguments.device, arguments.test)
    budgets = {"diloco": arguments.trials, "auto": (arguments.auto_trials,) * 2}
    grid = Grid(laboratory, tuple(arguments.set), arguments.seeds, budgets, arguments.alone)
    require_same(arguments.out, [Path(arguments.config).name, *arguments.set, arguments.alone, *sizes])
    run_all(grid, arguments.cases)
    (arguments.out / "table.md").write_text(table := tables(grid))
    print(table)


def require_same(out, question):
    file = out / "question.json"
    if not file.exists():
        write_atomically(file, json.dumps(question).encode())
    if (before := json.loads(file.read_text())) != question:
        raise DipacoError(f"{out} has results for other settings or data ({before}). Give those, or another --out.")


def run_all(grid, cases):
    """Tuning decides what comes next, so the list of trials is made anew after each."""
    laboratory, running, ended = grid.laboratory, set(), queue.SimpleQueue()
    workers = cores()  # on a GPU too, as most of a small model's round is the processor's work
    with a_worker_on_each_core(workers) as pool:
        while True:
            for trial in grid.next_trials(cases):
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
