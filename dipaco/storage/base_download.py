"""Fetches a base's files into the cache: from the hub, which spares the swarm's uploads, and else like any file."""

import asyncio
import logging
import random
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from dipaco.dht.network import Network
from dipaco.dht.requests import GetBlob
from dipaco.dht.transfer import Downloads
from dipaco.dht.wire import PeerFailed
from dipaco.run.base_model import HubFiles
from dipaco.run.errors import DipacoError
from dipaco.run.folder import BASE, RunFolder
from dipaco.run.local_base import LocalBase
from dipaco.run.store import HASH_BYTES, Blob, blob_id
from dipaco.storage.mirrors import MirrorChoices, Mirrors

logger = logging.getLogger(__name__)
LOCK_POLL_SECONDS = 0.5
Holders = Callable[[int], list[str]]
"""Given a file's number in `BaseFiles.weights`, returns the live nodes that serve it."""


class BaseDownload:
    def __init__(
        self, folder: RunFolder, base: LocalBase, network: Network, mirrors: MirrorChoices, holders: Holders
    ) -> None:
        self._base, self._cache = base, base.cache
        self._network = network
        self._holders = holders
        self._throttle = mirrors.throttle
        self._downloads = Downloads(network, base.cache)
        self._mirrors = Mirrors(folder, mirrors, self._downloads, BASE)
        self._hub_trouble = ""
        self._hub_refuses = False

    async def fetch(self, blob: Blob) -> None:
        """Get a file into the cache, or wait for the process that does.

        Raises `PeerFailed` if a later try may work, and `DipacoError` if only the user can help.
        """
        while True:
            with self._cache.downloading(blob, 0) as ours:
                if ours:
                    if not await asyncio.to_thread(self._base.find, blob):
                        await self._fetch(blob)
                    return
            await asyncio.sleep(LOCK_POLL_SECONDS)

    async def ask_if_handed_out(self, blob: Blob) -> None:
        """Learn whether the run hands out a file that we had already. Only a node with it knows its chunks' hashes."""
        for peer in self._sources_of(blob)[:1]:
            with suppress(PeerFailed):
                async with self._network.ask(peer, GetBlob(blob=blob, first_chunk=0, chunks=0)) as stream:
                    if blob_id(await stream.receive(blob.chunk_count * HASH_BYTES)) == blob.id:
                        self._base.note_from_the_run(blob)

    async def _fetch(self, blob: Blob) -> None:
        if (hub := self._base.pinned.hub) and not self._hub_refuses and await self._try_hub(hub, blob):
            self._base.note_from_the_hub(blob)
            return
        if self._base.pinned.gated:
            raise (DipacoError if self._hub_refuses else PeerFailed)(self._hub_trouble)
        try:
            await self._mirrors.fetch(blob, partial(self._from_peers, blob), bool(self._sources_of(blob)))
        except PeerFailed as error:
            raise PeerFailed(f"No peer gives the base model: {error}. {self._hub_trouble}".strip()) from None
        self._base.note_from_the_run(blob)
        await asyncio.to_thread(self._cache.holds, blob)  # notes its hashes, which serving it needs at once

    async def _try_hub(self, hub: HubFiles, blob: Blob) -> bool:
        from dipaco.run.base_hub import HubFailed, download  # only a run that names the hub pays for its client

        async def fill(_: Path) -> None:
            pieces = download(hub, self._base.pinned.name_of(blob), blob, self._cache, self._throttle.piece_bytes)
            while size := await asyncio.to_thread(next, pieces, 0):
                await self._throttle.admit(size)

        try:
            await self._downloads.fetch_with(blob, fill)
        except HubFailed as error:
            if not self._hub_trouble and not hub.gated:
                logger.warning("%s Asking peers for it.", error)
            self._hub_trouble, self._hub_refuses = str(error), error.lasting
            return False
        return True

    async def _from_peers(self, blob: Blob) -> None:
        if not (sources := self._sources_of(blob)):  # a download would first read all that an earlier one left
            raise PeerFailed("no live node has it")
        await self._downloads.fetch(blob, sources)

    def _sources_of(self, blob: Blob) -> list[str]:
        holders = self._holders(self._base.pinned.weights.index(blob))
        return random.sample(holders, len(holders))
