"""The modules that a node holds: one `Replica` for each."""

from collections.abc import Iterator, Mapping

from dipaco.averaging.log import Log
from dipaco.averaging.rules import PATIENCE_ROUNDS
from dipaco.peer.context import NodeContext
from dipaco.peer.fetcher import BlobFetcher
from dipaco.peer.membership import Membership
from dipaco.peer.replica import Replica
from dipaco.peer.replica_logs import ReplicaLogs
from dipaco.peer.reputation import EvidenceStore
from dipaco.peer.tasks import Signal
from dipaco.peer.validator import Validator
from dipaco.run.events import Topic
from dipaco.storage.logs import has_log, load_or_set_aside, remove_log
from dipaco.storage.states import States


class Replicas(Mapping[str, Replica]):
    def __init__(
        self,
        context: NodeContext,
        membership: Membership,
        fetcher: BlobFetcher,
        evidence: EvidenceStore,
        validator: Validator,
        states: States,
        logs: ReplicaLogs,
    ) -> None:
        self.logs = logs
        self.changed = Signal()  # a log, or what is known of a module's other holders
        self._context = context
        self._membership = membership
        self._fetcher = fetcher
        self._evidence = evidence
        self._validator = validator
        self._states = states
        self._replicas: dict[str, Replica] = {}
        self._no_holder_since: dict[str, float] = {}

    def __getitem__(self, module: str) -> Replica:
        return self._replicas[module]

    def __iter__(self) -> Iterator[str]:
        return iter(self._replicas)

    def __len__(self) -> int:
        return len(self._replicas)

    def advertised_logs(self) -> dict[str, Log]:
        return {module: replica.log for module, replica in self.items() if replica.advertised}

    def load(self) -> None:
        """Hold every module that has a sound log on disk. For a damaged one, the seed is no substitute."""
        folder = self._context.folder
        for module in folder.modules:
            if has_log(folder, module) and (log := self._load_log(module)) and has_log(folder, module):
                self._add(log)

    def hold(self, module: str) -> Replica:
        """Return a module's replica, and start one if there is none."""
        if module not in self:
            self._add(self._load_log(module)).refresh(self._membership)
        return self[module]

    def can_hold(self, module: str) -> bool:
        """Return whether a module can be had.

        One without a holder restarts from the seed, once they had time to return.
        """
        if module in self or self._membership.peer_table.holdings(module):
            return True
        now = self._context.now()
        return (
            now - self._no_holder_since.get(module, now) > PATIENCE_ROUNDS * self._context.config.training.round_seconds
        )

    def release(self, module: str) -> None:
        """Stop holding a module, and delete its log."""
        replica = self._replicas.pop(module)
        self.logs.remove(module)
        replica.stop()
        remove_log(self._context.folder, module)
        replica.outbox.clear()

    def refresh(self) -> None:
        """Tell each replica what the peer table now says of its module's holders."""
        membership, now = self._membership, self._context.now()
        if membership.sees_the_run:
            without_holder = (each for each in self._context.folder.modules if not membership.peer_table.holdings(each))
            self._no_holder_since = {module: self._no_holder_since.get(module, now) for module in without_holder}
        for replica in self.values():
            replica.refresh(membership)
        self.changed.notify()

    def stop(self) -> None:
        for replica in self.values():
            replica.stop()
        self._states.close()
        for replica in self.values():
            replica.report_last_adoption()

    def _load_log(self, module: str) -> Log:
        folder = self._context.folder
        was_stored, log = has_log(folder, module), load_or_set_aside(folder, module)
        if was_stored and not has_log(folder, module):
            text = f"{module}: its log on disk was damaged, and is fetched again. Check the disk."
            self._context.notices.warn(Topic.DAMAGE, text)
        return log

    def _add(self, log: Log) -> Replica:
        replica = self._replicas[log.rules.module] = Replica(
            self._context, log, self._fetcher, self._evidence, self._validator, self._states, self.logs, self.changed
        )
        self.logs.add(replica.holder)
        return replica
