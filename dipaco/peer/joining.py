"""`join`: from an address to a finished run."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor

import torch

from dipaco.model.device import default_threads
from dipaco.peer.entry import NodeOptions, entering, wait_for_run
from dipaco.peer.keeper import Keeper
from dipaco.peer.node import Node, Presence
from dipaco.peer.trainer import Trainer
from dipaco.peer.volunteer import Volunteer

logger = logging.getLogger(__name__)


async def join(options: NodeOptions, device: torch.device, threads: int | None) -> None:
    async with entering(options) as (key, network):
        folder = options.state.enter(await wait_for_run(network, options))
        model = folder.config.model
        logger.info(
            "Joined run %s as %s: %s paths of %s parameters.",
            folder.id[:12],
            key.id,
            model.path_count,
            f"{model.path_parameters:,}",
        )
        threads = threads or default_threads(model)
        torch.set_num_threads(threads)
        node = Node(key, folder, network, Presence("volunteer", keeps=options.keep_bytes > 0))
        thread = ThreadPoolExecutor(1, "trainer", torch.set_num_threads, (threads,))
        try:
            trainer = await asyncio.get_running_loop().run_in_executor(thread, Trainer, folder, device)
            async with node.running(options.initial_peers):
                volunteer = Volunteer(node, trainer, thread, device)
                Keeper(node, options.keep_bytes, volunteer.modules_in_training).start()
                await volunteer.run()
        finally:
            thread.shutdown(wait=False)  # a step may take minutes, and leaving doesn't wait for it
