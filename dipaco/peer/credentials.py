"""What a user brings to a run: the run that they expect, its ticket or an invitation, and a name."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from dipaco.run.certificates import Certificate, Guest, Pass
from dipaco.run.errors import DipacoError
from dipaco.run.files import write_privately
from dipaco.run.folder import RunFolder
from dipaco.run.keys import Key, find_organiser_key, organiser_key_path
from dipaco.run.policy import Policy
from dipaco.run.signed import sign
from dipaco.run.tickets import TICKET_FILE, Ticket, save_ticket, saved_tickets, tickets_in

OWN_INVITATION_SECONDS = 10 * 365 * 86_400
_AS_ORGANISER = "Its organiser can make a new ticket with `dipaco-peer amend DIR --replace-ticket`."


@dataclass(frozen=True)
class Credentials:
    run: str | None = None  # the start of its id
    guest: Guest | None = None
    name: str = ""
    owner_key: Path | None = None
    tickets: tuple[Ticket, ...] = ()  # from the addresses
    ticket_files: tuple[Path, ...] = ()  # read at each use, as `amend` may add to them
    as_organiser: bool = False

    @classmethod
    def of_organiser(cls, folder: RunFolder) -> "Credentials":
        """Return those for commands that change a run.

        The organiser's key does if the ticket is lost or out of date.
        """
        return cls(folder.id, ticket_files=(folder.path / TICKET_FILE,), as_organiser=True)

    def with_tickets_in(self, addresses: Iterable[str]) -> "Credentials":
        return replace(self, tickets=tuple(dict.fromkeys([*self.tickets, *tickets_in(addresses)])))

    def with_tickets_of(self, folder: RunFolder) -> "Credentials":
        return replace(self, ticket_files=(*self.ticket_files, folder.path / TICKET_FILE))

    def require_run(self, run: str) -> None:
        """Raise if the user, or their invitation, expects another run."""
        expected = [self.run or "", *([self.guest.invitation.body.run] if self.guest else [])]
        if other := next((each for each in expected if not run.startswith(each)), None):
            raise DipacoError(
                f"These peers serve run {run[:32]}, not {other[:32]}. Ask the organiser for the run's present line."
            )

    def certificate(self, folder: RunFolder, member: str, now: float) -> str | None:
        """Return the certificate that this key shows to peers, if it needs one. Raises if the run doesn't admit it."""
        policy = folder.policy
        certificate = self.with_tickets_of(folder).pass_for(policy, member)
        if policy.by_invitation:
            certificate = self._find_invitation(folder).certificate(member, self.name)
        elif self.name and self.owner_key:
            named = Certificate(run=folder.id, member=member, name=self.name, ticket_pass=certificate)
            certificate = sign(Key.load_or_create(self.owner_key), named).text
        if reason := policy.refusal(member, certificate, int(now * 1000)):
            remedy = "Ask the organiser for a new invitation." if policy.by_invitation else "Ask them why."
            raise DipacoError(f"This node may not take part in run {folder.id[:12]}: {reason}. {remedy}")
        return certificate

    def pass_for(self, policy: Policy, member: str) -> str | None:
        """Return a pass for this key, or None if the run has no ticket. Raises unless a ticket of ours admits it."""
        if not policy.by_ticket and not self.tickets:
            return None
        ticket = self.best_ticket(policy)
        key = ticket.key if ticket and (ticket.key.id == policy.ticket or member in policy.kept_nodes) else None
        if key is None and self.as_organiser:
            key = find_organiser_key(policy.organiser)
        if key is None or not policy.by_ticket:
            raise DipacoError(self._why_not(policy, ticket))
        return sign(key, Pass(run=policy.run.id, member=member)).text

    def best_ticket(self, policy: Policy) -> Ticket | None:
        """Return the run's present ticket if we have it, or else one that it had before."""
        ours = [*self.tickets, *(ticket for file in self.ticket_files for ticket in saved_tickets(file))]
        known = (ticket for ticket in ours if ticket.key.id in policy.all_tickets)
        return max(known, key=lambda ticket: ticket.key.id == policy.ticket, default=None)

    def keep(self, folder: RunFolder) -> None:
        """Save the invitation and the ticket in a state folder, once they have proved good, for the next start."""
        if self.guest and _saved_invitation(folder) != self.guest.encode():
            write_privately(folder.private / "invitation", self.guest.encode().encode())
        if ticket := self.best_ticket(folder.policy):
            with suppress(OSError):  # a node on a full disk says so in its own time
                save_ticket(folder.path / TICKET_FILE, ticket, private=True)

    def _why_not(self, policy: Policy, former: Ticket | None) -> str:
        run = f"run {policy.run.id[:12]}"
        if former:
            return f"The organiser has replaced the ticket of {run}. Ask them for the new address, and give it whole."
        if self.tickets:
            return f"The ticket in the address is not for {run}, which is served there. Ask for the run's present line."
        return (
            f"To get into {run} takes its ticket, and there is none here. Give --initial-peers the whole address from "
            f"the organiser's line, which ends in /ticket/ and 32 characters. {_AS_ORGANISER}"
        )

    def _find_invitation(self, folder: RunFolder) -> Guest:
        if self.guest:
            return self.guest
        if saved := _saved_invitation(folder):
            return Guest.parse(saved)
        if organiser := find_organiser_key(folder.policy.organiser):
            expires_ms = folder.manifest.created_ms + OWN_INVITATION_SECONDS * 1000
            return Guest.issue(organiser, folder.id, organiser, expires_ms)
        successor = folder.policy.organiser if folder.policy.term else None
        raise DipacoError(
            f"Run {folder.id[:12]} is by invitation. Ask its organiser for one, and give it with --invitation. "
            f"On the organiser's own machine, the key in {organiser_key_path(successor)} does instead."
        )


def _saved_invitation(folder: RunFolder) -> str | None:
    file = folder.private / "invitation"
    return file.read_text(errors="replace") if file.exists() else None
