"""A module's chain of commits: the one source of progress, credit and loss history.

A `Log` never changes, and every commit in it has passed `_check`. So in any log, no contribution counts twice.
Its commits may be of several phases; `tokens_by_path` is for the paths of its own rules' phase.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from dipaco.averaging.entries import Entries
from dipaco.averaging.rules import SNAPSHOT_EVERY_COMMITS, STALE_AFTER_COMMITS, Rules, is_future
from dipaco.averaging.turns import Turns
from dipaco.averaging.validity import commit_problem, refusal
from dipaco.averaging.weighing import ESTABLISHED_AFTER, Weighing, counted_tokens, weigh
from dipaco.run.bundle import Entry, Input
from dipaco.run.errors import Invalid
from dipaco.run.messages import Author, Contribution, Head, author_of
from dipaco.run.schema import hash_of
from dipaco.run.signed import Signed
from dipaco.run.store import Blob

PARSED_COMMITS = 64
PACKED_AT_ONCE = 16
HISTORY_COMMITS = 8
MAX_MILESTONES = 1000
EARNING_ROUNDS = 2  # how far before the last commit a contribution's time can reach


def merit(head: Head) -> tuple[int, int, int]:
    """Fork choice: more merit wins, then more tokens, then the lower hash."""
    return head.merit, head.tokens, -int(head.commit, 16)


def beats(head: Head, other: Head) -> bool:
    return merit(head) > merit(other)


def is_early(entry: Entry, now: float) -> bool:
    return not entry.body.lock_step and is_future(entry.body.time_ms, now)


@dataclass(frozen=True)
class FiledCard:
    text: str
    round: int  # in which it came
    sequence: int


class Log:
    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.entries = Entries()
        self._base: Log | None = None  # as it was when its packed commits were all that it had
        self.tokens_by_path: Counter[int] = Counter()
        self.tokens_by_key: Counter[str] = Counter()  # without what the module inherited in a split
        self.milestones: tuple[int, ...] = ()  # the round at which it passed each
        self.sequences: dict[Author, int] = {}
        self.closed_ms: dict[str, int] = {}
        self.latest_ms = 0  # of any commit
        self.cards: dict[str, FiledCard] = {}
        self.turns = Turns(rules.module)
        self._merit = self._tokens = 0
        self._run_tokens = 0  # that the whole run would have, if every module were as far
        self._standing: dict[Author, tuple[int, int]] = {}  # contributions merged, and up to when it has earned merit

    @property
    def round(self) -> int:
        return len(self.entries)

    @cached_property
    def head(self) -> Head:
        commit, state = self.commit_at(self.round), self.state_at(self.round)
        return Head(commit=commit, round=self.round, merit=self._merit, tokens=self._tokens, digest=state.id)

    @cached_property
    def crowds(self) -> dict[int, int]:
        """How many trainers of each path are in the newest commit."""
        return dict(Counter(each.body.path for each in self.newest_contributions))

    @property
    def newest_contributions(self) -> tuple[Signed[Contribution], ...]:
        return self.entries[-1].contributions if self.entries else ()

    def commit_at(self, round: int) -> str:
        return self.entries.id_at(round - 1) if round else hash_of("seed", self.rules.run, self.rules.slot)

    def state_at(self, round: int) -> Blob:
        return self.entries[round - 1].body.state if round else self.rules.seed

    def extended(self, entries: Iterable[Entry]) -> "Log":
        log = self._copy()
        for entry in entries:
            log._check(entry)
            log._append(entry)
        return log

    def following(self, entries: Iterable[Entry]) -> "Log":
        """With these commits, up to where its module was split off from theirs or the run was taken back."""
        rules = self.rules

        def is_ours(entry: Entry) -> bool:
            return not rules.is_taken_back(entry) and entry.body.module == rules.for_commit(entry.body).module

        return self.extended(takewhile(is_ours, entries))

    def prefix(self, round: int) -> "Log":
        if round == self.round:
            return self
        log = Log(self.rules)
        if self._base and self._base.round <= round:
            log = self._base._copy()
            log._base = self._base
        for entry in self.entries[log.round : round]:
            log._append(entry)
        return log

    def grafted(self, entries: Sequence[Entry]) -> "Log":
        """The log that these commits make, continuing from wherever in this one their first has its parent."""
        return self.prefix(min(entries[0].body.round - 1, self.round)).extended(entries) if entries else self

    def fork_round(self, other: "Log") -> int:
        """The last round that two logs share."""
        round = min(self.round, other.round)
        while round and self.commit_at(round) != other.commit_at(round):
            round -= 1
        return round

    def contributions_after(self, round: int) -> list[Signed[Contribution]]:
        return [each for entry in self.entries[round:] for each in entry.contributions]

    def undone_by(self, other: "Log") -> list[Signed[Contribution]]:
        """The contributions that this log has and the other lacks."""
        fork = self.fork_round(other)
        theirs = set(other.contributions_after(fork)) if fork < self.round else set()
        return [each for each in self.contributions_after(fork) if each not in theirs]

    def landmarks(self) -> dict[int, str]:
        """Commits at doubling distances from the head, from which another holder finds where the logs part."""
        rounds = (self.round - 2**power + 1 for power in range(self.round.bit_length()))
        return {round: self.commit_at(round) for round in rounds}

    def after(self, landmarks: dict[int, str]) -> Entries:
        shared = (at for at, commit in landmarks.items() if 0 <= at <= self.round and self.commit_at(at) == commit)
        return self.entries[max(shared, default=0) :]

    def has_merged(self, contribution: Signed[Contribution]) -> bool:
        return contribution.body.sequence <= self.sequences.get(author_of(contribution), 0)

    def merges_of(self, author: Author) -> int:
        return self._standing[author][0] if author in self._standing else 0

    def is_established(self, author: Author) -> bool:
        return self.merges_of(author) >= ESTABLISHED_AFTER

    def weigh(
        self, inputs: Sequence[Input], crowd_tokens: Mapping[int, int] | None = None, rules: Rules | None = None
    ) -> Weighing:
        """For the next commit, or for a partial merge toward it. By default, under the log's own rules."""
        rules = rules or self.rules
        history = [entry.body.usual for entry in self.entries.last(HISTORY_COMMITS)]
        return weigh(rules, inputs, history, lambda each: self.is_established(author_of(each)), crowd_tokens)

    def card_of(self, contribution: Signed[Contribution]) -> str | None:
        filed = self.cards.get(contribution.signer)
        return contribution.body.card or (filed.text if filed else None)

    def twin_of(self, contribution: Signed[Contribution]) -> tuple[int, Signed[Contribution]] | None:
        """A recent contribution with the same payload, and its round."""
        payload = contribution.body.payload.id
        for entry in self.entries.last(STALE_AFTER_COMMITS):
            if payload in entry.payloads:
                return entry.body.round, next(each for each in entry.contributions if each.body.payload.id == payload)
        return None

    def refusal(self, offered: Input) -> str | None:
        """Why the next commit can't have this input, if it can't."""
        return refusal(self, self.rules, offered)

    @property
    def snapshot_round(self) -> int:
        return self.round - self.round % SNAPSHOT_EVERY_COMMITS

    @property
    def older_snapshot_round(self) -> int:
        return max(0, self.snapshot_round - SNAPSHOT_EVERY_COMMITS)

    def updates_after(self, round: int) -> list[Blob]:
        return [entry.body.update for entry in self.entries[round:]]

    def head_blobs(self) -> list[Blob]:
        return self.blobs_for(self.round)

    def blobs_for(self, round: int) -> list[Blob]:
        """What rebuilds a state from nothing: the snapshot before it and the updates between."""
        snapshot = round - round % SNAPSHOT_EVERY_COMMITS
        return [self.state_at(snapshot), *(entry.body.update for entry in self.entries[snapshot:round])]

    def milestone_blobs(self) -> list[Blob]:
        return [blob for round in self.milestones for blob in self.blobs_for(round)]

    def kept_blobs(self) -> list[Blob]:
        """What a holder keeps, if it has it: two snapshots, the updates since, and recent contributions."""
        older = self.older_snapshot_round
        payloads = [each.body.payload for entry in self.entries[-STALE_AFTER_COMMITS:] for each in entry.inputs]
        return [self.state_at(older), self.state_at(self.snapshot_round), *self.updates_after(older), *payloads]

    def _check(self, entry: Entry) -> None:
        if problem := commit_problem(self, entry):
            raise Invalid(f"commit {entry.id[:12]} of {self.rules.module} {problem}")

    def next_close_ms(self, key: str, rules: Rules | None = None) -> int:
        return self.closed_ms[key] + (rules or self.rules).least_close_ms if key in self.closed_ms else 0

    def _append(self, entry: Entry) -> None:
        """Only while a log is being built, before anything has read its cached properties."""
        self.entries.recent.append(entry)
        self.turns = self.turns.after(entry)
        rules = self.rules.for_commit(entry.body)
        for each in entry.contributions:
            self._credit(rules, entry, each)
        passed = min(int(self._run_tokens // rules.milestone_tokens), MAX_MILESTONES)
        self.milestones += (entry.body.round,) * (passed - len(self.milestones))
        if not entry.body.lock_step:
            self.closed_ms[entry.signer] = entry.body.time_ms
            self.latest_ms = max(self.latest_ms, entry.body.time_ms)
        if len(self.entries.recent) >= PARSED_COMMITS + PACKED_AT_ONCE:
            self._base = self.prefix(len(self.entries.packed) + PACKED_AT_ONCE)
            self.entries, self._base._base = self.entries.packing(PACKED_AT_ONCE), None
            self._base.entries = Entries(self.entries.packed)

    def _credit(self, rules: Rules, entry: Entry, contribution: Signed[Contribution]) -> None:
        """Merit is tokens, but a key earns one round's in a round length at most, whatever it declares."""
        body, author = contribution.body, author_of(contribution)
        tokens, made_ms = counted_tokens(rules, entry.body.usual, body), min(body.sequence, entry.body.time_ms)
        merges, earned_ms = self._standing.get(author, (0, made_ms - rules.round_ms))
        began_ms = max(
            earned_ms, max(self.latest_ms, rules.charter.run.body.created_ms) - EARNING_ROUNDS * rules.round_ms
        )
        timely = rules.config.round_tokens * max(0, made_ms - began_ms) // rules.round_ms
        self._merit += tokens if entry.body.lock_step or not rules.screening else min(tokens, timely)
        self._standing[author] = (merges + 1, max(earned_ms, made_ms))
        self._count(rules, body.path, tokens)
        if rules.module == self.rules.module:
            self.tokens_by_key[contribution.signer] += tokens
        self.sequences[author] = body.sequence
        filed = self.cards.get(contribution.signer)
        if body.card and not body.lane and (filed is None or filed.text != body.card):
            self.cards[contribution.signer] = FiledCard(body.card, entry.body.round, body.sequence)

    def _count(self, rules: Rules, path: int, tokens: int) -> None:
        """A path's tokens are divided among those that it splits into, so each has done the same share of its work."""
        theirs, ours = rules.phase.paths, self.rules.phase.paths
        self._tokens += tokens
        self._run_tokens += tokens * theirs // len(rules.shard_tokens)
        if theirs < ours:
            for heir in (each for each in range(path, ours, theirs) if each in self.rules.shard_tokens):
                self.tokens_by_path[heir] += -(-tokens * theirs // ours)
        else:  # of a path's heirs, those that use this module stand for all
            in_sight = len(rules.shard_tokens) // len(self.rules.shard_tokens)
            self.tokens_by_path[path % ours] += tokens * (theirs // ours) // in_sight

    def _copy(self) -> "Log":
        log = Log(self.rules)
        log.entries, log._base = self.entries[:], self._base
        log.sequences, log.closed_ms = self.sequences.copy(), self.closed_ms.copy()
        log.tokens_by_path, log.tokens_by_key = self.tokens_by_path.copy(), self.tokens_by_key.copy()
        log.cards, log._standing = self.cards.copy(), self._standing.copy()
        log.latest_ms, log.turns, log._merit = self.latest_ms, self.turns, self._merit
        log.milestones, log._tokens, log._run_tokens = self.milestones, self._tokens, self._run_tokens
        return log
