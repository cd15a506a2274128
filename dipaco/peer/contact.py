"""Asking other nodes for the run and its logs. Every answer is checked."""

import asyncio
import time
from collections.abc import Sequence

from dipaco.averaging.log import Log, beats
from dipaco.dht.network import Network
from dipaco.dht.requests import GetLog, Hello, LogPage, Welcome
from dipaco.dht.wire import PeerFailed, Refused
from dipaco.peer.roster import Roster, lifetime_seconds
from dipaco.run.errors import DipacoError, Invalid
from dipaco.run.keys import short
from dipaco.run.manifest import Manifest
from dipaco.run.messages import open_commit
from dipaco.run.signed import MAX_SIGNED_CHARACTERS, Signed, open_signed

MAX_REPLY_BYTES = 3 * MAX_SIGNED_CHARACTERS  # room for one signed text, escaped
MAX_LOG_PAGES = 4096
MAX_CLOCK_ERROR_SECONDS = 15
MAX_LOG_SOURCES = 5


async def meet(network: Network, addresses: Sequence[str]) -> Signed[Manifest]:
    """Enter the swarm and learn its run. Raises `PeerFailed` if nobody answers, which may pass."""
    peers = [peer for peer in await network.dial(addresses) if peer != network.id]
    answers = await asyncio.gather(*(_greet(network, peer) for peer in peers))
    runs = {run: peer for peer, run in zip(peers, answers, strict=True) if run}
    if not runs:
        more = f" or {len(addresses) - 1} more" if len(addresses) > 1 else ""
        raise PeerFailed(f"Nobody answered at {addresses[0]}{more}. Check the address, and that its node is running.")
    if len(runs) > 1:
        told = ", ".join(f"{short(peer)} has run {run.id[:12]}" for run, peer in runs.items())
        raise DipacoError(f"The initial peers belong to different runs: {told}. Give those of one run.")
    return next(iter(runs))


async def _greet(network: Network, peer: str) -> Signed[Manifest] | None:
    asked = time.time()
    try:
        welcome = Welcome.parse(await network.call(peer, Hello(), MAX_REPLY_BYTES))
        answered = time.time()
        run = open_signed(Manifest, welcome.manifest)
    except (Refused, Invalid) as error:
        raise DipacoError(f"Peer {short(peer)} can't be joined: {error}.") from None
    except PeerFailed:
        return None
    theirs = welcome.time_ms / 1000
    error_seconds = max(asked - theirs, theirs - answered)
    if error_seconds > min(MAX_CLOCK_ERROR_SECONDS, lifetime_seconds(run.body.config) / 2):
        raise DipacoError(
            f"This machine's clock is {error_seconds:.0f} s {'ahead of' if asked > theirs else 'behind'} that of "
            f"peer {short(peer)}. Turn on automatic time in your system's settings, then try again."
        )
    return run


async def fetch_log(network: Network, peer: str, known: Log) -> Log:
    """The peer's log. Only the commits that `known` lacks travel."""
    log = known
    for _ in range(MAX_LOG_PAGES):
        request = GetLog(module=log.rules.module, landmarks=log.landmarks())
        page = LogPage.parse(await network.call(peer, request, MAX_REPLY_BYTES))
        before, log = log, await asyncio.to_thread(_grafted, log, page)
        if not page.more or log.head == before.head:
            break
    return log


def _grafted(log: Log, page: LogPage) -> Log:
    return log.grafted([open_commit(text) for text in page.commits])


async def fetch_best_log(network: Network, roster: Roster, known: Log) -> Log:
    """The best log that live holders can show, or `known` if none beats it."""
    for peer, holding in list(roster.holdings(known.rules.module).items())[:MAX_LOG_SOURCES]:
        if peer != network.id and beats(holding.head, known.head):
            try:
                theirs = await fetch_log(network, peer, known)
            except (PeerFailed, Invalid):
                continue
            known = theirs if beats(theirs.head, known.head) else known
    return known
