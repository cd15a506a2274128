"""Simulated volunteers of mixed speeds, and crowds: what counts of their work, and how long the run takes."""

import argparse

from benchmarks.common import print_header, print_row
from tests.simulator.runs import finish

MIXES = [
    ([10], [2.5, 1], "[2,2]", 50),
    ([4], [0.2], "[1]", 100),
    ([2], [0.1], "[1,2]", 50),
    ([1, 1], [0.05, 0.05], "[2,2]", 50),
    ([4] * 5, [0.2], "[1]", 200),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20, help="in a round")
    parser.add_argument("--mixes", type=int, nargs="+", default=range(len(MIXES)), help="which, from 0")
    arguments = parser.parse_args()
    print_header("Fast", "Slow", "Experts", "Counted of the fast", "Of the slow", "Time, against the fast alone")
    for fast, slow, experts, rounds in (MIXES[each] for each in arguments.mixes):
        alone, mixed = (finish(speeds, experts, rounds, arguments.steps) for speeds in (fast, fast + slow))
        shares = (f"{mixed.counted_share(who):.1%}" for who in (slice(len(fast)), slice(len(fast), None)))
        print_row(fast, slow, experts, *shares, f"{mixed.round_lengths / alone.round_lengths:.3f}")


if __name__ == "__main__":
    main()
