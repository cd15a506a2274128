"""Gets blobs into the node's store: the run's files from mirrors or peers, and everything else from peers."""

from collections.abc import Container, Sequence
from functools import partial

from dipaco.dht.transfer import Downloads
from dipaco.dht.wire import PeerFailed
from dipaco.peer.base_keeper import BaseKeeper
from dipaco.peer.context import NodeContext
from dipaco.peer.membership import Membership
from dipaco.run.cells import MAX_DEPTH, NODES, cell_on_route
from dipaco.run.store import Blob
from dipaco.storage.mirrors import MirrorChoices, Mirrors


class BlobFetcher:
    def __init__(self, context: NodeContext, membership: Membership, mirrors: MirrorChoices) -> None:
        self.downloads = Downloads(context.host.network, context.folder.store)
        self.mirrors = Mirrors(context.folder, mirrors, self.downloads)
        self.base = BaseKeeper(context, membership.peer_table, mirrors) if context.folder.manifest.base else None
        self.file_numbers: dict[str, int] = {}  # each of the run's files' bit in heartbeats; empty until `read_index`
        self._context = context
        self._folder = context.folder
        self._membership = membership

    def read_index(self) -> None:
        """Learn which files the run has. Raises `Missing` if the index isn't stored."""
        self.file_numbers = {blob.id: number for number, blob in enumerate(self._folder.files)}

    def bits_of(self, names: Container[str]) -> str:
        """Return those of the run's files that are named, as a heartbeat has them."""
        bits = "".join("01"[name in names] for name in reversed(self.file_numbers))
        return f"{int(bits or '0', 2):x}"

    async def fetch(self, blob: Blob, sources: Sequence[str] = ()) -> None:
        """Store a blob, asking `sources` before other peers. Raises `PeerFailed` if nobody gives it."""
        if self._folder.store.has(blob):
            return
        if self.mirrors.exist and self._is_of_the_run(blob):
            peers_have_it = bool(self._sources_of(blob, sources))
            await self.mirrors.fetch(blob, partial(self._fetch_from_peers, blob, sources), peers_have_it)
        else:
            await self._fetch_from_peers(blob, sources)

    async def look_up_keepers(self, file: str) -> None:
        """Read the cells on a file's route, in a tree that is about as deep there as it is here."""
        depths = range(min(self._membership.placement.depth(NODES) + 4, MAX_DEPTH) + 1)
        await self._membership.look_up([cell_on_route(NODES, file, depth) for depth in depths])

    def _is_of_the_run(self, blob: Blob) -> bool:
        """Return whether mirrors should have it. The size counts too, or a peer could get a mirror blamed."""
        number = self.file_numbers.get(blob.id)
        return blob == (self._folder.policy.manifests[-1].index if number is None else self._folder.files[number])

    async def _fetch_from_peers(self, blob: Blob, sources: Sequence[str]) -> None:
        try:
            await self.downloads.fetch(blob, self._sources_of(blob, sources))
        except PeerFailed:
            if not self._membership.placement.crowded or blob.id not in self.file_numbers:
                raise
            await self.look_up_keepers(blob.id)
            await self.downloads.fetch(blob, self._sources_of(blob, ()))

    def _sources_of(self, blob: Blob, first: Sequence[str]) -> list[str]:
        number = self.file_numbers.get(blob.id)
        holders = [] if number is None else self._membership.peer_table.file_holders(number)
        self._context.host.random.shuffle(holders)
        return [peer for peer in dict.fromkeys([*first, *holders]) if peer != self._context.id]
