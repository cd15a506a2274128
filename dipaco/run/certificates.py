"""Certificates, invitations and passes, which show who owns a node and who admitted it.

An owner's key signs a certificate for each of its nodes. The organiser's key invites an owner, or the run's ticket
signs a pass for one node. A node with no owner shows its pass as its certificate.
"""

import base64
import binascii
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated

from pydantic import Field

from dipaco.run.errors import DipacoError, Invalid
from dipaco.run.keys import SECRET_BYTES, Key
from dipaco.run.schema import Count, Hash, Message, PeerId
from dipaco.run.signed import Signed, kind_of, open_signed, sign

MAX_NAME = 40
MAX_CERTIFICATE_CHARACTERS = 1200
CertificateText = Annotated[str, Field(max_length=MAX_CERTIFICATE_CHARACTERS)]
_INVITATION_PREFIX = "dpi1-"


class Invitation(Message):
    """The organiser's admission of an owner's key, until it expires."""

    KIND = "invitation"
    run: Hash
    guest: PeerId
    expires_ms: int = Field(ge=0, lt=10**14)


class Pass(Message):
    """The admission of one node's key, signed with the run's ticket."""

    KIND = "pass"
    run: Hash
    member: PeerId


class Certificate(Message):
    """An owner's claim to a node. It counts only inside a message that the node signed, so both keys have agreed."""

    KIND = "card"
    run: Hash
    member: PeerId
    name: str = Field(max_length=MAX_NAME)
    invitation: str | None = None
    ticket_pass: str | None = Field(default=None, exclude_if=lambda text: text is None)


@dataclass(frozen=True)
class Member:
    """The contents of a certificate whose signatures have been checked."""

    run: str
    key: str
    owner: str
    name: str
    invitation: Signed[Invitation] | None = None
    ticket: str | None = None  # the key that signed its pass

    @property
    def voice(self) -> str:
        """The key under which this node's word counts. One guest's nodes count as one, and any other by itself."""
        return self.owner if self.invitation else self.key


@lru_cache(maxsize=1024)  # one comes with every request, unless the run is open
def open_certificate(text: str) -> Member:
    """Check a certificate or a bare pass, and the invitation or pass inside it. Raise `Invalid` if any is unsound."""
    if kind_of(text) == Pass.KIND:
        alone = open_signed(Pass, text)
        return Member(alone.body.run, alone.body.member, alone.body.member, "", ticket=alone.signer)
    certificate = open_signed(Certificate, text)
    invitation = None if certificate.body.invitation is None else open_signed(Invitation, certificate.body.invitation)
    if invitation and (invitation.body.guest, invitation.body.run) != (certificate.signer, certificate.body.run):
        raise Invalid("a card with someone else's invitation")
    shown = None if certificate.body.ticket_pass is None else open_signed(Pass, certificate.body.ticket_pass)
    if shown and (shown.body.member, shown.body.run) != (certificate.body.member, certificate.body.run):
        raise Invalid("a card with someone else's pass")
    ticket = shown.signer if shown else None
    return Member(
        certificate.body.run, certificate.body.member, certificate.signer, certificate.body.name, invitation, ticket
    )


@dataclass(frozen=True)
class Guest:
    """An invitation with its guest's secret key. Encoded, it is the one word that an invited volunteer needs."""

    key: Key
    invitation: Signed[Invitation]

    @classmethod
    def issue(cls, organiser: Key, run: str, guest: Key, expires_ms: Count) -> "Guest":
        return cls(guest, sign(organiser, Invitation(run=run, guest=guest.id, expires_ms=expires_ms)))

    @classmethod
    def parse(cls, word: str) -> "Guest":
        try:
            if word.startswith(_INVITATION_PREFIX):
                content = base64.urlsafe_b64decode(word.removeprefix(_INVITATION_PREFIX) + "==")
                invitation = open_signed(Invitation, content[SECRET_BYTES:])
                if (key := Key(content[:SECRET_BYTES])).id == invitation.body.guest:
                    return cls(key, invitation)
        except (binascii.Error, ValueError, Invalid):
            pass
        raise DipacoError("The invitation is cut short or altered. Paste the whole line that the organiser gave you.")

    def encode(self) -> str:
        content = self.key.secret + self.invitation.text.encode()
        return _INVITATION_PREFIX + base64.urlsafe_b64encode(content).decode().rstrip("=")

    def certificate(self, member: str, name: str) -> str:
        """Sign a certificate for one of this guest's nodes, and return its text."""
        certificate = Certificate(
            run=self.invitation.body.run, member=member, name=name, invitation=self.invitation.text
        )
        return sign(self.key, certificate).text
