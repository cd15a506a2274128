"""CPU time to a perplexity: one path under `train`, with all defaults, against the plain loop with tuned AdamW.

Both start from the same random weights and read the same batches, each on one core. The plain loop is tuned on the
first seed. The same command resumes.
"""

import argparse
import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.alone import CPU, ONE_PATH, a_worker_on_each_core, found, perplexity_of, scratch_variant
from benchmarks.speed.whole_train import plain_loop, steps_of, timed_train
from dipaco.model.device import choose_device
from dipaco.run.files import write_atomically
from dipaco.run.folder import RunFolder, holds_run
from dipaco.run.presets import load_config, overridden
from dipaco.run.schema import hash_of
from dipaco.workflows.load_model import held_out, open_model

WARM_UP_SHARE = 0.05  # AdamW wants more than the preset gives Muon


def train_plain(folder, config, device):
    model = open_model(folder, device)
    loop = plain_loop(folder, device)(model.seed_model().network)
    for each in steps_of(folder, config):
        loop.step(*each)
    trained = [model.model.read(slot) for slot in range(len(model.model.mounted))]

    def load_path(path):
        model.load_path(None)
        for slot, weights in enumerate(trained if path is not None else []):
            model.model.write(slot, weights)

    return {"perplexity": replace(model, load_path=load_path).score(held_out(folder, "validation")).perplexity}


def train_ours(folder, config, name):
    with scratch_variant(folder.path, name, config) as variant:
        seconds, baselines = timed_train(variant, CPU, ["uncompiled"])
        return {"perplexity": perplexity_of(variant), "seconds": seconds, "plain_step": baselines["uncompiled"].step}


def run(out, device, job):
    seed, kind, *settings = job
    file = out / f"{kind}-{seed}-{hash_of(*settings)[:12]}.json"
    if not file.exists():
        folder = RunFolder.open(out / f"start-{seed}")
        config = overridden(folder.config, settings)
        result = train_plain(folder, config, device) if kind == "plain" else train_ours(folder, config, file.stem)
        write_atomically(file, json.dumps({"settings": settings, **result}).encode())
    return json.loads(file.read_text())


def tune(run_all, seed, tokens, warm_up):
    """The rate in steps of two until the best lies between two worse ones, then the other schedule."""

    def job(rate, schedule="cosine"):
        training = {"tokens_per_path": tokens, "warmup_steps": warm_up, "learning_rate": rate, "schedule": schedule}
        return (seed, "plain", *(f"training.{name}={value}" for name, value in training.items()))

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
    parser.add_argument("--tokens", type=int, default=1_200_000, help="for the plain loop")
    parser.add_argument("--shares", type=float, nargs="*", default=[0.3, 0.38], help="of those, for ours")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--set", action="append", default=[], help="change a setting of ours")
    parser.add_argument("--tune-on", default="cpu", help="the device for AdamW's runs, which aren't the timed ones")
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        config = load_config(arguments.config, [*ONE_PATH, f"seed={seed}"])
        if not holds_run(arguments.out / f"start-{seed}"):
            found(arguments.out / f"start-{seed}", config, arguments.data)
    steps = arguments.tokens / config.step_tokens
    lengths = [f"training.tokens_per_path={int(share * arguments.tokens)}" for share in arguments.shares]
    with a_worker_on_each_core() as pool:
        run_all = partial(pool.map, partial(run, arguments.out, choose_device(arguments.tune_on)), chunksize=1)
        tried = tune(run_all, arguments.seeds[0], arguments.tokens, int(WARM_UP_SHARE * steps))
        print("| The plain loop | Perplexity |\n|---|--:|")
        for each in tried:
            print(f"| {' '.join(each['settings'][-2:])} | {each['perplexity']:.1f} |", flush=True)
        best = min(tried, key=lambda each: each["perplexity"])["settings"]
        print("\n| Seed | Plain | `train`: perplexity at a share of the time | Time to the plain loop's |")
        print("|--:|--:|---|--:|")
        for seed in arguments.seeds:
            plain, *ours = run_all(
                [(seed, "plain", *best), *((seed, "train", each, *arguments.set) for each in lengths)]
            )
            report(seed, plain["perplexity"], ours, steps)


def report(seed, target, ours, steps):
    points = sorted((each["perplexity"], each["seconds"] / (steps * each["plain_step"])) for each in ours)
    needed = "give --shares that lie on both sides"
    if points and points[0][0] <= target <= points[-1][0]:
        needed = f"{np.exp(np.interp(np.log(target), *np.log(points).T)):.1%}"
    runs = ", ".join(f"{perplexity:.1f} at {time:.1%}" for perplexity, time in points)
    print(f"| {seed} | {target:.1f} | {runs} | {needed} |", flush=True)


if __name__ == "__main__":
    main()
