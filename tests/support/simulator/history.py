"""Every commit that any disk has held, on every branch, replayed by arithmetic that is written here a second time."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice

import numpy as np

from dipaco.averaging.codec import CODECS
from dipaco.averaging.state import State
from dipaco.run.messages import Bundle, author_of, partials_in
from dipaco.run.store import Blob
from tests.support.simulator.promises import Promise


@dataclass(eq=False)
class Known:
    """A commit, with the state and the totals that the checkers worked out for it."""

    id: str
    proposer: str
    parent: "Known | None"
    round: int
    earned: int
    tokens: int
    progress: Counter
    shape: tuple  # with a tree: the paths chosen so far, and the crowd
    ended_ms: int  # or 0
    latest_time: float  # of any commit up to it
    contributions: tuple
    state: State
    flaws: dict  # each promise that it breaks, and how
    counted: dict | None = None  # its own tokens, by key

    @property
    def chain_weight(self):
        return self.ended_ms > 0, self.earned, -self.ended_ms, self.tokens, -int(self.id, 16)

    def chain(self):
        known = self
        while known:
            yield known
            known = known.parent

    def descends_from(self, other):
        return next(known for known in self.chain() if known.round <= other.round or not known.parent) is other

    def undone_by(self, other):
        """Return the commits of this chain that the other lacks."""
        kept = set(other.chain())
        return [known for known in self.chain() if known not in kept]

    def merged(self):
        return {each for known in self.chain() for each in known.contributions}


class History:
    """Notes what is wrong with each commit. Whether that breaks a promise depends on whose disk holds it."""

    def __init__(self, run, config_of):
        self.commits = {}
        self.blobs = {}
        self.most_inputs = 0
        self.phases = set()  # the revision and the number of paths of any commit
        self.chosen = {1}  # numbers of paths, on any branch
        self._run = run
        self._config_of = config_of  # a revision
        self._merged_in = defaultdict(list)  # by author: each sequence number, and the commit that has it
        self._seeds = [
            State.decode(run.store.get(seed), slot.size)
            for seed, slot in zip(run.manifest.seeds, run.topology.slots, strict=True)
        ]
        self._weights = {hash(seed.weights.tobytes()) for seed in self._seeds}

    def may_replace(self, new, old):
        """Return whether a disk may go from one head to another.

        More work always may. Less may if it is at least what the old branch's keys could do at the nominal speed.
        Over a long time, a key that alone trained the old branch, or alone proposed it, counts for nothing. That time
        runs to the old branch's end if its keys weren't training when the two parted.
        """
        if new.ended_ms and old.ended_ms and not old.descends_from(new):
            return True  # between two endings, it depends on who else holds each
        if new.chain_weight >= old.chain_weight or old.descends_from(new):
            return new.chain_weight >= old.chain_weight
        config, fork = self._run.config, next((each for each in old.chain() if new.descends_from(each)), None)
        forked_ms, round_ms = (1000 * fork.latest_time if fork else 0), 1000 * config.training.round_seconds
        shared = fork.merged() if fork else set()
        works, nominal = old.merged() - shared, 0
        keys, proposers = {each.signer for each in works}, {each.proposer for each in old.undone_by(new)}
        came_later = not fork or keys.isdisjoint(each.signer for each in fork.contributions)
        is_long = 1000 * max(new.latest_time, old.latest_time * came_later) > forked_ms + 8 * round_ms
        for key in (key for key in keys if not (is_long and {key} in (keys, proposers))):
            times = [min(each.body.sequence, 1000 * old.latest_time) for each in works if each.signer == key]
            spent_ms = max((each.body.sequence for each in shared if each.signer == key), default=0)  # on shared work
            began_ms = max(max(min(times), forked_ms) - round_ms, min(spent_ms, forked_ms))
            rounds = (max(times) - began_ms) / round_ms
            nominal += min(rounds * config.round_tokens, sum(each.body.tokens for each in works if each.signer == key))
        return new.tokens - (fork.tokens if fork else 0) >= nominal

    def has_weights(self, weights):
        return hash(weights.tobytes()) in self._weights

    def add(self, entry):
        if entry.id not in self.commits:
            body, parent, flaws = entry.body, self.commits.get(entry.body.parent), {}
            if not parent and body.round > 1:
                flaws[Promise.DISK_IS_SOUND] = "was saved before its parent"
            before = parent.state if parent else self._seeds[self._run.manifest.topology.modules()[body.module]]
            latest = max(body.time_ms / 1000, parent.latest_time if parent else 0)
            worth = self._worth_with_a_tree if self._run.phase.tree else self._worth
            state, totals = self._replay(before, entry, flaws), worth(entry, parent, flaws)
            known = Known(
                entry.id, entry.signer, parent, body.round, *totals, latest, entry.contributions, state, flaws
            )
            known.counted = {each.signer: _counted(each.body, body.usual) for each in entry.contributions}
            self.commits[entry.id] = known
            self.phases.add((body.revision, body.paths))
            self.most_inputs = max(
                self.most_inputs, *(len(each.inputs) for each in (entry, *partials_in(entry.inputs)))
            )
            for each in entry.contributions:
                earlier = self._merged_in[author_of(each)]
                if any(number >= each.body.sequence and known.descends_from(other) for number, other in earlier):
                    flaws[Promise.MERGED_ONCE] = "merges a contribution again, or after a later one of its key"
                earlier.append((each.body.sequence, known))
        return self.commits[entry.id]

    def _worth(self, entry, parent, flaws):
        """Return the chain's totals after a commit. Progress is kept for the paths after the last split."""
        config, usual, paths = self._config_of(entry.body.revision), entry.body.usual, entry.body.paths
        length, heirs = config.training.tokens_per_path, config.model.path_count // paths
        earned, tokens, progress = (
            (parent.earned, parent.tokens, parent.progress.copy()) if parent else (0, 0, Counter())
        )
        useful = max(heirs * config.round_tokens, math.ceil(heirs * length / config.training.least_rounds))
        for path in {each.body.path for each in entry.contributions}:
            counted = [_counted(each.body, usual) for each in entry.contributions if each.body.path == path]
            total, advance = sum(counted), _advance(counted, useful)
            earned += total * min(advance, max(0, math.floor(heirs * (length - progress[path])))) // advance
            tokens += total
            progress.update(dict.fromkeys(range(path, config.model.path_count, paths), Fraction(advance, heirs)))
        ours = self._run.manifest.topology.paths_through(entry.body.module)
        complete = heirs == 1 and all(progress[path] >= length for path in ours)
        was_complete = parent and heirs == 1 and all(parent.progress[path] >= length for path in ours)
        if was_complete:
            flaws[Promise.END_IS_FINAL] = "follows the module's end"
        latest_ms = max(entry.body.time_ms, round(1000 * parent.latest_time) if parent else 0)
        return earned, tokens, progress, (), latest_ms * complete

    def _worth_with_a_tree(self, entry, parent, flaws):
        """Return the same for a log of one path. Its progress is kept by the number of paths at the time."""
        config, paths, path = self._config_of(entry.body.revision), entry.body.paths, entry.contributions[0].body.path
        tree, whole, progress = config.tree, config.training.tokens_per_path, Counter(parent and parent.progress)
        length, (chosen, crowd) = whole // paths, parent.shape if parent else (1, 0)
        needs = dict(zip(tree.sizes, tree.needs, strict=True))
        shares = tree.shares if paths == len(tree.shares) else needs[paths]
        load = Fraction(paths * shares[path], sum(shares))
        counted = {each.signer: _counted(each.body, entry.body.usual) for each in entry.contributions}
        total, useful = (
            sum(counted.values()),
            max(config.round_tokens, math.ceil(length / config.training.least_rounds)),
        )
        advance = math.ceil(_advance(counted.values(), max(config.round_tokens, math.ceil(useful * load))) / load)

        def done():
            return sum(math.ceil(Fraction(tokens * size, paths)) for size, tokens in progress.items())

        if done() >= length and paths >= chosen:
            flaws[Promise.END_IS_FINAL] = "follows the module's end"
        earned = total * min(advance, max(0, length - done())) // advance
        progress[paths] += advance
        if paths not in {*self.chosen, tree.ordered}:
            flaws[Promise.SPLIT_WAS_CHOSEN] = f"has {paths} paths"
        if chosen == paths == 1:
            earlier = [each.counted for each in islice(parent.chain() if parent else (), 3)]
            before, crowd = crowd, _crowd([counted, *earlier])
            waits = 0 < 10 * before < 10 * crowd - 1 and done() + 2 * total <= 0.8 * whole
            if int(config.growth.at[0] * whole) <= done() <= 0.8 * whole and not waits:
                chosen = max(size for size in tree.sizes if 2 * sum(needs[size]) <= 2 * crowd + 1)
                self.chosen.add(chosen)
        latest_ms = max(entry.body.time_ms, round(1000 * parent.latest_time) if parent else 0)
        earned, total = earned + (parent.earned if parent else 0), total + (parent.tokens if parent else 0)
        return earned, total, progress, (max(chosen, paths), crowd), latest_ms * (done() >= length and paths >= chosen)

    def _replay(self, state, entry, flaws):
        """Return the state after a commit."""
        config, module = self._config_of(entry.body.revision), entry.body.module
        update = self._decode(entry.body.update, state, merged=True)
        weighted = zip(entry.body.weights, entry.inputs, strict=True)
        mean = sum(
            weight * self._decode(each.body.payload, state, isinstance(each, Bundle)) for weight, each in weighted
        )
        close = np.abs(update - mean).max() <= np.abs(mean).max() / 7 and sum(entry.body.weights) < 1.000001
        if not close:
            flaws[Promise.UPDATE_IS_MEAN] = "isn't the mean"
        present = {each.body.path for each in entry.contributions}
        paths = self._run.phase.other(0, entry.body.paths).topology.paths_through(module)
        momentum = np.float32(config.outer.momentum * (len(present) > config.outer.momentum_quorum * len(paths)))
        velocity = state.buffers[0] * momentum + update if state.buffers else update
        velocity = np.where(np.abs(velocity) < 1e-30, np.float32(0), velocity)
        after = State(state.weights + (velocity * momentum + update) * np.float32(config.outer.learning_rate), velocity)
        if (after.checksum() if entry.body.round % 8 else Blob.of(after.encode())) != entry.body.state:
            flaws[Promise.DIGEST_FOLLOWS] = "has the wrong digest"
        self._weights.add(hash(after.weights.tobytes()))
        return after

    def _decode(self, blob, state, merged):
        codec = CODECS[self._run.config.outer.payload]
        return (codec.for_merges if merged else codec).decode(self.blobs[blob.id], len(state.weights))


def _advance(counted, useful):
    """Return how far a commit moves a path: by a useful crowd's tokens at most, or a leading trainer's."""
    total, most = sum(counted), max(counted)
    return min(total, max(useful, most * (4 * most >= total)))


def _crowd(newest_first):
    """Return how many equal volunteers those in the last two commits are worth."""
    tokens = [sum(each.get(key, 0) for each in newest_first) for key in set().union(*newest_first[:2])]
    return Fraction(sum(tokens) ** 2, sum(each**2 for each in tokens))


def _counted(work, usual):
    growth = max(1, work.norm / usual.best_norm / usual.rates.get(work.path, 1))
    borne_out = int(usual.tokens * growth * growth * growth)
    return min(32 * usual.tokens, work.tokens if work.tokens <= 2.5 * borne_out else borne_out)
