"""The organiser's amendments to access: invite, revoke, and replace the ticket or the organiser's key."""

import asyncio
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from dipaco.dht.addresses import peer_of
from dipaco.dht.requests import PutAmendments
from dipaco.dht.wire import PeerFailed
from dipaco.monitoring.observer import Observer
from dipaco.run.certificates import Guest, open_certificate
from dipaco.run.errors import DipacoError, plain
from dipaco.run.files import write_atomically
from dipaco.run.folder import RunFolder
from dipaco.run.keys import Key, is_key_id, organiser_key_path, short
from dipaco.run.policy import MAX_LISTED, MAX_TICKETS, Amendment, NewTicket, require_organiser_key
from dipaco.run.signed import sign
from dipaco.run.tickets import TICKET_FILE, Ticket, save_ticket

LEAST_ID_CHARACTERS = 8


def invite(folder: RunFolder, expires_ms: int) -> Guest:
    """Invite a new guest.

    The folder keeps the invitation, without its secret, so that it can outlast a change of key.
    """
    guest = Guest.issue(require_organiser_key(folder.policy, "invite"), folder.id, Key.generate(), expires_ms)
    write_atomically(folder.path / "invitations" / guest.key.id, guest.invitation.text.encode())
    return guest


def revoke(folder: RunFolder, words: Sequence[str], certificates: Mapping[str, str | None]) -> set[str]:
    """Revoke keys, given whole or by their ends, and return them.

    `certificates` has every known node. An owner can sign for any new node, so a node's owner is revoked with it.
    """
    key, policy = require_organiser_key(folder.policy, "revoke"), folder.policy
    owners = {
        member: open_certificate(certificate).owner for member, certificate in certificates.items() if certificate
    }
    known = {*certificates, *owners.values()}
    known.update(each.body.guest for each in folder.issued_invitations())
    keys = {_resolve(word, known) for word in words}
    if key.id in keys:
        raise DipacoError("That is the organiser's own key. To replace it, run `dipaco-peer amend DIR --rotate-key`.")
    if policy.by_invitation and (unknown := sorted(keys - known)):
        raise DipacoError(
            f"No invitation is known for {unknown[0]}, and revoking a node alone would let its guest come back. "
            "Give the guest's id, as `invite` or `verify` shows it."
        )
    keys |= {owners[each] for each in keys if each in owners} - {key.id}
    if new := sorted(keys - policy.revoked):
        _require_room(len(policy.revoked) + len(new), "revoked keys")
        folder.amend([sign(key, Amendment(run=folder.id, term=policy.term, revoked=tuple(new)))])
    return keys


def replace_ticket(folder: RunFolder, certificates: Mapping[str, str | None] | None, now_ms: int) -> Ticket:
    """Replace the run's ticket, and return the new one.

    The nodes in `certificates` that are admitted now stay so, as do those kept last time. With None, no node stays.
    """
    key, policy, ticket = require_organiser_key(folder.policy, "amend"), folder.policy, Ticket.generate()
    if len(policy.all_tickets) >= MAX_TICKETS:
        raise DipacoError(f"The run has had {MAX_TICKETS:,} tickets, which is the limit. Start a new run.")
    admitted = {
        node for node, certificate in (certificates or {}).items() if not policy.refusal(node, certificate, now_ms)
    }
    kept = sorted((admitted | policy.kept_nodes) - policy.revoked) if certificates is not None else []
    if len(kept) > MAX_LISTED:
        raise DipacoError(f"The run has {len(kept):,} nodes, and only {MAX_LISTED:,} can be kept. Add --evict.")
    new = NewTicket(
        time_ms=max(now_ms, policy.new_ticket.time_ms + 1) if policy.new_ticket else now_ms,
        ticket=ticket.key.id,
        former=tuple(sorted(policy.all_tickets)),
        kept_nodes=tuple(kept),
    )
    amendment = sign(key, Amendment(run=folder.id, term=policy.term, new_ticket=new))
    policy.would_take(amendment)  # a refusal changes nothing
    # The ticket is saved first, or a crash would leave a run that nobody can join.
    save_ticket(folder.path / TICKET_FILE, ticket, private=False)
    folder.amend([amendment])
    return ticket


def rotate_key(folder: RunFolder, certificates: Mapping[str, str | None], now_ms: int) -> Path:
    """Replace the organiser's key, and return the new one's path.

    Unexpired invitations stay good if this folder made them, or if they are in use.
    """
    key, policy, successor = require_organiser_key(folder.policy, "amend"), folder.policy, Key.generate()
    in_use = (open_certificate(certificate).invitation for certificate in certificates.values() if certificate)
    # The old key's invitation to itself is no safer than that key.
    known = [each for each in (*folder.issued_invitations(), *in_use) if each and each.body.guest != key.id]
    kept = policy.kept_invitations | {each.id for each in known if each.signer == key.id}
    kept -= {each.id for each in known if each.body.expires_ms <= now_ms}
    _require_room(len(kept), "invitations")
    new, former = policy.new_ticket, tuple(sorted(policy.all_tickets - {policy.ticket}))
    successor.save(organiser_key_path(successor.id))
    body = Amendment(
        run=folder.id,
        term=policy.term,
        revoked=tuple(sorted(policy.revoked)),
        successor=successor.id,
        kept_invitations=tuple(sorted(kept)),
        mirrors=policy.mirror_list,
        new_ticket=new and new.model_copy(update={"former": former}),
        revisions=policy.revisions,
    )
    folder.amend([sign(key, body)])
    return organiser_key_path(successor.id)


async def send_amendments(folder: RunFolder, observer: Observer, addresses: Iterable[str]) -> None:
    """Send all amendments to these peers. Raise only if none takes them."""
    request = PutAmendments(amendments=tuple(each.text for each in folder.policy.amendments))
    calls = (observer.network.call(peer, request) for peer in set(map(peer_of, addresses)))
    answers = await asyncio.gather(*calls, return_exceptions=True)
    failures = [each for each in answers if isinstance(each, BaseException)]
    if len(failures) == len(answers):
        raise PeerFailed(
            f"The amendment is saved in {folder.path}, but no peer took it ({failures[0]}). To send it, run "
            "`dipaco-peer amend DIR --initial-peers ADDR`."
        )


def _resolve(word: str, known: Collection[str]) -> str:
    """Return the key that a whole id, or the end of a known one, stands for."""
    if is_key_id(word):
        return word
    found = sorted(each for each in known if each.endswith(word)) if len(word) >= LEAST_ID_CHARACTERS else []
    if len(found) != 1:
        problem = f"several keys end in it ({', '.join(map(short, found))})" if found else "no known key ends in it"
        raise DipacoError(
            f"Can't revoke {plain(word, 60)!r}: {problem}. Give a whole id, or its last eight characters as `status` "
            "and `invite` show them."
        )
    return found[0]


def _require_room(count: int, what: str) -> None:
    if count > MAX_LISTED:
        raise DipacoError(f"That makes {count:,} {what}; the limit is {MAX_LISTED:,}. Start a new run.")
