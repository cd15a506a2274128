"""What the fork server imports. Nothing here may compute, since torch's threads don't survive a fork."""

import gc
import importlib
import os

import numpy as np
import torch

gc.disable()  # imports make little garbage
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # as the command does before it imports transformers
for name in (
    "cli.bootstrap",
    "cli.dashboard",
    "cli.pull",
    "cli.join",
    "cli.init",
    "cli.train",
    "cli.status",
    "cli.verify",
    "cli.ranks",
    "peer.join",
    "workflows.init",
    "training.train",
):
    importlib.import_module(f"dipaco.{name}")
for name in ("cid", "netaddr"):  # hivemind imports these for its first address
    importlib.import_module(name)
gc.freeze()  # or each process would copy all this memory at its first full collection
gc.enable()


def reseed():
    """Python reseeds `random` after a fork by itself; these two would be the same in every process."""
    np.random.seed()
    torch.default_generator.seed()
