"""CPU time to a perplexity: one path under `train`, with all defaults, against the plain loop with tuned AdamW.

Both start from the same random weights and read the same batches, each on one core. The same command resumes.
"""

import argparse
import json
import os
import shutil
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import torch

from benchmarks.alone import CPU, KEY, a_worker_on_each_core, found, perplexity_of, variant_of
from benchmarks.speed.inner_loop import batches_of, seconds_of
from benchmarks.speed.plain import PlainLoop
from dipaco.data.batches import Batches, DataPosition
from dipaco.model.device import choose_device
from dipaco.model.inner import InnerLoop
from dipaco.model.schedule import learning_rate
from dipaco.run.files import write_atomically
from dipaco.run.folder import RunFolder, holds_run
from dipaco.run.presets import load_config, overridden
from dipaco.run.schema import hash_of
from dipaco.training.lock_step import LockStep
from dipaco.workflows.load_model import held_out, open_model, open_seed_model

WARM_UP_SHARE = 0.05  # AdamW wants more than the preset gives Muon
TIMED_EVERY = 20  # of our steps, a plain one is timed too
CURVE_POINTS = 4


def plain_loop(folder, device=CPU):
    """At the faster precision."""
    loops, batches = {}, batches_of(folder.config)
    for precision in (torch.float32, torch.bfloat16):
        loops[precision] = PlainLoop(open_seed_model(folder, device).network, folder.config.training, precision, 2**62)
    times = dict.fromkeys(loops, 0)
    for batch in batches * 4:
        for precision, loop in loops.items():
            times[precision] += seconds_of(partial(loop.step, batch, 0), device)
    return partial(
        PlainLoop, training=folder.config.training, precision=min(times, key=times.get), tokens_at_once=2**62
    )


def steps_of(folder, config):
    batches, place = Batches(folder.store, folder.index.paths[0], config, 0, "train"), DataPosition()
    for tokens in range(0, config.training.tokens_per_path, config.step_tokens):
        batch, place = batches.take(place, tokens)
        yield batch, learning_rate(config, tokens, config.training.tokens_per_path)


def train_adamw(folder, config, device, loop_for):
    model = open_model(folder, device)
    loop = loop_for(model.seed_model())
    losses = torch.stack([loop.step(*each) for each in steps_of(folder, config)]).tolist()
    trained = [model.model.read(slot) for slot in range(len(model.model.mounted))]

    def load_path(path):
        model.load_path(None)
        for slot, weights in enumerate(trained if path is not None else []):
            model.model.write(slot, weights)

    score = replace(model, load_path=load_path).score(held_out(folder, "validation"))
    return {"perplexity": score.perplexity, "curve": [each.mean() for each in np.array_split(losses, CURVE_POINTS)]}


def train_ours(folder, config, name):
    """A shared machine's speed drifts, so the plain loop is timed on the same core, between our steps."""
    plain = plain_loop(folder)(open_seed_model(folder, CPU).network)
    shutil.rmtree(folder.path.with_name(name), ignore_errors=True)
    variant, steps, plain_seconds = variant_of(folder.path, name, config), steps_of(folder, config), []

    def between_steps(*_):
        if (step := next(steps, None)) and next(draws) % TIMED_EVERY == 0:
            plain_seconds.append(seconds_of(partial(plain.step, *step), CPU))

    draws, began = count(1), cpu_seconds()
    LockStep(variant, KEY, CPU, between_steps).run()
    seconds = cpu_seconds() - began - sum(plain_seconds)
    result = {"perplexity": perplexity_of(variant), "seconds": seconds, "plain_step": np.mean(plain_seconds)}
    shutil.rmtree(variant.path)
    return result


def cpu_seconds():
    """The C++ compiler's too."""
    return sum(os.times()[:4])


