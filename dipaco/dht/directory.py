"""Stores and reads heartbeats on the DHT: one key for each cell, with a subkey for each node in it."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache

from dipaco.dht.imports import (
    DHTID,
    DHTLocalStorage,
    DHTNode,
    DHTRecord,
    DictionaryDHTValue,
    MSGPackSerializer,
    RecordValidatorBase,
)
from dipaco.run.cells import MAX_CELL_SIZE, MAX_DEPTH, NODES, Cell, Priority, cell_on_route
from dipaco.run.errors import Invalid
from dipaco.run.heartbeat import Heartbeat, cells_of
from dipaco.run.signed import FORMAT_VERSION, Signed, open_signed

MAX_RECORD_BYTES = 512_000
MAX_LIFETIME_SECONDS = 200  # twice that of the slowest heartbeat
MAX_RECORDS_PER_KEY = 3 * MAX_CELL_SIZE  # the largest cell of nodes, and half as many on their way in or out
MAX_BYTES_PER_KEY = 3_000_000  # over 4 MiB, hivemind returns part of a value without a word
MAX_KEYS = 4096
DHT_SECONDS = 8
KEYS_PER_CALL = 64


def key_of(run: str, cell: Cell) -> str:
    return f"dipaco/{FORMAT_VERSION}/{run}/{cell.topic}/{cell.digits}"


@lru_cache(maxsize=512)  # every replica sends the same records
def open_heartbeat(text: str) -> Signed[Heartbeat]:
    return open_signed(Heartbeat, text)


def cells_open_to(heartbeat: Signed[Heartbeat]) -> list[Cell]:
    """Return the cells where a heartbeat may be stored: those that its node is in, or may have just left."""
    body = heartbeat.body
    depths = {NODES: body.depth} | {module: holding.depth for module, holding in body.holdings.items()}
    return [
        cell_on_route(topic, heartbeat.signer, depth)
        for topic, own_depth in depths.items()
        for depth in range(min(own_depth + 1, MAX_DEPTH) + 1)
    ]


def _worth_storing(cell: Cell, heartbeats: Iterable[Signed[Heartbeat]]) -> list[Signed[Heartbeat]]:
    """Return the heartbeats with the best claim to the cell, less the largest if they are too large together."""

    def claim(heartbeat: Signed[Heartbeat]) -> tuple[bool, Priority | None]:
        priority = cells_of(heartbeat).get(cell)
        return priority is None, priority

    kept = list(heartbeats)
    if len(kept) > MAX_RECORDS_PER_KEY:
        kept = sorted(kept, key=claim)[:MAX_RECORDS_PER_KEY]
    while sum(len(each.text.encode()) for each in kept) > MAX_BYTES_PER_KEY:
        kept.remove(max(kept, key=lambda each: len(each.text)))
    return kept


def after_storing(
    cell: Cell, stored: Iterable[Signed[Heartbeat]], new: Signed[Heartbeat], now: float
) -> dict[str, Signed[Heartbeat]] | None:
    """Return a key's records, by node, with a new one.

    Return None if that is expired, replayed or dated too far ahead.
    """
    earliest_ms, latest_ms = now * 1000, (now + MAX_LIFETIME_SECONDS) * 1000
    # One that was stored while our clock was ahead would hide its node's newer ones.
    records = {each.signer: each for each in stored if earliest_ms < each.body.expires_ms <= latest_ms}
    known = records.get(new.signer)
    if not (known.body.expires_ms if known else earliest_ms) < new.body.expires_ms <= latest_ms:
        return None
    return {each.signer: each for each in _worth_storing(cell, (records | {new.signer: new}).values())}


@lru_cache(maxsize=8192)
def _key_bytes(run: str, cell: Cell) -> bytes:
    return bytes(DHTID.generate(source=key_of(run, cell)).to_bytes())


def _cell_at(key: bytes, heartbeat: Signed[Heartbeat]) -> Cell | None:
    return next((cell for cell in cells_open_to(heartbeat) if _key_bytes(heartbeat.body.run, cell) == key), None)


class HeartbeatValidator(RecordValidatorBase):  # type: ignore[misc]
    """Passes only signed heartbeats under their own keys. It runs on what a node stores and on what it reads.

    hivemind drops all that a replica sent if one record fails, so readers allow more time than storers do.
    """

    def validate(self, record: DHTRecord) -> bool:
        if len(record.value) > MAX_RECORD_BYTES:
            return False
        try:
            text = MSGPackSerializer.loads(record.value)
        except Exception:  # hivemind's decoder raises many kinds
            return False
        try:
            heartbeat = open_heartbeat(text) if isinstance(text, str) else None
        except Invalid:
            return False
        return bool(
            heartbeat
            and _cell_at(record.key, heartbeat)
            and record.subkey == MSGPackSerializer.dumps(heartbeat.signer)
            and record.expiration_time == heartbeat.body.expires_ms / 1000
            and record.expiration_time <= time.time() + 2 * MAX_LIFETIME_SECONDS
        )


class BoundedStorage(DHTLocalStorage):  # type: ignore[misc]
    """Replaces hivemind's storage, which has no limits, and lets a replayed record make a newer one expire early."""

    def __init__(self, admits: Callable[[Signed[Heartbeat]], bool] = lambda heartbeat: True) -> None:
        super().__init__(MAX_KEYS)
        self._admits = admits

    def store_subkey(self, key: DHTID, subkey: str, value: bytes, expiration_time: float) -> bool:
        found, new = self.get(key), open_heartbeat(MSGPackSerializer.loads(value))
        stored = (
            (open_heartbeat(MSGPackSerializer.loads(each.value)) for _, each in found.value.items()) if found else ()
        )
        cell = _cell_at(key.to_bytes(), new)
        assert cell, "the validator has passed it"
        if not self._admits(new) or (records := after_storing(cell, stored, new, time.time())) is None:
            return False
        kept = DictionaryDHTValue()
        for peer, each in records.items():
            kept.store(peer, MSGPackSerializer.dumps(each.text), each.body.expires_ms / 1000)
        del self[key]
        self.store(key, kept, kept.latest_expiration_time)
        return subkey in kept


