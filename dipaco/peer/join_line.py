"""The addresses that a bootstrap node hands out. They end in the run's ticket, so they change when that does."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from dipaco.dht.background import Background
from dipaco.peer.startup import NodeOptions
from dipaco.run.folder import RunFolder

logger = logging.getLogger(__name__)
LOOK_SECONDS = 1
ShowJoinLine = Callable[[RunFolder, list[str]], None]


@asynccontextmanager
async def handing_out(options: NodeOptions, show: ShowJoinLine) -> AsyncIterator[ShowJoinLine]:
    """Gives what to call, with the node's bare addresses, once it serves."""
    line, background = _JoinLine(options, show), Background()

    def start(folder: RunFolder, addresses: list[str]) -> None:
        line.hand_out(folder, addresses)
        if folder.policy.by_ticket:
            background.spawn(line.keep_current())

    try:
        yield start
    finally:
        await background.cancel()


class _JoinLine:
    def __init__(self, options: NodeOptions, show: ShowJoinLine) -> None:
        self._credentials = options.credentials
        self._handle = options.handle
        self._show = show
        self._shown: str | None = None  # tickets, by their public halves
        self._missed: str | None = None

    async def keep_current(self) -> None:
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            node = self._handle.node
            if node and node.membership.addresses and node.context.folder.policy.ticket != self._shown:
                self.hand_out(node.context.folder, list(node.membership.addresses))

    def hand_out(self, folder: RunFolder, addresses: list[str]) -> None:
        present = folder.policy.ticket
        ticket = self._credentials.with_tickets_of(folder).best_ticket(folder.policy)
        if not folder.policy.by_ticket:
            self._show(folder, addresses)
        elif ticket and ticket.key.id == present:
            self._credentials.keep(folder)
            lead = "The organiser has replaced the ticket. The new" if self._shown else "The next"
            logger.info("%s line lets anyone join and read the run's text, so send it privately.", lead)
            self._shown = present
            self._show(folder, ticket.added_to(addresses))
        elif present != self._missed:
            self._missed = present
            logger.warning(
                "The organiser has replaced the ticket, and this node hasn't got the new one. It goes on serving, "
                "also to those who have. For a line of its own, start it with the new address as --initial-peers."
            )
