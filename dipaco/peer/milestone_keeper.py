"""A bootstrap node keeps its modules' states at the best milestone, and at others in what is left of its budget."""

import asyncio
from collections import Counter
from contextlib import suppress

from dipaco.averaging.log import Log
from dipaco.dht.wire import PeerFailed
from dipaco.peer.node import Node
from dipaco.run.store import Blob

TRIES = 3  # for a blob that it missed; trainers drop theirs within sixteen commits


class MilestoneKeeper:
    def __init__(self, node: Node, budget_bytes: int) -> None:
        self._node = node
        self._budget_bytes = budget_bytes
        self._keeps_any = node.presence.role == "bootstrap"

    def blobs_in_use(self) -> list[Blob]:
        return list(self._wanted())

    async def complete_forever(self) -> None:
        node, tries = self._node, Counter[Blob]()
        while self._keeps_any:
            await asyncio.sleep(node.folder.config.training.round_seconds)
            for blob, module in self._wanted().items():
                if tries[blob] < TRIES and not node.folder.store.has(blob):
                    tries[blob] += 1
                    with suppress(PeerFailed):
                        await node.fetch(blob, list(node.peer_table.holdings(module)))

    def _wanted(self) -> dict[Blob, str]:
        """Each with a module whose holders may have it."""
        logs = [held.holder.log for held in self._node.modules.values()] if self._keeps_any else []
        wanted: dict[Blob, str] = {}
        for number in self._whatever_the_budget(logs):
            wanted |= _blobs_at(logs, number)
        for number in range(max((len(log.milestones) for log in logs), default=0), 0, -1):
            more = _blobs_at(logs, number)
            if sum(blob.size for blob in wanted | more) > self._budget_bytes:
                break
            wanted |= more
        return wanted

    def _whatever_the_budget(self, logs: list[Log]) -> list[int]:
        """The best, the best that is whole here, and the next, which may turn out better."""
        node = self._node
        if not logs or len(logs) < len(node.folder.modules):
            return []
        passed = min(len(log.milestones) for log in logs)
        if node.health is None:  # until it has been read, nothing that is here may go
            return [number for number in range(1, passed + 2) if self._has(logs, number)]
        ranking = node.health.ranking
        return [ranking[0], next(number for number in ranking if self._has(logs, number)), len(ranking)]

    def _has(self, logs: list[Log], number: int) -> bool:
        return all(map(self._node.folder.store.has, _blobs_at(logs, number)))


def _blobs_at(logs: list[Log], number: int) -> dict[Blob, str]:
    """Of the modules that have passed it. The seed is a file of the run."""
    passed = (log for log in logs if 0 < number <= len(log.milestones))
    return {blob: log.rules.module for log in passed for blob in log.blobs_for(log.milestones[number - 1])}
