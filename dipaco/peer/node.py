"""Builds the parts that volunteers and bootstrap nodes have in common, and starts and stops them.

Each part owns its state and is given earlier parts, never the node. A role adds its own: see `VolunteerRole` in
`join.py` and `BootstrapRole` in `bootstrap.py`.
"""

from collections.abc import Sequence

from dipaco.averaging.reputation import Reputation
from dipaco.peer.context import NodeContext, Presence
from dipaco.peer.fetcher import BlobFetcher
from dipaco.peer.gossip import Gossip
from dipaco.peer.heartbeat import HeartbeatLoop
from dipaco.peer.keeper import Keeper
from dipaco.peer.membership import Membership
from dipaco.peer.phase_monitor import PhaseMonitor
from dipaco.peer.progress import HealthMonitor, RunProgress
from dipaco.peer.replica_logs import ReplicaLogs
from dipaco.peer.replicas import Replicas
from dipaco.peer.reputation import EvidenceStore, PeerReports
from dipaco.peer.rpc_server import RpcServer
from dipaco.peer.tasks import TrainerThread
from dipaco.peer.validator import Prober, Validator
from dipaco.storage.mirrors import MirrorChoices
from dipaco.storage.states import States


class Node:
    def __init__(
        self,
        context: NodeContext,
        presence: Presence,
        reputation: Reputation,
        initial_peers: Sequence[str],
        mirrors: MirrorChoices,
        trainer_thread: TrainerThread[Prober] | None,
    ) -> None:
        self.context, self.reputation = context, reputation
        states, logs = States(context.folder), ReplicaLogs(context)
        self.membership = membership = Membership(context, reputation, initial_peers)
        self.fetcher = fetcher = BlobFetcher(context, membership, mirrors)
        evidence = EvidenceStore(context, reputation, logs)
        reports = PeerReports(context, reputation, membership.peer_table, logs)
        self.validator = validator = Validator(context, reputation, reports, fetcher, states, trainer_thread)
        self.replicas = replicas = Replicas(context, membership, fetcher, evidence, validator, states, logs)
        self.gossip = gossip = Gossip(context, membership, fetcher, evidence, states, logs)
        self._server = RpcServer(context, reputation, fetcher, replicas, gossip, evidence)
        self.progress = progress = RunProgress(context, membership, replicas)
        self.phase = PhaseMonitor(context, membership, fetcher, replicas, gossip, progress)
        self.health = health = HealthMonitor(context, replicas, progress)
        self.keeper = keeper = Keeper(context, presence, membership, fetcher, replicas, gossip, health)
        self.heartbeat = HeartbeatLoop(context, presence, reputation, membership, fetcher, reports, replicas, keeper)

    async def start(self) -> None:
        """Enter the swarm. Raises `PhaseOver` if the run has moved on, before any module is fetched for this phase."""
        folder, tasks = self.context.folder, self.context.tasks
        await self.membership.enter()
        self.replicas.load()
        await self.context.host.network.serve(self._server)
        tasks.spawn(self.gossip.run())
        await self.phase.fetch_index()
        folder.store.discard_cut_short(folder.files)
        await self.heartbeat.beat()
        tasks.spawn(self.heartbeat.run())
        await self.phase.check()
        self.phase.raise_if_over()
        tasks.spawn(self.phase.run())
        tasks.spawn(self.health.run())

    async def stop(self) -> None:
        self.heartbeat.presence.stage = "gone"
        self.context.tasks.cancel()
        self.replicas.stop()
        if not self.phase.is_over:  # or else it is back at once
            await self.heartbeat.say_goodbye()
