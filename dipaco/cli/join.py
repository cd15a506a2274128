"""`join`: runs a volunteer with its screen and its metrics, and rests while it is paused or outside its hours."""

import asyncio
import logging
import os
import sys
import time
from argparse import Namespace
from collections.abc import Coroutine
from typing import Any, NoReturn

from dipaco.cli.defaults import to_remember
from dipaco.cli.node_options import node_options
from dipaco.cli.screens.keyboard import POLL_SECONDS, keyboard
from dipaco.cli.screens.volunteer import OwnScreen, summary
from dipaco.cli.terminal import command_line, run_until_stopped, stderr
from dipaco.data.given_text import READING_SETTINGS
from dipaco.data.readers.hub_names import hub_name
from dipaco.distributed.launch import launch_from_environment, own_command
from dipaco.monitoring.metrics import serving_metrics
from dipaco.monitoring.own_status import follow_credit_rank
from dipaco.peer.own_data import OwnData
from dipaco.peer.schedule import LOOK_SECONDS, Resting, WorkSchedule
from dipaco.peer.supervisor import NodeOptions
from dipaco.run.errors import DipacoError, plain
from dipaco.run.presets import setting_names

logger = logging.getLogger(__name__)


def join_command(arguments: Namespace) -> None:
    options = node_options(arguments)
    data = _own_data(arguments, options)
    schedule, launched = WorkSchedule(options.state, arguments.hours), launch_from_environment()
    if not launched:
        _rest(schedule, _has_a_screen(arguments))
    try:
        _join(arguments, options, schedule, data)
    except Resting:
        if launched:
            raise
        _start_afresh(arguments)
    if not launched or launched.rank == 0:
        assert options.handle.node
        print(f"The run {options.handle.node.health.ending()}. Thank you. To get the model:")
        invitation = ["--invitation", "YOURS"] if arguments.invitation else []
        print(command_line("pull", "DIR", "--initial-peers", *arguments.initial_peers, *invitation))


def _join(arguments: Namespace, options: NodeOptions, schedule: WorkSchedule, data: OwnData | None) -> None:
    from dipaco.cli.ranks import on_ranks
    from dipaco.model.device import check_for_idle_gpu
    from dipaco.model.memory import cap_memory

    def remember(run: str) -> None:
        options.state.note_join(to_remember(arguments, run) | ({"--data": ["--data", *data.names]} if data else {}))

    if idle := check_for_idle_gpu(arguments.device):
        logger.warning("Using the CPU. %s", idle)
    with on_ranks(arguments, "join") as (world, device):
        if arguments.max_gpu_gb:
            cap_memory(device, arguments.max_gpu_gb * 1e9)
        from dipaco.peer.join import (
            follow,
            join,
        )  # transformers takes seconds, so bad input is refused first

        if world.rank:
            return follow(world, device, arguments.threads)

        async def work() -> None:
            async with serving_metrics(arguments.metrics, options):
                await schedule.work_until_rest(
                    join(options, device, arguments.threads, world, remember, data), options.handle
                )

        run_until_stopped(_watched(work(), options, _has_a_screen(arguments)))


def _own_data(arguments: Namespace, options: NodeOptions) -> OwnData | None:
    """Check --data and --set as far as that takes no look at a file."""
    if arguments.set and not arguments.data:
        raise DipacoError("--set says how to read --data. Give both, or neither.")
    for setting in setting_names(arguments.set):
        if setting not in READING_SETTINGS:
            raise DipacoError(f"`join` can't set {plain(setting)!r}, only {', '.join(READING_SETTINGS)}.")
    if remote := next(filter(hub_name, arguments.data or ()), None):
        raise DipacoError(f"{plain(remote)} is on the hub, and `join --data` reads only files. Download it first.")
    return OwnData(arguments.data, arguments.set, options.state.path) if arguments.data else None


def _has_a_screen(arguments: Namespace) -> bool:
    return arguments.log_format == "auto" and not arguments.debug and stderr.is_interactive


async def _watched(work: Coroutine[Any, Any, None], options: NodeOptions, on_screen: bool) -> None:
    """Run the work with the live screen beside it, and log a summary when it ends."""
    began_at = time.monotonic()
    beside = [OwnScreen(options).draw_forever(), follow_credit_rank(options.handle)] if on_screen else []
    tasks = [asyncio.create_task(each) for each in beside]
    try:
        await work
    finally:
        for task in tasks:
            task.cancel()
        for outcome in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(outcome, Exception):  # training doesn't depend on its screen
                logger.warning("The screen had stopped: %r. Use --log-format plain.", outcome)
        if text := summary(options.handle, options.listening.caps, time.monotonic() - began_at):
            logger.info("%s", text)


def _rest(schedule: WorkSchedule, on_screen: bool) -> None:
    """Wait while the volunteer is paused or outside its hours. Call it before any device is touched."""
    if not schedule.reason_to_rest():
        return
    said = None
    with schedule.state.claimed(), keyboard() as pressed:
        while reason := schedule.reason_to_rest():
            if reason != said:
                hint = " Or press p." if on_screen and schedule.state.is_paused else ""
                logger.info("Now %s.%s It uses no GPU and no network meanwhile.", said := reason, hint)
            if on_screen and "p" in pressed():
                schedule.state.pause(not schedule.state.is_paused)
            time.sleep(POLL_SECONDS if on_screen else LOOK_SECONDS)
    logger.info("Back to work.")


def _start_afresh(arguments: Namespace) -> NoReturn:
    """Restart this command with exec, as CUDA frees all of a GPU's memory only when its program ends."""
    sys.stdout.flush()
    command = own_command(arguments.words)
    os.execv(command[0], command)
