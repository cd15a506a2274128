"""Stores and reads heartbeats on the DHT, where each cell is a key.

A heartbeat goes to all servers of its keys. A reader asks them all which records they have, and then fetches each that
it lacks from one of them. So one server that is behind or lies hides nothing, and no record travels twice.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Annotated

from pydantic import Field

from dipaco.dht.channels import ANSWER_SECONDS, Answerer, Caller
from dipaco.dht.daemon import Daemon
from dipaco.dht.records import (
    MAX_LIFETIME_SECONDS,
    MAX_RECORD_BYTES,
    MAX_RECORDS_PER_KEY,
    Records,
    cells_open_to,
    key_of,
    open_heartbeat,
)
from dipaco.dht.servers import REPLICAS, Servers
from dipaco.dht.wire import PeerFailed
from dipaco.run.cells import Cell
from dipaco.run.errors import Invalid
from dipaco.run.heartbeat import Heartbeat
from dipaco.run.schema import Advisory, Count, PeerId, hash_of
from dipaco.run.signed import FORMAT_VERSION, Signed

PROTOCOL = f"dipaco-directory/{FORMAT_VERSION}"
DHT_SECONDS = 8
KEYS_PER_CALL = 64
MAX_QUERY_BYTES = 2 * MAX_RECORD_BYTES  # room for one, escaped
MAX_FETCHED_BYTES = 4_000_000  # of records in one reply
MAX_REMEMBERED = 1024
_MAX_LISTED = KEYS_PER_CALL * MAX_RECORDS_PER_KEY


class Query(Advisory):
    """Stores a heartbeat under these keys, or fetches some nodes' from them, or else asks what is under them."""

    keys: tuple[Annotated[str, Field(max_length=128)], ...] = Field(max_length=KEYS_PER_CALL)
    servers: tuple[PeerId, ...] = Field(default=(), max_length=KEYS_PER_CALL * REPLICAS)  # theirs, as the asker knows
    store: str | None = None
    fetch: tuple[PeerId, ...] = Field(default=(), max_length=_MAX_LISTED)


class Reply(Advisory):
    nearer: tuple[PeerId, ...] = Field(default=(), max_length=KEYS_PER_CALL * REPLICAS)  # servers that the asker missed
    expiries: dict[PeerId, Count] = Field(default_factory=dict, max_length=_MAX_LISTED)  # of each node's record
    heartbeats: tuple[str, ...] = Field(default=(), max_length=_MAX_LISTED)


