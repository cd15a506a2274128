"""`dashboard`: watches a swarm until it is stopped."""

import asyncio
from argparse import Namespace

from dipaco.cli.reports import check_report_flags, reporting
from dipaco.cli.screens.dashboard import showing_dashboard
from dipaco.cli.terminal import run_until_stopped
from dipaco.monitoring.observer import observing
from dipaco.peer.credentials import Credentials
from dipaco.peer.peer_table import heartbeat_seconds


def dashboard_command(arguments: Namespace) -> None:
    async def watch() -> None:
        async with observing(arguments.initial_peers, Credentials(arguments.run)) as observer:
            with reporting(arguments, observer.run.id) as report:
                async with showing_dashboard() as show:
                    while True:
                        show(status := await observer.refresh())
                        if arguments.tensorboard or arguments.wandb:
                            points = observer.history.curve(len(status.paths), most=None)
                            settled = points if status.complete else points[:-1]  # the last may still change
                            report(settled, observer.history.rewrites)
                        await asyncio.sleep(heartbeat_seconds(observer.phase.config))

    check_report_flags(arguments)
    run_until_stopped(watch())
