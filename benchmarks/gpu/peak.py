"""The share of a card's 16-bit peak that `consumer` uses with defaults, beside transformers with Liger's kernels.

The peak is the speed of one large matrix product. Each loop has a process of its own, since Liger patches
transformers and `train` makes all of torch deterministic. On a card that holds them all, they compile at the same time,
and are then timed in turn.
"""

import argparse
import multiprocessing
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from statistics import median

import torch
from transformers.integrations.liger import apply_liger_kernel

from benchmarks.common import print_header, print_row
from benchmarks.speed.adapter_memory import in_a_process
from benchmarks.speed.inner_loop import RATE, batches_of, flops_a_token, model_of, peak_flops, seconds_of
from benchmarks.speed.plain import PlainLoop
from dipaco.model.device import choose_device, compute_repeatably, precision_for
from dipaco.model.inner import InnerLoop
from dipaco.model.memory import fits_for
from dipaco.run.presets import load_config

TARGET = 0.35
TURNS = 3
BYTES_OF_A_LOOP = 24e9
JOIN = "Ours, as in `join`"


def ours(config, device, deterministic):
    """A repeatable loop compiles at once, which a volunteer's does a few steps later."""
    if deterministic:
        compute_repeatably(config.model, device)
    return InnerLoop(model_of(config, device), config)


def theirs(config, device, liger, compiled):
    network, precision = model_of(config, device).network.train(), precision_for(config.model, device)
    network.set_attn_implementation("sdpa")
    if liger:
        apply_liger_kernel(network, {})
    return PlainLoop(network, config.training, precision, fits_for(config, device)[0].tokens, compiled, own_loss)


def own_loss(network, batch):
    """Given the targets, Liger never holds all the logits."""
    targets = batch[:, 1:].contiguous()
    return network(input_ids=batch[:, :-1], labels=targets, shift_labels=targets).loss


def measure(name, loop, config, device, ready, turn):
    """Return tokens a second over all lengths of sequence, and the seconds that the first steps took beyond that."""
    batches, losses = batches_of(config), []

    def timed():
        return seconds_of(lambda: losses.extend(step(batch, RATE) for batch in batches), device)

    try:
        step = loop(config, device).step
        first = timed()
    finally:
        ready.wait()
    with turn:
        seconds = median(timed() for _ in range(TURNS))
        if name == JOIN:  # for the log, to show where the time goes
            with torch.profiler.profile() as profile:
                timed()
            order = "self_cpu_time_total" if device.type == "cpu" else "self_device_time_total"
            print(profile.key_averages().table(order, 70, max_name_column_width=90), flush=True)
    assert torch.stack(losses).isfinite().all()
    return len(batches) * config.step_tokens / seconds, max(0, first - seconds)


def measure_all(loops, config, device):
    """Return each loop's finished future."""
    room = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
    at_once = len(loops) if room >= len(loops) * BYTES_OF_A_LOOP else 1
    with multiprocessing.get_context("spawn").Manager() as manager, ThreadPoolExecutor(at_once) as pool:
        shared = config, device, manager.Barrier(at_once), manager.Lock()
        return {name: pool.submit(in_a_process, measure, name, loop, *shared) for name, loop in loops.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearsal", action="store_true")
    parser.add_argument("--set", action="append", default=[], help="change a setting of the run")
    arguments = parser.parse_args()
    preset, device = ("tiny", "cpu") if arguments.rehearsal else ("consumer", "cuda")
    config, device = load_config(preset, arguments.set), choose_device(device)
    peak, shares = peak_flops(device, precision_for(config.model, device)), {}
    loops = {JOIN: partial(ours, deterministic=False), "Ours, as in `train`": partial(ours, deterministic=True)}
    if has_liger := find_spec("liger_kernel"):
        loops["transformers with Liger"] = partial(theirs, liger=True, compiled=False)
        loops["transformers with Liger, compiled"] = partial(theirs, liger=True, compiled=True)
    loops["transformers, compiled"] = partial(theirs, liger=False, compiled=True)
    measured = measure_all(loops, config, device)
    print_header("Loop", "Tokens/s", f"Share of {peak / 1e12:.3g} TFLOP/s", "Start, s")
    for name, future in measured.items():
        if error := future.exception():
            traceback.print_exception(error)
            continue
        speed, start = future.result()
        shares[name] = speed * flops_a_token(config) / peak
        print_row(name, f"{speed:,.0f}", f"{shares[name]:.1%}", f"{start:.0f}")
    if not has_liger:
        print_row("transformers with Liger", "liger-kernel isn't installed", "", "")
    if failed := loops.keys() - shares.keys():
        sys.exit(f"These failed: {'; '.join(failed)}.")
    if shares[JOIN] < TARGET and not arguments.rehearsal:
        sys.exit(f"Our share of the peak is under {TARGET:.0%}.")


if __name__ == "__main__":
    main()
