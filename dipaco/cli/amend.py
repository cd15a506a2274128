"""`invite`, `revoke` and `amend`, and how every command that amends a run reaches its swarm."""

import time
from argparse import Namespace
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from dipaco.cli.add_text import draft_text, print_added
from dipaco.cli.prepare import open_prepared
from dipaco.cli.publish import advise_on, require_consent
from dipaco.cli.terminal import command_line, run_until_stopped, stderr
from dipaco.data.given_text import READING_SETTINGS, GivenText
from dipaco.dht.addresses import check_peers
from dipaco.monitoring.observer import observing
from dipaco.peer.credentials import Credentials
from dipaco.run.config import Config
from dipaco.run.errors import DipacoError
from dipaco.run.files import locked
from dipaco.run.folder import RunFolder
from dipaco.run.keys import short
from dipaco.run.mirror_urls import read_mirror_urls
from dipaco.run.phase import Phase, describe_changes
from dipaco.run.policy import Sharding, day_of, require_organiser_key
from dipaco.run.presets import setting_names
from dipaco.storage.locks import at_one_moment, using_blobs
from dipaco.storage.logs import load_logs
from dipaco.storage.progress import (
    UNTRAINED_COPIES,
    at_milestone,
    has_untrained_copies,
    paths_due,
    phase_of,
)
from dipaco.storage.state_dir import known_addresses
from dipaco.storage.switching import Logs, carried_over
from dipaco.workflows.amend import invite, replace_ticket, revoke, rotate_key, send_amendments
from dipaco.workflows.publish import name_mirrors, require_room_for_mirrors
from dipaco.workflows.revise import (
    RunSnapshot,
    fetch_milestone,
    length_for_more_text,
    require_amendable,
    require_training_left,
    revise,
    with_settings,
)

if TYPE_CHECKING:
    from dipaco.workflows.add_text import NewText

MAX_DAYS = 3650
BUSY = "Stop it, or wait for it."
NODES_SHOWN = 20


def invite_command(arguments: Namespace) -> None:
    folder = RunFolder.open(arguments.dir)
    if not folder.policy.by_invitation:
        raise DipacoError(
            f"{folder.path} needs no invitations: volunteers join it with the line that `bootstrap` prints. "
            "For a run by invitation, give `init` --set swarm.access=invited."
        )
    if arguments.days > MAX_DAYS:
        raise DipacoError(f"An invitation can last {MAX_DAYS:,} days at most. Lower --days.")
    addresses = swarm_addresses(folder, arguments, "give --initial-peers")
    guest = invite(open_prepared(arguments.dir, "invite"), int((time.time() + arguments.days * 86_400) * 1000))
    stderr.print(
        f"Invited guest {short(guest.key.id)}, until {day_of(guest.invitation.body.expires_ms)}. The line holds a "
        f"secret, so send it privately. To take it back: {command_line('revoke', folder.path, short(guest.key.id))}"
    )
    print(command_line("join", "--initial-peers", *addresses, "--invitation", guest.encode()))


def revoke_command(arguments: Namespace) -> None:
    folder = open_prepared(arguments.dir, "revoke")

    async def change(snapshot: RunSnapshot) -> None:
        for key in sorted(revoke(folder, arguments.keys, snapshot.certificates)):
            print(f"Revoked {key}.")

    amend_with(folder, arguments, change)


def amend_command(arguments: Namespace) -> None:
    revising = bool(arguments.data or arguments.set or arguments.state or arguments.back_to is not None)
    check_ticket_flags(folder := RunFolder.open(arguments.dir), arguments)
    if (
        arguments.offline
        and not (revising or arguments.rotate_key or arguments.replace_ticket)
        and arguments.mirrors is None
    ):
        raise DipacoError("That would do nothing. Say what to change, or leave out --offline to send the amendments.")
    reading = [each for each in arguments.set if arguments.data and setting_names([each])[0] in READING_SETTINGS]
    require_amendable(settings := [each for each in arguments.set if each not in reading])
    given = GivenText(arguments.data, reading, folder.config.data) if arguments.data else None
    mirrors = require_room_for_mirrors(read_mirror_urls(arguments.mirrors or (), "--mirrors"))
    if set(mirrors) - set(folder.policy.mirrors):
        require_consent(folder, arguments.expose_text)
    folder, text = open_prepared(arguments.dir, "amend"), None

    async def change(snapshot: RunSnapshot) -> None:
        if revising:
            await _revise(folder, snapshot, arguments, settings, text)
        if arguments.mirrors is not None:
            name_mirrors(folder, mirrors, int(time.time() * 1000))
            print(f"The run's mirrors are now: {', '.join(mirrors) or 'none'}.")
            for url in mirrors:
                advise_on(url)
        if arguments.replace_ticket:
            hand_out_new_ticket(folder, snapshot.certificates, arguments.evict, _addresses_of(folder, arguments))
        if arguments.rotate_key:
            path = rotate_key(folder, snapshot.certificates, int(time.time() * 1000))
            print(f"The run's organiser is now {folder.policy.organiser}. Keep a copy of its key, {path}.")
            if folder.policy.by_invitation:
                print(f"Invitations that stay good: {len(folder.policy.kept_invitations):,}.")
                print("A node that got in with the old key itself needs the new one, or an invitation.")

    with ExitStack() as locks:
        if revising:
            locks.enter_context(locked(folder.path, BUSY))
            locks.enter_context(using_blobs(folder.path))
        if given:  # the swarm trains on meanwhile, so it is asked before, to refuse early, and again to sign
            snapshot = run_until_stopped(_look_at(folder, _addresses_of(folder, arguments)))
            _planned(folder, snapshot, arguments, settings)
            text = draft_text(folder, given, arguments)
        amend_with(folder, arguments, change)


