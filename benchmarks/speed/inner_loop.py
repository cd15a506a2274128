"""Tokens a second of the inner loop, against a plain transformers loop on the same model, batches and threads."""

import argparse
import os
import time
from statistics import median
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.speed.plain import PlainLoop
from dipaco.model.device import choose_device, describe, precision_for
from dipaco.model.inner import InnerLoop
from dipaco.model.memory import fits_for
from dipaco.model.path import PathModel, parameter_shapes
from dipaco.run.presets import load_config, overridden
from dipaco.run.topology import build_topology

RATE = 1e-4
OURS = [("muon", "never"), ("muon", "always"), ("adamw", "always")]


def model_of(config, device):
    return PathModel(config.model, build_topology(config, parameter_shapes(config.model)), device)


def batches_of(config):
    """One of each length. Speed doesn't depend on the text."""
    numbers, vocabulary = np.random.default_rng(0), config.model.vocabulary
    return [numbers.integers(vocabulary, size=(config.step_tokens // each, each + 1)) for each in config.buckets]


def seconds_of(work, device):
    """On a CPU that is the time of all threads over their number, which other programs disturb less."""
    clock = (lambda: time.process_time() / torch.get_num_threads()) if device.type == "cpu" else time.perf_counter
    began = clock()
    work()
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return clock() - began


def peak_flops(device, precision):
    size = 2048 if device.type == "cpu" else 8192
    matrix = torch.randn(size, size, device=device).to(precision)
    return 2 * size**3 / min(seconds_of(lambda: matrix @ matrix, device) for _ in range(10))


def flops_a_token(config):
    """The model's own: no optimiser, no recomputation, and half of the attention scores."""
    model = config.model
    products = model.path_parameters - (not model.tie_embeddings) * model.vocabulary * model.width
    return 6 * products + 6 * model.blocks * model.width * np.mean(config.buckets)


def loops_of(config, device):
    at_once = fits_for(config, device)[0].tokens
    for precision in dict.fromkeys([torch.float32, precision_for(config.model, device)]):
        name = f"Plain, {str(precision).removeprefix('torch.')}"
        yield name, PlainLoop(model_of(config, device).network, config.training, precision, at_once)
    yield f"{name}, compiled", PlainLoop(model_of(config, device).network, config.training, precision, at_once, True)
    for optimizer, wish in OURS:
        with patch.dict(os.environ, DIPACO_COMPILE=wish):
            loop = InnerLoop(model_of(config, device), overridden(config, [f"training.optimizer={optimizer}"]))
        yield f"Ours, {optimizer}, {'compiled' if wish == 'always' else 'uncompiled'}", loop


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="demo")
    parser.add_argument("--set", action="append", default=[], help="change a setting of the run")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--turns", type=int, default=15, help="the loops take turns, so that noise hits them alike")
    parser.add_argument("--repeats", type=int, default=1, help="of each length in a turn")
    arguments = parser.parse_args()
    config, device = load_config(arguments.config, arguments.set), choose_device(arguments.device)
    torch.set_num_threads(arguments.threads)
    loops, batches = dict(loops_of(config, device)), batches_of(config) * arguments.repeats

    def turn():
        return {
            name: seconds_of(lambda loop=loop: [loop.step(batch, RATE) for batch in batches], device)
            for name, loop in loops.items()
        }

    first, turns = turn(), [turn() for _ in range(arguments.turns)]
    usual = {name: median(each[name] for each in turns) for name in loops}
    baseline = min((name for name in loops if name.startswith("Plain")), key=usual.get)
    peak = peak_flops(device, precision_for(config.model, device))
    print(f"{arguments.config} on {describe(device)}, {fits_for(config, device)[0]}, peak {peak / 1e12:.3g} TFLOP/s\n")
    print("| Loop | Tokens/s | Against the fastest plain one | Middle 80% | Share of the peak | Start, s |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, seconds in usual.items():
        speed = len(batches) * config.step_tokens / seconds
        low, middle, high = np.percentile([each[baseline] / each[name] for each in turns], [10, 50, 90])
        print(
            f"| {name} | {speed:,.0f} | {middle:.2f} | {low:.2f} to {high:.2f} | "
            f"{speed * flops_a_token(config) / peak:.1%} | {max(0, first[name] - seconds):.0f} |"
        )


if __name__ == "__main__":
    main()
