"""What volunteers and bootstrap nodes have in common: they beat, hold modules, and serve."""

import asyncio
from collections.abc import AsyncIterator, Container, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from dipaco.averaging.actions import Adopt
from dipaco.averaging.log import Log
from dipaco.averaging.reputation import Reputation
from dipaco.averaging.rules import PATIENCE_ROUNDS
from dipaco.dht.addresses import for_others, peer_of
from dipaco.dht.transfer import Downloads
from dipaco.dht.wire import PeerFailed
from dipaco.peer.context import Host
from dipaco.peer.fetcher import read_index
from dipaco.peer.gossip import Gossip
from dipaco.peer.heartbeat import HeartbeatLoop
from dipaco.peer.membership import Company
from dipaco.peer.notices import Notices
from dipaco.peer.peer_table import PeerTable, index_mark
from dipaco.peer.placement import Placement
from dipaco.peer.replica import Replica, Services
from dipaco.peer.reputation import PeerReports
from dipaco.peer.rpc_server import RpcServer
from dipaco.peer.tasks import at_most
from dipaco.peer.validator import Validator
from dipaco.run.cells import MAX_DEPTH, NODES, cell_on_route
from dipaco.run.errors import DipacoError
from dipaco.run.folder import RunFolder
from dipaco.run.heartbeat import MAX_ADDRESSES, Heartbeat, node_priority
from dipaco.run.phase import Phase
from dipaco.run.signed import Signed
from dipaco.run.store import Blob
from dipaco.storage.divergence import Health
from dipaco.storage.logs import has_log, load_or_set_aside
from dipaco.storage.mirrors import MirrorChoices, Mirrors
from dipaco.storage.replaced import Replaced, is_worth_keeping
from dipaco.storage.states import States

GOODBYE_SECONDS = 1.5


class ShutOut(DipacoError):
    """The node's certificate is no longer good."""


class PhaseOver(Exception):
    """The node is to start again, under the latest amendments and with at least so many paths."""

    def __init__(self, paths: int) -> None:
        self.paths = paths


@dataclass
class Presence:
    """What a node's heartbeat says, besides what it has."""

    role: Literal["volunteer", "bootstrap"]
    keep_bytes: int
    stage: Literal["running", "complete", "gone"] = "running"
    path: int | None = None
    path_since_ms: int = 0
    activity: str = "starting"
    device: str = ""
    tokens_per_second: int = 0


