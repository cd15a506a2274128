"""Keeps the run's base in the cache, and serves it to peers unless it is gated."""

import asyncio
import errno
import logging
import math

from dipaco.dht.requests import GetBlob
from dipaco.dht.transfer import Uploads
from dipaco.dht.wire import PeerFailed, Refused, Stream
from dipaco.peer.context import NodeContext
from dipaco.peer.peer_table import PeerTable, heartbeat_seconds
from dipaco.run.base_cache import CACHE_VARIABLE
from dipaco.run.errors import DipacoError, explain
from dipaco.run.events import Topic
from dipaco.run.folder import RunFolder
from dipaco.run.local_base import LocalBase
from dipaco.run.store import Blob
from dipaco.storage.base_download import BaseDownload
from dipaco.storage.mirrors import MirrorChoices

logger = logging.getLogger(__name__)
LONGEST_PAUSE_SECONDS = 60
PERCENT_STEP = 5  # each change of a node's activity is a line of its log


class BaseKeeper:
    """Does nothing until the node's role starts it."""

    def __init__(self, context: NodeContext, peer_table: PeerTable, mirrors: MirrorChoices) -> None:
        self.local = LocalBase(context.folder)
        self._context = context
        self._peer_table = peer_table
        self._download = BaseDownload(context.folder, self.local, context.host.network, mirrors, self._holders)
        self._uploads = Uploads(self.local.cache)
        self._here: set[Blob] = set()
        self._served: set[Blob] = set()
        self._spare_bytes = 0  # that a download must leave free
        self._fetching = False
        self._failed_at_bytes: int | None = None

    async def start_for_training(self) -> None:
        """Look for the files, and fetch what lacks in the background. A failure that will last stops the node."""
        await self._look()
        self._context.tasks.spawn(self._keep_forever(fetches=True, needed=True))

    def start_for_others(self, source: RunFolder | None, keep_bytes: int, run_bytes: int) -> None:
        """Serve what this machine has, also in a bootstrap node's DIR, and fetch the rest if it fits beside the run."""
        if not self.local.pinned.gated:
            self.local.look_also_in(source)
            self._spare_bytes, fits = run_bytes, run_bytes + self.local.pinned.size <= keep_bytes
            self._context.tasks.spawn(self._keep_forever(fetches=fits, needed=False))

    @property
    def is_whole(self) -> bool:
        return len(self._here) == len(self.local.files)

    def bits(self) -> str:
        """Return the files that we serve, as a heartbeat has them."""
        return f"{sum((blob in self._served) << number for number, blob in enumerate(self.local.pinned.weights)):x}"

    def progress(self) -> tuple[int, int] | None:
        """Return the bytes that are here and the bytes in all, during a download."""
        return (self.local.bytes_here(), self.local.pinned.size) if self._fetching else None

    def obstacle(self) -> str | None:
        """Return why a trainer can't load the base yet, if it can't."""
        if self.is_whole:
            return None
        here, size = self.local.bytes_here(), self.local.pinned.size
        percent = 100 * here // size // PERCENT_STEP * PERCENT_STEP
        deed = "nobody gives us the base model" if here == self._failed_at_bytes else "fetching the base model"
        return f"{deed} ({percent}% of {math.ceil(size / 1e6):,} MB)"

    async def send(self, request: GetBlob, stream: Stream) -> None:
        if request.blob not in self._served:
            raise Refused("it doesn't have the file")
        await self._uploads.send(request, stream, "the base")

    async def _keep_forever(self, fetches: bool, needed: bool) -> None:
        context = self._context
        pause = beat = heartbeat_seconds(context.config)
        while True:
            needed = needed and not self.is_whole  # a trainer that has loaded the files goes on without them
            try:
                await self._look()
                if fetches and not self.is_whole:
                    await self._fetch_lacking()
                for blob in [] if self.local.pinned.gated else self._here - self._served:
                    await self._download.ask_if_handed_out(blob)
                self._failed_at_bytes, pause = None, beat
                context.notices.show(Topic.NO_BASE, None)
            except (DipacoError, OSError) as error:
                text = self._explained(error)
                if needed and not isinstance(error, PeerFailed):
                    raise DipacoError(text) from None
                public = "This node can't get the base model. See its output."  # the text may name its folders
                context.notices.warn(Topic.NO_BASE, f"{text} It keeps trying.", recurring=True, public=public)
                self._failed_at_bytes, pause = self.local.bytes_here(), min(2 * pause, LONGEST_PAUSE_SECONDS)
            await self._rest(pause, beat)

    async def _fetch_lacking(self) -> None:
        lacking = [blob for blob in self.local.files if blob not in self._here]
        self.local.cache.require_room(lacking, self._spare_bytes)
        self._context.host.random.shuffle(lacking)  # so that newcomers soon have something to give each other
        failure, self._fetching = None, True
        try:
            for blob in lacking:
                try:
                    await self._download.fetch(blob)
                except PeerFailed as error:
                    failure = error
                await self._look()
        finally:
            self._fetching = False
        if failure:
            raise failure
        logger.info("The base model is in %s, for any run that uses it.", self.local.cache.folder)

    async def _rest(self, seconds: float, beat: float) -> None:
        """Wait, but no longer than until a file has a new holder."""
        before = self._peer_table.base_coverage()
        for _ in range(round(seconds / beat) or 1):
            await asyncio.sleep(beat)
            if self._peer_table.base_coverage() != before:
                return

    async def _look(self) -> None:
        """See what the cache has now. Other processes fill it, and the user may clear it."""
        local, cache = self.local, self.local.cache

        def look() -> tuple[set[Blob], set[Blob]]:
            here = {blob for blob in local.files if local.find(blob)}
            return here, set(filter(local.may_serve, here))

        self._here, self._served = await asyncio.to_thread(look)
        if cache.discarded:
            cache.discarded.clear()
            text = "A file of the base model was damaged on disk, and is fetched again if it is needed."
            self._context.notices.warn(Topic.DAMAGE, f"{text} If this keeps happening, check the disk.")

    def _holders(self, number: int) -> list[str]:
        return [peer for peer in self._peer_table.base_holders(number) if peer != self._context.id]

    def _explained(self, error: Exception) -> str:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return (
                f"The disk of {self.local.cache.folder} has no room for the base model. Free some space, or set "
                f"{CACHE_VARIABLE} to a folder on a larger disk."
            )
        return explain(error)
