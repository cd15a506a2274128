"""`pull`: saves a swarm's run, and its ticket."""

import logging
from argparse import Namespace

from dipaco.cli.node_options import credentials_of, mirrors_of
from dipaco.cli.screens.words import describe_progress
from dipaco.cli.terminal import command_line, run_until_stopped, showing_progress
from dipaco.monitoring.status import build_status
from dipaco.peer.credentials import Credentials
from dipaco.run.folder import RunFolder
from dipaco.run.tickets import TICKET_FILE, own_tickets_path, save_ticket
from dipaco.storage.locks import at_one_moment
from dipaco.storage.logs import load_logs
from dipaco.storage.progress import UNTRAINED_COPIES, has_untrained_copies, stored_milestones
from dipaco.workflows.open_result import health_of
from dipaco.workflows.pull import pull
from dipaco.workflows.sign_index import as_ranges

logger = logging.getLogger(__name__)


def pull_command(arguments: Namespace) -> None:
    credentials, mirrors = credentials_of(arguments), mirrors_of(arguments)
    peers = arguments.initial_peers
    with showing_progress() as progress:
        folder = run_until_stopped(
            pull(arguments.dir, peers, arguments.with_data, progress, credentials, mirrors, arguments.milestone)
        )
    keep_pulled_ticket(folder, credentials, arguments.with_data)
    status = build_status(logs := at_one_moment(folder.path, load_logs))
    if warning := health_of(folder, logs).warning:
        logger.warning("%s", warning)
    if has_untrained_copies(logs):
        logger.warning("%s", UNTRAINED_COPIES)
    if arguments.milestone == "all":
        stored = list(stored_milestones(folder.store, logs.values()))
        print(f"Milestones that are now here: {as_ranges(stored) or 'none'}.")
    print(f"Saved run {folder.id[:12]}, {describe_progress(status)}. Next, to measure it:")
    print(command_line("eval", arguments.dir))


def keep_pulled_ticket(folder: RunFolder, credentials: Credentials, with_data: bool) -> None:
    """Save the ticket, so that `bootstrap` can serve the folder.

    A folder without the corpus may be passed on and must not lead to it, so then the ticket is kept with the user's.
    """
    if ticket := credentials.best_ticket(folder.policy):
        file = folder.path / TICKET_FILE if with_data else own_tickets_path()
        try:
            save_ticket(file, ticket, private=not with_data)
        except OSError as error:
            logger.warning(
                "The ticket can't be saved in %s (%s), so `bootstrap` on this folder will need --initial-peers.",
                file,
                error.strerror,
            )
