"""Who a node belongs to. An owner's key signs a card for each of its nodes, and the organiser's invites an owner."""

import base64
import binascii
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated

from pydantic import Field

from dipaco.run.errors import DipacoError, Invalid
from dipaco.run.keys import SECRET_BYTES, Key
from dipaco.run.schema import Count, Hash, Message, PeerId
from dipaco.run.signed import Signed, open_signed, sign

MAX_NAME = 40
MAX_CARD_CHARACTERS = 1200
CardText = Annotated[str, Field(max_length=MAX_CARD_CHARACTERS)]
_TICKET_PREFIX = "dpi1-"


class Invitation(Message):
    KIND = "invitation"
    run: Hash
    guest: PeerId
    expires_ms: int = Field(ge=0, lt=10**14)


class Card(Message):
    """It counts only inside a message that the member signed, so both keys have agreed to it."""

    KIND = "card"
    run: Hash
    member: PeerId
    name: str = Field(max_length=MAX_NAME)
    invitation: str | None = None


@dataclass(frozen=True)
class Member:
    """What a card says, with both signatures checked."""

    run: str
    key: str
    owner: str
    name: str
    invitation: Signed[Invitation] | None


@lru_cache(maxsize=1024)  # one comes with every request in an invited run
def open_card(text: str) -> Member:
    card = open_signed(Card, text)
    invitation = None if card.body.invitation is None else open_signed(Invitation, card.body.invitation)
    if invitation and (invitation.body.guest, invitation.body.run) != (card.signer, card.body.run):
        raise Invalid("a card with someone else's invitation")
    return Member(card.body.run, card.body.member, card.signer, card.body.name, invitation)


@dataclass(frozen=True)
class Ticket:
    """An invitation with its guest's secret key: all that a volunteer needs, in one word."""

    key: Key
    invitation: Signed[Invitation]

    @classmethod
    def issue(cls, organiser: Key, run: str, guest: Key, expires_ms: Count) -> "Ticket":
        return cls(guest, sign(organiser, Invitation(run=run, guest=guest.id, expires_ms=expires_ms)))

    @classmethod
    def parse(cls, word: str) -> "Ticket":
        try:
            if word.startswith(_TICKET_PREFIX):
                content = base64.urlsafe_b64decode(word.removeprefix(_TICKET_PREFIX) + "==")
                invitation = open_signed(Invitation, content[SECRET_BYTES:])
                if (key := Key(content[:SECRET_BYTES])).id == invitation.body.guest:
                    return cls(key, invitation)
        except (binascii.Error, ValueError, Invalid):
            pass
        raise DipacoError("The invitation is cut short or altered. Paste the whole line that the organiser gave you.")

    def encode(self) -> str:
        content = self.key.secret + self.invitation.text.encode()
        return _TICKET_PREFIX + base64.urlsafe_b64encode(content).decode().rstrip("=")

    def card(self, member: str, name: str) -> str:
        card = Card(run=self.invitation.body.run, member=member, name=name, invitation=self.invitation.text)
        return sign(self.key, card).text
