"""Stores and reads heartbeats on the DHT."""

import asyncio
from contextlib import suppress

from dipaco.dht.imports import DHTNode
from dipaco.dht.records import heartbeats_key, open_heartbeat
from dipaco.run.messages import Heartbeat
from dipaco.run.signed import Signed

DHT_SECONDS = 8


class Directory:
    def __init__(self, dht: DHTNode) -> None:
        self._dht = dht

    async def publish(self, heartbeat: Signed[Heartbeat]) -> None:
        key, expires = heartbeats_key(heartbeat.body.run), heartbeat.body.expires_ms / 1000
        with suppress(TimeoutError):
            async with asyncio.timeout(DHT_SECONDS):
                await self._dht.store(key, heartbeat.text, expires, subkey=heartbeat.signer)

    async def heartbeats(self, run: str) -> list[Signed[Heartbeat]]:
        """What the DHT has now. A failed lookup gives few or none."""
        found = None
        with suppress(TimeoutError):
            async with asyncio.timeout(DHT_SECONDS):
                found = await self._dht.get(heartbeats_key(run), latest=True)
        return [open_heartbeat(entry.value) for entry in found.value.values()] if found else []
