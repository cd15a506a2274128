"""Do a node's caps hold on the wire, and on disk? Needs root.

Homes can reach each other only through a bootstrap node, so it relays. Each case caps one node, and counts the frames
on its interface. Exits non-zero if any window is over a cap.
"""

import math
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from benchmarks.common import new_run, parser_for, print_header, print_row
from dipaco.peer.resources import disk_needed
from dipaco.run.folder import RunFolder
from tests.support.namespaces import sealed_internet
from tests.support.slow_swarm import SlowSwarm

LISTEN = "/ip4/0.0.0.0/tcp/4001"
MODEL = ["model.experts=[1,1]", "model.width=256", "model.mlp_width=512", "model.context=64", "seed_model.steps=0"]
ROUNDS = [
    "training.tokens_per_path=1e9",
    "training.batch_size=1",
    "training.inner_steps=3",
    "training.round_seconds=60",
]
SAMPLE_SECONDS = 0.25
WINDOWS_SECONDS = (1, 10)
CASES = {"Uncapped": None, "A volunteer": "home0", "The relay": "relay"}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--mbit", type=float, default=5, help="the cap each way")
    parser.add_argument("--seconds", type=float, default=90, help="to watch, once both volunteers train")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments, held = parser.parse_args(), True
    columns = [f"{way}, {span}" for way in ("Up", "Down") for span in ("mean", *(f"{s} s" for s in WINDOWS_SECONDS))]
    with new_run(arguments, *MODEL, *ROUNDS, "swarm.screening=false", preset="demo") as scratch:
        print("As shares of the cap: the mean, and the busiest window.\n")
        print_header("Capped", *columns, "Disk, most")
        for name in arguments.cases:
            shares = measure(scratch, name, arguments)
            print_row(name, *(f"{each:.2f}" for each in shares))
            held &= CASES[name] is None or max(shares[2], shares[5], shares[6] * (CASES[name] != "relay")) <= 1
    sys.exit(None if held else f"A cap didn't hold over {WINDOWS_SECONDS[-1]} s.")


def measure(scratch, case, arguments):
    capped, disk = CASES[case], 1.05 * disk_needed(RunFolder.open(scratch / "seed").policy)

    def caps(name):
        mbit = ["--max-upload-mbit", arguments.mbit, "--max-download-mbit", arguments.mbit]
        return [] if name != capped else mbit if name == "relay" else [*mbit, "--max-disk-gb", disk / 1e9]

    with sealed_internet() as internet, SlowSwarm(scratch / case) as swarm:
        how = {"listen": LISTEN, "netns": internet.public("relay").netns}
        relay, address = swarm.bootstrap(
            shutil.copytree(scratch / "seed", scratch / case / "run"), *caps("relay"), name="relay", **how
        )
        nodes = {"relay": relay}
        swarm.allow_steps(0)  # these rounds outrun the cap, so a capped node that began later would never catch up
        for name in ("home0", "home1"):
            how = {"listen": LISTEN, "netns": internet.home(name, keeps_ports=False).netns}
            nodes[name] = swarm.join(name, address, *caps(name), **how)
        watched, samples, most, end = nodes[capped or "home0"], [], 0, math.inf
        while (now := time.monotonic()) < end:
            if end == math.inf and all("Now training" in nodes[name].output for name in ("home0", "home1")):
                swarm.allow_steps(math.inf)
                end = now + arguments.seconds
            samples.append([now, *wire_bytes(watched.popen.pid)])
            most = max(most, bytes_in(watched.home))
            time.sleep(SAMPLE_SECONDS)
        for name in ("home0", "home1"):
            nodes[name].wait_for("has our")
    times, *counts = np.array(samples).T
    rates = []
    for count in counts:
        rates.append((count[-1] - count[0]) / (times[-1] - times[0]))
        rates += [max(np.interp(times + span, times, count) - count) / span for span in WINDOWS_SECONDS]
    return [*(8e-6 * rate / arguments.mbit for rate in rates), most / disk]


def wire_bytes(pid):
    """Sent and received. With segments of a real size there would be about 4% more headers."""
    rows = (row.partition(":") for row in Path(f"/proc/{pid}/net/dev").read_text().splitlines())
    counts = next(counts.split() for name, _, counts in rows if name.strip() in ("wan", "eth0"))
    return int(counts[8]), int(counts[0])


def bytes_in(folder):
    total = 0
    for file in folder.rglob("*"):
        with suppress(FileNotFoundError):
            total += 512 * file.lstat().st_blocks
    return total


if __name__ == "__main__":
    main()
