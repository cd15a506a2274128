"""What a path takes of cards of several sizes. One large card stands in for them, with its allocator capped."""

import argparse
import multiprocessing
import os
import resource

import torch

from benchmarks.speed.inner_loop import RATE, batches_of, model_of, seconds_of
from dipaco.model.inner import InnerLoop
from dipaco.model.memory import cap_memory, kernels_for, require_room
from dipaco.run.errors import DipacoError
from dipaco.run.footprint import pass_bytes, state_bytes
from dipaco.run.presets import load_config

CUDA = torch.device("cuda")


def measure(config, gigabytes, wish):
    os.environ["DIPACO_COMPILE"] = wish
    cap_memory(CUDA, gigabytes * 1e9)
    try:
        require_room(config, CUDA)
    except DipacoError as error:
        return [str(error)]
    inner, batches = InnerLoop(model := model_of(config, CUDA), config), batches_of(config)
    first = inner.fits[0]
    for batch in (batches[0], batches[-1]):
        inner.step(batch, RATE)
    model.losses(batches[-1][:8])  # a probe
    seconds = seconds_of(lambda: inner.step(batches[-1], RATE), CUDA)
    reckoned = state_bytes(config) + pass_bytes(config, inner.fits[0], kernels_for(config, CUDA))
    free, total = torch.cuda.mem_get_info()
    sizes = [reckoned, torch.cuda.max_memory_allocated(), total - free]
    sizes.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
    fit = str(inner.fits[0]) + (" (backed off)" if inner.fits[0] != first else "")
    return [fit, *(f"{each / 1e9:.2f}" for each in sizes), f"{config.step_tokens / seconds:,.0f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="consumer")
    parser.add_argument("--set", action="append", default=[], help="change a setting of the run")
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[3, 4, 6, 12])
    parser.add_argument("--compile", nargs="+", default=["never", "always"], choices=["never", "always"])
    arguments = parser.parse_args()
    config = load_config(arguments.config, arguments.set)
    print("| Card, GB | Compiled | Chosen | Reckoned | Peak of tensors | Whole card | Peak RAM | Tokens/s |")
    print("|--:|---|---|--:|--:|--:|--:|--:|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for wish in arguments.compile:
            for size in arguments.gigabytes:
                print(f"| {size:g} | {wish} |", " | ".join(pool.apply(measure, (config, size, wish))), "|", flush=True)


if __name__ == "__main__":
    main()
