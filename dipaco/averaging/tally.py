"""The tokens in a log: each path's progress, each key's credit, and what fork choice weighs."""

from collections import Counter, defaultdict
from copy import copy

from dipaco.averaging.rules import Rules
from dipaco.averaging.tokens import advance_of, counted_tokens
from dipaco.run.messages import Contribution, Entry
from dipaco.run.signed import Signed

MAX_MILESTONES = 1000
NO_TIME_MS = 2**62  # `train` has no clock, so its end counts as the latest


class Tally:
    """Its commits may be of several phases. `by_path` is for the paths of its own rules' phase."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._advances: Counter[tuple[int, int]] = Counter()  # by the number of paths at the time, and the path
        self._run_tokens = 0  # that the whole run would have, if every module were as far
        self._latest_ms = 0
        self.by_path: Counter[int] = Counter()
        self.by_key: Counter[str] = Counter()  # without what the module inherited in a split
        self.tokens = 0
        self.chain_weight = 0  # the tokens, less those beyond a path's end
        self.milestones: tuple[int, ...] = ()  # the round at which it passed each
        self.completed_ms: int | None = None

    def copy(self) -> "Tally":
        tally = copy(self)
        tally._advances, tally.by_path, tally.by_key = self._advances.copy(), self.by_path.copy(), self.by_key.copy()
        return tally

    def add(self, entry: Entry) -> dict[Signed[Contribution], int]:
        """Returns the tokens that count of each contribution."""
        commit, rules = entry.body, self._rules.for_commit(entry.body)
        by_path = defaultdict[int, list[int]](list)
        counts = {each: counted_tokens(rules, commit.usual, each.body) for each in entry.contributions}
        for each, tokens in counts.items():
            by_path[each.body.path].append(tokens)
            if rules.module == self._rules.module:
                self.by_key[each.signer] += tokens
        for path, counted in by_path.items():
            advance, total = advance_of(rules, counted), sum(counted)
            needed = max(0, rules.config.training.tokens_per_path - self.progress(rules, path))
            self.tokens, self.chain_weight = (
                self.tokens + total,
                self.chain_weight + total * min(needed, advance) // advance,
            )
            for tokens in counted if rules.version == 1 else [advance]:  # each is rounded by itself
                self._advance(rules, path, tokens)
        passed = min(int(self._run_tokens // rules.milestone_tokens), MAX_MILESTONES)
        self.milestones += (commit.round,) * (passed - len(self.milestones))
        self._latest_ms = max(self._latest_ms, commit.time_ms)
        if self.completed_ms is None and self.is_complete(self._rules):
            self.completed_ms = NO_TIME_MS if commit.lock_step else self._latest_ms
        return counts

    def progress(self, rules: Rules, path: int) -> int:
        """In the phase of these rules. Unlike `by_path`, it is the same whichever phase the log is read in."""
        paths = rules.phase.paths
        return sum(-(-self._advances[size, path % size] * size // paths) for size in rules.phase.sizes if size <= paths)

    def is_complete(self, rules: Rules) -> bool:
        length, is_last = rules.config.training.tokens_per_path, rules.phase.paths == rules.phase.sizes[-1]
        return is_last and all(self.progress(rules, path) >= length for path in rules.shard_tokens)

    def _advance(self, rules: Rules, path: int, tokens: int) -> None:
        """A path's tokens are divided among those that it splits into, so each has done the same share of its work."""
        theirs, ours = rules.phase.paths, self._rules.phase.paths
        self._advances[theirs, path] += tokens
        self._run_tokens += tokens * theirs // len(rules.shard_tokens)
        if theirs < ours:
            for heir in (each for each in range(path, ours, theirs) if each in self._rules.shard_tokens):
                self.by_path[heir] += -(-tokens * theirs // ours)
        else:  # of a path's heirs, those that use this module stand for all
            in_sight = len(rules.shard_tokens) // len(self._rules.shard_tokens)
            self.by_path[path % ours] += tokens * (theirs // ours) // in_sight
