"""`doctor`: can this machine get into a swarm? It tries with a key that is then thrown away, and leaves no record."""

import asyncio
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from dipaco.dht.addresses import by_peer
from dipaco.dht.daemon import Listening
from dipaco.dht.network import Network
from dipaco.dht.reachability import explain
from dipaco.dht.transfer import Downloads
from dipaco.dht.wire import PeerFailed
from dipaco.peer.credentials import Credentials
from dipaco.peer.resources import COMFORTABLE_SHARE, TrafficEstimate
from dipaco.peer.rpc_client import clock_advice, clock_error, clock_tolerance, fetch_manifest, learn_amendments
from dipaco.run.errors import DipacoError
from dipaco.run.folder import RunFolder
from dipaco.run.keys import Key, short
from dipaco.run.manifest import Manifest
from dipaco.run.policy import Policy
from dipaco.run.signed import FORMAT_VERSION, Signed
from dipaco.run.tickets import without_ticket


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warn", "FAIL"]  # a volunteer works despite a warning
    topic: str
    text: str  # with the remedy, unless all is well


SPEED_SECONDS = 5
LEAST_TELLING_BYTES = 1_000_000
ShowFinding = Callable[[Finding], None]


async def check_network(
    listening: Listening, addresses: Sequence[str], credentials: Credentials, show: ShowFinding
) -> Policy | None:
    """Returns the run, if it met one."""
    async with AsyncExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="dipaco-doctor-")))
        Key.load_or_create(identity := scratch / "identity.key")
        try:
            network = await stack.enter_async_context(Network(replace(listening, identity=identity)))
        except DipacoError as error:
            show(Finding("FAIL", "daemon", f"{error} If it can't run at all, install hivemind again."))
            return None
        show(Finding("ok", "daemon", "The network daemon starts and listens."))
        if not addresses or not (met := await _meet(network, addresses, credentials, show)):
            return None
        peer, run = met
        folder = RunFolder(scratch / "run", run, discard_damaged=True)
        await learn_amendments(network, addresses, folder.policy.amend)
        show(await _clock(network, peer, run))
        try:
            network.certificate = credentials.certificate(folder, network.id, time.time())
            if not folder.policy.is_open:
                shown = "ticket" if folder.policy.by_ticket else "invitation"
                show(Finding("ok", "access", f"The {shown} admits this machine."))
            show(await _speed(network, peer, folder))
        except DipacoError as error:
            show(Finding("FAIL", "access", str(error)))
        show(await _reachability(network, listening, addresses))
        return folder.policy


async def _meet(
    network: Network, addresses: Sequence[str], credentials: Credentials, show: ShowFinding
) -> tuple[str, Signed[Manifest]] | None:
    try:
        runs = {peer: run for peer in await network.dial(addresses) if (run := await fetch_manifest(network, peer))}
    except DipacoError as error:
        show(Finding("FAIL", "version", str(error)))
        return None
    if not runs:
        remedy = "Check the address, that its node is running, and that its TCP port is open."
        show(Finding("FAIL", "peers", f"Nobody answered at {without_ticket(addresses[0])}. {remedy}"))
        return None
    peer, run = next(iter(runs.items()))
    try:
        credentials.require_run(run.id)
        if len(set(runs.values())) > 1:
            raise DipacoError("The initial peers belong to different runs. Give those of one run.")
    except DipacoError as error:
        show(Finding("FAIL", "peers", str(error)))
        return None
    show(Finding("ok", "peers", f"{len(runs)} of {len(by_peer(addresses))} answered, in run {run.id[:12]}."))
    show(Finding("ok", "version", f"They speak format {FORMAT_VERSION}, as this program does."))
    return peer, run


async def _clock(network: Network, peer: str, run: Signed[Manifest]) -> Finding:
    if (error := await clock_error(network, time.time, peer)) is None:
        return Finding("warn", "clock", f"Peer {short(peer)} didn't tell its time. Try again.")
    if abs(error) > clock_tolerance(run.body.config):
        return Finding("FAIL", "clock", clock_advice(error, f"peer {short(peer)}"))
    return Finding("ok", "clock", f"It differs from that of peer {short(peer)} by {abs(error):.1f} s.")


async def _speed(network: Network, peer: str, folder: RunFolder) -> Finding:
    """Of a real download, cut short. No peer takes an upload that it hasn't asked for."""
    blob, before = max(folder.manifest.seeds, key=lambda each: each.size), network.received_bytes
    folder.store.folder.mkdir(parents=True, exist_ok=True)
    began = time.monotonic()
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(SPEED_SECONDS):
                await Downloads(network, folder.store).fetch(blob, [peer])
    except PeerFailed as error:
        return Finding("warn", "speed", f"Not measured: {error}. Try again, with a bootstrap node's address first.")
    received = network.received_bytes - before
    mbit, wanted = (
        8e-6 * received / (time.monotonic() - began),
        TrafficEstimate.of(folder.manifest).mbit / COMFORTABLE_SHARE,
    )
    text = f"{'At least ' * (blob.size < LEAST_TELLING_BYTES)}{mbit:,.1f} Mbit/s down from peer {short(peer)}. "
    text += f"The run wants {wanted:,.1f} each way; upload isn't measured."
    if mbit < wanted and blob.size >= LEAST_TELLING_BYTES:
        return Finding("warn", "speed", f"{text} Work may come late. Use a cable, or stop other downloads.")
    return Finding("ok", "speed", text)


async def _reachability(network: Network, listening: Listening, addresses: Sequence[str]) -> Finding:
    await network.upkeep(addresses)
    if network.trouble:
        return Finding("FAIL", "reachability", network.trouble)
    if network.verdict is None:
        return Finding("ok", "reachability", "No peer outside this machine could test it. Relays serve either way.")
    return Finding("ok", "reachability", explain(network.verdict, listening))
