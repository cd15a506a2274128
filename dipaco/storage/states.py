"""Builds, merges and saves module states in a run's folder, for the swarm and for `train` alike."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from heapq import nlargest
from itertools import count

from dipaco.averaging.actions import Adopt, Merge, Merged, MergedPart, MergePart
from dipaco.averaging.catch_up import VOID_WITHIN_COMMITS
from dipaco.averaging.log import Log
from dipaco.averaging.merge import check_payload, check_update, merge, outer_step, update_in
from dipaco.averaging.outer import outer_optimiser
from dipaco.averaging.rules import SNAPSHOT_EVERY_COMMITS, Rules
from dipaco.averaging.state import State
from dipaco.run.config import Config
from dipaco.run.errors import Invalid, Missing
from dipaco.run.evidence import Evidence
from dipaco.run.folder import RunFolder
from dipaco.run.keys import short
from dipaco.run.messages import Bundle, Entry, Input, Partial, is_entry, partials_in
from dipaco.run.store import Blob, Store
from dipaco.run.topology import Topology
from dipaco.storage.logs import save_log

MOST_BYTES = 1_250_000_000  # the states of one `consumer` path
LEAST_BYTES = 32_000_000
CACHED_PATHS = 4
CACHED_PER_MODULE = 2
CacheKey = tuple[str, tuple[str, ...], Blob, Blob]
"""A parent, inputs, an update and the digest that they were found to give. A digest alone is only a claim."""


def cache_bytes(config: Config, topology: Topology) -> int:
    path_bytes = sum(outer_optimiser(config.outer).state_size(slot.size) for slot in topology.slots)
    return min(MOST_BYTES, max(LEAST_BYTES, CACHED_PATHS * path_bytes))


class StateCache:
    """Keeps recent states in memory, as one that is missing costs up to seven outer steps.

    States behind their module's head go first, then the heads of modules that are only kept, and last those that a
    trainer waits for. The heads of the path that is being trained stay even if they are over the limit, or a large
    model's trainer would wait for a replay at every commit.
    """

    def __init__(self, most_bytes: int, modules_per_path: int) -> None:
        self._most_bytes = most_bytes
        self._modules_per_path = modules_per_path
        self._states: OrderedDict[CacheKey, tuple[str, State]] = OrderedDict()  # the oldest first
        self._heads: dict[str, CacheKey] = {}
        self._favoured: dict[str, int] = {}
        self._ticks = count(1)
        self._lock = threading.Lock()

    def favour(self, module: str) -> None:
        with self._lock:
            self._favoured[module] = next(self._ticks)

    def get(self, key: CacheKey) -> State | None:
        with self._lock:
            found = self._states.get(key)
        return found[1] if found else None

    def put(self, module: str, key: CacheKey, state: State, is_head: bool) -> None:
        with self._lock:
            self._states[key] = module, state
            self._states.move_to_end(key)
            if is_head:
                self._heads[module] = key
            its_own = [each for each, (owner, _) in self._states.items() if owner == module]
            if len(its_own) > CACHED_PER_MODULE:
                del self._states[min(its_own, key=self._worth)]
            while sum(digest.size for *_, digest in self._states) > self._most_bytes:
                least = min(self._states, key=self._worth)
                is_head, tick = self._worth(least)
                if is_head and tick in nlargest(self._modules_per_path, self._favoured.values()):
                    break
                del self._states[least]

    def _worth(self, key: CacheKey) -> tuple[bool, int]:
        module, _ = self._states[key]
        return self._heads.get(module) == key, self._favoured.get(module, 0)


class BadMerge(Invalid):
    """A commit or a partial merge doesn't recompute, which is evidence against its signer."""

    def __init__(self, merged: Entry | Bundle[Partial], problem: str) -> None:
        what = f"round {merged.body.round}" if is_entry(merged) else "a partial merge"
        super().__init__(f"{what} of {merged.body.module} ({merged.id[:12]}, by {short(merged.signer)}) {problem}")
        self.evidence = Evidence(texts=(merged.text,))