def _planned(
    folder: RunFolder, snapshot: RunSnapshot, arguments: Namespace, settings: list[str]
) -> tuple[Logs | None, Config]:
    """Return the logs to go back to, if any, and the next revision's config."""
    require_organiser_key(folder.policy, "amend")
    back = None if arguments.back_to is None else at_milestone(snapshot.logs, arguments.back_to)
    config = with_settings(folder, replace(snapshot, logs=back or snapshot.logs), settings)
    if arguments.data:
        require_training_left(config, back or snapshot.logs, arguments.state or Phase(folder.policy).state)
    return back, config


async def _revise(
    folder: RunFolder, snapshot: RunSnapshot, arguments: Namespace, settings: list[str], text: "NewText | None"
) -> None:
    back, config = _planned(folder, snapshot, arguments, settings)
    if text and Sharding.of(folder.policy.manifests[-1]) != text.before:
        raise DipacoError("The run's shards were changed meanwhile, from another folder. Add the text there.")
    if back:
        await fetch_milestone(folder, snapshot, back, arguments.back_to)
    if not text:
        return print_revision(snapshot, back, *revise(folder, snapshot, config, arguments.state, back_to=back))
    longer = length_for_more_text(folder.policy.manifests, text.uncut_tokens, text.sharding)
    _, config = _planned(folder, snapshot, arguments, [*longer, *settings])
    with text.moved_in(folder):
        phases = revise(folder, snapshot, config, arguments.state, text.sharding, back)
    print_revision(snapshot, back, *phases)
    print_added(folder, text, back or snapshot.logs, setting_names(settings))


def print_revision(snapshot: RunSnapshot, back: Logs | None, before: Phase, after: Phase) -> None:
    """Print what a new revision changes."""
    print(f"Signed revision {after.revision}.", *describe_changes(before, after))
    if snapshot.observer and snapshot.phase.sizes != before.sizes:
        print("It takes effect once a `bootstrap` serves the folder with the shards that `grow` made.")
    logs = carried_over(back or snapshot.logs, after)
    while (paths := paths_due(logs)) != phase_of(logs).paths:
        logs = carried_over(logs, after.other(after.revision, paths))
    if has_untrained_copies(logs):
        print(UNTRAINED_COPIES)


def amend_with(folder: RunFolder, arguments: Namespace, change: Callable[[RunSnapshot], Awaitable[None]]) -> None:
    """Make a change and send it to the swarm, or with --offline only save it.

    The swarm may know amendments, rounds and guests that the folder doesn't, so it is asked first.
    """

    addresses = _addresses_of(folder, arguments)

    async def amend() -> None:
        async with _snapshot_of(folder, addresses) as snapshot:
            await change(snapshot)
            if snapshot.observer:
                folder.save_amendments()
                await send_amendments(folder, snapshot.observer, addresses)

    run_until_stopped(amend())
    if arguments.offline:
        print(f"A `bootstrap` that serves {folder.path} passes this on, and so does `amend` with --initial-peers.")
    else:
        print("The swarm has the amendments, and passes them on.")


def _addresses_of(folder: RunFolder, arguments: Namespace) -> list[str]:
    return [] if arguments.offline else swarm_addresses(folder, arguments)


@asynccontextmanager
async def _snapshot_of(folder: RunFolder, addresses: list[str]) -> AsyncIterator[RunSnapshot]:
    if not addresses:
        yield RunSnapshot(at_one_moment(folder.path, load_logs))
        return
    async with observing(addresses, Credentials.of_organiser(folder)) as observer:
        await observer.refresh()
        folder.amend_in_memory(observer.policy.amendments)
        yield RunSnapshot(observer.logs, observer)


async def _look_at(folder: RunFolder, addresses: list[str]) -> RunSnapshot:
    async with _snapshot_of(folder, addresses) as snapshot:
        return snapshot


def swarm_addresses(
    folder: RunFolder, arguments: Namespace, remedy: str = "give --initial-peers or --offline"
) -> list[str]:
    """Return --initial-peers, or else the addresses that `bootstrap` last printed."""
    addresses: list[str] = arguments.initial_peers or known_addresses(folder, arguments.state_dir)
    if not addresses:
        bootstrap = command_line("bootstrap", folder.path)
        raise DipacoError(f"No address of the run's swarm is known. Run `{bootstrap}` first, or {remedy}.")
    check_peers(addresses)
    return addresses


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
    """Replace the ticket, say who stays, and print the new line to join with."""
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
