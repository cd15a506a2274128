"""Performs the protocol's local jobs against a run's folder, for the swarm and for `train` alike."""

import threading
from collections import OrderedDict
from functools import cache

from dipaco.averaging.actions import Adopt, FetchPayload, Merge, Merged, MergedPart, MergePart
from dipaco.averaging.catch_up import VOID_WITHIN_COMMITS
from dipaco.averaging.codec import decode, norm_of
from dipaco.averaging.log import Log
from dipaco.averaging.merge import change_in, check_update, merge, outer_step
from dipaco.averaging.rules import SNAPSHOT_EVERY_COMMITS, Rules
from dipaco.averaging.state import State
from dipaco.peer.logbook import save_log
from dipaco.run.bundle import Bundle, Entry, is_entry, partials_in
from dipaco.run.errors import Invalid, Missing
from dipaco.run.evidence import Evidence
from dipaco.run.folder import RunFolder
from dipaco.run.keys import short
from dipaco.run.messages import Partial
from dipaco.run.store import Blob, Store

CACHE_BYTES = 1_500_000_000
CACHED_PER_MODULE = 2
Step = tuple[str, tuple[str, ...], Blob, Blob]
"""A parent, inputs, an update and the digest that they were found to give. A digest alone is only a claim."""


class BadMerge(Invalid):
    def __init__(self, merged: Entry | Bundle[Partial], problem: str) -> None:
        what = f"round {merged.body.round}" if is_entry(merged) else "a partial merge"
        super().__init__(f"{what} of {merged.body.module} ({merged.id[:12]}, by {short(merged.signer)}) {problem}")
        self.evidence = Evidence(texts=(merged.text,))


def replay(store: Store, rules: Rules, state: State, entry: Entry) -> State:
    """The state after a commit, checked against the commit's digest."""
    rules = rules.for_commit(entry.body)
    try:
        state = outer_step(rules, state, entry.inputs, store.get(entry.body.update))
    except Invalid as error:
        raise BadMerge(entry, f"can't be applied: {error}") from None
    if Blob.of(state.encode()) != entry.body.state:
        raise BadMerge(entry, "doesn't lead to its digest")
    return state


def recompute_merge(store: Store, rules: Rules, merged: Entry | Bundle[Partial]) -> bool:
    """Check a merge as far as the stored payloads allow. Returns whether they were all there."""
    result = merged.body.update if is_entry(merged) else merged.body.payload
    try:
        if all(store.has(each.body.payload) for each in merged.inputs):
            if Blob.of(merge(rules, merged.inputs, merged.body.weights, store.get)) != result:
                raise Invalid("they give another")
            return True
        if is_entry(merged) and store.has(result):
            check_update(rules, merged, store.get(result))
    except Invalid as error:
        raise BadMerge(merged, f"is not the merge of its inputs: {error}") from None
    return False


