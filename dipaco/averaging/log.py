"""A module's chain of commits, and what makes the next one valid. It is the one source of progress and credit.

A `Log` never changes, and every commit in it has passed `_check`. So in any log, no contribution counts twice.
Its commits may be of several phases; `tokens_by_path` is for the paths of its own rules' phase.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import takewhile

from dipaco.averaging.entries import Entries
from dipaco.averaging.merge import in_merge_order
from dipaco.averaging.pace import Pace
from dipaco.averaging.refusals import Refusal, RefusalKind
from dipaco.averaging.rotation import Rotation
from dipaco.averaging.rules import SNAPSHOT_EVERY_COMMITS, STALE_AFTER_COMMITS, Rules, is_future
from dipaco.averaging.tokens import Tally
from dipaco.averaging.weighing import ESTABLISHED_AFTER, Weighing, is_impossible, weigh
from dipaco.run.errors import Invalid, TooNew
from dipaco.run.messages import Author, Bundle, Contribution, Entry, Head, Input, Partial, author_of
from dipaco.run.schema import hash_of
from dipaco.run.signed import Signed
from dipaco.run.store import Blob

PARSED_COMMITS = 64
PACKED_AT_ONCE = 16
HISTORY_COMMITS = 8


def head_order(head: Head) -> tuple[bool, int, int, int, int]:
    """Return a head's sort key: complete, more chain weight, the earlier end, more tokens, and then the lower hash."""
    return (
        head.completed_ms is not None,
        head.chain_weight,
        -(head.completed_ms or 0),
        head.tokens,
        -int(head.commit, 16),
    )


def outranks(head: Head, other: Head) -> bool:
    return head_order(head) > head_order(other)


def is_early(entry: Entry, now: float) -> bool:
    """Return whether a commit is dated in the future."""
    return not entry.body.lock_step and is_future(entry.body.time_ms, now)


@dataclass(frozen=True)
class FiledCertificate:
    """A key's certificate that is in the log, so that its later contributions need not carry it."""

    text: str
    round: int  # in which it came
    sequence: int


