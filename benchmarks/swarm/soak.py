"""A thousand short rounds with churn: does anything but the log grow?

A bootstrap node and one volunteer stay throughout, and are weighed. Exits non-zero if, from the first quarter of the
run to the last, memory grows by over 5%, or descriptors, threads or files other than the log's by over a half.
A fork may add a history for `recover` at any time, so those are counted apart, against their limit.
"""

import shutil
import sys
from functools import partial
from statistics import median

import psutil

from benchmarks.common import Visitors, new_run, output_of, parser_for, print_header, print_row
from dipaco.storage.replaced import MOST_KEPT
from tests.support.slow_swarm import ONE_PATH, SlowSwarm, daemon_of, round_of

SAMPLES = 40
SAMPLES_PER_ROW = 4
MOST_GROWTH = {"Memory, MB": 1.05, "Daemon, MB": 1.5, "Descriptors": 1.5, "Threads": 1.5, "Other files, MB": 1.5}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=1000)
    parser.add_argument("--visitors", type=int, default=2)
    parser.add_argument("--stay", type=float, default=20, help="a visitor's mean stay, in rounds")
    parser.add_argument("--step-seconds", type=float, default=0.2, help="added to each step")
    arguments = parser.parse_args()
    with new_run(arguments, *ONE_PATH, "training.round_seconds=1") as scratch, SlowSwarm(scratch) as swarm:
        founder, address = swarm.bootstrap(scratch / "seed")
        join = partial(swarm.join, address=address, step_seconds=arguments.step_seconds)
        watched = {"volunteer": join("stayer"), "bootstrap node": founder}
        visitors = Visitors(join, arguments.visitors, arguments.stay, seed=0)
        samples = {name: [] for name in watched}
        for sample in range(1, SAMPLES + 1):
            target = sample * arguments.rounds / SAMPLES
            visitors.follow(partial(round_of, founder), lambda target=target: round_of(founder) >= target)
            for name, process in watched.items():
                samples[name].append({"round": round_of(founder), **weigh(process)})
            for gone in (each for each in visitors.everyone if each.popen.poll() is not None):
                shutil.rmtree(gone.home, ignore_errors=True)
        output_of(scratch, "pull", scratch / "pulled", "--initial-peers", address)
        output_of(scratch, "verify", scratch / "pulled")
    print(f"{visitors.departures} departures. `verify` accepts the result.")
    if grown := [f"{name}: {what}" for name, rows in samples.items() for what in report(name, rows)]:
        sys.exit(f"Not flat: {'; '.join(grown)}.")


def weigh(process):
    itself, daemon, sizes = psutil.Process(process.popen.pid), daemon_of(process), {True: 0, False: 0}
    histories = set(process.home.glob("**/private/replaced/*"))
    for file in (each for each in process.home.rglob("*") if each.parent not in histories):
        try:
            sizes[file.parent.name == "commits"] += file.stat().st_size if file.is_file() else 0
        except FileNotFoundError:
            continue
    return {
        "Memory, MB": itself.memory_info().rss / 1e6,
        "Daemon, MB": daemon.memory_info().rss / 1e6,
        "Descriptors": itself.num_fds() + daemon.num_fds(),
        "Threads": itself.num_threads(),
        "Other files, MB": sizes[False] / 1e6,
        "Logs, MB": sizes[True] / 1e6,
        "Replaced histories": len(histories),
    }


def report(name, rows):
    """Returns what grew."""
    print()
    columns = list(rows[0])[1:]
    print_header(f"The {name}, to round", *columns)
    for start in range(0, SAMPLES, SAMPLES_PER_ROW):
        some = rows[start : start + SAMPLES_PER_ROW]
        print_row(some[-1]["round"], *(f"{median(row[column] for row in some):.4g}" for column in columns))
    first, last = rows[: SAMPLES // 4], rows[-SAMPLES // 4 :]
    limits = {column: most * median(row[column] for row in first) for column, most in MOST_GROWTH.items()}
    limits["Replaced histories"] = MOST_KEPT
    return [column for column, limit in limits.items() if median(row[column] for row in last) > limit]


if __name__ == "__main__":
    main()
