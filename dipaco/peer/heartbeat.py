"""A node's heartbeat loop: look up the nodes around it, publish its own record, and update the other parts."""

import asyncio

from dipaco.averaging.reputation import Reputation
from dipaco.peer.context import NodeContext, Presence
from dipaco.peer.fetcher import BlobFetcher
from dipaco.peer.keeper import Keeper
from dipaco.peer.membership import Membership
from dipaco.peer.peer_table import heartbeat_seconds, index_mark, lifetime_seconds
from dipaco.peer.replicas import Replicas
from dipaco.peer.reputation import PeerReports
from dipaco.peer.tasks import at_most
from dipaco.run.cells import NODES, Cell
from dipaco.run.errors import DipacoError
from dipaco.run.events import Topic
from dipaco.run.heartbeat import Heartbeat, node_priority
from dipaco.run.signed import Signed, sign

GOODBYE_SECONDS = 1.5


class NotAdmitted(DipacoError):
    """The node's certificate is no longer good."""


class HeartbeatLoop:
    def __init__(
        self,
        context: NodeContext,
        presence: Presence,
        reputation: Reputation,
        membership: Membership,
        fetcher: BlobFetcher,
        reports: PeerReports,
        replicas: Replicas,
        keeper: Keeper,
    ) -> None:
        self.presence = presence
        self._context = context
        self._reputation = reputation
        self._membership = membership
        self._fetcher = fetcher
        self._reports = reports
        self._replicas = replicas
        self._keeper = keeper
        self._news: Signed[Heartbeat] | None = None
        self._wake = asyncio.Event()
        self._written: list[Cell] = []
        self._expires_ms = 0

    async def run(self) -> None:
        loop, interval = asyncio.get_running_loop(), heartbeat_seconds(self._context.config)
        beat_at = loop.time()
        while True:
            await at_most(max(0, beat_at + interval - loop.time()), self._wake.wait())
            beat_at = loop.time()
            await self._membership.keep_up_network()
            await self.beat()

    async def beat(self) -> None:
        """Look up and publish once.

        News goes out before the lookup, so that of two who choose a path at once, one sees the other. Otherwise the
        lookup comes first, so that it shows any other process that publishes under our key.
        """
        clock, membership, presence = self._context.clock, self._membership, self.presence
        self._wake.clear()
        await clock.check_for_jump(membership.others())
        news, self._news = self._news, None
        if news:
            await self._publish(news)
        priorities = {NODES: node_priority(presence.role, presence.keep_bytes)}
        priorities |= {module: replica.contributing for module, replica in self._replicas.items()}
        if await membership.update_placement(priorities, self._keeper.sought) or not news:
            await clock.check_for_jump(membership.others())
            self._context.tasks.spawn(self._publish(self._sign()))
        membership.review()
        self._refresh()

    def publish_soon(self) -> None:
        """Show a change of `presence` or of a replica in our own peer table now, and in everyone's soon."""
        self._news = self._sign()
        self._refresh()
        self._wake.set()

    async def say_goodbye(self) -> None:
        self.presence.stage = "gone"
        await at_most(GOODBYE_SECONDS, self._publish(self._sign()))

    def describe(self, expires_ms: int) -> Heartbeat:
        """Gather the node's heartbeat from its parts."""
        context, fetcher, placement = self._context, self._fetcher, self._membership.placement
        folder, network, notices = context.folder, context.host.network, context.notices
        stored, bound = folder.store.names(), self._keeper.bound
        notices.show(Topic.MIRROR, fetcher.mirrors.trouble)
        notices.show(Topic.NETWORK, network.trouble)
        notices.show(Topic.HISTORY_REPLACED, self._replicas.logs.replaced.notice())
        return Heartbeat(
            run=folder.id,
            expires_ms=expires_ms,
            started_ms=context.host.started_ms,
            addresses=self._membership.addresses,
            reach=network.reach,
            depth=placement.depth(NODES),
            holdings={
                module: replica.holding(module in bound, placement.depth(module))
                for module, replica in self._replicas.items()
                if replica.advertised
            },
            revision=folder.phase.revision,
            paths=folder.phase.paths,
            index=index_mark(folder.phase),
            file_count=len(fetcher.file_numbers),
            files=fetcher.bits_of(stored),
            bound_files=fetcher.bits_of(stored & bound),
            base_files=fetcher.base.bits() if fetcher.base else "0",
            notices=notices.current(),
            tokens_lost=notices.tokens_lost,
            sent_bytes=network.traffic.sent_bytes,
            received_bytes=network.traffic.received_bytes,
            certificate=network.certificate,
            policy=folder.policy.digest,
            proven=self._reputation.proven_keys(),
            doubts=self._reputation.doubts(),
            **vars(self.presence),
        )

    def _refresh(self) -> None:
        """Bring bans and replicas up to date with the peer table."""
        context = self._context
        self._reputation.advance(context.now())
        if reason := self._reputation.admission_refusal(context.id, context.certificate):
            raise NotAdmitted(reason)
        self._reports.weigh()
        self._membership.peer_table.expel()
        self._replicas.refresh()

    async def _publish(self, heartbeat: Signed[Heartbeat]) -> None:
        """Publish in our cells, and in those that we have just left, so that nobody there waits for us."""
        cells = self._membership.placement.cells_to_write(heartbeat.body.holdings)
        left = [cell for cell in self._written if cell.topic == NODES or cell.topic in heartbeat.body.holdings]
        self._written = cells
        await self._context.host.network.directory.publish(heartbeat, list(dict.fromkeys([*cells, *left])))

    def _sign(self) -> Signed[Heartbeat]:
        context = self._context
        # The DHT replaces a record only with one that expires later.
        self._expires_ms = max(self._expires_ms + 1, int((context.now() + lifetime_seconds(context.config)) * 1000))
        heartbeat = sign(context.host.key, self.describe(self._expires_ms))
        self._membership.peer_table.update(context.now(), [heartbeat])
        return heartbeat
