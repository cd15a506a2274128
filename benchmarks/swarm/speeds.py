"""Volunteers of mixed speeds: what counts of their work, and how long the run takes."""

import math
import time

from benchmarks.common import new_run, parser_for, print_header, print_row
from tests.support.hooks import beside
from tests.support.simulator.runs import finish
from tests.support.slow_swarm import SlowSwarm, id_of, logs_of

MIXES = [
    ([10], [2.5, 1], "[2,2]", 50),
    ([4], [0.2], "[1]", 100),
    ([2], [0.1], "[1,2]", 50),
    ([1, 1], [0.05, 0.05], "[2,2]", 50),
    ([4] * 5, [0.2], "[1]", 200),
]


REAL_STEP_SECONDS = 0.03  # of the fastest


def real(arguments, speeds):
    """Returns the seconds from the first step to the last commit, and each volunteer's share that counts."""
    settings = "training.tokens_per_path=512000", "training.round_seconds=8"
    with new_run(arguments, *settings) as scratch, SlowSwarm(scratch) as swarm:
        founder, address = swarm.bootstrap(scratch / "seed")
        swarm.allow_steps(0)
        peers = [
            swarm.join(f"peer{at}", address, step_seconds=REAL_STEP_SECONDS / each) for at, each in enumerate(speeds)
        ]
        for peer in peers:
            peer.wait_for("Now training")
        swarm.allow_steps(math.inf)
        started = time.time()
        for peer in peers:
            peer.finish(seconds=None)
        logs, credit = logs_of(founder), {each["owner"]: each["tokens"] for each in swarm.status(address)["credit"]}
        steps = [len(beside(peer.home, "steps").read_text().splitlines()) for peer in peers]
        shares = [credit.get(id_of(peer), 0) / (512 * count) for peer, count in zip(peers, steps, strict=True)]
        return max(log.latest_ms for log in logs.values()) / 1000 - started, shares


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--real", action="store_true", help="three real volunteers on `tiny`, with paced steps")
    parser.add_argument("--steps", type=int, default=20, help="in a round")
    parser.add_argument("--mixes", type=int, nargs="+", default=range(len(MIXES)), help="which, from 0")
    arguments = parser.parse_args()
    if arguments.real:
        (alone, _), (mixed, shares) = real(arguments, [1]), real(arguments, [1, 0.25, 0.1])
        print_header("Counted at full speed", "At 25%", "At 10%", "Time, against the first alone")
        return print_row(*(f"{each:.1%}" for each in shares), f"{mixed / alone:.3f}")
    print_header("Fast", "Slow", "Experts", "Counted of the fast", "Of the slow", "Time, against the fast alone")
    for fast, slow, experts, rounds in (MIXES[each] for each in arguments.mixes):
        alone, mixed = (finish(speeds, experts, rounds, arguments.steps) for speeds in (fast, fast + slow))
        shares = (f"{mixed.counted_share(who):.1%}" for who in (slice(len(fast)), slice(len(fast), None)))
        print_row(fast, slow, experts, *shares, f"{mixed.round_lengths / alone.round_lengths:.3f}")


if __name__ == "__main__":
    main()
