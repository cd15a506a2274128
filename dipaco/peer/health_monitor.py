"""Reads the held-out losses in a node's logs, and warns when the run has diverged."""

import asyncio
import logging
from collections.abc import Mapping

from dipaco.averaging.log import Log
from dipaco.peer.context import NodeContext
from dipaco.peer.progress import RunProgress
from dipaco.peer.replicas import Replicas
from dipaco.peer.tasks import next_change
from dipaco.storage.divergence import Health, HealthReader

logger = logging.getLogger(__name__)
MOST_READS_IN_A_ROUND = 2


class HealthMonitor:
    def __init__(self, context: NodeContext, replicas: Replicas, progress: RunProgress) -> None:
        self.latest: Health | None = None
        self._context = context
        self._replicas = replicas
        self._progress = progress
        self._measured = [module for module, slot in context.folder.modules.items() if slot == 0]

    async def run(self) -> None:
        """It needs all modules of the first slot, as a few of them may rest on one trainer's word."""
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
        if health.alarm and not (before and before.alarm == health.alarm):
            logger.warning("%s", health.alarm)
        elif before and before.diverged and not health.diverged:
            logger.info("Held-out loss has recovered.")
