"""The requests that a node makes of others. Every answer is checked."""

import asyncio
import time
from collections.abc import Callable, Sequence

from dipaco.averaging.fork_choice import Heads, backed_round, others_than, wins
from dipaco.averaging.log import Log
from dipaco.averaging.rules import Rules
from dipaco.dht.addresses import by_peer
from dipaco.dht.network import Network
from dipaco.dht.requests import (
    GetAmendments,
    GetEvidence,
    GetLog,
    GetTime,
    Hello,
    LogPage,
    PutAmendments,
    PutHead,
    PutOffer,
    Time,
    Welcome,
)
from dipaco.dht.wire import PeerFailed, Refused
from dipaco.peer.peer_table import PeerTable, lifetime_seconds
from dipaco.run.config import Config
from dipaco.run.errors import DipacoError, Invalid, TooNew
from dipaco.run.evidence import Evidence
from dipaco.run.keys import short
from dipaco.run.manifest import Manifest
from dipaco.run.messages import Head, Input, open_commit
from dipaco.run.policy import Amendment
from dipaco.run.signed import MAX_SIGNED_CHARACTERS, Signed, open_signed
from dipaco.run.tickets import without_ticket

MAX_REPLY_BYTES = 3 * MAX_SIGNED_CHARACTERS  # room for one signed text, escaped
MAX_TIME_BYTES = 100
MAX_LOG_BYTES = 256_000_000  # in one fetch; the next goes on from there
LEAST_PAGE_BYTES = 100_000  # that a page counts for
MAX_CLOCK_ERROR_SECONDS = 15
MAX_LOG_SOURCES = 5


def clock_tolerance(config: Config) -> float:
    """Return how far off a clock may be. Two nodes that are each this far from a third still see each other."""
    return min(MAX_CLOCK_ERROR_SECONDS, lifetime_seconds(config) / 3)


def clock_advice(error: float, others: str) -> str:
    return (
        f"This machine's clock is {abs(error):.0f} s {'ahead of' if error > 0 else 'behind'} that of {others}. "
        "Turn on automatic time in your system's settings."
    )


async def clock_error(network: Network, clock: Callable[[], float], peer: str) -> float | None:
    """Return how far our clock is ahead of a peer's at least, however slow the link. None if it doesn't say."""
    asked = clock()
    try:
        theirs = Time.parse(await network.call(peer, GetTime(), MAX_TIME_BYTES)).time_ms / 1000
    except (PeerFailed, Invalid):
        return None
    return max(asked - theirs, 0) + min(clock() - theirs, 0)


async def discover_run(
    network: Network, addresses: Sequence[str], clock: Callable[[], float] = time.time
) -> Signed[Manifest]:
    """Enter the swarm and learn its run. Raises `PeerFailed` if nobody answers, which may pass."""
    peers = [peer for peer in await network.dial(addresses) if peer != network.id]
    answers = await asyncio.gather(*(fetch_manifest(network, peer) for peer in peers))
    runs = {run: peer for peer, run in zip(peers, answers, strict=True) if run}
    if not runs:
        first = without_ticket(addresses[0])
        more = f" or {len(addresses) - 1} more" if len(addresses) > 1 else ""
        raise PeerFailed(f"Nobody answered at {first}{more}. Check the address, and that its node is running.")
    if len(runs) > 1:
        told = ", ".join(f"{short(peer)} has run {run.id[:12]}" for run, peer in runs.items())
        raise DipacoError(f"The initial peers belong to different runs: {told}. Give those of one run.")
    (run,) = runs
    errors = await asyncio.gather(*(clock_error(network, clock, peer) for peer in peers))
    heard = ((error, peer) for error, peer in zip(errors, peers, strict=True) if error is not None)
    error, peer = min(heard, key=lambda pair: abs(pair[0]), default=(0, ""))
    if abs(error) > clock_tolerance(run.body.config):
        raise DipacoError(clock_advice(error, f"peer {short(peer)}"))
    return run


