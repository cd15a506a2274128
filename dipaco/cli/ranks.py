"""Derives this process's rank and device from --device and from torchrun's environment."""

import logging
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib.metadata import version

import torch

from dipaco.distributed.groups import ALONE, World, assembled
from dipaco.distributed.launch import launch_from_environment, launch_here
from dipaco.model.device import choose_device, device_names, device_of_rank


@contextmanager
def on_ranks(arguments: Namespace, job: str) -> Iterator[tuple[World, torch.device]]:
    """Yield this rank's world and device, starting a process for each further device in --device.

    Only rank 0 shows progress. Every rank with an output of its own shows an error.
    """
    launched, names = launch_from_environment(), device_names(arguments.device)
    if launched is None:
        devices = [choose_device(name) for name in names]  # a refusal shouldn't wait for the other ranks
        if len(devices) == 1:
            yield ALONE, devices[0]
            return
    arguments.exit_at_once = True
    if launched and launched.rank and not arguments.debug:
        logging.getLogger("dipaco").setLevel(logging.WARNING)
        arguments.ends_quietly = launched.is_child
    with (
        nullcontext(launched) if launched else launch_here(len(names), arguments.words) as launch,
        assembled(launch, f"`{job}` of version {version('dipaco')}") as world,
    ):
        device = device_of_rank(arguments.device, launch.local_rank, launch.local_size)
        world.compute_on(device)
        yield world, device
