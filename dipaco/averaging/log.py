"""A module's chain of commits: the one source of progress, credit and loss history.

A `Log` never changes, and every commit in it has passed `_check`. So in any log, no contribution counts twice.
Its commits may be of several phases; `tokens_by_path` is for the paths of its own rules' phase.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import takewhile

from dipaco.averaging.entries import Entries
from dipaco.averaging.pace import Pace
from dipaco.averaging.rules import SNAPSHOT_EVERY_COMMITS, STALE_AFTER_COMMITS, Rules, is_future
from dipaco.averaging.tally import Tally
from dipaco.averaging.turns import Turns
from dipaco.averaging.validity import commit_problem, refusal
from dipaco.averaging.weighing import ESTABLISHED_AFTER, Weighing, weigh
from dipaco.run.bundle import Entry, Input
from dipaco.run.errors import Invalid
from dipaco.run.messages import Author, Contribution, Head, author_of
from dipaco.run.schema import hash_of
from dipaco.run.signed import Signed
from dipaco.run.store import Blob

PARSED_COMMITS = 64
PACKED_AT_ONCE = 16
HISTORY_COMMITS = 8


def merit(head: Head) -> tuple[bool, int, int, int, int]:
    """The order of heads: a complete one, more merit, the earlier end, more tokens, and then the lower hash."""
    return head.completed_ms is not None, head.merit, -(head.completed_ms or 0), head.tokens, -int(head.commit, 16)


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
        self.tally = Tally(rules)
        self.sequences: dict[Author, int] = {}
        self.closed_ms: dict[str, int] = {}
        self.latest_ms = 0  # of any commit
        self.cards: dict[str, FiledCard] = {}
        self.turns = Turns(rules.module)
        self._newest_work: dict[str, int] = {}  # counted tokens
        self._merges: Counter[Author] = Counter()
        self._step_seconds: dict[str, float] = {}  # of each key, between its last two contributions

    @property
    def round(self) -> int:
        return len(self.entries)

    @property
    def tokens_by_path(self) -> Counter[int]:
        """Progress, which a large crowd's tokens advance only in part."""
        return self.tally.by_path

    @property
    def tokens_by_key(self) -> Counter[str]:
        return self.tally.by_key

    @property
    def milestones(self) -> tuple[int, ...]:
        return self.tally.milestones

    @property
    def is_complete(self) -> bool:
        """No commit may follow, unless the organiser lengthens the run."""
        return self.tally.completed_ms is not None

    @cached_property
    def head(self) -> Head:
        return Head(
            commit=self.commit_at(self.round),
            round=self.round,
            completed_ms=self.tally.completed_ms,
            merit=self.tally.merit,
            tokens=self.tally.tokens,
            digest=self.state_at(self.round).id,
        )

    @cached_property
    def pace(self) -> Pace:
        return Pace.of(self.rules, self._step_seconds, self._newest_work)

    @cached_property
    def crowds(self) -> dict[int, int]:
        """How many trainers of each path are in the newest commit."""
        return dict(Counter(each.body.path for each in self.newest_contributions))

    @property
    def newest_contributions(self) -> tuple[Signed[Contribution], ...]:
        return self.entries[-1].contributions if self.entries else ()

    def commit_at(self, round: int) -> str:
        return self.entries.id_at(round - 1) if round else hash_of("seed", self.rules.run, self.rules.slot)

    def has(self, head: Head) -> bool:
        return head.round <= self.round and self.commit_at(head.round) == head.commit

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
        return self._merges[author]

    def is_established(self, author: Author) -> bool:
        return self.merges_of(author) >= ESTABLISHED_AFTER

    def weigh(
        self, inputs: Sequence[Input], crowd_tokens: Mapping[int, int] | None = None, rules: Rules | None = None
    ) -> Weighing:
        """For the next commit, or for a partial merge toward it. By default, under the log's own rules."""
        rules = rules or self.rules
        history = [entry.body.usual for entry in self.entries.last(HISTORY_COMMITS)]
        progress = partial(self.tally.progress, rules)
        return weigh(rules, inputs, history, progress, self.merges_of, crowd_tokens)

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
        counted, step_tokens = self.tally.add(entry), self.rules.config.step_tokens
        self._newest_work = {each.signer: tokens for each, tokens in counted.items()}
        for each, tokens in counted.items():
            self._note(entry, each, tokens / step_tokens)
        if not entry.body.lock_step:
            self.closed_ms[entry.signer] = entry.body.time_ms
            self.latest_ms = max(self.latest_ms, entry.body.time_ms)
        if len(self.entries.recent) >= PARSED_COMMITS + PACKED_AT_ONCE:
            self._base = self.prefix(len(self.entries.packed) + PACKED_AT_ONCE)
            self.entries, self._base._base = self.entries.packing(PACKED_AT_ONCE), None
            self._base.entries = Entries(self.entries.packed)

    def _note(self, entry: Entry, contribution: Signed[Contribution], steps: float) -> None:
        body, author = contribution.body, author_of(contribution)
        if not body.lane and author in self.sequences:
            self._step_seconds[contribution.signer] = (body.sequence - self.sequences[author]) / 1000 / steps
        self.sequences[author] = body.sequence
        self._merges[author] += 1
        filed = self.cards.get(contribution.signer)
        if body.card and not body.lane and (filed is None or filed.text != body.card):
            self.cards[contribution.signer] = FiledCard(body.card, entry.body.round, body.sequence)

    def _copy(self) -> "Log":
        log = Log(self.rules)
        log.entries, log._base, log.tally = self.entries[:], self._base, self.tally.copy()
        log.sequences, log.closed_ms, log.cards = self.sequences.copy(), self.closed_ms.copy(), self.cards.copy()
        log._merges, log._step_seconds = self._merges.copy(), self._step_seconds.copy()
        log.latest_ms, log.turns, log._newest_work = self.latest_ms, self.turns, self._newest_work
        return log
