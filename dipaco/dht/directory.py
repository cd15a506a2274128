"""Stores and reads heartbeats on the DHT."""

import asyncio
import math
from collections.abc import Callable, Sequence
from contextlib import suppress

from dipaco.dht.imports import DHTNode
from dipaco.dht.records import BoundedStorage, key_of, open_heartbeat
from dipaco.run.cells import Cell
from dipaco.run.heartbeat import Heartbeat
from dipaco.run.signed import Signed

DHT_SECONDS = 8
KEYS_PER_CALL = 64


class Directory:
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
        """The newest that any replica has. A failed lookup gives few or none."""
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
