"""Notices when a node's phase is over: the organiser has revised the run, or the logs say that it is time to split."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from dipaco.dht.addresses import peer_of
from dipaco.dht.wire import PeerFailed
from dipaco.peer.context import NodeContext
from dipaco.peer.fetcher import BlobFetcher
from dipaco.peer.gossip import Gossip
from dipaco.peer.membership import Membership
from dipaco.peer.peer_table import heartbeat_seconds, revisions_in_use
from dipaco.peer.progress import RunProgress
from dipaco.peer.replicas import Replicas
from dipaco.peer.rpc_client import learn_amendments
from dipaco.peer.tasks import Signal, next_change
from dipaco.run.cells import NODES, Cell
from dipaco.run.errors import Missing
from dipaco.run.events import Topic
from dipaco.run.phase import Phase
from dipaco.storage.progress import deepest_split, least_progress, paths_due

NO_INDEX = "If it lasts, the organiser must run `dipaco-peer bootstrap` on the folder with the shards."


class PhaseOver(Exception):
    """The node is to start again, under the latest amendments and with at least so many paths."""

    def __init__(self, paths: int) -> None:
        self.paths = paths


class PhaseMonitor:
    """Ends the phase once the node has what the next one needs.

    It trains on until then, so it never waits for others.
    """

    def __init__(
        self,
        context: NodeContext,
        membership: Membership,
        fetcher: BlobFetcher,
        replicas: Replicas,
        gossip: Gossip,
        progress: RunProgress,
    ) -> None:
        self.ended = Signal()
        self._context = context
        self._folder, self._phase = context.folder, context.folder.phase
        self._membership, self._peer_table = membership, membership.peer_table
        self._fetcher = fetcher
        self._replicas = replicas
        self._gossip = gossip
        self._progress = progress
        self._next_paths: int | None = None
        self._unserved_revision = 0  # the latest, if nobody serves its shards

    @property
    def is_over(self) -> bool:
        return self._next_paths is not None

    @property
    def awaits_a_revision(self) -> bool:
        """Whether to stay for a later revision. One whose shards nobody serves counts only if it lengthens the run."""
        phase, latest = self._phase, Phase(self._folder.policy, self._phase.paths)
        return phase.outdated if self._unserved_revision != latest.revision else latest.target > phase.target

    def raise_if_over(self) -> None:
        """Raise `PhaseOver` if the phase is over. Call it where no work is half done."""
        if self._next_paths is not None:
            raise PhaseOver(self._next_paths)

    async def run(self) -> None:
        beat = self._membership.reviewed.subscribe()
        while not self.is_over:
            await next_change(beat)
            await self.check()
            beat.clear()  # a check may fetch logs, and on a slow link checks without a pause would fill it
        self.ended.notify()

    async def check(self) -> None:
        phase = self._phase
        if phase.outdated and await self._can_train_a_later_revision():
            self._next_paths = phase.paths
        elif phase.splits_ahead and await self._split_is_due():
            self._next_paths = phase.splits_ahead[0][1]
        elif phase.tree and (paths := await self._paths_chosen()) > phase.paths:
            self._next_paths = paths

    async def fetch_index(self) -> None:
        """Get the list of the run's files. Raises `PhaseOver` if the swarm turns out to be under another revision."""
        context, membership, live = self._context, self._membership, self._peer_table.live
        while True:
            with suppress(Missing):
                return self._fetcher.read_index()
            await membership.look_up([Cell(NODES)])
            if any(beat.policy not in ("", self._folder.policy.digest) for beat in live.values()):
                await learn_amendments(context.host.network, membership.initial_peers, self._gossip.amend)  # mirrors
            self._raise_if_revised()  # its index may be gone
            peers = context.host.random.sample(list(live), len(live))
            try:
                await self._fetcher.fetch(self._folder.manifest.index, peers)
            except PeerFailed as error:
                await self._fetch_index_in_use(peers)
                self._raise_if_revised()
                context.notices.log(Topic.NO_INDEX, f"Waiting for the run's index: {error}. {NO_INDEX}")
                await asyncio.sleep(heartbeat_seconds(context.config))
                await context.host.network.seek(membership.reachable())
                await membership.keep_up_network()

    def _raise_if_revised(self) -> None:
        if self._folder.moved_on().phase.revision != self._phase.revision:
            raise PhaseOver(self._phase.paths)

    async def _fetch_index_in_use(self, peers: Sequence[str]) -> None:
        """Fetch an earlier index. If nobody serves the latest shards, the swarm keeps to older ones, and so do we."""
        policy = self._folder.policy
        for revision in revisions_in_use(policy, self._peer_table.live.values()):
            with suppress(PeerFailed):
                return await self._fetcher.fetch(policy.manifests[revision].index, peers)

    async def _split_is_due(self) -> bool:
        """Return whether every path has the tokens for the next scheduled split."""
        tokens, progress = self._phase.splits_ahead[0][0], self._progress
        if not self._may_have_reached(tokens):
            return False
        self._membership.request_survey()
        return min(progress.by_path()) >= tokens and least_progress(await progress.best_logs()) >= tokens

    async def _paths_chosen(self) -> int:
        """Return how many paths our logs choose, or some node has. Only logs can show that it is late enough."""
        phase, ours = self._phase, self._replicas.advertised_logs()
        deepest = deepest_split(phase, ours, self._peer_table.live, set(map(peer_of, self._membership.initial_peers)))
        if ours and (paths := paths_due(ours, deepest)) > phase.paths:
            return paths
        if deepest > phase.paths and (phase.paths > 1 or self._may_have_reached(phase.earliest_split)):
            self._membership.request_survey()
            return paths_due(await self._progress.best_logs(), deepest)
        return phase.paths

    def _may_have_reached(self, tokens: int) -> bool:
        """Headers could be made up. So our own logs, which we have recomputed, must agree unless we are behind."""
        ahead, ours = self._ahead(), self._replicas.advertised_logs()
        initial = map(peer_of, self._membership.initial_peers)
        is_behind = 2 * len(ahead) > len(self._membership.others()) or not ahead.isdisjoint(initial)
        return is_behind or bool(ours and least_progress(ours) >= tokens)

    def _ahead(self) -> set[str]:
        return {peer for peer in self._membership.others() if self._peer_table.live[peer].paths > self._phase.paths}

    async def _can_train_a_later_revision(self) -> bool:
        """Try to fetch the latest revision's index. Return whether we have the index of any later revision."""
        notices, latest = self._context.notices, Phase(self._folder.policy)
        marked = (peer for peer, beat in self._peer_table.live.items() if beat.revision >= latest.revision)
        try:
            await self._fetcher.fetch(latest.manifest.index, sorted(marked))
        except PeerFailed:
            text = "The organiser has revised the run, but no node in reach has the new shards yet, so we go on with "
            notices.show(Topic.SHARDS_UNSERVED, f"{text}the old. A bootstrap node must serve the folder that has them.")
            self._unserved_revision = latest.revision
            between = latest.policy.manifests[self._phase.revision + 1 :]
            return any(self._folder.store.has(each.index) for each in between)
        notices.show(Topic.SHARDS_UNSERVED, None)
        self._unserved_revision = 0
        return True