def replay(store: Store, rules: Rules, state: State, entry: Entry, in_place: bool = False) -> State:
    """Return the state after a commit, checked against the commit's digest."""
    rules = rules.for_commit(entry.body)
    try:
        state = outer_step(rules, state, entry.inputs, store.get(entry.body.update), in_place)
    except Invalid as error:
        raise BadMerge(entry, f"can't be applied: {error}") from None
    if rules.digest_of(state, entry.body.round) != entry.body.state:
        raise BadMerge(entry, "doesn't lead to its digest")
    return state


def recompute_merge(store: Store, rules: Rules, merged: Entry | Bundle[Partial]) -> bool:
    """Check a merge as far as the stored payloads allow. Return whether they were all there."""
    result = merged.body.update if is_entry(merged) else merged.body.payload
    rules = rules.under(rules.phase.revision, rules.phase.paths, is_entry(merged) and merged.body.checkpoint)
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
    """Builds the states of a folder's modules. Every eighth is on disk, and the others are cached or replayed."""

    def __init__(self, folder: RunFolder, checkpoints: bool = False) -> None:
        self._folder = folder
        self._store = folder.store
        self._cache = StateCache(cache_bytes(folder.config, folder.topology), len(folder.topology.slots))
        self._followed: dict[str, Log] = {}  # by the trainer
        self._rules = cache(lambda module: Rules.of(folder.phase, module, checkpoints))
        self._building = threading.RLock()  # one sum or new state at a time, however many threads ask
        self._saving = threading.Lock()
        self._closed = False
        self.saved: dict[str, Log] = {}  # the last of each module

    def payload_problem(self, offered: Input) -> str | None:
        """Return what is wrong with an input's stored payload, if anything."""
        try:
            check_payload(self._rules(offered.body.module), offered, self._store.get(offered.body.payload))
        except Invalid as error:
            return str(error)
        return None

    def merge(self, job: Merge) -> Merged:
        """Merge the inputs, take the outer step, and store the update. The new state stays in the cache."""
        log, rules = job.log, job.log.rules
        with self._building:
            update = merge(rules, job.inputs, job.weighing.weights, self._store.get)
            state, private = self._build(log, log.round, log.round)
            state = outer_step(rules, state, job.inputs, update, private)
            merged = Merged(self._store.put(update), rules.digest_of(state, log.round + 1))
            key = log.head.commit, tuple(each.id for each in job.inputs), merged.update, merged.state
            self._cache.put(rules.module, key, state, is_head=True)
        return merged

    def merge_part(self, job: MergePart) -> MergedPart:
        with self._building:
            payload = merge(job.log.rules, job.inputs, job.weighing.weights, self._store.get)
            return MergedPart(self._store.put(payload), update_in(job.log.rules, payload).norm())

    def adopt(self, job: Adopt, before_saving: Callable[[Adopt], None] | None = None) -> list[Evidence]:
        """Replay a log's new commits, check their digests, and save it. Return evidence against its partial merges."""
        with self._building:
            evidence = self.check(job)
            with self._saving:
                if not self._closed:
                    if before_saving:
                        before_saving(job)
                    save_log(self._folder, job.log, job.previous)
                    self.saved[job.log.rules.module] = job.log
        return evidence

    def is_bad(self, rules: Rules, merged: Entry | Bundle[Partial], ours: Log | None) -> bool:
        """Return whether what is stored proves a merge wrong. A wrong digest shows only to a holder of its parent."""
        try:
            with self._building:
                recompute_merge(self._store, rules, merged)
            if is_entry(merged) and ours and merged.body.round - 1 <= ours.round:
                self._at(ours.grafted([merged]), merged.body.round, is_head=False, checked=merged.body.round - 1)
        except BadMerge as error:
            return error.evidence.texts == (merged.text,)
        except Invalid:  # it isn't on our log
            pass
        return False

    def close(self) -> None:
        """Save no more logs, even from a job that is still running, so that another node may take the folder."""
        with self._saving:
            self._closed = True

    def at_head(self, log: Log) -> State:
        """Return the newest state, for a trainer. It will ask again, so this module is the last to leave the cache."""
        self._cache.favour(log.rules.module)
        self._followed[log.rules.module] = log
        return self._at(log, log.round, is_head=True, checked=log.round)

    def at(self, log: Log, wanted: int) -> State:
        """Return the state at a round, for a probe. The log may be unchecked, and `adopt` believes what is cached."""
        followed = self._followed.get(log.rules.module, log)
        return self._at(log, wanted, is_head=False, checked=followed.fork_round(log))

    def _at(self, log: Log, wanted: int, is_head: bool, checked: int) -> State:
        """Return a state, and cache it. One that is cached doesn't wait for one that is being built."""
        key = _cache_key(log, wanted)
        state = self._cache.get(key)
        with nullcontext() if state else self._building:
            state = state or self._build(log, wanted, checked)[0]
            self._cache.put(log.rules.module, key, state, is_head)
        return state

    def _build(self, log: Log, wanted: int, checked: int) -> tuple[State, bool]:
        """Replay up to a round.

        Also return whether nobody else has that state. Commits after `checked` are new to us.
        """
        cached = self._cached(log, wanted)
        (round, state), private = cached or self._stored(log, wanted, checked), not cached
        for entry in log.entries[round:wanted]:
            state, private = replay(self._store, log.rules, state, entry, private), True
        return state, private

    def check(self, job: Adopt) -> list[Evidence]:
        """Do all of an `Adopt` but saving the log.

        A proposer can't recompute the partial merges that it takes, so a wrong one doesn't void its commit.
        """
        log, evidence, shared = job.log, [], job.previous.fork_round(job.log)
        first = log.round if job.merged_here else max(shared, log.round - VOID_WITHIN_COMMITS)
        for entry in log.entries[first:]:
            recompute_merge(self._store, log.rules, entry)
            bad = (each for each in partials_in(entry.inputs) if self.is_bad(log.rules, each, None))
            evidence += [Evidence(texts=(each.text,)) for each in bad]
        if log.snapshot_round and not self._store.has(log.state_at(log.snapshot_round)):
            is_head = log.snapshot_round == log.round
            self._store.put_parts(self._at(log, log.snapshot_round, is_head, shared).parts())
            shared = max(shared, log.snapshot_round)
        self._at(log, log.round, is_head=True, checked=shared)
        for blob in log.head_blobs():
            if not self._store.has(blob):
                raise Missing(f"{self._store.path(blob)} is missing")
        return evidence

    def _cached(self, log: Log, wanted: int) -> tuple[int, State] | None:
        """Return the latest cached state to replay from.

        It beats a snapshot, so that a new commit is always replayed.
        """
        for round in range(wanted, max(-1, wanted - SNAPSHOT_EVERY_COMMITS), -1):
            if state := self._cache.get(_cache_key(log, round)):
                return round, state
            if round and not self._store.has(log.entries[round - 1].body.update):
                break
        return None

    def _stored(self, log: Log, wanted: int, checked: int) -> tuple[int, State]:
        """Return the snapshot to replay from.

        One that a new commit names is trusted only if we can't replay that commit.
        """
        newest = wanted - wanted % SNAPSHOT_EVERY_COMMITS
        rounds = list(range(newest, min(newest, log.older_snapshot_round) - 1, -SNAPSHOT_EVERY_COMMITS))
        if checked < newest and all(self._store.has(each.body.update) for each in log.entries[rounds[-1] : newest]):
            rounds.reverse()
        for round in rounds:
            if self._store.has(log.state_at(round)):
                return round, State.read(log.state_at(round), log.rules.size, self._store.read_into)
        raise Missing(f"{self._store.path(log.state_at(newest))} is missing")


def _cache_key(log: Log, round: int) -> CacheKey:
    if not round:
        return log.commit_at(0), (), log.rules.seed, log.rules.seed
    body = log.entries[round - 1].body
    return body.parent, body.inputs, body.update, body.state
