"""Every commit that any disk has held, on every branch, replayed by arithmetic that is written here a second time."""

from dataclasses import dataclass

import numpy as np

from dipaco.averaging.codec import decode
from dipaco.averaging.state import State
from dipaco.run.bundle import partials_in
from dipaco.run.store import Blob


@dataclass(eq=False)
class Known:
    id: str
    parent: "Known | None"
    round: int
    earned: int
    tokens: int
    earned_until: dict  # for each key, in milliseconds
    latest_time: float  # of any commit up to it
    contributions: tuple
    state: State

    @property
    def merit(self):
        return self.earned, self.tokens, -int(self.id, 16)

    def chain(self):
        known = self
        while known:
            yield known
            known = known.parent

    def descends_from(self, other):
        return next(known for known in self.chain() if known.round <= other.round or not known.parent) is other

    def merged(self):
        return {each for known in self.chain() for each in known.contributions}


class History:
    def __init__(self, run, require):
        self.commits = {}
        self.blobs = {}
        self.most_inputs = 0
        self._run = run
        self._require = require
        self._sequences = {}
        self._merged_in = {}
        self._seeds = [
            State.decode(run.store.get(seed), slot.size)
            for seed, slot in zip(run.manifest.seeds, run.topology.slots, strict=True)
        ]
        self._weights = {hash(seed.weights.tobytes()) for seed in self._seeds}

    def has_weights(self, weights):
        return hash(weights.tobytes()) in self._weights

    def note_contribution(self, contribution):
        body = contribution.body
        first = self._sequences.setdefault((contribution.signer, body.module, body.sequence), contribution)
        self._require(first == contribution, f"double count: a sequence number of {body.module} was used twice")

    def add(self, entry):
        if entry.id not in self.commits:
            body, parent = entry.body, self.commits.get(entry.body.parent)
            self._require(parent or body.round == 1, f"lost history: a commit of {body.module} came before its parent")
            before = parent.state if parent else self._seeds[self._run.manifest.topology.modules()[body.module]]
            latest = max(body.time_ms / 1000, parent.latest_time if parent else 0)
            state = self._replay(before, entry)
            known = Known(entry.id, parent, body.round, *self._worth(entry, parent), latest, entry.contributions, state)
            self.commits[entry.id] = known
            self.most_inputs = max(
                self.most_inputs, *(len(each.inputs) for each in (entry, *partials_in(entry.inputs)))
            )
            for each in entry.contributions:
                self.note_contribution(each)
                earlier = self._merged_in.setdefault(each, [])
                self._require(not any(map(known.descends_from, earlier)), f"double count: in {body.module}")
                earlier.append(known)
        return self.commits[entry.id]

    def _worth(self, entry, parent):
        config, usual = self._run.config, entry.body.usual
        round_ms = int(config.training.round_seconds * 1000)
        earned, tokens, until = (parent.earned, parent.tokens, dict(parent.earned_until)) if parent else (0, 0, {})
        earliest_ms = round(parent.latest_time * 1000 if parent else 0) - 2 * round_ms
        for each in entry.contributions:
            growth = max(1, each.body.norm / usual.best_norm)
            borne_out, made_ms = int(usual.tokens * growth * growth), min(each.body.sequence, entry.body.time_ms)
            counted = each.body.tokens if each.body.tokens <= 1.5 * borne_out else borne_out
            began_ms = until.get(each.signer, made_ms - round_ms)
            earned += min(counted, config.round_tokens * max(0, made_ms - max(began_ms, earliest_ms)) // round_ms)
            tokens, until[each.signer] = tokens + counted, max(began_ms, made_ms)
        return earned, tokens, until

    def _replay(self, state, entry):
        config, module = self._run.config, entry.body.module
        update = self._decode(entry.body.update, state)
        weighted = zip(entry.body.weights, entry.inputs, strict=True)
        mean = sum(weight * self._decode(each.body.payload, state) for weight, each in weighted)
        close = np.abs(update - mean).max() <= np.abs(mean).max() / 7 and sum(entry.body.weights) < 1.000001
        self._require(close, f"drift: {module} isn't the mean")
        present = {each.body.path for each in entry.contributions}
        paths = self._run.phase.other(0, entry.body.paths).topology.paths_through(module)
        momentum = np.float32(config.outer.momentum * (len(present) > config.outer.momentum_quorum * len(paths)))
        velocity = update if state.momentum is None else state.momentum * momentum + update
        velocity = np.where(np.abs(velocity) < 1e-30, np.float32(0), velocity)
        after = State(state.weights + (velocity * momentum + update) * np.float32(config.outer.learning_rate), velocity)
        self._require(Blob.of(after.encode()) == entry.body.state, f"drift: {module} has the wrong digest")
        self._weights.add(hash(after.weights.tobytes()))
        return after

    def _decode(self, blob, state):
        return decode(self.blobs[blob.id], len(state.weights), self._run.config.outer.payload)
