"""How far the run is and whether it has diverged, as a live node sees it from heartbeats and signed logs."""

import asyncio
import logging
from collections.abc import Mapping

from dipaco.averaging.log import Log, head_order, outranks
from dipaco.averaging.rules import PATIENCE_ROUNDS, Rules
from dipaco.peer.context import NodeContext
from dipaco.peer.membership import Membership
from dipaco.peer.replicas import Replicas
from dipaco.peer.rpc_client import fetch_best_log
from dipaco.peer.tasks import next_change
from dipaco.storage.divergence import Health, HealthReader
from dipaco.storage.progress import path_progress

logger = logging.getLogger(__name__)
MOST_READS_IN_A_ROUND = 2


class RunProgress:
    """Tells each path's progress: quickly from heartbeats, or for certain from signed logs."""

    def __init__(self, context: NodeContext, membership: Membership, replicas: Replicas) -> None:
        self._context = context
        self._folder = context.folder
        self._peer_table = membership.peer_table
        self._replicas = replicas
        self._target = context.folder.phase.target
        self._unbacked_since: dict[str, float] = {}  # peers that call a module finished, and show no such log

    def by_path(self) -> list[int]:
        """Return each path's tokens: from our own logs, and from heartbeats where those are ahead or we hold none."""
        long_ago = self._context.now() - PATIENCE_ROUNDS * self._context.config.training.round_seconds
        doubted = {peer for peer, since in self._unbacked_since.items() if since < long_ago}
        tokens = dict[str, Mapping[int, int]]()
        for module in self._folder.modules:
            holdings, ours = self._peer_table.holdings(module), self._replicas.get(module)
            claimants = (peer for peer in holdings if peer not in doubted)
            best = max(claimants, key=lambda peer: head_order(holdings[peer].head), default=None)
            if best and (not ours or outranks(holdings[best].head, ours.log.head)):
                tokens[module] = self._claimed_by(best, module)
            elif ours:
                tokens[module] = ours.log.tokens_by_path
        return path_progress(self._folder.topology, tokens)

    async def is_complete(self) -> bool:
        """Return whether signed logs show the run complete. They are fetched only once heartbeats say so."""
        if self._folder.phase.state != "running":
            return self._folder.phase.state == "ended"
        if min(self.by_path()) < self._target:
            return False
        tokens = {module: log.tokens_by_path for module, log in (await self.best_logs()).items()}
        unbacked = {
            peer
            for module, shown in tokens.items()
            for peer in self._peer_table.holdings(module)
            if any(count >= self._target > shown[path] for path, count in self._claimed_by(peer, module).items())
        }
        self._unbacked_since = {peer: self._unbacked_since.get(peer, self._context.now()) for peer in unbacked}
        return min(path_progress(self._folder.topology, tokens)) >= self._target

    async def best_logs(self) -> dict[str, Log]:
        """Return the best signed log of every module."""
        logs = {}
        for module in self._folder.modules:
            replica = self._replicas.get(module)
            logs[module] = await self.best_log(module, replica.log if replica else None)
        return logs

    async def best_log(self, module: str, known: Log | None) -> Log:
        """Return the best log that the module's holders can show. `known` saves fetching what we have."""
        known = known or Log(Rules.of(self._folder.phase, module))
        return await fetch_best_log(self._context.host.network, self._peer_table, known)

    def has_unfinished_path(self) -> bool:
        """Return whether one of our up-to-date logs shows a path that is short of its tokens."""
        logs = (replica.log for replica in self._replicas.values() if replica.holder.current)
        return any(log.tokens_by_path[path] < self._target for log in logs for path in log.rules.shard_tokens)

    def heads_confirmed(self) -> bool:
        """Return whether a bootstrap node has our heads."""
        lasting = self._peer_table.bootstrap_nodes()
        for module, replica in self._replicas.items():
            holdings = self._peer_table.holdings(module)
            if not any(peer in holdings and holdings[peer].head == replica.log.head for peer in lasting):
                return False
        return bool(lasting)

    def heads_may_change(self) -> bool:
        """Return whether more work is on its way, or a better head that a bootstrap node may yet follow."""
        for module, replica in self._replicas.items():
            head, held = replica.log.head, self._peer_table.holdings(module).values()
            if replica.contributing or any(each.contributing or outranks(each.head, head) for each in held):
                return True
        return False

    def has_unshared_head(self) -> bool:
        """Return whether some module's head would leave with this node, though others are there to take it."""
        for module, replica in self._replicas.items():
            others = [each.head for peer, each in self._peer_table.holdings(module).items() if peer != self._context.id]
            if others and all(outranks(replica.log.head, head) for head in others):
                return True
        return False

    def _claimed_by(self, peer: str, module: str) -> Mapping[int, int]:
        """Return a heartbeat's tokens for our paths. Around a split, its node may count for more paths or fewer."""
        tokens, topology = self._peer_table.holdings(module)[peer].tokens_by_path, self._folder.topology
        theirs, ours = self._peer_table.live[peer].paths, len(topology.paths)
        if theirs in (0, ours):
            return tokens
        ancestor = self._folder.phase.ancestor
        return {path: tokens.get(ancestor(path, theirs), 0) * theirs // ours for path in topology.paths_through(module)}


class HealthMonitor:
    """Reads the held-out losses in a node's logs, and warns when the run has diverged."""

    def __init__(self, context: NodeContext, replicas: Replicas, progress: RunProgress) -> None:
        self.latest: Health | None = None
        self._context = context
        self._replicas = replicas
        self._progress = progress
        self._measured = [module for module, slot in context.folder.modules.items() if slot == 0]

    async def run(self) -> None:
        """Read the logs as they change. It needs all modules of the first slot, as a few may rest on one trainer."""
        reader, heads, changed = HealthReader(), None, self._replicas.changed.subscribe()
        while True:
            logs = self._replicas.advertised_logs()
            if all(each in logs for each in self._measured) and heads != (heads := [log.head for log in logs.values()]):
                await self._read(reader, logs)
                await asyncio.sleep(self._context.config.training.round_seconds / MOST_READS_IN_A_ROUND)
            await next_change(changed)

    async def check_at_the_end(self) -> None:
        """Read once more, with other nodes' logs where this one holds none."""
        logs = self._replicas.advertised_logs()
        for module in self._measured:
            logs[module] = await self._progress.best_log(module, logs.get(module))
        await self._read(HealthReader(), logs)

    def ending(self) -> str:
        """Return how the run has ended, in words that follow "The run"."""
        return "is over, and has diverged" if self.latest and self.latest.diverged else "is complete"

    async def _read(self, reader: HealthReader, logs: Mapping[str, Log]) -> None:
        health = await asyncio.to_thread(reader.read, logs)
        before, self.latest = self.latest, health
        health.report_change(before, logger)
