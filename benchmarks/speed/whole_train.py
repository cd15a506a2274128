"""Tokens a second of all of `train`, with defaults, against the plain loop on the same model and batches.

Ours includes loading, compiling, payloads, merges, checkpoints and held-out losses. The plain loop only steps.
"""

import argparse
import os
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.alone import CPU, KEY, found
from benchmarks.speed.inner_loop import batches_of, seconds_of
from benchmarks.speed.plain import PlainLoop
from dipaco.data.batches import Batches, DataPosition
from dipaco.model.device import choose_device, precision_for
from dipaco.model.memory import fits_for
from dipaco.model.schedule import learning_rate
from dipaco.run.folder import RunFolder
from dipaco.run.presets import load_config
from dipaco.training.lock_step import LockStep
from dipaco.workflows.load_model import open_seed_model

TIMED_EVERY = 20  # of our steps, a plain one is timed too


@dataclass
class Baseline:
    step: float  # seconds
    compiling: float


def plain_loop(folder, device=CPU):
    """At the faster precision, where the device has a choice."""
    config = folder.config
    loop = partial(PlainLoop, training=config.training, tokens_at_once=fits_for(config, device)[0].tokens)

    def seconds_at(precision):
        step = loop(open_seed_model(folder, device).network, precision=precision).step
        return sum(min(seconds_of(partial(step, batch, 0), device) for _ in range(3)) for batch in batches_of(config))

    reduced = precision_for(config.model, device)
    return partial(loop, precision=reduced if reduced == torch.float32 else min(torch.float32, reduced, key=seconds_at))


def steps_of(folder, config):
    batches, place = Batches(folder.store, folder.index.paths[0], config, 0, "train"), DataPosition()
    for tokens in range(0, config.training.tokens_per_path, config.step_tokens):
        batch, place = batches.take(place, tokens)
        yield batch, learning_rate(config, tokens, config.training.tokens_per_path)


def timed_train(folder, device, kinds, every=TIMED_EVERY):
    """Return our seconds, and a `Baseline` of each kind. A machine's speed drifts, so they step between our steps."""
    clock = cpu_seconds if device == CPU else time.perf_counter
    make, steps = plain_loop(folder, device), enumerate(steps_of(folder, folder.config), 1)
    loops = {kind: make(open_seed_model(folder, device).network, compiled=kind == "compiled") for kind in kinds}
    compiling, times, paused = dict.fromkeys(kinds, 0), {kind: [] for kind in kinds}, []
    if "compiled" in kinds:
        began = clock()
        for batch in batches_of(folder.config):
            loops["compiled"].step(batch, 0)
        compiling["compiled"] = clock() - began

    def between_steps(*_):
        seconds_of(lambda: None, device)  # lets a GPU finish our step
        began, (number, step) = clock(), next(steps, (0, None))
        for kind in kinds if step and number % every == 0 else ():
            times[kind].append(seconds_of(partial(loops[kind].step, *step), device))
        paused.append(clock() - began)

    began = clock()
    LockStep(folder, KEY, device, between_steps).run()
    seconds = clock() - began - sum(paused)
    baselines = {kind: Baseline(np.mean(times[kind]), compiling[kind]) for kind in kinds}
    if "compiled" in kinds:
        baselines["compiled"].compiling -= len(folder.config.buckets) * baselines["compiled"].step
    return seconds, baselines


def cpu_seconds():
    """The C++ compiler's too, and over the number of threads, as in `seconds_of`."""
    return time.process_time() / torch.get_num_threads() + sum(os.times()[2:4])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", nargs="+", required=True)
    parser.add_argument("--config", default="demo")
    parser.add_argument("--set", action="append", default=[], help="change a setting of the run")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--every", type=int, default=TIMED_EVERY, help="our steps for each timed plain one")
    arguments = parser.parse_args()
    config = load_config(arguments.config, ["seed_model.steps=0", *arguments.set])
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder.open(found(Path(scratch) / "run", config, arguments.data))
        config, device = folder.config, choose_device(arguments.device)
        seconds, baselines = timed_train(folder, device, ["uncompiled", "compiled"], arguments.every)
    steps = config.described_paths * -(-config.training.tokens_per_path // config.step_tokens)
    print(f"{config.model.path_parameters:,} parameters, {steps:,} steps: {seconds:.0f} s under `train`\n")
    print("| Plain loop | Its tokens/s | Its compiling, s | Ours against its steps | Against all of it |")
    print("|---|--:|--:|--:|--:|")
    for kind, each in baselines.items():
        print(
            f"| {kind} | {config.step_tokens / each.step:,.0f} | {each.compiling:.0f} | "
            f"{steps * each.step / seconds:.2f} | {(steps * each.step + each.compiling) / seconds:.2f} |"
        )


if __name__ == "__main__":
    main()