def run(out, device, job):
    kind, *settings = job
    file = out / f"{kind}-{hash_of(*settings)[:12]}.json"
    if not file.exists():
        folder = RunFolder.open(out / "start")
        config = overridden(folder.config, settings)
        if kind == "plain":
            result = train_adamw(folder, config, device, lambda model: plain_loop(folder, device)(model.network))
        elif kind == "inner":
            result = train_adamw(folder, config, device, lambda model: InnerLoop(model, config))
        else:
            result = train_ours(folder, config, file.stem)
        write_atomically(file, json.dumps({"settings": settings, **result}).encode())
    return json.loads(file.read_text())


def tune(run_all, tokens, warm_up):
    """The rate in steps of two until the best lies between two worse ones, then the other schedule."""

    def job(rate, schedule="cosine"):
        training = {"tokens_per_path": tokens, "warmup_steps": warm_up, "learning_rate": rate, "schedule": schedule}
        return ("plain", "training.optimizer=adamw", *(f"training.{name}={value}" for name, value in training.items()))

    tried, rates = {}, [1e-3, 2e-3, 4e-3]
    while rates:
        tried |= zip(rates, run_all(map(job, rates)), strict=True)
        best = min(tried, key=lambda rate: tried[rate]["perplexity"])
        rates = [rate for rate in (best / 2, best * 2) if rate not in tried]
    return [*tried.values(), *run_all([job(best, "hold"), job(best / 2, "hold")])]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", nargs="+", required=True)
    parser.add_argument("--out", type=Path, required=True, help="for the run and the results")
    parser.add_argument("--config", default="demo")
    parser.add_argument("--tokens", type=int, default=2_400_000, help="for the plain loop")
    parser.add_argument("--shares", type=float, nargs="*", default=[0.5, 0.6, 0.7], help="of those, for ours")
    parser.add_argument("--set", action="append", default=[], help="change a setting of ours")
    parser.add_argument("--tune-on", default="cpu", help="the device for AdamW's runs, which aren't the timed ones")
    arguments = parser.parse_args()
    config = load_config(arguments.config, ["model.experts=[1]", "seed_model.steps=0", "growth.at=[]"])
    if not holds_run(arguments.out / "start"):
        found(arguments.out / "start", config, arguments.data)
    steps = arguments.tokens / config.step_tokens
    with a_worker_on_each_core() as pool:
        run_all = partial(pool.map, partial(run, arguments.out, choose_device(arguments.tune_on)), chunksize=1)
        tried = tune(run_all, arguments.tokens, int(WARM_UP_SHARE * steps))
        best = min(tried, key=lambda each: each["perplexity"])
        lengths = [f"training.tokens_per_path={int(share * arguments.tokens)}" for share in arguments.shares]
        *ours, inner = run_all([*(("train", each, *arguments.set) for each in lengths), ("inner", *best["settings"])])
    report(tried, best, inner, dict(zip(arguments.shares, ours, strict=True)), steps)


def report(tried, best, inner, ours, steps):
    print("| Loop | Settings | Perplexity | Training loss, by quarters |\n|---|---|--:|--:|")
    for name, each in [*(("Plain", each) for each in tried), ("Ours, with AdamW", inner)]:
        curve = ", ".join(f"{loss:.3f}" for loss in each["curve"])
        print(f"| {name} | {' '.join(each['settings'][-2:])} | {each['perplexity']:.1f} | {curve} |")
    print("\n| `train`: share of the tokens | Perplexity | Share of the CPU time | Speed, against plain |")
    print("|--:|--:|--:|--:|")
    times = {share: each["seconds"] / (steps * each["plain_step"]) for share, each in ours.items()}
    for share, each in ours.items():
        print(f"| {share:.0%} | {each['perplexity']:.1f} | {times[share]:.1%} | {share / times[share]:.2f} |")
    points = sorted((each["perplexity"], times[share]) for share, each in ours.items())
    if points and points[0][0] <= best["perplexity"] <= points[-1][0]:
        needed = np.exp(np.interp(np.log(best["perplexity"]), *np.log(points).T))
        print(f"\nIt reaches {best['perplexity']:.1f} in {needed:.1%} of the plain loop's time, by interpolation.")
    else:
        print(f"\nThese --shares don't lie on both sides of {best['perplexity']:.1f}. Give others.")


if __name__ == "__main__":
    main()
