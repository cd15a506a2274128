"""Runs loss probes between a trainer's steps: on what it is about to merge, and on commits it is about to follow."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from dipaco.averaging.actions import Admission, Audit, Screen
from dipaco.averaging.codec import Vector, decode
from dipaco.averaging.log import Log
from dipaco.averaging.merge import change_in
from dipaco.averaging.probe import FIRST_SAMPLE, FULL_SAMPLE, Verdict, helps_at_once, verdict_of
from dipaco.averaging.rules import STALE_AFTER_COMMITS
from dipaco.averaging.trust import Trust
from dipaco.data.shards import Rows, decode_rows
from dipaco.dht.wire import PeerFailed
from dipaco.peer.host import Host
from dipaco.peer.notices import Notices
from dipaco.peer.probe_budget import ProbeBudget
from dipaco.peer.states import BadMerge, States
from dipaco.peer.waiting import at_most
from dipaco.run.bundle import Bundle, Entry, Input, is_entry
from dipaco.run.errors import Invalid, Missing
from dipaco.run.folder import RunFolder
from dipaco.run.store import Blob

PROBES_PER_AUDIT = 3
MAX_UNDER_WAY = 32
MAX_SAMPLED_PATHS = 4
LEAST_ROUND_SEQUENCES = 32  # in shorter rounds, honest changes fail too often for a control to show it
Fetch = Callable[[Blob, Sequence[str]], Coroutine[Any, Any, None]]


class Prober(Protocol):
    def has_module(self, module: str) -> bool: ...

    def gains(self, module: str, base: Vector, change: Vector, rows: Rows) -> NDArray[np.float64] | None: ...


@dataclass(frozen=True)
class Bench:
    """A trainer, and the thread on which alone it may be used."""

    trainer: Prober
    thread: Executor


class Examiner:
    """`own` is always our latest contribution to the module. It is the control: if it fails, so may any."""

    def __init__(
        self,
        host: Host,
        folder: RunFolder,
        states: States,
        trust: Trust,
        notices: Notices,
        fetch: Fetch,
        spawn: Callable[[Coroutine[Any, Any, None]], None],
        is_vouched_for: Callable[[str], bool],
    ) -> None:
        self.bench: Bench | None = None
        self.budget = ProbeBudget(folder.config, host.clock, host.random)
        self._host = host
        self._folder = folder
        self._states = states
        self._trust = trust
        self._notices = notices
        self._fetch = fetch
        self._spawn = spawn
        self._is_vouched_for = is_vouched_for
        self._under_way: dict[str, asyncio.Event] = {}
        self._one_at_a_time = asyncio.Lock()

    async def screen(self, job: Screen, own: Input | None) -> Admission:
        trust, offered, rules = self._trust, job.input, job.log.rules
        if trust.reason_to_shun(offered.signer):
            return "refused"
        if not rules.screening or offered.signer == self._host.key.id:
            return "admitted"
        proven, able = trust.is_proven(offered.signer), self._can_probe(rules.module)
        if able and not trust.has_judged(offered.id) and self.budget.allows(needed=not proven):
            await self._await(rules.turn_seconds, offered.id, partial(self._judge, job.log, offered, own))
        if trust.has_judged(offered.id):
            return "refused" if trust.objects_to(offered) else "admitted"
        return "admitted" if proven or self._is_vouched_for(offered.signer) else "passed on"

    async def audit(self, job: Audit, own: Input | None) -> None:
        """A closer decides what it merges, its own work included, so those who follow it look again."""
        rules = job.log.rules
        if not self._can_probe(rules.module):
            return
        for entry, offered in self._worth_auditing(job):
            payload, sources = offered.body.payload, list(dict.fromkeys([offered.signer, entry.signer]))
            await self._await(rules.turn_seconds / 2, payload.id, partial(self._fetch, payload, sources))
            subject = offered if self._folder.store.has(payload) else entry  # a withheld change shows in the update
            await self._await(rules.turn_seconds, subject.id, partial(self._judge, job.log, subject, own, entry))
            if subject is entry or self._trust.objects_to(subject) or not self._trust.has_judged(subject.id):
                return

    async def _await(self, seconds: float, name: str, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """The round waits only so long. The work goes on, so even a machine with slow steps learns whom to trust."""

        async def run() -> None:
            with suppress(PeerFailed, BadMerge):  # adopting the commit finds that again
                await work()
            self._under_way.pop(name).set()

        if name not in self._under_way and len(self._under_way) < MAX_UNDER_WAY:
            self._under_way[name] = asyncio.Event()
            self._spawn(run())
        if done := self._under_way.get(name):
            await at_most(seconds, done.wait())

    def _can_probe(self, module: str) -> bool:
        return self.bench is not None and self.bench.trainer.has_module(module)

    def _worth_auditing(self, job: Audit) -> list[tuple[Entry, Input]]:
        trust, me, ranked = self._trust, self._host.key.id, []
        for entry in job.log.entries[max(job.after_round, job.log.round - STALE_AFTER_COMMITS) :]:
            for each in entry.inputs if entry.signer != me and not entry.body.lock_step else ():
                unproven = not trust.is_proven(each.signer) and not trust.is_proven(entry.signer)
                grounds = trust.is_suspect(each.signer), unproven, each.signer == entry.signer
                if any(grounds) and each.signer != me and not trust.has_judged(each.id):
                    ranked.append((grounds, self._host.random.random(), entry, each))
        ranked.sort(key=lambda found: found[:2], reverse=True)
        return [
            (entry, each)
            for grounds, _, entry, each in ranked[:PROBES_PER_AUDIT]
            if self.budget.allows(needed=any(grounds[:2]))
        ]

    async def _judge(self, log: Log, subject: Input | Entry, own: Input | None, within: Entry | None = None) -> None:
        trust = self._trust
        async with self._one_at_a_time:
            if trust.has_judged(subject.id):
                return
            try:
                verdict = await self._probe(log, subject, within.body.round - 1 if within else log.round)
            except BadMerge:
                raise
            except Invalid:  # a closer checks each payload, so this one is to blame
                return trust.note_conduct((within or subject).signer, (within or subject).id, "harms")
            verdict, blame = await self._weigh(log, subject, verdict, own)
            trust.note_probe(subject.signer, subject.id, verdict, blame)
            if within and trust.objects_to(subject):
                trust.hear_rumour(within.signer)  # its closer may be in league with it
        text = "The loss probe fails this node's own changes too often, so for now it only clips others' work."
        self._notices.show("probe", None if trust.probe_tells else text)

    async def _weigh(
        self, log: Log, subject: Input | Entry, verdict: Verdict | None, own: Input | None
    ) -> tuple[Verdict | None, float]:
        """What a verdict is worth, and how far its signer is to blame."""
        if verdict in (None, "helps"):
            return verdict, 0
        training = self._folder.config.training
        if training.inner_steps * training.batch_size < LEAST_ROUND_SEQUENCES:
            return None, 0
        if own and not self._trust.has_judged(own.id) and (control := await self._probe(log, own, log.round)):
            self._trust.note_control(own.id, control)
        control = self._trust.verdict_on(own.id) if own else None
        # A mean of several changes, or a few steps' work, often shows no clear gain.
        faint = isinstance(subject, Bundle) or subject.body.tokens < log.rules.least_usual_tokens
        if control in ("unclear", "harms") or (verdict == "unclear" and (faint or control is None)):
            return None, 0
        return verdict, 0 if control is None else 0.5 if faint else 1

    async def _probe(self, log: Log, subject: Input | Entry, latest_round: int) -> Verdict | None:
        """At the state that the change was made from: one commit later, an honest change seems to harm."""
        works = subject.contributions if isinstance(subject, Bundle) else (subject,)
        work = sorted(works, key=lambda each: each.body.base_round)[len(works) // 2].body
        try:
            rows = await self._sample_of(sorted({each.body.path for each in works}))
            base, change = await asyncio.to_thread(self._load, log, subject, min(work.base_round, latest_round))
        except (PeerFailed, Missing):
            return None
        if len(rows) < FIRST_SAMPLE or (gains := await self._gains(log, base, change, rows[:FIRST_SAMPLE])) is None:
            return None
        if helps_at_once(gains):
            return "helps"
        more = await self._gains(log, base, change, rows[FIRST_SAMPLE:]) if len(rows) > FIRST_SAMPLE else gains[:0]
        verdict = None if more is None else verdict_of(np.concatenate([gains, more]))
        on_our_branch = work.base_round <= latest_round and work.base == log.commit_at(work.base_round)
        return "unclear" if verdict == "harms" and not on_our_branch else verdict

    async def _sample_of(self, paths: list[int]) -> Rows:
        random, folder = self._host.random, self._folder
        files = [
            folder.manifest.shards[path].probe for path in random.sample(paths, min(len(paths), MAX_SAMPLED_PATHS))
        ]
        for file in files:
            await self._fetch(file, ())
        try:
            rows = np.concatenate([decode_rows(folder.store.get(file), folder.config) for file in files])
        except Invalid as error:  # the organiser's fault, and no peer's
            raise Missing(str(error)) from None
        return rows[random.sample(range(len(rows)), min(len(rows), FULL_SAMPLE))]

    def _load(self, log: Log, subject: Input | Entry, round: int) -> tuple[Vector, Vector]:
        rules, store = log.rules, self._folder.store
        if is_entry(subject):
            change = decode(store.get(subject.body.update), rules.size, rules.config.outer.payload)
        else:
            change = change_in(rules, subject, store.get(subject.body.payload))
        return self._states.at(log, round).weights, change

    async def _gains(self, log: Log, base: Vector, change: Vector, rows: Rows) -> NDArray[np.float64] | None:
        assert self.bench
        loop, trainer = asyncio.get_running_loop(), self.bench.trainer
        return await loop.run_in_executor(self.bench.thread, trainer.gains, log.rules.module, base, change, rows)
