"""The secret at the end of a run's printed address: /ip4/203.0.113.5/tcp/41337/p2p/PEER_ID/ticket/SECRET.

It is the seed of a signing key, whose public half the run names. A node shows only a pass, which that key has signed
for the node's own, so the secret never travels and a pass is of no use to any other node.
"""

import base64
import hashlib
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import platformdirs

from dipaco.run.errors import DipacoError
from dipaco.run.files import write_atomically, write_privately
from dipaco.run.keys import Key

TICKET_FILE = "ticket"
_SECRET_BYTES = 16
_CHECK_BYTES = 4  # tell a damaged ticket from one of another run
_MARK = "/ticket/"
# Also what is left of the mark in an address that was cut short.
_AT_THE_END = re.compile(r"(.*/p2p/\w+)/t(?:i|ic|ick|icke|icket(?:/(.*))?)?", re.DOTALL)


@dataclass(frozen=True)
class Ticket:
    secret: bytes = field(repr=False)

    @classmethod
    def generate(cls) -> "Ticket":
        return cls(os.urandom(_SECRET_BYTES))

    @classmethod
    def parse(cls, word: str) -> "Ticket":
        with suppress(ValueError):
            ticket = cls(base64.b32decode(word, casefold=True)[:_SECRET_BYTES])
            if ticket.encode() == word:
                return ticket
        raise DipacoError(
            "The ticket at the end of the address is cut short or altered. "
            "Paste the whole address, as the run's organiser gave it to you."
        )

    @cached_property
    def key(self) -> Key:
        return Key(hashlib.sha256(b"dipaco ticket\0" + self.secret).digest())

    def encode(self) -> str:
        check = hashlib.sha256(b"dipaco ticket check\0" + self.secret).digest()[:_CHECK_BYTES]
        return base64.b32encode(self.secret + check).decode().lower()

    def added_to(self, addresses: Iterable[str]) -> list[str]:
        """Return the addresses with this ticket at the end of each, so that any one of them is enough to join."""
        return [f"{without_ticket(address).rstrip('/')}{_MARK}{self.encode()}" for address in addresses]


def without_ticket(address: str) -> str:
    return found[1] if (found := _AT_THE_END.fullmatch(address)) else address


def tickets_in(addresses: Iterable[str]) -> tuple[Ticket, ...]:
    words = (found[2] or "" for address in addresses if (found := _AT_THE_END.fullmatch(address)))
    return tuple(dict.fromkeys(Ticket.parse(word.rstrip("/")) for word in words))


def own_tickets_path() -> Path:
    """Return the file with the tickets of the runs that this user has pulled."""
    return platformdirs.user_config_path("dipaco") / "tickets"


def saved_tickets(file: Path) -> list[Ticket]:
    """Return the tickets in a file, or none if it can't be read. A caller that needs one says how to get it."""
    tickets = []
    with suppress(OSError):
        for word in file.read_bytes().decode(errors="replace").split():
            with suppress(DipacoError):
                tickets.append(Ticket.parse(word))
    return tickets


def save_ticket(file: Path, ticket: Ticket, private: bool) -> None:
    """Add a ticket to a file. Earlier ones stay, as the swarm may not have heard of this one yet.

    A file beside the corpus needn't be `private`: it opens no more than the folder does, and a service's user must read
    both.
    """
    if ticket not in (others := saved_tickets(file)):
        content = "".join(f"{each.encode()}\n" for each in (ticket, *others)).encode()
        (write_privately if private else write_atomically)(file, content)
