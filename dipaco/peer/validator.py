"""Screens changes with loss probes: those that a trainer is about to merge, and commits that it is about to follow."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

from dipaco.averaging.actions import Admission, Audit, Screen
from dipaco.averaging.codec import Vector, norm_of
from dipaco.averaging.gross_harm import HARMFUL, HARMLESS, Losses, does_gross_harm, with_shuffled_targets
from dipaco.averaging.log import Log
from dipaco.averaging.merge import change_in
from dipaco.averaging.probe import SAMPLES, ProbeBaseline, ProbeResult, Verdict
from dipaco.averaging.reputation import Reputation
from dipaco.averaging.rules import STALE_AFTER_COMMITS
from dipaco.averaging.weighing import kept_share
from dipaco.data.token_files import Stored, decode_probe
from dipaco.dht.wire import PeerFailed
from dipaco.peer.context import NodeContext
from dipaco.peer.fetcher import BlobFetcher
from dipaco.peer.probe_budget import ProbeBudget
from dipaco.peer.reputation import PeerReports
from dipaco.peer.tasks import TrainerThread, at_most
from dipaco.run.errors import Invalid, Missing
from dipaco.run.events import Topic
from dipaco.run.messages import Bundle, Contribution, Entry, Input, is_entry
from dipaco.run.phase import Phase
from dipaco.storage.states import BadMerge, States

MAX_SAMPLED_PATHS = 4
PROBES_PER_AUDIT = 3
MAX_UNDER_WAY = 32
REMEMBERED_BRANCHES = 8  # of each module
Measure = Callable[[Stored], Awaitable[Losses | None]]


class Prober(Protocol):
    """The side of a trainer that runs loss probes."""

    @property
    def phase(self) -> Phase: ...

    def has_module(self, module: str) -> bool: ...

    def gains(self, module: str, base: Vector, change: Vector, rows: Stored) -> Losses | None: ...

    def losses_around(self, module: str, base: Vector, change: Vector, rows: Stored) -> Losses | None: ...


def typical_work(subject: Input | Entry) -> Contribution:
    """Return the contribution with the median base round."""
    works = subject.contributions if isinstance(subject, Bundle) else (subject,)
    return sorted(works, key=lambda each: each.body.base_round)[len(works) // 2].body


@dataclass(frozen=True)
class LossProbe:
    """Runs one loss probe on the trainer's thread."""

    context: NodeContext
    fetcher: BlobFetcher
    states: States
    thread: TrainerThread[Prober]
    budget: ProbeBudget

    async def read(self, log: Log, subject: Input | Entry, latest_round: int, usual_slope: float) -> ProbeResult | None:
        """Probe a change at the state that it was made from: one commit later, an honest change seems to harm."""
        round = min(typical_work(subject).base_round, latest_round)
        try:
            rows = await self._sample_for(subject)
            base, change, norm = await asyncio.to_thread(self._load, log, subject, round)
        except (PeerFailed, Missing):
            return None
        if len(rows) < SAMPLES[0]:
            return None
        trainer, own_text, spent = self.thread.trainer, log.rules.config.data.allow_local, list[tuple[int, float]]()

        async def measure(part: Stored) -> Losses | None:
            def timed() -> Losses | None:
                began = self.context.now()
                losses = (trainer.losses_around if own_text else trainer.gains)(log.rules.module, base, change, part)
                spent.append((len(part), self.context.now() - began))
                return losses

            return await self.thread.call(timed)

        if own_text:
            reading = await _look_for_gross_harm(measure, rows, self.context.host.random.getrandbits(64))
        else:
            reading = await _read_slope(measure, rows, norm, usual_slope)
        self.budget.count_probe(sum(sequences for sequences, _ in spent), sum(seconds for _, seconds in spent))
        return reading

    async def _sample_for(self, subject: Input | Entry) -> Stored:
        random, folder = self.context.host.random, self.context.folder
        works = subject.contributions if isinstance(subject, Bundle) else (subject,)
        probes = [file for path in sorted({each.body.path for each in works}) for file in folder.phase.probes_of(path)]
        files = random.sample(probes, min(len(probes), MAX_SAMPLED_PATHS))
        for file in files:
            await self.fetcher.fetch(file)
        try:
            rows = np.concatenate([decode_probe(folder.store.get(file), folder.config) for file in files])
        except Invalid as error:  # the organiser's fault, and no peer's
            raise Missing(str(error)) from None
        return rows[random.sample(range(len(rows)), min(len(rows), SAMPLES[-1]))]

    def _load(self, log: Log, subject: Input | Entry, round: int) -> tuple[Vector, Vector, float]:
        rules, store = log.rules, self.context.folder.store
        if is_entry(subject):
            change = rules.for_commit(subject.body).merge_codec.decode(store.get(subject.body.update), rules.size)
            norm = norm_of(change)
        else:
            change, norm = change_in(rules, subject, store.get(subject.body.payload)), subject.body.norm
        return self.states.at(log, round).weights, change, norm


