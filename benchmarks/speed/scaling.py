"""`train` on ranks: its speed from one rank to two, and each rank's peak memory from 4 to 64 paths. Linux only.

Each rank has one core. The text is made up, as neither figure depends on it.
"""

import argparse
import re
import shutil
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.alone import CPU, KEY
from benchmarks.common import print_header, print_row
from benchmarks.speed.large_run import make_run
from dipaco.run.events import silent
from dipaco.run.folder import RunFolder
from dipaco.run.presets import load_config
from dipaco.training.lock_step import LockStep
from dipaco.training.synchronous import Synchronous
from tests.support.ranks import call_on_ranks, take_a_core

WAYS = {
    "2x2 paths": (LockStep, "model.experts=[2,2]", 1),
    "2x2 paths, synchronous": (Synchronous, "model.experts=[2,2]", 1),
    "One path that both share": (LockStep, "model.experts=[1]", 2),
}
LARGER = ["model.width=256", "model.mlp_width=512", "training.inner_steps=1", "training.tokens_per_path=128"]


def train(world, kind, path):
    take_a_core(world.rank)
    rounds, began = kind(RunFolder.open(path), KEY, CPU, silent, world), time.perf_counter()
    rounds.run()
    peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return time.perf_counter() - began, peak


def on_a_copy(start, ranks, kind):
    copy = shutil.copytree(start, start.with_name("copy"))
    results = call_on_ranks(ranks, train, kind, copy)
    shutil.rmtree(copy)
    return results


def measure_speed(scratch, turns):
    demo = load_config("demo")
    steps = [f"training.batch_size={demo.training.batch_size}", f"model.context={demo.model.context}"]
    print_header("Way", "One rank, s", "Two, s", "Speed-up", "Least to most")
    for number, (title, (kind, shape, rounds)) in enumerate(WAYS.items()):
        settings = [*steps, shape, f"training.tokens_per_path={rounds * demo.round_tokens}"]
        start = make_run(scratch / f"way{number}", "demo", settings).path
        times = [[max(on_a_copy(start, ranks, kind))[0] for ranks in (1, 2)] for _ in range(turns)]
        gains = [one / two for one, two in times]
        medians = (f"{median(each):.2f}" for each in (*zip(*times, strict=True), gains))
        print_row(title, *medians, f"{min(gains):.2f} to {max(gains):.2f}")


def measure_memory(scratch):
    print_header("Paths", "Whole model, MB", "Rank 0, MB", "Rank 1, MB", "Against 4 paths")
    peaks = {}
    for experts in (2, 4, 8):
        folder = make_run(scratch / f"experts{experts}", "demo", [*LARGER, f"model.experts=[{experts},{experts}]"])
        whole = sum(4 * folder.topology.slots[slot].size for slot in folder.modules.values())
        peaks[experts] = [peak for _, peak in on_a_copy(folder.path, 2, LockStep)]
        sizes = (f"{each / 1e6:.0f}" for each in (whole, *peaks[experts]))
        print_row(experts**2, *sizes, f"{max(peaks[experts]) / max(peaks[2]):.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=3, help="for the speed; 0 measures only the memory")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.turns:
            measure_speed(Path(scratch), arguments.turns)
            print()
        measure_memory(Path(scratch))


if __name__ == "__main__":
    main()
