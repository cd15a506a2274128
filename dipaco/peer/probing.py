"""Runs one loss probe on the trainer's thread, and limits the share of training time that probes take."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from dipaco.averaging.codec import Vector, norm_of
from dipaco.averaging.log import Log
from dipaco.averaging.merge import change_in
from dipaco.averaging.probe import SAMPLES, ProbeResult
from dipaco.data.token_files import Stored, decode_probe
from dipaco.dht.wire import PeerFailed
from dipaco.peer.context import NodeContext
from dipaco.peer.fetcher import BlobFetcher
from dipaco.peer.tasks import TrainerThread
from dipaco.run.config import Config
from dipaco.run.errors import Invalid, Missing
from dipaco.run.messages import Bundle, Contribution, Entry, Input, is_entry
from dipaco.storage.states import States

SHARE = 0.04  # of training, for all probes
RESERVED_SHARE = 0.01  # for samples even beyond that, or one cheat could draw all probes away from another
SAMPLE_CHANCE = 0.6  # even when there is time, so that nobody can tell which change will be probed
SAVED_ROUNDS = 2
MOST_DEBT_ROUNDS = 25
NEEDED_IN_A_ROUND = 16
MOST_NEEDED_AT_ONCE = 64
MAX_SAMPLED_PATHS = 4


class ProbeBudget:
    """Unproven keys must be probed, up to a limit on floods of them. Proven keys are sampled with what is left."""

    def __init__(self, config: Config, clock: Callable[[], float], random: Random) -> None:
        self._training = config.training
        self._clock = clock
        self._random = random
        self._balance = self._reserve = 0.0
        self._needed, self._counted_at = float(MOST_NEEDED_AT_ONCE), clock()

    def count_step(self) -> None:
        saved_steps = SAVED_ROUNDS * self._training.inner_steps
        self._balance = min(SHARE * saved_steps, self._balance + SHARE)
        self._reserve = min(RESERVED_SHARE * saved_steps, self._reserve + RESERVED_SHARE)
        self._needed += NEEDED_IN_A_ROUND / self._training.inner_steps

    def count_probe(self, sequences: int) -> None:
        most_debt = max(SHARE * MOST_DEBT_ROUNDS * self._training.inner_steps, self._steps_for(SAMPLES[-1]))
        self._balance = max(-most_debt, self._balance - self._steps_for(sequences))

    def allows(self, needed: bool) -> bool:
        """It counts the probe's first sample at once, as several may be asked for together."""
        allowed = self._allows_needed() if needed else self._allows_sample()
        self.count_probe(allowed * SAMPLES[0])
        return allowed

    def _allows_sample(self) -> bool:
        allowed = max(self._balance, self._reserve) > 0 and self._random.random() < SAMPLE_CHANCE
        self._reserve -= (allowed and self._reserve > 0) * self._steps_for(SAMPLES[0])
        return allowed

    def _allows_needed(self) -> bool:
        now = self._clock()
        rounds, self._counted_at = max(0, now - self._counted_at) / self._training.round_seconds, now
        self._needed = min(MOST_NEEDED_AT_ONCE, self._needed + NEEDED_IN_A_ROUND * rounds)
        allowed = self._needed >= 1
        self._needed -= allowed
        return allowed

    def _steps_for(self, sequences: int) -> float:
        """A probe takes two forward passes, and a step costs as much as three."""
        return 2 * sequences / (3 * self._training.batch_size)


class Prober(Protocol):
    def has_module(self, module: str) -> bool: ...

    def gains(self, module: str, base: Vector, change: Vector, rows: Stored) -> NDArray[np.float64] | None: ...


def typical_work(subject: Input | Entry) -> Contribution:
    works = subject.contributions if isinstance(subject, Bundle) else (subject,)
    return sorted(works, key=lambda each: each.body.base_round)[len(works) // 2].body


@dataclass(frozen=True)
class LossProbe:
    context: NodeContext
    fetcher: BlobFetcher
    states: States
    thread: TrainerThread[Prober]
    budget: ProbeBudget

    async def read(self, log: Log, subject: Input | Entry, latest_round: int, usual_slope: float) -> ProbeResult | None:
        """At the state that the change was made from: one commit later, an honest change seems to harm."""
        round = min(typical_work(subject).base_round, latest_round)
        try:
            rows = await self._sample_for(subject)
            base, change, norm = await asyncio.to_thread(self._load, log, subject, round)
        except (PeerFailed, Missing):
            return None
        gains, reading = np.zeros(0), None
        for count in SAMPLES if len(rows) >= SAMPLES[0] else ():
            part = rows[len(gains) : count]
            self.budget.count_probe(len(part) if len(gains) else 0)  # the first sample is counted beforehand
            more = await self.thread.call(self.thread.trainer.gains, log.rules.module, base, change, part)
            if more is None:
                return None
            gains = np.concatenate([gains, more])
            reading = ProbeResult.of(gains, norm)
            if len(gains) == len(rows) or reading.is_enough(usual_slope):
                break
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
            change = rules.for_commit(subject.body).codec.decode(store.get(subject.body.update), rules.size)
            norm = norm_of(change)
        else:
            change, norm = change_in(rules, subject, store.get(subject.body.payload)), subject.body.norm
        return self.states.at(log, round).weights, change, norm
