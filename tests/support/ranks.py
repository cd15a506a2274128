"""Starts real ranks on loopback, as torchrun would. The benchmarks use this too."""

import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from unittest.mock import patch

import torch

from dipaco.distributed.groups import ALONE, assembled
from dipaco.distributed.launch import launch_from_environment
from tests.support.forking import FORKS, start_fork_server
from tests.support.processes import PATIENCE_SECONDS, free_port


def environments(size):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port().rpartition("/")[2], "GLOO_SOCKET_IFNAME": "lo"}
    return [{**shared, "RANK": str(rank), "WORLD_SIZE": str(size)} for rank in range(size)]


def start_rank(start, environment):
    """`start` makes a `Process`."""
    with patch.dict(os.environ, environment):
        return start()


def train_on(swarm, size, folder, *arguments, prepare=lambda rank: None):
    """`prepare` gives each rank's hook."""
    return [
        start_rank(
            lambda rank=rank: swarm.start(f"rank{rank}", "train", folder, *arguments, prepare=prepare(rank)), each
        )
        for rank, each in enumerate(environments(size))
    ]


def finish(ranks, seconds=PATIENCE_SECONDS):
    for each in ranks:
        each.finish(seconds)


def errors_of(ranks):
    """Each must fail, with one message."""
    assert [each.popen.wait(PATIENCE_SECONDS) for each in ranks] == [1] * len(ranks)
    errors = [[line for line in each.output.splitlines() if line.startswith("error: ")] for each in ranks]
    assert all(len(each) == 1 for each in errors) and not any("Traceback" in each.output for each in ranks)
    return [error for (error,) in errors]


def call_on_ranks(size, function, *arguments):
    """Each rank's result of `function(world, *arguments)`."""
    start_fork_server()
    with ProcessPoolExecutor(size, FORKS) as pool:
        calls = [pool.submit(_call, {**os.environ, **each}, function, arguments) for each in environments(size)]
        return [each.result() for each in calls]


def take_a_core(rank):
    cores = sorted(os.sched_getaffinity(0))
    for thread in os.listdir("/proc/self/task"):  # noqa: PTH208 (the names are the ids)
        os.sched_setaffinity(int(thread), [cores[rank % len(cores)]])


def _call(environment, function, arguments):
    os.environ.update(environment)
    torch.set_num_threads(1)
    launch = launch_from_environment()
    with assembled(launch, function.__name__) if launch else nullcontext(ALONE) as world:
        return function(world, *arguments)