async def fetch_manifest(network: Network, peer: str) -> Signed[Manifest] | None:
    """Return a peer's run, or None if it doesn't answer. Raises if the peer can't be joined."""
    try:
        run = open_signed(Manifest, Welcome.parse(await network.call(peer, Hello(), MAX_REPLY_BYTES)).manifest)
        if not run.body.prepared:
            raise Invalid("its run has no signed index")
        return run
    except (Refused, Invalid) as error:
        raise DipacoError(f"Peer {short(peer)} can't be joined: {error}.") from None
    except PeerFailed:
        return None


async def fetch_amendments(network: Network, peer: str) -> list[Signed[Amendment]]:
    reply = PutAmendments.parse(await network.call(peer, GetAmendments(), MAX_REPLY_BYTES))
    return [open_signed(Amendment, text) for text in reply.amendments]


async def learn_amendments(
    network: Network, addresses: Sequence[str], amend: Callable[[list[Signed[Amendment]]], object]
) -> None:
    """Pass to `amend` the amendments of whichever of these peers answer."""

    async def ask(peer: str) -> None:
        try:
            amend(await fetch_amendments(network, peer))
        except TooNew as error:  # the user chose this peer
            raise DipacoError(f"Peer {short(peer)} has {error}.") from None
        except (PeerFailed, Invalid):
            pass

    await asyncio.gather(*(ask(peer) for peer in by_peer(addresses) if peer != network.id))


async def fetch_evidence(network: Network, peer: str, key: str) -> Evidence:
    return Evidence.parse(await network.call(peer, GetEvidence(key=key), MAX_REPLY_BYTES))


async def put_offer(network: Network, peer: str, offered: Input) -> None:
    """Send an input's signed header, which `RpcServer._put_offer` receives. The peer fetches the payload itself."""
    await network.call(peer, PutOffer(input=offered.text))


async def put_head(network: Network, peer: str, rules: Rules, head: Head) -> None:
    await network.call(peer, PutHead(run=rules.run, module=rules.module, head=head, revision=rules.phase.revision))


async def fetch_log(network: Network, peer: str, known: Log) -> Log:
    """Return a peer's log. Only the commits that `known` lacks travel."""
    log, room = known, MAX_LOG_BYTES
    while room > 0:
        request = GetLog(module=log.rules.module, landmarks=log.landmarks())
        reply = await network.call(peer, request, MAX_REPLY_BYTES)
        page, room = LogPage.parse(reply), room - max(len(reply), LEAST_PAGE_BYTES)
        before, log = log, await asyncio.to_thread(_grafted, log, page)
        if not page.more or log.head == before.head:
            break
    return log


def _grafted(log: Log, page: LogPage) -> Log:
    return log.grafted([open_commit(text) for text in page.commits])


async def fetch_best_log(network: Network, peer_table: PeerTable, known: Log) -> Log:
    """Return the best log that live holders can show, or `known` if none wins over it."""
    holdings = peer_table.best_holdings(known.rules.module)
    heads, seen = {peer: holding.head for peer, holding in holdings}, set[str]()
    for peer, holding in holdings[:MAX_LOG_SOURCES]:
        if peer != network.id and holding.head.commit not in seen and not known.has(holding.head):
            try:
                theirs = await fetch_log(network, peer, known)
            except (PeerFailed, Invalid):
                continue
            seen.add(theirs.head.commit)
            theirs = _as_far_as_backed(theirs, known, others_than(peer, theirs, heads), peer_table)
            known = theirs if wins(theirs, known, heads) else known
    return known


def _as_far_as_backed(theirs: Log, known: Log, others: Heads, peer_table: PeerTable) -> Log:
    """Trim a log to what other holders have, where one node's word isn't enough: for a snapshot, or after the end."""
    if len(others) < 2 and others.keys().isdisjoint(peer_table.bootstrap_nodes()):
        return theirs
    backed = theirs.prefix(max(known.fork_round(theirs), backed_round(theirs, others)))
    is_final = backed.is_complete or theirs.rules.is_over(
        max(beat.expires_ms for beat in peer_table.live.values()) / 1000
    )
    return backed if is_final or backed.round < theirs.snapshot_round else theirs
