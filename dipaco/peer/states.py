"""Performs the protocol's local jobs against a run's folder, for the swarm and for `train` alike."""

import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import suppress

from dipaco.averaging.actions import Adopt, FetchPayload, Merge, Merged, MergePart
from dipaco.averaging.codec import decode
from dipaco.averaging.log import Log
from dipaco.averaging.merge import merge, outer_step
from dipaco.averaging.rules import SNAPSHOT_EVERY_COMMITS, Rules
from dipaco.averaging.state import State
from dipaco.peer.logbook import save_log
from dipaco.run.bundle import Entry, Input, partials_in
from dipaco.run.errors import Invalid, Missing
from dipaco.run.folder import RunFolder
from dipaco.run.store import Blob, Store

CACHE_BYTES = 1_500_000_000


class BadCommit(Invalid):
    def __init__(self, entry: Entry, problem: str) -> None:
        super().__init__(f"round {entry.body.round} of {entry.body.module} (commit {entry.id[:12]}) {problem}")
        self.commit = entry.id


def replay(store: Store, rules: Rules, state: State, entry: Entry) -> State:
    """The state after a commit, checked against the commit's digest."""
    try:
        state = outer_step(rules, state, entry.inputs, store.get(entry.body.update))
    except Invalid as error:
        raise BadCommit(entry, f"can't be applied: {error}") from None
    if Blob.of(state.encode()) != entry.body.state:
        raise BadCommit(entry, "doesn't lead to its digest")
    return state


def recompute_merge(store: Store, rules: Rules, entry: Entry) -> bool:
    """Check each merge in a commit whose inputs are all stored. Returns whether the commit's own was one of them."""

    def recompute(inputs: Sequence[Input], result: Blob, crowd_tokens: Mapping[int, int] | None = None) -> bool:
        if not all(store.has(each.body.payload) for each in inputs):
            return False
        with suppress(Invalid):
            if Blob.of(merge(rules, inputs, store.get, crowd_tokens)) == result:
                return True
        raise BadCommit(entry, "is not the merge of its inputs")

    for partial in partials_in(entry.inputs):
        recompute(partial.inputs, partial.body.payload, partial.body.crowd_tokens)
    return recompute(entry.inputs, entry.body.update)


class States:
    """Only every eighth state is written to disk. The others are cached, or replayed from one that is."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._store = folder.store
        self._cache: OrderedDict[Blob, State] = OrderedDict()
        self._capacity = 2 * len(folder.modules)
        self._sizes = [slot.size for slot in folder.topology.slots]
        self._lock = threading.Lock()
        self._saving = threading.Lock()
        self._closed = False

    def perform(self, job: FetchPayload | Merge | MergePart | Adopt) -> Merged | Blob | None:
        """Of a `FetchPayload`, only the check: the driver has stored the payload."""
        if isinstance(job, Merge):
            return self._merge(job)
        if isinstance(job, MergePart):
            return self._store.put(merge(job.log.rules, job.inputs, self._store.get, job.crowd_tokens))
        if isinstance(job, Adopt):
            self._adopt(job)
        else:
            body, folder = job.input.body, self._folder
            size = self._sizes[folder.modules[body.module]]
            decode(self._store.get(body.payload), size, folder.config.outer.payload)
        return None

    def close(self) -> None:
        """A job that is still on a worker thread saves no log after this, so another node may take the folder."""
        with self._saving:
            self._closed = True

    def at_head(self, log: Log) -> State:
        round = log.round
        while (state := self._recall(log, round)) is None:
            if round <= log.older_snapshot_round:
                raise Missing(f"{self._store.path(log.state_at(log.snapshot_round))} is missing")
            round -= 1
        for entry in log.entries[round:]:
            state = replay(self._store, log.rules, state, entry)
        self._remember(log.state_at(log.round), state)
        return state

    def _merge(self, job: Merge) -> Merged:
        rules = job.log.rules
        update = merge(rules, job.inputs, self._store.get)
        state = outer_step(rules, self.at_head(job.log), job.inputs, update)
        digest = Blob.of(state.encode())
        self._remember(digest, state)
        return Merged(self._store.put(update), digest)

    def _adopt(self, job: Adopt) -> None:
        log = job.log
        for entry in log.entries[job.previous.fork_round(log) :]:
            if not job.merged_here:
                recompute_merge(self._store, log.rules, entry)
        if log.snapshot_round and not self._store.has(log.state_at(log.snapshot_round)):
            self._store.put(self.at_head(log.prefix(log.snapshot_round)).encode())
        self.at_head(log)
        for blob in log.head_blobs():
            if not self._store.has(blob):
                raise Missing(f"{self._store.path(blob)} is missing")
        with self._saving:
            if not self._closed:
                save_log(self._folder, log, job.previous)

    def _recall(self, log: Log, round: int) -> State | None:
        digest = log.state_at(round)
        with self._lock:
            state = self._cache.get(digest)
        if state is None and round % SNAPSHOT_EVERY_COMMITS == 0 and self._store.has(digest):
            return State.decode(self._store.get(digest), log.rules.size)
        return state

    def _remember(self, digest: Blob, state: State) -> None:
        with self._lock:
            self._cache[digest] = state
            self._cache.move_to_end(digest)
            while len(self._cache) > self._capacity or sum(blob.size for blob in self._cache) > CACHE_BYTES:
                self._cache.popitem(last=False)
