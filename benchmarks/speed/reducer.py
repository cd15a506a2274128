"""A step's time with our reducer: against DistributedDataParallel with one group, and with overlapping groups against
one all-reduce for each parameter. Exits non-zero if it is over 5% slower than the first, or slower than the second.

A step is a forward pass, a backward pass and the sum. It has few tokens, so that the sum shows.
"""

import argparse
import os
import sys
import time
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks.common import print_header, print_row
from benchmarks.speed.inner_loop import model_of
from dipaco.distributed.reducer import ModuleReplicas, Reducer
from dipaco.model.path import parameter_shapes
from dipaco.run.presets import load_config
from dipaco.run.topology import build_topology
from tests.support.ranks import call_on_ranks, take_a_core

OURS, NO_SUM = "Ours", "No sum at all"
MOST_AGAINST_DDP = 1.05


def backward(network, batch):
    logits = network(input_ids=batch[:, :-1]).logits
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten(), reduction="sum").backward()


def plain_step(network, batch):
    network.zero_grad()
    backward(network, batch)


def our_step(model, groups, everyone):
    replicas = {p: ModuleReplicas(*groups[each.slot]) for each in model.mounted for p in each.parameters.values()}
    reducer = Reducer({each: replicas[each] for each in model.network.parameters()}, everyone)

    def step(batch):
        reducer.clear()
        reducer.count(batch[:, 1:].numel())
        backward(model.network, batch)
        reducer.finish()

    return step


def step_by_parameter(model, groups, overlapped):
    group_of = {p: groups[each.slot][1] for each in model.mounted for p in each.parameters.values()}
    sending = []

    def send(parameter):
        sending.append(dist.all_reduce(parameter.grad, group=group_of[parameter], async_op=True))

    for parameter in group_of if overlapped else ():
        parameter.register_post_accumulate_grad_hook(send)

    def step(batch):
        plain_step(model.network, batch)
        for parameter in () if overlapped else group_of:
            send(parameter)
        while sending:
            sending.pop(0).wait()
        for parameter, group in group_of.items():
            parameter.grad /= group.size()

    return step


def measure(world, arguments, several):
    take_a_core(world.rank)
    device = torch.device(arguments.device, world.rank) if arguments.device == "cuda" else torch.device("cpu")
    world.compute_on(device)
    config = load_config(
        arguments.config, ["growth.at=[]", *arguments.set, f"model.experts={[2, 2] if several else [1]}"]
    )
    topology, everyone = build_topology(config, parameter_shapes(config.model)), world.group(range(world.size))
    holders = {
        module: topology.paths_through(module) if several else range(world.size) for module in topology.modules()
    }
    group_of = {module: world.group(ranks) for module, ranks in holders.items()}
    groups = [(module, group_of[module]) for module in topology.paths[world.rank * several].modules]
    new = partial(model_of, config, device)
    steps = {NO_SUM: partial(plain_step, new().network), OURS: our_step(new(), groups, everyone)}
    if several:
        steps["One for each parameter, afterwards"] = step_by_parameter(new(), groups, overlapped=False)
        steps["One for each parameter, overlapped"] = step_by_parameter(new(), groups, overlapped=True)
    else:
        for name, views in (("DistributedDataParallel", False), ("The same, with bucket views", True)):
            how = {"process_group": everyone, "gradient_as_bucket_view": views, "forward_sync_buffers": False}
            steps[name] = partial(plain_step, DistributedDataParallel(new().network, **how))
    batch = torch.randint(config.model.vocabulary, (1, config.model.context + 1), device=device)
    seconds, order = {name: [] for name in steps}, np.random.default_rng(0)
    for _ in range(3 + arguments.turns):
        for name in order.permutation(list(steps)):
            world.comm.barrier()
            began = time.perf_counter()
            steps[name](batch)
            if device.type == "cuda":
                torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - began)
    return {name: each[3:] for name, each in seconds.items()}


def report(title, ranks):
    """Returns our time over the best baseline's."""
    seconds = {name: np.max([each[name] for each in ranks], axis=0) for name in ranks[0]}
    best = min(seconds.keys() - {OURS, NO_SUM}, key=lambda name: np.median(seconds[name]))
    print_header(title, "Step, ms", "Against the best baseline", "Middle half")
    for name, each in seconds.items():
        low, middle, high = np.percentile(each / seconds[best], [25, 50, 75])
        print_row(name, f"{1000 * np.median(each):.1f}", f"{middle:.3f}", f"{low:.2f} to {high:.2f}")
    print()
    return np.median(seconds[OURS] / seconds[best])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="demo")
    parser.add_argument("--set", action="append", default=[], help="change a setting of the run")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"], help="cuda needs four cards")
    parser.add_argument("--turns", type=int, default=100, help="the ways take turns, so that noise hits them alike")
    arguments = parser.parse_args()
    print(f"{len(os.sched_getaffinity(0))} cores\n")
    one = report("One group of 2", call_on_ranks(2, measure, arguments, False))
    several = report("Four groups of 2, among 4 ranks", call_on_ranks(4, measure, arguments, True))
    if one > MOST_AGAINST_DDP or several >= 1:
        sys.exit("A target is missed.")


if __name__ == "__main__":
    main()
