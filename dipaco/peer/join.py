"""`join`: from an address to a finished run."""

import asyncio
import logging
import socket
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import torch

from dipaco.data.own_text import OwnText
from dipaco.distributed.groups import DataParallelGroup, World
from dipaco.model.data_parallel import Follower, release_followers
from dipaco.model.device import cores, default_threads, describe
from dipaco.model.memory import require_room
from dipaco.peer.context import Presence
from dipaco.peer.node import Node
from dipaco.peer.own_data import OwnData
from dipaco.peer.path_choice import PathChooser
from dipaco.peer.resources import Costs, Workload, work_on
from dipaco.peer.supervisor import NodeOptions, open_host, open_run, supervise, wait_for_run
from dipaco.peer.tasks import TrainerThread
from dipaco.peer.text_supply import TextSupply
from dipaco.peer.volunteer import StepMeter, Volunteer
from dipaco.run.config import Config
from dipaco.run.folder import RunFolder
from dipaco.run.heartbeat import MAX_LINE
from dipaco.run.local_base import LocalBase
from dipaco.run.model_config import ModelConfig
from dipaco.run.pretrained import require_adapter_packages
from dipaco.training.trainer import Trainer

logger = logging.getLogger(__name__)


class VolunteerRole:
    """What a volunteer adds to a `Node`: a trainer, and the loop that drives it."""

    def __init__(
        self,
        thread: TrainerThread[Trainer],
        options: NodeOptions,
        keep_bytes: int,
        workload: Workload,
        device: str = "",
        data: OwnData | None = None,
    ) -> None:
        self.presence = Presence("volunteer", keep_bytes, device=device)
        self.trainer_thread = thread
        self._options = options
        self._workload = workload
        self._data = data

    def prepare_for(self, folder: RunFolder) -> None:
        self._options.limits.room_to_keep(folder.policy, self._workload)

    async def run(self, node: Node) -> None:
        handle, context, thread = self._options.handle, node.context, self.trainer_thread
        membership, fetcher, replicas, progress = node.membership, node.fetcher, node.replicas, node.progress
        if fetcher.base:
            await fetcher.base.start_for_training()
        supply = TextSupply(context.folder.phase, replicas, thread.trainer, await self._own_text(node))
        chooser = PathChooser(context, node.reputation, membership, fetcher, replicas, progress, supply)
        meter = StepMeter(context.config, handle.stats, node.validator.budget)
        handle.volunteer = volunteer = Volunteer(
            context, thread, membership, fetcher, replicas, progress, node.phase, node.heartbeat, chooser, meter
        )
        if handle.winding_down:
            volunteer.wind_down()
        node.keeper.start(volunteer, self._spare_disk(node))
        await volunteer.run()
        await node.health.check_at_the_end()

    async def _own_text(self, node: Node) -> OwnText | None:
        if self._data is None:
            return None
        handle, limits = self._options.handle, self._options.limits
        handle.stats.private = True
        handle.volunteer = None  # so that a pause meanwhile doesn't wait for that of an earlier phase
        return await self._data.text_for(node, replace(limits, disk_bytes=self._spare_disk(node)))

    def _spare_disk(self, node: Node) -> float:
        room = self._options.limits.room_to_keep(node.context.folder.policy, self._workload)
        return max(0, room - self.presence.keep_bytes)


async def join(
    options: NodeOptions,
    device: torch.device,
    threads: int | None,
    world: World,
    joined: Callable[[str], None],
    data: OwnData | None = None,
) -> None:
    """Volunteer until the run is complete. `joined` is told the run's id, once this volunteer is admitted to it."""
    dp_group, devices = _form_group(world, device)
    async with open_host(options) as host:
        work = work_on(device.type)
        run = await wait_for_run(host, options)
        if data:
            await asyncio.to_thread(data.open_for, run.id, run.body.config)
        await asyncio.to_thread(_require_room_on_all, world, device, run.body.config)
        folder, keep_bytes = await open_run(host, options, run, work)
        options.credentials.certificate(folder, host.key.id, host.clock())  # a refusal shouldn't wait for the model
        if folder.manifest.base:
            await asyncio.to_thread(LocalBase(folder).require_access)
        model = folder.manifest.config.model
        paths = "1 path" if model.path_count == 1 else f"{model.path_count} paths"
        logger.info(
            "Joined run %s as %s: %s of %s parameters.",
            folder.id[:12],
            host.key.id,
            f"up to {paths}" if folder.phase.tree else paths,
            f"{model.path_parameters:,}",
        )
        joined(folder.id)
        costs, caps = Costs.of(folder.policy), options.listening.caps
        logger.info("%s", costs.in_words(work, keep_bytes))
        if warning := costs.too_slow_at(min(caps.upload.mbit, caps.download.mbit)):
            logger.warning("%s", warning)
        options.handle.activity = "building the model"
        threads = threads or _threads_for(model, devices)
        torch.set_num_threads(threads)
        thread = ThreadPoolExecutor(1, "trainer", torch.set_num_threads, (threads,))
        try:
            spare = options.limits.memory_bytes - costs.memory_bytes["training on a GPU"]  # for a step on the CPU
            build = partial(Trainer, folder, device, repeatable=False, dp_group=dp_group, most_ram_bytes=spare)
            trainer = await asyncio.get_running_loop().run_in_executor(thread, build)
            role = VolunteerRole(TrainerThread(trainer, thread), options, keep_bytes, work, _in_words(devices), data)
            await supervise(host, folder, options, role)
            if dp_group:
                await asyncio.get_running_loop().run_in_executor(thread, release_followers, dp_group)
        finally:
            thread.shutdown(wait=False)  # a step may take minutes, and leaving doesn't wait for it


def follow(world: World, device: torch.device, threads: int | None) -> None:
    """Run a rank other than the first. It only computes, and has no key, data or connections to the swarm."""
    dp_group, devices = _form_group(world, device)
    assert dp_group
    config = _require_room_on_all(world, device, None)
    torch.set_num_threads(threads or _threads_for(config.model, devices))
    Follower(dp_group, device).run()


def _form_group(world: World, device: torch.device) -> tuple[DataParallelGroup | None, list[tuple[str, str]]]:
    """Return the data-parallel group of all ranks, and each rank's host and device."""
    return world.dp_group(range(world.size)), world.comm.gather([socket.gethostname(), describe(device)])


def _require_room_on_all(world: World, device: torch.device, leaders: Config | None) -> Config:
    """Share the first rank's settings, and have every rank check that it has the packages and the room for them."""
    config = Config.parse(world.comm.broadcast_json(leaders and leaders.model_dump_json()))
    if config.model.base:
        require_adapter_packages()
    require_room(config, device)
    world.comm.barrier()
    return config


def _threads_for(model: ModelConfig, devices: list[tuple[str, str]]) -> int:
    here = sum(host == socket.gethostname() for host, _ in devices)
    return max(1, min(default_threads(model), cores() // here))


def _in_words(devices: list[tuple[str, str]]) -> str:
    counts = Counter(name for _, name in devices)
    return ", ".join(f"{count} x {name}" if count > 1 else name for name, count in counts.items())[:MAX_LINE]
