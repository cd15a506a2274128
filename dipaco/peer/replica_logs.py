"""The logs of the modules that a node holds, for the parts that only read them, and the histories they replaced."""

from collections.abc import Iterator

from dipaco.averaging.actions import Adopt
from dipaco.averaging.holder import Holder
from dipaco.averaging.log import Log
from dipaco.peer.context import NodeContext
from dipaco.storage.replaced import Replaced, is_worth_keeping


class ReplicaLogs:
    """A read-only view of the replicas' logs. Only `Replicas` adds and removes modules."""

    def __init__(self, context: NodeContext) -> None:
        self.replaced = Replaced(context.folder)
        self._clock = context.host.clock
        self._holders: dict[str, Holder] = {}

    def __iter__(self) -> Iterator[Log]:
        return (holder.log for holder in self._holders.values())

    def add(self, holder: Holder) -> None:
        self._holders[holder.log.rules.module] = holder

    def remove(self, module: str) -> None:
        del self._holders[module]

    def with_state(self) -> dict[str, Log]:
        """Return the logs whose newest state can be built from the disk. Safe on a worker thread."""
        return {module: holder.log for module, holder in self._holders.copy().items() if holder.has_state}

    def keep_loser(self, job: Adopt) -> None:
        """Archive the history that an adoption replaces, if it had work of its own. Safe on a worker thread."""
        if is_worth_keeping(job.previous, job.log):
            module = job.log.rules.module
            self.replaced.keep_losers(self.with_state() | {module: job.previous}, {module: job.log}, self._clock())