class Directory:
    """Publishes and looks up heartbeats, each call within a time limit."""

    def __init__(self, dht: DHTNode, admits: Callable[[Signed[Heartbeat]], bool]) -> None:
        self._dht = dht
        dht.protocol.storage, dht.protocol.cache = BoundedStorage(admits), BoundedStorage(admits)

    async def publish(self, heartbeat: Signed[Heartbeat], cells: Sequence[Cell]) -> None:
        keys, client = [key_of(heartbeat.body.run, cell) for cell in cells], self._dht.protocol.client_mode
        if client and not self._dht.protocol.routing_table.uid_to_peer_id:
            return
        values, subkeys = [heartbeat.text] * len(keys), [heartbeat.signer] * len(keys)
        with suppress(TimeoutError):
            async with asyncio.timeout(DHT_SECONDS):
                await self._dht.store_many(keys, values, heartbeat.body.expires_ms / 1000, subkeys, exclude_self=client)

    async def heartbeats(self, run: str, cells: Sequence[Cell]) -> list[Signed[Heartbeat]]:
        """Return the newest heartbeats that any DHT node has for these cells. A failed lookup gives few or none."""
        keys = [key_of(run, cell) for cell in cells]
        batches = [keys[start : start + KEYS_PER_CALL] for start in range(0, len(keys), KEYS_PER_CALL)]
        texts = [text for found in await asyncio.gather(*map(self._read, batches)) for text in found]
        return [open_heartbeat(text) for text in dict.fromkeys(texts)]

    async def _read(self, keys: list[str]) -> list[str]:
        with suppress(TimeoutError):
            async with asyncio.timeout(DHT_SECONDS):
                found = await self._dht.get_many(keys, sufficient_expiration_time=math.inf)
            return [record.value for cell in found.values() if cell for record in cell.value.values()]
        return []
