"""`bootstrap`: serves a run and prints the line that volunteers join with."""

import logging
from argparse import Namespace

from dipaco.cli.node_options import node_options
from dipaco.cli.prepare import open_prepared
from dipaco.cli.terminal import command_line, run_until_stopped
from dipaco.dht.addresses import advice_for_private
from dipaco.monitoring.metrics import serving_metrics
from dipaco.peer.bootstrap import bootstrap, showing_join_line
from dipaco.run.folder import RunFolder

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