class Directory:
    """Publishes and looks up heartbeats, each call within a time limit, and serves this node's share of them."""

    def __init__(self, daemon: Daemon, servers: Servers, records: Records, charge: Callable[[str, int], None]) -> None:
        self.records = records
        self._daemon = daemon
        self._servers = servers
        self._charge = charge  # a peer for so many bytes; it raises if that is over its quota
        self._caller = Caller(daemon, PROTOCOL)
        self._fetched: dict[str, Signed[Heartbeat]] = {}

    async def serve(self) -> None:
        await self._daemon.accept(PROTOCOL, Answerer(self._answer_peer, MAX_QUERY_BYTES).serve)

    async def publish(self, heartbeat: Signed[Heartbeat], cells: Sequence[Cell]) -> None:
        await asyncio.gather(*(self._ask_all(keys, heartbeat.text) for keys in _batches(heartbeat.body.run, cells)))

    async def heartbeats(self, run: str, cells: Sequence[Cell]) -> list[Signed[Heartbeat]]:
        """Return the newest heartbeats that any server has for these cells. A failed lookup gives few or none."""
        batches = await asyncio.gather(*map(self._read, _batches(run, cells)))
        return list(dict.fromkeys(each for found in batches for each in found))

    async def _read(self, keys: tuple[str, ...]) -> list[Signed[Heartbeat]]:
        deadline, found = asyncio.get_running_loop().time() + DHT_SECONDS, dict[str, Signed[Heartbeat]]()
        listed = defaultdict[str, list[tuple[int, str]]](list)  # for each node, the expiries that servers claim
        replies = await self._ask_all(keys)
        # Of equal claims the same server's is taken each time, as its channel has that node's last record.
        for server, reply in sorted(replies, key=lambda pair: self._preference(pair[0])):
            for node, expires_ms in reply.expiries.items():
                if _is_live(expires_ms):
                    listed[node].append((expires_ms, server))
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                while wanted := self._next_fetches(listed, found):
                    await asyncio.gather(*(self._fetch(server, keys, wanted[server], found) for server in wanted))
        kept = [each for each in (self._fetched | found).values() if _is_live(each.body.expires_ms)]
        self._fetched = {each.signer: each for each in kept[-MAX_REMEMBERED:]}
        return list(found.values())

    def _preference(self, server: str) -> tuple[bool, str]:
        return server != self._servers.me, hash_of(self._servers.me, server)

    def _next_fetches(
        self, listed: dict[str, list[tuple[int, str]]], found: dict[str, Signed[Heartbeat]]
    ) -> dict[str, list[str]]:
        """Take each node's best claim off the list. Return what to fetch of each server, unless we have it."""
        wanted = defaultdict[str, list[str]](list)
        for node, claims in listed.items():
            if claims:
                claims.remove(best := max(claims, key=lambda claim: claim[0]))
                if (known := self._fetched.get(node)) and known.body.expires_ms == best[0]:
                    _keep_newest(found, known)
                if node not in found or found[node].body.expires_ms < best[0]:
                    wanted[best[1]].append(node)
        return wanted

    async def _fetch(
        self, server: str, keys: tuple[str, ...], nodes: list[str], found: dict[str, Signed[Heartbeat]]
    ) -> None:
        reply = await self._ask(server, Query(keys=keys, fetch=tuple(nodes[:_MAX_LISTED])))
        with suppress(Invalid):
            for each in map(open_heartbeat, reply.heartbeats[: len(nodes)]):
                if _is_live(each.body.expires_ms) and not cells_open_to(each).keys().isdisjoint(keys):
                    _keep_newest(found, each)

    async def _ask_all(self, keys: tuple[str, ...], store: str | None = None) -> list[tuple[str, Reply]]:
        """Ask each key's servers, and then any that take the place of one, until there are no more or time is up."""
        replies, asked = list[tuple[str, Reply]](), set[tuple[str, str]]()

        async def ask(server: str, its_keys: list[str], nearest: dict[str, list[str]]) -> None:
            servers = tuple(sorted({each for key in its_keys for each in nearest[key]}))
            reply = await self._ask(server, Query(keys=tuple(its_keys), servers=servers, store=store))
            replies.append((server, reply))
            if pings := self._servers.check(set(reply.nearer) - self._servers.known(), server):
                await asyncio.wait(pings, timeout=ANSWER_SECONDS)

        with suppress(TimeoutError):
            async with asyncio.timeout(DHT_SECONDS - ANSWER_SECONDS):  # which leaves time to fetch
                while True:
                    self._servers.refresh()
                    nearest, due = self._servers.nearest(keys), defaultdict[str, list[str]](list)
                    for key in keys:
                        for server in (each for each in nearest[key] if (each, key) not in asked):
                            asked.add((server, key))
                            due[server].append(key)
                    if not due:
                        break
                    await asyncio.gather(*(ask(server, its_keys, nearest) for server, its_keys in due.items()))
        return replies

    async def _ask(self, server: str, query: Query) -> Reply:
        """Return a server's reply. One that fails is dropped, and counts as having nothing."""
        try:
            if server == self._servers.me:
                return self._answer(server, query)
            return Reply.parse(await self._caller.call(server, query.encode(), 2 * MAX_FETCHED_BYTES))
        except (PeerFailed, Invalid):
            if server != self._servers.me:
                await self._servers.drop(server)
            return Reply()

    def _answer_peer(self, peer: str, request: bytes) -> bytes:
        self._charge(peer, len(request))
        self._charge(peer, len(reply := self._answer(peer, Query.parse(request)).encode()))
        return reply

    def _answer(self, peer: str, query: Query) -> Reply:
        if query.fetch:
            stored = self.records.under(query.keys)
            texts = [stored[node].text for node in query.fetch if node in stored]
            fitting = sum(total <= MAX_FETCHED_BYTES for total in accumulate(len(each.encode()) for each in texts))
            return Reply(heartbeats=tuple(texts[:fitting]))
        nearest = {each for servers in self._servers.nearest(query.keys, query.servers).values() for each in servers}
        # Each that only one of us knows is either new or dead.
        self._servers.check(nearest - self._servers.known().intersection(query.servers), peer)
        nearer = tuple(sorted(nearest.difference(query.servers)))
        if query.store is not None:
            self.records.store(query.keys, open_heartbeat(query.store))
            return Reply(nearer=nearer)
        stored = self.records.under(query.keys)
        return Reply(nearer=nearer, expiries={node: each.body.expires_ms for node, each in stored.items()})


def _batches(run: str, cells: Sequence[Cell]) -> list[tuple[str, ...]]:
    keys = tuple(key_of(run, cell) for cell in cells)
    return [keys[start : start + KEYS_PER_CALL] for start in range(0, len(keys), KEYS_PER_CALL)]


def _is_live(expires_ms: int) -> bool:
    """Readers allow more time ahead than servers do, as their clocks differ."""
    return 0 < expires_ms / 1000 - time.time() <= 2 * MAX_LIFETIME_SECONDS


def _keep_newest(found: dict[str, Signed[Heartbeat]], heartbeat: Signed[Heartbeat]) -> None:
    known = found.get(heartbeat.signer)
    if not known or known.body.expires_ms < heartbeat.body.expires_ms:
        found[heartbeat.signer] = heartbeat
