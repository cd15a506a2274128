"""Does a real swarm learn as well as lock-step `train` on the same tokens?

For each seed: `init`, then `train` on a copy, then a bootstrap node and `join` processes on loopback. Exits non-zero
if holders disagree, `verify` fails, or the swarm is further from `train` than --tolerance.
"""

import json
import shutil
import sys
import time

from benchmarks.common import new_run, parser_for, print_header, print_row
from tests.support.processes import Swarm, digests_of, run, run_folder_of, status


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--eval-data", nargs="+", help="held-out files (default: the run's validation split)")
    parser.add_argument("--config", default="demo")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--peers", type=int, default=4)
    parser.add_argument("--tolerance", type=float, default=0.02)
    arguments = parser.parse_args()
    print_header("Seed", "Seed model", "`train`", "Swarm", "Perplexity, swarm / `train`", "Tokens", "Time")
    ratios = []
    for seed in arguments.seeds:
        with new_run(arguments, f"seed={seed}", preset=arguments.config) as scratch:
            ratios.append(compare(scratch, seed, arguments))
    if any(abs(ratio - 1) > arguments.tolerance for ratio in ratios):
        sys.exit(f"The swarm is not within {arguments.tolerance:.0%} of `train` on every seed.")


def compare(scratch, seed, arguments):
    start, trained, pulled = scratch / "seed", scratch / "trained", scratch / "pulled"
    shutil.copytree(start, trained)
    train_seconds = timed(lambda: run("train", trained))
    with Swarm(scratch, cold=True) as swarm:
        founder, address = swarm.bootstrap(start)
        peers = [swarm.join(f"peer{number}", address) for number in range(arguments.peers)]
        swarm_seconds = timed(lambda: [peer.finish(seconds=None) for peer in peers])
        run("pull", pulled, "--initial-peers", address)
    run("verify", pulled)
    for holder in [founder, *peers]:
        assert digests_of(run_folder_of(holder)).items() <= digests_of(pulled).items(), "holders disagree"
    data = ["--data", *arguments.eval_data] if arguments.eval_data else []
    before, alone, together = (
        json.loads(run("eval", *model, "--json", *data))["perplexity"]
        for model in ([start, "--milestone", 0], [trained], [pulled])
    )
    ratios = [together / alone, tokens(pulled) / tokens(trained), swarm_seconds / train_seconds]
    print_row(seed, *(f"{value:.2f}" for value in (before, alone, together)), *(f"{value:.3f}" for value in ratios))
    return together / alone


def tokens(folder):
    return sum(path["tokens_merged"] for path in status(folder)["paths"])


def timed(work):
    started = time.monotonic()
    work()
    return time.monotonic() - started


if __name__ == "__main__":
    main()
