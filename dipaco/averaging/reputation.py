"""What one node thinks of other keys. It is private opinion: it decides what the node merges and whom it follows,
and never whether a log is valid.

Each key has a score, the running log-odds that it passes probes by chance and not as honest keys do. How honest keys
do is measured on the node's own changes. So when the probe stops telling good from bad, as it may late in a run,
nobody is blamed.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from dipaco.averaging.log import Log
from dipaco.averaging.probe import Verdict
from dipaco.run.heartbeat import MAX_DOUBTS, MAX_PROVEN, Doubt
from dipaco.run.keys import short
from dipaco.run.messages import Contribution, Entry, Input
from dipaco.run.policy import Policy

PROVEN_AFTER = 3  # passes
BANNED_AT = 6.0  # two changes that harm, or four that are unclear, in a row
NEW_KEY_BANNED_AT = 4.5  # three that are unclear
DOUBTED_AT = 2.5  # one that harms, or two that are unclear
MOST_GOODWILL = 3.0  # from passes; it covers unclear changes, and none that harms
OWED_PASSES = 2  # after a failure
BANNED_FOR_ROUNDS = 50
FORGIVEN_IN_A_ROUND = 0.05
REPORT_EVERY_ROUNDS = 3
SAME_REPORT_EVERY_ROUNDS = 50
ONE_SEND_ROUNDS = 0.25
ONE_LOOK_ROUNDS = 0.05
BEST_PASS_RATE = 0.9
LEAST_PASS_RATE = 0.75
CONTROLS = 24
ASSUMED_CONTROLS = 4
OBJECTION_COMMITS = 3
MOST_EXCUSED_WEIGHT = 0.15  # in a merge
BANNED_WITHIN_COMMITS = 8
MAX_KEYS = 4096
MAX_VERDICTS = 1024

_BAN_REASONS: dict[Doubt, str] = {
    "probes": "too many of its changes failed the loss probe or broke a rule",
    "hearsay": "most of the trainers who share its modules say that its changes fail the loss probe",
}


@dataclass
class _Record:
    score: float = 0
    passes: int = 0
    owed_passes: int = 0  # after a failure or a report
    failed_at: float = -math.inf
    failed: tuple[Contribution, ...] = ()  # the contributions of its latest send that failed
    reported_at: float = -math.inf  # in round lengths


class Reputation:
    """Scores and bans keys. A key is *proven* after a few passed probes, and is then only sampled."""

    def __init__(self, me: str, policy: Policy, now: float, initial_ids: Iterable[str] = ()) -> None:
        self.policy = policy
        self.initial_ids = frozenset(initial_ids)  # the initial peers, which the user chose
        self.convicted: dict[str, str] = {}  # what each did
        self.void: dict[str, str] = {}  # for each such key, its commit that doesn't recompute
        self.reported: set[str] = set()  # doubted by several other nodes, and not proven to us
        self._me = me
        self._now = now
        self._records: OrderedDict[str, _Record] = OrderedDict()
        self._banned: dict[str, tuple[Doubt, float]] = {}
        self._verdicts: OrderedDict[str, Verdict | None] = OrderedDict()
        self._reports: OrderedDict[tuple[str, str], float] = OrderedDict()
        self._objected: deque[str] = deque(maxlen=MAX_VERDICTS)
        self._controls: deque[bool] = deque(maxlen=CONTROLS)

    @property
    def _round_seconds(self) -> float:
        return self.policy.manifests[-1].config.training.round_seconds

    @property
    def pass_rate(self) -> float:
        """How often honest changes pass the probe, judged by our own."""
        assumed = ASSUMED_CONTROLS * BEST_PASS_RATE
        return min(BEST_PASS_RATE, (sum(self._controls) + assumed) / (len(self._controls) + ASSUMED_CONTROLS))

    @property
    def probe_tells(self) -> bool:
        """Whether the probe still tells good changes from bad."""
        return self.pass_rate >= LEAST_PASS_RATE

    def advance(self, now: float) -> None:
        """Move the clock on: bans expire, and scores decay."""
        forgiven, self._now = FORGIVEN_IN_A_ROUND * max(0, now - self._now) / self._round_seconds, now
        self._banned = {key: ban for key, ban in self._banned.items() if ban[1] > now}
        for record in self._records.values():
            record.score -= min(forgiven, max(0, record.score))

    def is_proven(self, key: str) -> bool:
        record = self._records.get(key)
        return key == self._me or bool(
            record and record.passes >= PROVEN_AFTER and not record.owed_passes and not self.is_suspect(key)
        )

    def is_suspect(self, key: str) -> bool:
        return bool((key in self._records and self._records[key].score > 0) or self.ban_reason(key))

    def is_doubted(self, key: str) -> bool:
        return key in self._records and self._records[key].score >= DOUBTED_AT

    def weak_pass_of(self, key: str) -> Verdict | None:
        """Return what a weak pass counts as. Noise gains that much now and then, and would clear its key each time."""
        if self.is_doubted(key) or key in self.reported:
            return "unclear"
        return None if self.is_suspect(key) else "helps"

    def ban_reason(self, key: str) -> str | None:
        if key in self.convicted:
            return f"it {self.convicted[key]}"
        return _BAN_REASONS[self._banned[key][0]] if key in self._banned else None

    def refusal(self, key: str, certificate: str | None) -> str | None:
        """Return why we take nothing from a key: it is banned, or the run doesn't admit it."""
        return self.ban_reason(key) or self.admission_refusal(key, certificate)

    def admission_refusal(self, key: str, certificate: str | None) -> str | None:
        """Return why the run doesn't admit a key, if it doesn't."""
        return self.policy.refusal(key, certificate, int(self._now * 1000))

    def work_refusal(self, key: str, certificate: str | None) -> str | None:
        return self.policy.work_refusal(key, certificate, int(self._now * 1000))

    def banned(self) -> list[str]:
        return [*self.convicted, *self._banned]

    def has_judged(self, subject: str) -> bool:
        return subject in self._verdicts

    def verdict_on(self, subject: str) -> Verdict | None:
        return self._verdicts.get(subject)

    def objects_to(self, subject: Input | Entry) -> bool:
        """Return whether it harms, or doesn't clearly help and its signer had used up the benefit of the doubt."""
        return subject.id in self._objected

    def distrusts(self, entry: Entry) -> bool:
        """Return whether a commit has a change that we object to, or one that a banned key closed for itself."""
        by_a_cheat = entry.signer in self._banned and any(each.signer == entry.signer for each in entry.inputs)
        return by_a_cheat or self._is_worth_a_fork(entry)

    def first_distrusted(self, log: Log, after_round: int) -> Entry | None:
        """Return the first commit by the proposer of such a one, among the last that no proven key has built on."""
        if not (self._banned or self._objected):
            return None
        newest_first = reversed(log.entries[after_round:])
        last = list(takewhile(lambda entry: not self.is_proven(entry.signer), newest_first))
        proposers = {entry.signer for entry in last if self.distrusts(entry)}
        return next((entry for entry in reversed(last) if entry.signer in proposers), None)

    def note_control(self, subject: str, verdict: Verdict) -> None:
        """Record the probe of a change of our own."""
        self._remember(subject, verdict)
        self._controls.append(verdict == "helps")

    def note_probe(self, key: str, subject: str, work: Contribution, verdict: Verdict | None, blame: float = 1) -> None:
        """Score a probe, whose verdict is None if it couldn't tell. `blame` is how much of a failure counts."""
        if not (record := self._record_for(key, subject, verdict)) or verdict is None:
            return
        if verdict == "helps":
            record.passes, record.owed_passes = record.passes + 1, max(0, record.owed_passes - 1)
            record.score = max(-MOST_GOODWILL, record.score + math.log(0.5 / max(self.pass_rate, LEAST_PASS_RATE)))
        elif self.probe_tells:
            new, record.owed_passes = record.passes < PROVEN_AFTER, OWED_PASSES
            if verdict == "harms" or record.score >= DOUBTED_AT or (new and (record.score > 0 or not record.passes)):
                self._objected.append(subject)
            if blame and self._is_new_failure(record, work):
                self._blame(key, verdict, blame * _odds(self.pass_rate), NEW_KEY_BANNED_AT if new else BANNED_AT)

    def note_conduct(self, key: str, subject: str, verdict: Literal["unclear", "harms"]) -> None:
        """Score something that honest nodes seldom do (unclear), or all but never (harms)."""
        if self._record_for(key, subject, verdict):
            self._objected += [subject] * (verdict == "harms")
            self._blame(key, verdict, _odds(BEST_PASS_RATE), BANNED_AT)

    def hear_report(self, key: str, source: str) -> None:
        """Have a key probed once more, as a peer doubts it. Anyone can report, so a repeat earns nothing for long."""
        record, rounds = self._records.get(key), self._now / self._round_seconds
        repeated = rounds < self._reports.get((key, source), -math.inf) + SAME_REPORT_EVERY_ROUNDS
        if record and not repeated and (record.owed_passes or rounds > record.reported_at + REPORT_EVERY_ROUNDS):
            record.reported_at, record.owed_passes = rounds, record.owed_passes or 1
            self._reports[key, source] = rounds
            if len(self._reports) > MAX_KEYS:
                self._reports.popitem(last=False)

    def ban(self, key: str, ground: Doubt) -> None:
        if key != self._me and (key in self._banned or len(self._banned) < MAX_KEYS):
            self._banned[key] = (ground, self._now + BANNED_FOR_ROUNDS * self._round_seconds)

    def proven_keys(self) -> tuple[str, ...]:
        return tuple(short(key) for key in reversed(self._records) if self.is_proven(key))[:MAX_PROVEN]

    def doubts(self) -> dict[str, Doubt]:
        """Return the doubts for our heartbeat. If they don't all fit, our own bans come before evidence."""
        found: list[tuple[str, Doubt]] = [(key, "suspect") for key, record in self._records.items() if record.score > 0]
        found += [(key, "evidence") for key in self.convicted]
        found += [(key, ground) for key, (ground, _) in self._banned.items() if key not in self.convicted]
        return dict(found[-MAX_DOUBTS:])

    def first_objection(self, log: Log, after_round: int, can_probe: bool) -> tuple[Entry, str] | None:
        """Return the commit from which on we don't follow a log, and why.

        One that a proven proposer has built on is history, and so is one that lies deep. Otherwise holders who think
        differently would never agree again.
        """
        found = None
        for entry in reversed(log.entries[max(after_round, log.round - BANNED_WITHIN_COMMITS) :]):
            recent = entry.body.round > log.round - OBJECTION_COMMITS
            if reason := self._proposer_refusal(entry):
                found = entry, f"was closed by {short(entry.signer)}, and {reason}"
            elif recent and self._is_worth_a_fork(entry):
                found = entry, "has a change that fails the loss probe"
            elif self.is_proven(entry.signer):
                break
            elif any(self.ban_reason(each.signer) for each in entry.inputs):
                found = entry, "has the work of a key that we shun"
            elif self._is_doubtful(entry, can_probe):
                found = entry, "has the work of a key that several trainers doubt"
        return found

    def _is_worth_a_fork(self, entry: Entry) -> bool:
        """Return whether to decline a commit for a change that we would have left out.

        A fork loses a round of others' work. So a key's first unclear change passes if it weighs little, and another
        node has admitted it.
        """

        def is_excused(offered: Input, weight: float) -> bool:
            is_first = self.verdict_on(offered.id) == "unclear" and not self.is_doubted(offered.signer)
            return is_first and weight <= MOST_EXCUSED_WEIGHT and offered.signer != entry.signer

        weighed = zip(entry.inputs, entry.body.weights, strict=True)
        return self.objects_to(entry) or any(
            self.objects_to(each) and not is_excused(each, weight) for each, weight in weighed
        )

    def _is_doubtful(self, entry: Entry, can_probe: bool) -> bool:
        """Return whether others doubt a key in the commit, and no probe of ours has cleared its change."""
        if not can_probe:
            return any(each.signer in self.reported for each in (entry, *entry.inputs))
        return any(each.signer in self.reported and self.verdict_on(each.id) != "helps" for each in entry.inputs)

    def _proposer_refusal(self, entry: Entry) -> str | None:
        body = entry.body
        if body.lock_step:
            return None if entry.signer == self.policy.organiser else "the organiser has replaced that key"
        return self.ban_reason(entry.signer) or self.policy.work_refusal(entry.signer, body.certificate, body.time_ms)

    def _record_for(self, key: str, subject: str, verdict: Verdict | None) -> _Record | None:
        """Remember a verdict and return the key's record, or None if the subject has been counted already."""
        if self.has_judged(subject) or key == self._me:
            return None
        self._remember(subject, verdict)
        record = self._records[key] = self._records.pop(key, _Record())
        if len(self._records) > MAX_KEYS:
            self._records.popitem(last=False)
        return record

    def _is_new_failure(self, record: _Record, work: Contribution) -> bool:
        """Return whether a failure counts. One weak send to several modules counts once, and so does one audit."""
        apart_ms = ONE_SEND_ROUNDS * self._round_seconds * 1000
        same_send = bool(record.failed) and abs(work.sequence - record.failed[0].sequence) <= apart_ms
        same_send &= all(each.module != work.module for each in record.failed)
        same_send &= self._now <= record.failed_at + 2 * self._round_seconds  # the signer chooses its numbers
        record.failed = (*record.failed, work) if same_send else (work,)
        if same_send or abs(self._now - record.failed_at) <= ONE_LOOK_ROUNDS * self._round_seconds:
            return False
        record.failed_at = self._now
        return True

    def _blame(self, key: str, failure: Verdict, odds: float, limit: float) -> None:
        record = self._records[key]
        record.score = max(0, record.score) + 2 * odds if failure == "harms" else record.score + odds
        if record.score >= limit:
            self.ban(key, "probes")

    def _remember(self, subject: str, verdict: Verdict | None) -> None:
        self._verdicts[subject] = verdict
        if len(self._verdicts) > MAX_VERDICTS:
            self._verdicts.popitem(last=False)


def _odds(pass_rate: float) -> float:
    return math.log(0.5 / (1 - pass_rate))