class Log:
    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.entries = Entries()
        self._base: Log | None = None  # its prefix up to the last packed commit, cached for `prefix`
        self.tally = Tally(rules)
        self.sequences: dict[Author, int] = {}
        self.closed_ms: dict[str, int] = {}
        self.latest_ms = 0  # of any commit
        self.certificates: dict[str, FiledCertificate] = {}
        self.rotation = Rotation(rules.module)
        self._newest_work: dict[str, int] = {}  # counted tokens
        self._merges: Counter[Author] = Counter()
        self._step_seconds: dict[str, float] = {}  # of each key, between its last two contributions

    @property
    def round(self) -> int:
        return len(self.entries)

    @property
    def tokens_by_path(self) -> Counter[int]:
        """Each path's progress. A large crowd's tokens advance it only in part."""
        return self.tally.by_path

    @property
    def tokens_by_key(self) -> Counter[str]:
        return self.tally.by_key

    @property
    def milestones(self) -> tuple[int, ...]:
        return self.tally.milestones

    @property
    def is_complete(self) -> bool:
        """Whether the module has all its tokens. No commit may then follow, unless the organiser lengthens the run."""
        return self.tally.completed_ms is not None

    @cached_property
    def head(self) -> Head:
        return Head(
            commit=self.commit_at(self.round),
            round=self.round,
            completed_ms=self.tally.completed_ms,
            chain_weight=self.tally.chain_weight,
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
        """Return the log with these commits appended. Raises `Invalid` for a bad one."""
        log = self._copy()
        for entry in entries:
            log._check(entry)
            log._append(entry)
        return log

    def following(self, entries: Iterable[Entry]) -> "Log":
        """Extend it as far as these commits are its own: up to a split from their module, or a rollback."""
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
        """Return the log that these commits make, continuing from wherever in this one their first has its parent."""
        return self.prefix(min(entries[0].body.round - 1, self.round)).extended(entries) if entries else self

    def fork_round(self, other: "Log") -> int:
        """Return the last round that two logs share."""
        round = min(self.round, other.round)
        while round and self.commit_at(round) != other.commit_at(round):
            round -= 1
        return round

    def contributions_after(self, round: int) -> list[Signed[Contribution]]:
        return [each for entry in self.entries[round:] for each in entry.contributions]

    def undone_by(self, other: "Log") -> list[Signed[Contribution]]:
        """Return the contributions that this log has and the other lacks."""
        fork = self.fork_round(other)
        theirs = set(other.contributions_after(fork)) if fork < self.round else set()
        return [each for each in self.contributions_after(fork) if each not in theirs]

    def landmarks(self) -> dict[int, str]:
        """Return commits at doubling distances from the head, from which another holder finds where the logs part."""
        rounds = (self.round - 2**power + 1 for power in range(self.round.bit_length()))
        return {round: self.commit_at(round) for round in rounds}

    def after(self, landmarks: dict[int, str]) -> Entries:
        """Return the commits after the latest of these landmarks that this log has."""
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
        """Weigh inputs for the next commit, or for a partial merge toward it. By default, under the log's own rules."""
        rules = rules or self.rules
        history = [entry.body.usual for entry in self.entries.last(HISTORY_COMMITS)]
        progress = partial(self.tally.progress, rules)
        return weigh(rules, inputs, history, progress, self.merges_of, crowd_tokens)

    def certificate_of(self, contribution: Signed[Contribution]) -> str | None:
        filed = self.certificates.get(contribution.signer)
        return contribution.body.certificate or (filed.text if filed else None)

    def duplicate_of(self, contribution: Signed[Contribution]) -> tuple[int, Signed[Contribution]] | None:
        """Return the round and the contribution, if a recent commit merged one with the same payload."""
        payload = contribution.body.payload.id
        for entry in self.entries.last(STALE_AFTER_COMMITS):
            if payload in entry.payloads:
                return entry.body.round, next(each for each in entry.contributions if each.body.payload.id == payload)
        return None

    def refusal(self, offered: Input) -> Refusal | None:
        """Return why the next commit can't have this input, if it can't."""
        return _refusal(self, self.rules, offered)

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
        """Return what rebuilds a round's state from nothing: the snapshot before it and the updates between."""
        snapshot = round - round % SNAPSHOT_EVERY_COMMITS
        return [self.state_at(snapshot), *(entry.body.update for entry in self.entries[snapshot:round])]

    def milestone_blobs(self) -> list[Blob]:
        return [blob for round in self.milestones for blob in self.blobs_for(round)]

    def kept_blobs(self) -> list[Blob]:
        """Return what a holder keeps, if it has it: two snapshots, the updates since, and recent contributions."""
        older = self.older_snapshot_round
        payloads = [each.body.payload for entry in self.entries[-STALE_AFTER_COMMITS:] for each in entry.inputs]
        return [self.state_at(older), self.state_at(self.snapshot_round), *self.updates_after(older), *payloads]

    def _check(self, entry: Entry) -> None:
        if problem := _commit_problem(self, entry):
            raise Invalid(f"commit {entry.id[:12]} of {self.rules.module} {problem}")

    def next_close_ms(self, key: str, rules: Rules | None = None) -> int:
        """Return the earliest date for this key's next commit."""
        return self.closed_ms[key] + (rules or self.rules).least_close_ms if key in self.closed_ms else 0

    def _append(self, entry: Entry) -> None:
        """Append a commit in place. Only for a log that is being built, whose cached properties are unread."""
        self.entries.recent.append(entry)
        self.rotation = self.rotation.after(entry)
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
        filed = self.certificates.get(contribution.signer)
        if body.certificate and not body.lane and (filed is None or filed.text != body.certificate):
            self.certificates[contribution.signer] = FiledCertificate(body.certificate, entry.body.round, body.sequence)

    def _copy(self) -> "Log":
        log = Log(self.rules)
        log.entries, log._base, log.tally = self.entries[:], self._base, self.tally.copy()
        log.sequences, log.closed_ms, log.certificates = (
            self.sequences.copy(),
            self.closed_ms.copy(),
            self.certificates.copy(),
        )
        log._merges, log._step_seconds = self._merges.copy(), self._step_seconds.copy()
        log.latest_ms, log.rotation, log._newest_work = self.latest_ms, self.rotation, self._newest_work
        return log


def _commit_problem(log: Log, entry: Entry) -> str | None:
    """Return what makes a commit invalid as the log's next, if anything."""
    body = entry.body
    try:
        rules = log.rules.for_commit(body)
    except TooNew as error:
        raise TooNew(f"commit {entry.id[:12]} of {log.rules.module} follows {error}") from None
    except Invalid as error:
        return f"names {error}"
    if (body.run, body.module) != (rules.run, rules.module):
        return "belongs to another run or module"
    if log.rules.is_taken_back(entry):
        return "was taken back by the organiser"
    if any(body.revision < last.body.revision or body.paths < last.body.paths for last in log.entries.last(1)):
        return "is of an earlier phase than the commit before it"
    if body.rules < _oldest_rules(log):
        return "follows older rules than its run, or than the commit before it"
    if (body.round, body.parent) != (log.round + 1, log.commit_at(log.round)):
        return "doesn't follow the commit before it"
    if body.lock_step and entry.signer not in rules.policy.organisers:
        return "claims lock-step without the organiser's key"
    if body.checkpoint and not body.lock_step:
        return "claims to be a checkpoint outside lock-step"
    if not body.lock_step and body.time_ms < log.next_close_ms(entry.signer, rules):
        return "comes too soon after its closer's last"
    if (body.update.size, body.state.size) != (rules.update_size, rules.state_size):
        return "has an update or a state of the wrong size"
    time_ms = max(body.time_ms, log.latest_ms)
    if not body.lock_step and (problem := rules.policy.certificate_problem(entry.signer, body.certificate, time_ms)):
        return f"has a closer that may not close: {problem}"
    if refusal := _inputs_refusal(log, rules, entry):
        return f"has a bad input: {refusal}"
    if log.weigh(entry.inputs, rules=rules) != Weighing(body.usual, body.weights):
        return "gives its inputs the wrong weights"
    return None


def _oldest_rules(log: Log) -> int:
    """Return the oldest version of the rules that the next commit may follow. Version 2 came with format 2."""
    return max([min(log.rules.policy.run.version, 2), *(last.body.rules for last in log.entries.last(1))])


def _inputs_refusal(log: Log, rules: Rules, merged: Entry | Bundle[Partial]) -> Refusal | None:
    inputs, contributions = merged.inputs, merged.contributions
    if inputs != in_merge_order(inputs) or len(set(map(author_of, contributions))) < len(contributions):
        return Refusal(RefusalKind.DISORDERED)
    payloads = [each.body.payload.id for each in contributions if not each.body.lane]
    if rules.screening and len(set(payloads)) < len(payloads):
        return Refusal(RefusalKind.COPY)
    return next(filter(None, (_refusal(log, rules, each) for each in inputs)), None)


def _refusal(log: Log, rules: Rules, offered: Input) -> Refusal | None:
    body = offered.body
    if body.run != rules.run or body.module != rules.module:
        return Refusal(RefusalKind.OTHER_RUN)
    if rules.version > 1 and (log.is_complete if rules is log.rules else log.tally.is_complete(rules)):
        return Refusal(RefusalKind.COMPLETE)
    if body.payload.size != rules.codec_of(offered).size(rules.size):
        return Refusal(RefusalKind.WRONG_SIZE)
    if isinstance(offered, Bundle):
        return _inputs_refusal(log, rules, offered)
    return _contribution_refusal(log, rules, offered)


def _contribution_refusal(log: Log, rules: Rules, contribution: Signed[Contribution]) -> Refusal | None:
    body = contribution.body
    if body.revision < rules.phase.since:
        return Refusal(RefusalKind.TAKEN_BACK)
    if body.path not in rules.shard_tokens:
        return Refusal(RefusalKind.OTHER_PATH)
    if body.lane and contribution.signer not in rules.policy.organisers:
        return Refusal(RefusalKind.FOREIGN_LANE)
    if body.tokens > rules.token_cap:
        return Refusal(RefusalKind.TOO_MANY_TOKENS, rules.token_cap)
    if log.has_merged(contribution):
        return Refusal(RefusalKind.MERGED)
    if abs(log.round - body.base_round) > STALE_AFTER_COMMITS:
        return Refusal(RefusalKind.STALE, body.base_round, log.round)
    if body.lane:
        return None
    if rules.screening and not body.norm:
        return Refusal(RefusalKind.ZERO)
    if rules.screening and is_impossible(rules, body):
        return Refusal(RefusalKind.IMPOSSIBLE)
    if rules.screening and log.duplicate_of(contribution):
        return Refusal(RefusalKind.COPY)
    reason = rules.policy.certificate_problem(contribution.signer, log.certificate_of(contribution), log.latest_ms)
    return Refusal(RefusalKind.BAD_SIGNER, reason=reason) if reason else None