class Node:
    def __init__(
        self,
        host: Host,
        folder: RunFolder,
        presence: Presence,
        notices: Notices,
        initial_peers: Sequence[str],
        certificate: str | None,
        mirrors: MirrorChoices,
        reputation: Reputation | None = None,
    ) -> None:
        self.id = host.key.id
        self.host = host
        self.folder = folder
        self.presence = presence
        self.notices = notices
        self.reputation = reputation or Reputation(self.id, folder.policy, host.clock(), map(peer_of, initial_peers))
        self.peer_table = PeerTable(folder.phase, self._admits)
        self.placement = Placement(self.id, folder.config, self.peer_table)
        self.company = Company(host, folder, self.peer_table, notices, self.spawn, initial_peers)
        self.heartbeat = HeartbeatLoop(host, self)
        self.modules: dict[str, Replica] = {}
        self.replaced = Replaced(folder)
        self.health: Health | None = None  # by the held-out losses, if it holds the logs that have them
        self.states = States(folder, before_saving=self._keep_what_loses)
        self.downloads = Downloads(host.network, folder.store)
        self.mirrors = Mirrors(folder, mirrors, self.downloads)
        self.changed = asyncio.Event()  # the peer table, or a held module
        self.next_paths: int | None = None  # once its phase is over
        self.revision_out_of_reach = 0  # the latest, if nobody serves its shards
        self.file_numbers: dict[str, int] = {}
        self.bound: set[str] = set()  # the modules and files that it must not let go of
        self.sought: set[str] = set()
        self.addresses: tuple[str, ...] = ()
        self._certificate = certificate
        self._initial_peers = initial_peers
        self._hearsay = PeerReports(self.id, folder.topology, self.peer_table, self.reputation, notices, self._logs)
        self.gossip = Gossip(host, folder, self.states, self.reputation, self.fetch, self.spawn, self._logs)
        self.validator = Validator(
            host, folder, self.states, self.reputation, notices, self.fetch, self.spawn, self._hearsay.vouches_for
        )
        self._services = Services(
            host=host,
            clock=self.company.clock,
            folder=folder,
            states=self.states,
            notices=notices,
            reputation=self.reputation,
            validator=self.validator,
            certificate=certificate,
            convict=self.gossip.convict,
            fetch=self.fetch,
            spawn=self.spawn,
            changed=self.changed,
        )
        self._tasks: dict[asyncio.Task[None], None] = {}
        self._unheld_since: dict[str, float] = {}

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Take part for as long as the block lasts, then say goodbye."""
        async with asyncio.TaskGroup() as self._group:
            try:
                await self._start()
                yield
            finally:
                self.presence.stage = "gone"
                for task in self._tasks:
                    task.cancel()
                for held in self.modules.values():
                    held.stop()
                self.states.close()
                for held in self.modules.values():
                    held.conclude()
                if self.next_paths is None:  # or else it is back at once
                    await self.say_goodbye()

    @property
    def awaits_a_revision(self) -> bool:
        """It doesn't stay for shards that nobody serves, unless the run goes on for longer with them."""
        phase, latest = self.folder.phase, Phase(self.folder.policy)
        if self.revision_out_of_reach != latest.revision:
            return phase.outdated
        return latest.target * latest.paths > phase.target * phase.paths

    def mind_the_phase(self) -> None:
        """Called where no work is half done."""
        if self.next_paths is not None:
            raise PhaseOver(self.next_paths)

    async def say_goodbye(self) -> None:
        await at_most(GOODBYE_SECONDS, self.heartbeat.publish())

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Run beside the node. If it fails, so does the node."""
        with suppress(RuntimeError):  # the group is already stopping
            if self.presence.stage != "gone":
                task = self._group.create_task(work)
                self._tasks[task] = None
                task.add_done_callback(self._tasks.pop)
                return
        work.close()

    def hold(self, module: str) -> Replica:
        if module not in self.modules:
            self.modules[module] = Replica(self._services, load_or_set_aside(self.folder, module, self.notices.tell))
            self.modules[module].see(self.placement, self.peer_table)
        return self.modules[module]

    def can_hold(self, module: str) -> bool:
        """A module that nobody holds starts again from the seed, but only after its holders had time to return."""
        if module in self.modules or self.peer_table.holdings(module):
            return True
        waited = self.host.clock() - self._unheld_since.get(module, self.host.clock())
        return waited > PATIENCE_ROUNDS * self.folder.config.training.round_seconds

    async def fetch(self, blob: Blob, sources: Sequence[str] = ()) -> None:
        if self.folder.store.has(blob):
            return
        if self.mirrors.exist and self._is_of_the_run(blob):
            peers_have_it = bool(self._sources_of(blob, sources))
            await self.mirrors.fetch(blob, partial(self._fetch_from_peers, blob, sources), peers_have_it)
        else:
            await self._fetch_from_peers(blob, sources)

    def _is_of_the_run(self, blob: Blob) -> bool:
        """The size counts too, or a peer that misnames a file could get a mirror blamed."""
        number = self.file_numbers.get(blob.id)
        return blob == (self.folder.policy.manifests[-1].index if number is None else self.folder.files[number])

    async def _fetch_from_peers(self, blob: Blob, sources: Sequence[str]) -> None:
        try:
            await self.downloads.fetch(blob, self._sources_of(blob, sources))
        except PeerFailed:
            if not self.placement.crowded or blob.id not in self.file_numbers:
                raise
            await self.look_for_keepers(blob.id)
            await self.downloads.fetch(blob, self._sources_of(blob, ()))

    async def look_for_keepers(self, file: str) -> None:
        """They sit on the file's route, in a tree that is about as deep there as it is here."""
        depths = range(min(self.placement.depth(NODES) + 4, MAX_DEPTH) + 1)
        await self.heartbeat.read([cell_on_route(NODES, file, depth) for depth in depths])

    def topics(self) -> dict[str, int]:
        priority = node_priority(self.presence.role, self.presence.keep_bytes)
        return {NODES: priority, **{name: held.contributing for name, held in self.modules.items()}}

    def describe(self, expires_ms: int) -> Heartbeat:
        network, stored = self.host.network, self.folder.store.names()
        self.notices.show("mirror", self.mirrors.trouble)
        self.notices.show("network", network.trouble)
        self.notices.show("replaced", self.replaced.notice())
        return Heartbeat(
            run=self.folder.id,
            expires_ms=expires_ms,
            started_ms=self.host.started_ms,
            addresses=self.addresses,
            reach=network.reach,
            depth=self.placement.depth(NODES),
            holdings={
                module: held.holding(module in self.bound, self.placement.depth(module))
                for module, held in self.modules.items()
                if held.advertised
            },
            revision=self.folder.phase.revision,
            paths=self.folder.phase.paths,
            index=index_mark(self.folder.phase),
            file_count=len(self.file_numbers),
            files=self._bits(stored),
            bound_files=self._bits(stored & self.bound),
            notices=self.notices.current(),
            tokens_lost=self.notices.tokens_lost,
            sent_bytes=network.traffic.sent_bytes,
            received_bytes=network.traffic.received_bytes,
            certificate=network.certificate,
            policy=self.folder.policy.digest,
            proven=self.reputation.proven_keys(),
            doubts=self.reputation.doubts(),
            **vars(self.presence),
        )

    def see(self) -> None:
        self.reputation.advance(self.host.clock())
        if reason := self.reputation.admission_refusal(self.id, self._certificate):
            raise ShutOut(reason)
        self._hearsay.listen()
        self.peer_table.expel()
        if self.heartbeat.sees_the_run:
            now, unheld = (
                self.host.clock(),
                (each for each in self.folder.modules if not self.peer_table.holdings(each)),
            )
            self._unheld_since = {module: self._unheld_since.get(module, now) for module in unheld}
        for held in self.modules.values():
            held.see(self.placement, self.peer_table)
        self.changed.set()

    async def keep_up_network(self) -> None:
        await self.host.network.upkeep(self.company.reachable())
        self.addresses = tuple(for_others(await self.host.network.addresses())[:MAX_ADDRESSES])

    def _admits(self, heartbeat: Signed[Heartbeat]) -> bool:
        """Out of the peer table, a node has no rank, no seat and no say."""
        return heartbeat.signer == self.id or not self.reputation.refusal(heartbeat.signer, heartbeat.body.certificate)

    def _stores(self, heartbeat: Signed[Heartbeat]) -> bool:
        """Others read the DHT too, so our own opinions stay out of this."""
        return not self.reputation.admission_refusal(heartbeat.signer, heartbeat.body.certificate)

    def _logs(self) -> list[Log]:
        return [held.holder.log for held in self.modules.values()]

    def _keep_what_loses(self, job: Adopt) -> None:
        """On a worker thread."""
        if is_worth_keeping(job.previous, job.log):
            module, held = job.log.rules.module, list(self.modules.values())
            ours = {each.module: each.holder.log for each in held if each.holder.has_state} | {module: job.previous}
            self.replaced.keep_losers(ours, {module: job.log}, self.host.clock())

    def _sources_of(self, blob: Blob, first: Sequence[str]) -> list[str]:
        holders = self.peer_table.file_holders(self.file_numbers[blob.id]) if blob.id in self.file_numbers else []
        self.host.random.shuffle(holders)
        return [peer for peer in dict.fromkeys([*first, *holders]) if peer != self.id]

    def _bits(self, names: Container[str]) -> str:
        bits = "".join("01"[name in names] for name in reversed(self.file_numbers))
        return f"{int(bits or '0', 2):x}"

    async def _start(self) -> None:
        network = self.host.network
        network.addresses_of = self.peer_table.addresses_of
        if not self.folder.policy.is_open:
            network.certificate, network.admits = self._certificate, self._stores
        await self.company.enter()
        await self.keep_up_network()
        for module in self.folder.modules:
            log = has_log(self.folder, module) and load_or_set_aside(self.folder, module, self.notices.tell)
            if log and has_log(self.folder, module):  # a damaged one is gone now, and the seed is no substitute
                self.modules[module] = Replica(self._services, log)
        await network.serve(
            RpcServer(self.host, self.folder, self.modules, self.file_numbers, self.reputation, self.gossip)
        )
        if not await read_index(self, self._initial_peers):
            raise PhaseOver(self.folder.phase.paths)
        self.folder.store.discard_cut_short(self.folder.files)
        await self.heartbeat.beat()
        self.spawn(self.heartbeat.run())
