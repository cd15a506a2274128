"""Token accounting: how many of a contribution's tokens count, and what a log's add up to for each path and key.

Every holder must get the same numbers, so there are only integers and single IEEE 754 operations here.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from copy import copy

from dipaco.averaging.rules import Rules
from dipaco.averaging.shape import Shape
from dipaco.run.config import MOST_TIMES_USUAL, Config
from dipaco.run.messages import Contribution, Entry, Usual, author_of
from dipaco.run.signed import Signed

TOKEN_SLACK = 2.5
TOKEN_SLACK_OF_RULES_1 = 1.5
LEADING_SHARE = 4  # a trainer with one in so many of a path's tokens is more than one of a crowd
HISTORY_LAG_ROUNDS = 4  # the usual norm is about so old
LEAST_RATE = 0.01
MAX_MILESTONES = 1000
NO_TIME_MS = 2**62  # `train` has no clock, so its end counts as the latest


def counted_tokens(rules: Rules, usual: Usual, work: Contribution) -> int:
    """Return how many of a contribution's tokens count.

    Unusually many count as far as the change bears them out: it grows at least with their cube root. The measure is the
    round's best, so one honest trainer is enough to show up any number who only inflate.
    """
    if work.tokens <= usual.tokens or not rules.screening:
        return work.tokens
    ratio = min(max(1, work.norm / usual.best_norm / usual.rates.get(work.path, 1)), work.tokens)
    if rules.version == 1:
        borne_out = int(usual.tokens * ratio * ratio)
        return work.tokens if work.tokens <= TOKEN_SLACK_OF_RULES_1 * borne_out else borne_out
    borne_out = int(usual.tokens * ratio * ratio * ratio)
    return min(work.tokens if work.tokens <= TOKEN_SLACK * borne_out else borne_out, MOST_TIMES_USUAL * usual.tokens)


def advance_of(rules: Rules, path: int, counted: Sequence[int]) -> int:
    """Return how far one path's contributions to one commit advance it.

    A crowd beyond the useful one makes the step better, not longer. One trainer's steps follow each other, so the crowd
    never leaves a fast trainer with less than it does alone.
    """
    total, most = sum(counted), max(counted)
    if rules.version == 1:
        return total
    useful = min(total, max(rules.useful_to(path), most if LEADING_SHARE * most >= total else 0))
    return math.ceil(useful / rules.phase.load_of(path))


def estimated_advance(rules: Rules, path: int, ours: int, crowd: float) -> int:
    """Return how far our tokens will advance a path, if all its trainers together do `crowd` times as many."""
    useful = min(int(crowd * ours), max(rules.useful_to(path), ours if crowd <= LEADING_SHARE else 0))
    return math.ceil(useful / rules.phase.load_of(path))


def relative_rates(rules: Rules, progress: Mapping[int, int], works: Sequence[Contribution]) -> dict[int, float]:
    """Return each path's inner rate during this work, as a share of the highest that the module has lately seen.

    A path that warms up or decays makes smaller changes than the others, with as many tokens.
    """
    config, lag, rates = rules.config, HISTORY_LAG_ROUNDS * rules.useful_tokens, {}
    highest = max(_decay(config, done - lag) for done in progress.values())
    for path in sorted({each.path for each in works}):
        start = progress[path]
        end = start + advance_of(rules, path, [each.tokens for each in works if each.path == path])
        mean = (_warmup(config, start) * _decay(config, start) + _warmup(config, end) * _decay(config, end)) / 2
        if mean < highest:
            rates[path] = max(mean / highest, LEAST_RATE)
    return rates


def highest_decay(rules: Rules, progress: Mapping[int, int]) -> float:
    """Return the share of the peak inner rate that the schedule leaves to the path that is furthest behind."""
    return max(_decay(rules.config, min(progress.values())), LEAST_RATE)


def _warmup(config: Config, done: int) -> float:
    return min(1.0, (done / config.step_tokens + 1) / (config.training.warmup_steps + 1))


def _decay(config: Config, done: int) -> float:
    """Return the rate's decay as in `model/schedule.py`, with a cubic for the cosine, whose last bit isn't portable."""
    left = min(max(0.0, 1 - done / config.training.tokens_per_path), 1.0)
    return left * left * (3 - 2 * left) if config.training.schedule == "cosine" else min(1.0, 2 * left)


class Tally:
    """The tokens in a log: each path's progress, each key's credit, and the chain weight that fork choice compares.

    Its commits may be of several phases. `by_path` is for the paths of its own rules' phase.
    """

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._advances: Counter[tuple[int, int]] = Counter()  # by the number of paths at the time, and the path
        self._sampled: Counter[tuple[int, int]] = Counter()  # likewise, the tokens that were of the run's own text
        self._run_tokens = 0  # that the whole run would have, if every module were as far
        self._latest_ms = 0
        self.by_path: Counter[int] = Counter()
        self.by_key: Counter[str] = Counter()  # without what the module inherited in a split
        self.tokens = 0
        self.chain_weight = 0  # the tokens, less those beyond a path's end
        self.milestones: tuple[int, ...] = ()  # the round at which it passed each
        self.completed_ms: int | None = None
        self.shape = Shape()

    def copy(self) -> "Tally":
        tally = copy(self)
        tally._advances, tally.by_path, tally.by_key = self._advances.copy(), self.by_path.copy(), self.by_key.copy()
        tally._sampled = self._sampled.copy()
        return tally

    def add(self, entry: Entry) -> dict[Signed[Contribution], int]:
        """Count a commit. Return the tokens that count of each of its contributions."""
        commit, rules = entry.body, self._rules.for_commit(entry.body)
        by_path = defaultdict[int, list[int]](list)
        counts = {each: counted_tokens(rules, commit.usual, each.body) for each in entry.contributions}
        for each, tokens in counts.items():
            by_path[each.body.path].append(tokens)
            if each.body.loss is not None and rules.config.data.allow_local:
                self._sampled[commit.paths, each.body.path] += tokens
            if rules.module == self._rules.module:
                self.by_key[each.signer] += tokens
        for path, counted in by_path.items():
            advance, total = advance_of(rules, path, counted), sum(counted)
            needed = max(0, rules.config.training.tokens_per_path - self.progress(rules, path))
            self.tokens, self.chain_weight = (
                self.tokens + total,
                self.chain_weight + total * min(needed, advance) // advance,
            )
            for tokens in counted if rules.version == 1 else [advance]:  # each is rounded by itself
                self._advance(rules, path, tokens)
        if rules.phase.tree:
            by_author = {author_of(each): tokens for each, tokens in counts.items()}
            self.shape = self.shape.after(rules.phase, by_author, self.progress(rules, 0))
        passed = min(int(self._run_tokens // rules.milestone_tokens), MAX_MILESTONES)
        self.milestones += (commit.round,) * (passed - len(self.milestones))
        self._latest_ms = max(self._latest_ms, commit.time_ms)
        if self.completed_ms is None and self.is_complete(self._rules):
            self.completed_ms = NO_TIME_MS if commit.lock_step else self._latest_ms
        return counts

    def progress(self, rules: Rules, path: int) -> int:
        """Return a path's tokens in the phase of these rules. Unlike `by_path`, any phase's log gives the same."""
        phase, sizes = rules.phase, (size for size in rules.phase.sizes if size <= rules.phase.paths)
        return sum(-(-self._advances[size, phase.ancestor(path, size)] * size // phase.paths) for size in sizes)

    def sample_epochs(self, path: int) -> float:
        """Return how often a path's trainers together have read the public sample, in a run that takes own text."""
        phase = self._rules.phase
        phases = (phase.other(phase.revision, size) for size in phase.sizes if size <= phase.paths)
        ancestors = ((each, phase.ancestor(path, each.paths)) for each in phases)
        return sum(self._sampled[each.paths, ancestor] / each.shard_tokens(ancestor) for each, ancestor in ancestors)

    def is_complete(self, rules: Rules) -> bool:
        length, is_last = rules.config.training.tokens_per_path, rules.phase.is_last(self.shape.paths)
        return is_last and all(self.progress(rules, path) >= length for path in rules.shard_tokens)

    def _advance(self, rules: Rules, path: int, tokens: int) -> None:
        """Add to a path's progress. Paths that it splits into divide its tokens, so each has done the same share."""
        theirs, ours = rules.phase.paths, self._rules.phase.paths
        self._advances[theirs, path] += tokens
        self._run_tokens += tokens * theirs // len(rules.shard_tokens)
        if theirs < ours:
            for heir in (each for each in rules.phase.heirs(path, ours) if each in self._rules.shard_tokens):
                self.by_path[heir] += -(-tokens * theirs // ours)
        else:  # of a path's heirs, those that use this module stand for all
            in_sight = len(rules.shard_tokens) // len(self._rules.shard_tokens)
            self.by_path[rules.phase.ancestor(path, ours)] += tokens * theirs // ours // in_sight
