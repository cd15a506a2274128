"""Runs seeds of the simulator. One seed alone is replayed with all that its nodes print.

Outcomes are kept until the code changes, so the same command goes on where it was stopped.
"""

import argparse
import os
import sys
from pathlib import Path

from tests.support import REPOSITORY
from tests.support.simulator.batch import run_seeds, summary
from tests.support.simulator.faults import simulate


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.support.simulator", description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int, nargs="?", help="how many seeds")
    parser.add_argument("--processes", type=int, default=len(os.sched_getaffinity(0)), help="default: one a core")
    parser.add_argument("--outcomes", type=Path, default=REPOSITORY / ".simulate", help="the folder that keeps them")
    arguments = parser.parse_args()
    if arguments.count is None:
        world = simulate(arguments.first, echo=True)
        print(f"No promise was broken. Trace {world.trace.hexdigest()[:16]}.")
        return
    seeds = range(arguments.first, arguments.first + arguments.count)
    outcomes = run_seeds(seeds, arguments.outcomes, arguments.processes)
    print(summary(seeds, outcomes))
    sys.exit(len(outcomes) < len(seeds) or any(each.failure for each in outcomes))


if __name__ == "__main__":
    main()
