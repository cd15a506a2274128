"""Checks the flags of `join`, `bootstrap`, `pull` and `doctor`, and turns them into a node's options."""

import math
from argparse import Namespace
from dataclasses import replace

from dipaco.dht.addresses import check_own_address, check_peers
from dipaco.dht.daemon import Listening
from dipaco.dht.throttle import Caps, Throttle
from dipaco.peer.credentials import Credentials
from dipaco.peer.resources import ResourceLimits
from dipaco.peer.supervisor import NodeOptions
from dipaco.run.certificates import Guest
from dipaco.run.footprint import machine_memory_bytes
from dipaco.run.mirror_urls import read_mirror_urls, read_permissions
from dipaco.run.tickets import TICKET_FILE, own_tickets_path, tickets_in, without_ticket
from dipaco.storage.mirrors import MirrorChoices
from dipaco.storage.state_dir import StateDir


def node_options(arguments: Namespace) -> NodeOptions:
    check_addresses(arguments)
    state = StateDir(arguments.state_dir, arguments.identity_path)
    caps = Caps(Throttle(arguments.max_upload_mbit), Throttle(arguments.max_download_mbit))
    listening = Listening(state.identity, arguments.host_maddrs, arguments.announce_maddrs, arguments.upnp, caps)
    limits = ResourceLimits(
        machine_memory_bytes() if arguments.max_memory_gb is None else arguments.max_memory_gb * 1e9,
        getattr(arguments, "max_disk_gb", math.inf) * 1e9,
    )
    keep_bytes = int(min(arguments.keep_gb, 1e9) * 1e9)
    credentials, mirrors = credentials_of(arguments), replace(mirrors_of(arguments), throttle=caps.download)
    if source := getattr(arguments, "dir", None):  # `bootstrap DIR`
        credentials = replace(credentials, ticket_files=(source / TICKET_FILE, own_tickets_path()))
    peers = [without_ticket(address).rstrip("/") for address in arguments.initial_peers]
    return NodeOptions(state, listening, peers, keep_bytes, credentials, limits, mirrors)


def check_addresses(arguments: Namespace) -> None:
    check_peers(arguments.initial_peers)
    for address in arguments.host_maddrs:
        check_own_address("--host-maddrs", address, needs_port=False)
    for address in arguments.announce_maddrs:
        check_own_address("--announce-maddrs", address, needs_port=True)


def mirrors_of(arguments: Namespace) -> MirrorChoices:
    return MirrorChoices(read_mirror_urls(arguments.mirror, "--mirror"), read_permissions(arguments.allow_mirror))


def credentials_of(arguments: Namespace) -> Credentials:
    guest = None if arguments.invitation is None else Guest.parse(arguments.invitation)
    name, owner_key = getattr(arguments, "name", ""), getattr(arguments, "owner_key", None)
    return Credentials(arguments.run, guest, name, owner_key, tickets_in(arguments.initial_peers))