class States:
    """Only every eighth state is written to disk. The others are cached, or replayed from one that is."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._store = folder.store
        self._cache: OrderedDict[Step, State] = OrderedDict()
        self._capacity = CACHED_PER_MODULE * len(folder.modules)
        self._rules = cache(lambda module: Rules.of(folder.phase, module))
        self._lock = threading.Lock()
        self._saving = threading.Lock()
        self._closed = False

    def perform(
        self, job: FetchPayload | Merge | MergePart | Adopt
    ) -> Merged | MergedPart | list[Evidence] | str | None:
        """Of a `FetchPayload`, only the check: the driver has stored the payload."""
        if isinstance(job, Merge):
            return self._merge(job)
        if isinstance(job, MergePart):
            rules = job.log.rules
            payload = merge(rules, job.inputs, job.weighing.weights, self._store.get)
            return MergedPart(
                self._store.put(payload), norm_of(decode(payload, rules.size, rules.config.outer.payload))
            )
        if isinstance(job, Adopt):
            return self._adopt(job)
        try:
            change_in(self._rules(job.input.body.module), job.input, self._store.get(job.input.body.payload))
        except Invalid as error:
            return str(error)
        return None

    def is_bad(self, rules: Rules, merged: Entry | Bundle[Partial], ours: Log | None) -> bool:
        """Whether what is stored shows it. A wrong digest shows only to a holder of the commit's parent."""
        try:
            recompute_merge(self._store, rules, merged)
            if is_entry(merged) and ours and merged.body.round - 1 <= ours.round:
                self.at_head(ours.grafted([merged]))
        except BadMerge as error:
            return error.evidence.texts == (merged.text,)
        except Invalid:  # it isn't on our log
            pass
        return False

    def close(self) -> None:
        """A job that is still on a worker thread saves no log after this, so another node may take the folder."""
        with self._saving:
            self._closed = True

    def at_head(self, log: Log) -> State:
        return self.at(log, log.round)

    def at(self, log: Log, wanted: int) -> State:
        round, state = self._cached(log, wanted) or self._stored(log, wanted)
        for entry in log.entries[round:wanted]:
            state = replay(self._store, log.rules, state, entry)
        self._remember(_step_to(log, wanted), state)
        return state

    def _merge(self, job: Merge) -> Merged:
        rules = job.log.rules
        update = merge(rules, job.inputs, job.weighing.weights, self._store.get)
        state = outer_step(rules, self.at_head(job.log), job.inputs, update)
        digest = Blob.of(state.encode())
        merged = Merged(self._store.put(update), digest)
        self._remember((job.log.head.commit, tuple(each.id for each in job.inputs), merged.update, digest), state)
        return merged

    def _adopt(self, job: Adopt) -> list[Evidence]:
        """A closer can't recompute the partial merges that it takes, so a wrong one doesn't void its commit."""
        log, evidence = job.log, []
        first = log.round if job.merged_here else max(job.previous.fork_round(log), log.round - VOID_WITHIN_COMMITS)
        for entry in log.entries[first:]:
            recompute_merge(self._store, log.rules, entry)
            bad = (each for each in partials_in(entry.inputs) if self.is_bad(log.rules, each, None))
            evidence += [Evidence(texts=(each.text,)) for each in bad]
        if log.snapshot_round and not self._store.has(log.state_at(log.snapshot_round)):
            self._store.put(self.at(log, log.snapshot_round).encode())
        self.at_head(log)
        for blob in log.head_blobs():
            if not self._store.has(blob):
                raise Missing(f"{self._store.path(blob)} is missing")
        with self._saving:
            if not self._closed:
                save_log(self._folder, log, job.previous)
        return evidence

    def _cached(self, log: Log, wanted: int) -> tuple[int, State] | None:
        """It comes before a snapshot, so that a new commit is replayed even if it names a state that we have."""
        for round in range(wanted, max(-1, wanted - SNAPSHOT_EVERY_COMMITS), -1):
            with self._lock:
                state = self._cache.get(_step_to(log, round))
            if state:
                return round, state
            if round and not self._store.has(log.entries[round - 1].body.update):
                break
        return None

    def _stored(self, log: Log, wanted: int) -> tuple[int, State]:
        newest = wanted - wanted % SNAPSHOT_EVERY_COMMITS
        for round in range(newest, min(newest, log.older_snapshot_round) - 1, -SNAPSHOT_EVERY_COMMITS):
            if self._store.has(log.state_at(round)):
                return round, State.decode(self._store.get(log.state_at(round)), log.rules.size)
        raise Missing(f"{self._store.path(log.state_at(newest))} is missing")

    def _remember(self, step: Step, state: State) -> None:
        with self._lock:
            self._cache[step] = state
            self._cache.move_to_end(step)
            while len(self._cache) > self._capacity or sum(digest.size for *_, digest in self._cache) > CACHE_BYTES:
                self._cache.popitem(last=False)


def _step_to(log: Log, round: int) -> Step:
    if not round:
        return log.commit_at(0), (), log.rules.seed, log.rules.seed
    body = log.entries[round - 1].body
    return body.parent, body.inputs, body.update, body.state
