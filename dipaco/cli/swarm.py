"""`bootstrap`, `dashboard` and `pull`."""

import asyncio
import logging
from argparse import Namespace

from dipaco.cli.node_options import credentials_of, mirrors_of, node_options
from dipaco.cli.prepare import open_prepared
from dipaco.cli.reports import check_wishes, reporting
from dipaco.cli.screens.dashboard import showing_dashboard
from dipaco.cli.screens.words import describe_progress
from dipaco.cli.terminal import command_line, run_until_stopped, showing_progress
from dipaco.cli.ticketing import keep_pulled_ticket
from dipaco.dht.addresses import advice_for_private
from dipaco.monitoring.metrics import serving_metrics
from dipaco.monitoring.observer import observing
from dipaco.monitoring.status import build_status
from dipaco.peer.bootstrap import bootstrap, showing_join_line
from dipaco.peer.credentials import Credentials
from dipaco.peer.peer_table import heartbeat_seconds
from dipaco.run.folder import RunFolder
from dipaco.storage.locks import at_one_moment
from dipaco.storage.logs import load_logs
from dipaco.storage.progress import UNTRAINED_COPIES, has_untrained_copies, stored_milestones
from dipaco.workflows.open_result import alarm_for
from dipaco.workflows.pull import pull
from dipaco.workflows.seal import as_ranges

logger = logging.getLogger(__name__)


def bootstrap_command(arguments: Namespace) -> None:
    def print_join_line(folder: RunFolder, addresses: list[str]) -> None:
        print(command_line("join", "--initial-peers", *addresses), flush=True)
        if folder.policy.by_invitation:
            logger.info("This run is by invitation: `dipaco-peer invite DIR` prints a line for each volunteer.")
        else:
            logger.info("To make that line refuse any other run, add: --run %s", folder.id[:32])
        if advice := advice_for_private(addresses):
            logger.warning("%s", advice)

    async def serve() -> None:
        async with serving_metrics(arguments.metrics, options), showing_join_line(options, print_join_line) as ready:
            await bootstrap(options, source, ready)

    options, source = node_options(arguments), arguments.dir and open_prepared(arguments.dir, "bootstrap")
    run_until_stopped(serve())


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

    check_wishes(arguments)
    run_until_stopped(watch())


def pull_command(arguments: Namespace) -> None:
    credentials, mirrors = credentials_of(arguments), mirrors_of(arguments)
    peers = arguments.initial_peers
    with showing_progress() as progress:
        folder = run_until_stopped(
            pull(arguments.dir, peers, arguments.with_data, progress, credentials, mirrors, arguments.milestone)
        )
    keep_pulled_ticket(folder, credentials, arguments.with_data)
    status = build_status(logs := at_one_moment(folder.path, load_logs))
    if status.diverged:
        logger.warning("%s", alarm_for(folder, logs))
    if has_untrained_copies(logs):
        logger.warning("%s", UNTRAINED_COPIES)
    if arguments.milestone == "all":
        stored = list(stored_milestones(folder.store, logs.values()))
        print(f"Milestones that are now here: {as_ranges(stored) or 'none'}.")
    print(f"Saved run {folder.id[:12]}, {describe_progress(status)}. Next, to measure it:")
    print(command_line("eval", arguments.dir))
