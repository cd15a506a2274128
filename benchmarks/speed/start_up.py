"""Seconds from the command to the end of a restarted volunteer's first step, on loopback. Exits non-zero over 15."""

import subprocess
import sys
import time
from statistics import median

from benchmarks.common import new_run, parser_for, print_header, print_row
from tests.support.processes import LOOPBACK, Swarm

MOST_SECONDS = 15
IMPORTS = "import os, torch; from transformers import LlamaForCausalLM; os._exit(0)"
UNTIL_A_STEP = """
import os
from tests.support.hooks import STEP, wrap
from dipaco.cli.main import main
wrap(STEP, lambda call, *_: (call(), os._exit(0)))
main()
"""


def seconds_of(*arguments):
    began = time.monotonic()
    subprocess.run([sys.executable, "-c", *map(str, arguments)], check=True, capture_output=True)
    return time.monotonic() - began


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    settings = ["training.tokens_per_path=1000000000", "seed_model.steps=0"]
    with new_run(arguments, *settings, preset="demo") as scratch, Swarm(scratch) as swarm:
        _, address = swarm.bootstrap(scratch / "seed")
        (peer := swarm.join("peer", address)).wait_for("has our", times=4)
        peer.kill()
        join = ["join", "--initial-peers", address, "--state-dir", peer.home, "--host-maddrs", LOOPBACK]
        turns = [(seconds_of(IMPORTS), seconds_of(UNTIL_A_STEP, *join)) for _ in range(arguments.turns)]
    imports, restarts = zip(*turns, strict=True)
    rows = {"Importing torch and a transformers model, s": imports, "A restart, s": restarts}
    print_header("", "Median", "Least to most")
    for title, values in (rows | {"Ratio": [restart / plain for plain, restart in turns]}).items():
        print_row(title, f"{median(values):.2f}", f"{min(values):.2f} to {max(values):.2f}")
    if median(restarts) > MOST_SECONDS:
        sys.exit("The target is missed.")


if __name__ == "__main__":
    main()
