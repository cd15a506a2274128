"""`train`: trains a run without a swarm, on one rank or several."""

from argparse import Namespace
from contextlib import nullcontext

from dipaco.cli.prepare import open_prepared
from dipaco.cli.terminal import command_line, showing_progress, stderr
from dipaco.distributed.launch import launch_from_environment
from dipaco.run.errors import DipacoError
from dipaco.run.events import silent
from dipaco.run.folder import RunFolder
from dipaco.storage.logs import load_logs
from dipaco.storage.progress import UNTRAINED_COPIES, has_untrained_copies
from dipaco.workflows.open_result import health_of


def train_command(arguments: Namespace) -> None:
    if launch_from_environment() is None:  # a refusal shouldn't wait for torch
        open_prepared(arguments.dir, "train").require_shards()
    from dipaco.cli.ranks import on_ranks

    with on_ranks(arguments, "train --synchronous" if arguments.synchronous else "train") as (world, device):
        from dipaco.training.train import train

        if world.rank == 0:
            open_prepared(arguments.dir, "train")
        world.comm.barrier()
        with nullcontext(silent) if world.rank else showing_progress() as progress:
            train(RunFolder.open(arguments.dir), device, progress, arguments.synchronous, world)
    if world.rank == 0:
        folder = RunFolder.open(arguments.dir)
        if (health := health_of(folder, logs := load_logs(folder))).diverged:
            raise DipacoError(f"The run is over. {health.warning}")
        if has_untrained_copies(logs):
            stderr.print(f"warning: {UNTRAINED_COPIES}")
        print("The run is complete. Next, to measure it:")
        print(command_line("eval", arguments.dir))
