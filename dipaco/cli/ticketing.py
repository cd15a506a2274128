"""What `amend` and `pull` do with a run's ticket."""

import logging
import time
from argparse import Namespace
from collections.abc import Mapping, Sequence

from dipaco.cli.terminal import command_line, stderr
from dipaco.peer.credentials import Credentials
from dipaco.run.errors import DipacoError
from dipaco.run.folder import RunFolder
from dipaco.run.keys import short
from dipaco.run.tickets import TICKET_FILE, own_tickets_path, save_ticket
from dipaco.workflows.amend import replace_ticket

logger = logging.getLogger(__name__)
NODES_SHOWN = 20


def check_ticket_flags(folder: RunFolder, arguments: Namespace) -> None:
    if arguments.evict and not arguments.replace_ticket:
        raise DipacoError("--evict goes with --replace-ticket. To shut out single nodes, use `dipaco-peer revoke`.")
    if arguments.replace_ticket and not folder.policy.by_ticket:
        raise DipacoError(
            f'{folder.path} has no ticket, as its swarm.access is "{folder.config.swarm.access}". '
            "To shut keys out of it, use `dipaco-peer revoke`."
        )
    if arguments.replace_ticket and arguments.offline and not arguments.evict:
        raise DipacoError(
            "Only the swarm knows which nodes are in the run, and so should stay. Leave out --offline, or add --evict "
            "to make them all need the new address."
        )


def hand_out_new_ticket(
    folder: RunFolder, certificates: Mapping[str, str | None], evict: bool, addresses: Sequence[str]
) -> None:
    ticket = replace_ticket(folder, None if evict else certificates, int(time.time() * 1000))
    if kept := sorted(map(short, folder.policy.kept_nodes)):
        shown = ", ".join(kept[:NODES_SHOWN]) + " and more" * (len(kept) > NODES_SHOWN)
        stderr.print(
            f"Replaced the ticket. The old one now admits only the keys that were in the run, {len(kept):,} in all: "
            f"{shown}. To shut one out for good: {command_line('revoke', folder.path, 'KEY')}"
        )
    else:
        stderr.print("Replaced the ticket. The old one admits nobody now, so every node needs the new line.")
    if addresses:
        print(command_line("join", "--initial-peers", *ticket.added_to(addresses)))
    else:
        stderr.print(f"`{command_line('bootstrap', folder.path)}` prints the new line.")


def keep_pulled_ticket(folder: RunFolder, credentials: Credentials, with_data: bool) -> None:
    """So that `bootstrap` can serve the folder. One without the corpus may be passed on, and must not lead to it."""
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