async def _read_slope(measure: Measure, rows: Stored, norm: float, usual_slope: float) -> ProbeResult | None:
    """Take more sequences until the verdict is clear."""
    gains, reading = np.zeros(0), None
    for count in SAMPLES:
        if (more := await measure(rows[len(gains) : count])) is None:
            return None
        gains = np.concatenate([gains, more])
        reading = ProbeResult.of(gains, norm)
        if len(gains) == len(rows) or reading.is_enough(usual_slope):
            break
    return reading


async def _look_for_gross_harm(measure: Measure, rows: Stored, seed: int) -> ProbeResult | None:
    """Probe on the public sample alone: a verdict on our own text would tell the change's author about that."""
    shuffled = with_shuffled_targets(rows.astype(np.int64), seed)
    for count in SAMPLES[0], SAMPLES[-1]:  # harm must show in the larger sample too
        if (losses := await measure(np.concatenate([rows[:count], shuffled[:count].astype(rows.dtype)]))) is None:
            return None
        if not does_gross_harm(*losses.reshape(2, 2, -1)):
            return HARMLESS
    return HARMFUL


class Validator:
    """Chooses what to probe, and records the verdicts in the node's `Reputation`.

    `own` is always our latest contribution to the module. It is the control: if it fails, so may any. Without a
    trainer, the validator probes nothing, and goes by what trainers report.
    """

    def __init__(
        self,
        context: NodeContext,
        reputation: Reputation,
        reports: PeerReports,
        fetcher: BlobFetcher,
        states: States,
        thread: TrainerThread[Prober] | None,
    ) -> None:
        self.budget = ProbeBudget(context.config, context.host.clock, context.host.random)
        self._context = context
        self._reputation = reputation
        self._reports = reports
        self._fetcher = fetcher
        self._probe = LossProbe(context, fetcher, states, thread, self.budget) if thread else None
        self._baselines = defaultdict[str, ProbeBaseline](ProbeBaseline)
        self._branches = defaultdict[str, deque[Log]](lambda: deque(maxlen=REMEMBERED_BRANCHES))
        self._under_way: dict[str, asyncio.Event] = {}
        self._one_at_a_time = asyncio.Lock()

    def note_branch(self, log: Log) -> None:
        """Remember a branch, to probe work that was made on it, until all such work is stale.

        A fork can lead honest keys onto one that is given up.
        """
        known, oldest = self._branches[log.rules.module], log.round - 2 * STALE_AFTER_COMMITS
        if self._probe and not any(each.has(log.head) for each in known):
            for earlier in [each for each in known if log.has(each.head) or each.round < oldest]:
                known.remove(earlier)
            known.append(log)

    async def screen(self, job: Screen, own: Input | None) -> Admission:
        """Decide whether to merge an offered input, probing it first if its signer is unproven or it is sampled."""
        reputation, offered, rules = self._reputation, job.input, job.log.rules
        if reputation.ban_reason(offered.signer):
            return "refused"
        if not rules.config.probes_changes or offered.signer == self._context.id:
            return "admitted"
        proven, able = reputation.is_proven(offered.signer), self._can_probe(rules.module)
        needed = not proven or _has_grown(job.log, job.log.round + 1, offered)
        if able and not reputation.has_judged(offered.id) and self.budget.allows(needed):
            await self._await(rules.turn_seconds, offered.id, partial(self._judge, job.log, offered, own))
        if reputation.has_judged(offered.id):
            return "refused" if reputation.objects_to(offered) else "admitted"
        return "admitted" if proven or self._reports.vouches_for(offered.signer) else "undecided"

    async def audit(self, job: Audit, own: Input | None) -> None:
        """Probe some inputs of commits that we are about to follow, as a proposer screens even its own work."""
        rules = job.log.rules
        if not rules.config.probes_changes or not self._can_probe(rules.module):
            return
        for entry, offered in self._worth_auditing(job):
            payload, sources = offered.body.payload, list(dict.fromkeys([offered.signer, entry.signer]))
            await self._await(rules.turn_seconds / 2, payload.id, partial(self._fetcher.fetch, payload, sources))
            # A withheld change shows in the update.
            subject = offered if self._context.folder.store.has(payload) else entry
            await self._await(rules.turn_seconds, subject.id, partial(self._judge, job.log, subject, own, entry))
            if subject is entry or self._reputation.objects_to(subject) or not self._reputation.has_judged(subject.id):
                return

    async def _await(self, seconds: float, name: str, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Wait for `work` only so long.

        It goes on afterwards, so even a machine with slow steps learns whom to trust.
        """

        async def run() -> None:
            with suppress(PeerFailed, BadMerge):  # adopting the commit finds that again
                await work()
            self._under_way.pop(name).set()

        if name not in self._under_way and len(self._under_way) < MAX_UNDER_WAY:
            self._under_way[name] = asyncio.Event()
            self._context.tasks.spawn(run())
        if done := self._under_way.get(name):
            await at_most(seconds, done.wait())

    def _can_probe(self, module: str) -> bool:
        """Return whether our trainer has the module. Until it has moved to this phase, its states may be void."""
        trainer = self._probe.thread.trainer if self._probe else None
        return trainer is not None and trainer.phase is self._context.folder.phase and trainer.has_module(module)

    def _worth_auditing(self, job: Audit) -> list[tuple[Entry, Input]]:
        """Choose the inputs to audit: suspect ones first, then those of unproven keys, then a proposer's own."""
        reputation, me, ranked = self._reputation, self._context.id, []
        for entry in job.log.entries[max(job.after_round, job.log.round - STALE_AFTER_COMMITS) :]:
            for each in entry.inputs if entry.signer != me and not entry.body.lock_step else ():
                unproven = not reputation.is_proven(each.signer) and not reputation.is_proven(entry.signer)
                suspect = reputation.is_suspect(each.signer) or _has_grown(job.log, entry.body.round, each)
                grounds = suspect, unproven, each.signer == entry.signer
                if any(grounds) and each.signer != me and not reputation.has_judged(each.id):
                    ranked.append((grounds, self._context.host.random.random(), entry, each))
        ranked.sort(key=lambda found: found[:2], reverse=True)
        return [
            (entry, each)
            for grounds, _, entry, each in ranked[:PROBES_PER_AUDIT]
            if self.budget.allows(needed=any(grounds[:2]))
        ]

    async def _judge(self, log: Log, subject: Input | Entry, own: Input | None, within: Entry | None = None) -> None:
        reputation = self._reputation
        async with self._one_at_a_time:
            if reputation.has_judged(subject.id):
                return
            try:
                verdict, blame = await self._verdict(log, subject, own, within.body.round - 1 if within else log.round)
            except BadMerge:
                raise
            except Invalid:  # a proposer checks each payload, so this one is to blame
                return reputation.note_conduct((within or subject).signer, (within or subject).id, "harms")
            reputation.note_probe(subject.signer, subject.id, typical_work(subject), verdict, blame)
            if within and reputation.objects_to(subject):
                reputation.hear_report(within.signer, subject.id)  # its proposer may be in league with it
        text = "The loss probe fails this node's own changes too often, so for now it only clips others' work."
        self._context.notices.show(Topic.PROBE_UNRELIABLE, None if reputation.probe_tells else text)

    async def _verdict(
        self, log: Log, subject: Input | Entry, own: Input | None, latest_round: int
    ) -> tuple[Verdict | None, float]:
        """Return the probe's verdict, or None if it can't tell, and how far the signer is to blame."""
        reputation, baseline, work = self._reputation, self._baselines[log.rules.module], typical_work(subject)
        if not baseline.own:
            await self._control(log, own)
        branch = log if _has_base(log, work, latest_round) else self._branch_of(work)
        on_branch = branch and await self._read(branch, subject, work.base_round)
        if branch and not on_branch and (branch is log or reputation.is_proven(subject.signer)):
            return None, 0
        read = partial(
            self._read, branch if branch and on_branch else log, subject, work.base_round if on_branch else latest_round
        )
        reading, usual_slope, control = on_branch or await read(), baseline.slope, None
        if reading and reading.verdict(usual_slope) != "helps":
            control = await self._control(log, own)
            if reading.is_enough(usual_slope) and not reading.is_enough(baseline.slope):
                reading = await read()
        if reading is None:
            return None, 0
        if (verdict := reading.verdict(baseline.slope)) == "helps":
            counted = reputation.weak_pass_of(subject.signer) if reading.is_weak(baseline.slope) else verdict
            if counted == "helps":
                baseline.note_help(subject.signer, reading.slope)
            return counted, 0
        if self._context.folder.config.has_short_rounds:
            return None, 0
        if not on_branch:
            verdict = "unclear"  # it was made at a state that we can't have
        # A mean of several changes, or a few steps' work, often shows no clear gain.
        faint = isinstance(subject, Bundle) or work.tokens < log.rules.least_usual_tokens
        if control in ("unclear", "harms") or (verdict == "unclear" and (faint or control is None)):
            return None, 0
        if _is_of_other_text(log, work):  # honest work on other text may harm on our probes
            return (verdict if verdict == "harms" and not reputation.is_proven(subject.signer) else None), 0
        # Honest keys too can have been on a branch that we have seen.
        excused = faint or bool(branch and not on_branch and not reputation.is_doubted(subject.signer))
        if control is None or not baseline.own:
            return verdict, 0
        return verdict, (reading.blame_beside(baseline.own[-1]) if on_branch else 1) * (0.5 if excused else 1)

    def _branch_of(self, work: Contribution) -> Log | None:
        return next((each for each in self._branches[work.module] if _has_base(each, work, each.round)), None)

    async def _control(self, log: Log, own: Input | None) -> Verdict | None:
        """Return the verdict on our own latest change, and probe it if that is still to do."""
        reputation, baseline = self._reputation, self._baselines[log.rules.module]
        if own and not _has_base(log, typical_work(own), log.round):
            log = self._branch_of(typical_work(own)) or log
        if own and not reputation.has_judged(own.id) and (reading := await self._read(log, own, log.round)):
            reputation.note_control(own.id, reading.verdict(baseline.slope))
            baseline.own.append(reading)
        return reputation.verdict_on(own.id) if own else None

    async def _read(self, log: Log, subject: Input | Entry, latest_round: int) -> ProbeResult | None:
        assert self._probe
        usual_slope = self._baselines[log.rules.module].slope
        return await self._probe.read(log, subject, latest_round, usual_slope)


def _has_base(log: Log, work: Contribution, latest_round: int) -> bool:
    return work.base_round <= latest_round and work.base == log.commit_at(work.base_round)


def _is_of_other_text(log: Log, work: Contribution) -> bool:
    """Return whether text was added between some work and our phase.

    Only its base can show that it is earlier. So this is no excuse for long, as work on an old base is stale.
    """
    phase, bases = log.rules.phase, log.entries[: work.base_round][-1:]
    revisions = (bases[0].body.revision if bases else 0, max(work.revision, phase.revision))
    manifests = [each for number in revisions for each in phase.policy.manifests[number : number + 1]]
    return any(each.added != phase.manifest.added for each in manifests)


def _has_grown(log: Log, round: int, offered: Input) -> bool:
    """Return whether a round's input needs clipping, and its key's in the commit before didn't.

    Honest changes seldom do, and these can do the most harm. But a key that is always large mustn't use up our time.
    """

    def is_oversized(entry: Entry, each: Input) -> bool:
        return kept_share(log.rules, entry.body.usual, each, established=True) < 1

    if not log.round or not is_oversized(log.entries[min(round, log.round) - 1], offered):
        return False
    before = log.entries[max(0, round - 2) : round - 1]
    earlier = ((entry, each) for entry in before for each in entry.inputs if each.signer == offered.signer)
    return not any(is_oversized(*pair) for pair in earlier)
