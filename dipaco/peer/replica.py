"""Drives one module's protocol core over a node's network, clock and disk."""

import asyncio
import logging
import math
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from dipaco.averaging.actions import (
    Accuse,
    Adopt,
    Announce,
    Audit,
    FetchBlobs,
    FetchLog,
    FetchPayload,
    Job,
    Notify,
    Offer,
    Screen,
)
from dipaco.averaging.contributor import Contributor, PseudoGradient
from dipaco.averaging.holder import Holder
from dipaco.averaging.log import Log
from dipaco.averaging.pace import TIMED_AFTER_COMMITS, Pace
from dipaco.averaging.reputation import Reputation
from dipaco.averaging.rules import STALL_ROUNDS
from dipaco.averaging.state import state_size
from dipaco.dht.requests import PutHead, PutOffer
from dipaco.dht.wire import PeerFailed, Refused
from dipaco.peer.context import Host
from dipaco.peer.notices import Notices
from dipaco.peer.peer_table import PeerTable
from dipaco.peer.placement import Placement
from dipaco.peer.probing import Fetch
from dipaco.peer.rpc_client import fetch_log
from dipaco.peer.slow_links import Lag, Retention
from dipaco.peer.validator import Validator
from dipaco.run.errors import Invalid, Missing
from dipaco.run.evidence import Evidence
from dipaco.run.folder import RunFolder
from dipaco.run.heartbeat import Holding
from dipaco.run.keys import short
from dipaco.run.store import Blob
from dipaco.storage.outbox import Outbox
from dipaco.storage.states import BadMerge, States

logger = logging.getLogger(__name__)
TIMER_SLACK_SECONDS = 0.002  # timers run on another clock than the protocol does


@dataclass(frozen=True)
class Services:
    """What a node lends to each module that it holds."""

    host: Host
    clock: Callable[[], float]
    folder: RunFolder
    states: States
    notices: Notices
    reputation: Reputation
    validator: Validator
    certificate: str | None
    convict: Callable[[Evidence], None]
    fetch: Fetch
    spawn: Callable[[Coroutine[Any, Any, None]], object]
    changed: asyncio.Event
    computing: asyncio.Lock = field(default_factory=asyncio.Lock)  # a replay takes three times a state's memory


class Replica:
    def __init__(self, services: Services, log: Log) -> None:
        self._services = services
        self._clock, key, folder = services.clock, services.host.key, services.folder
        self._me = key.id
        self.module = log.rules.module
        has_state = all(map(folder.store.has, log.head_blobs()))
        self.holder = Holder(key, log, has_state, self._clock(), services.reputation, services.certificate)
        self.contributor = Contributor(key, self.holder, certificate=services.certificate)
        self.training = False  # more of our contributions are to come
        self._jobs = 0
        self._adopting: Adopt | None = None
        self._stopped = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf
        self._fed_since = math.inf
        self._retention, self._lag = Retention(), Lag(services.host.network.traffic)
        self.outbox = Outbox(folder, self.module)
        for saved in self.outbox.load(key.id):
            self.contributor.send(self._clock(), saved)

    @property
    def idle(self) -> bool:
        return not (self._jobs or self.contributing or self.holder.cut_off(self._clock()))

    @property
    def contributing(self) -> bool:
        return self.training or self.contributor.outstanding is not None

    @property
    def advertised(self) -> bool:
        """Every node may have the seed, so that alone makes no holder of a module that has a history."""
        return self.holder.has_state and (self.holder.log.round > 0 or self.holder.usable(self._clock()))

    def conclude(self) -> None:
        """Once no more is saved. If a switch of branch was, just as its job was cancelled, that must still be told."""
        if (job := self._adopting) and self._services.states.saved.get(self.module) is job.log:
            self.holder.done(self._clock(), job, [])
            self._count_losses(job.previous, job.log)
            for action in self.holder.poll(self._clock()):
                if isinstance(action, Notify):
                    self._say(action)

    def stop(self) -> None:
        self._stopped = True

    def check_disk(self) -> None:
        if self.holder.has_state and not all(map(self._services.folder.store.has, self.holder.log.head_blobs())):
            self._services.notices.tell(
                "damage", f"{self.module}: part of its state on disk is damaged or gone, and is fetched again."
            )
            self.holder.lose_state()

    def blobs_in_use(self) -> list[Blob]:
        ours = [self.contributor.last, *self.contributor.queued]  # a switch of branch may revive the last
        for_joiners = self._retention.blobs(self._clock(), self.holder.log)
        return [*self.holder.blobs_in_use(), *(each.body.payload for each in ours if each), *for_joiners]

    def note_download(self, blob: Blob) -> None:
        rules = self.holder.log.rules
        if blob.size in (rules.payload_size, state_size(rules.size)):
            self._retention.note(self._clock(), self.holder.log, blob)

    def holding(self, bound: bool = True, depth: int = 0) -> Holding:
        log = self.holder.log
        return Holding(
            head=log.head,
            contributing=self.contributing,
            tokens_by_path=dict(log.tokens_by_path),
            crowds=log.crowds if self.holder.group.height else {},
            bound=bound,
            depth=depth,
            height=self.holder.group.height,
        )

    def see(self, placement: Placement, peer_table: PeerTable) -> None:
        if (log := self.holder.log).round < TIMED_AFTER_COMMITS:
            speeds = {peer: peer_table.live[peer].tokens_per_second for peer in peer_table.holdings(self.module)}
            self.holder.claimed_pace = Pace.claimed(log.rules, speeds)
        self.holder.see_group(placement.group(self.module, self.contributing))
        for peer, holding in peer_table.holdings(self.module).items():
            if peer != self._me:
                self.holder.hear(peer, holding.head)
        self._mind_stall()
        if lag := self._lag.explain(self._clock(), self.holder.pursued, self.holder.is_stranded):
            self._services.notices.tell("lag", f"{self.module}: {lag}.", recurring=True)
        self.poll()

    async def contribute(self, base: Log, work: PseudoGradient) -> None:
        contribution = self.contributor.sign(self._clock(), base, work)
        await asyncio.to_thread(self.outbox.queue if self.contributor.outstanding else self.outbox.save, contribution)
        self.contributor.send(self._clock(), contribution)
        self._services.notices.ledger.note(contribution, "waiting for its round to close")
        self.poll()

    def poll(self) -> None:
        if self._stopped:
            return
        now = self._clock()
        for action in [*self.contributor.poll(now), *self.holder.poll(now)]:
            if isinstance(action, Notify):
                self._say(action)
            elif isinstance(action, Accuse):
                self._services.convict(action.evidence)
            elif isinstance(action, Offer | Announce):
                self._services.spawn(self._tell(action))
            else:
                self._jobs += 1
                self._services.spawn(self._perform(action))
        wake_at = min(at for at in (*self.holder.timers, self.contributor.offering.wake_at, math.inf) if at > now)
        if wake_at < self._timer_at:
            if self._timer:
                self._timer.cancel()
            self._timer_at = wake_at
            self._timer = asyncio.get_running_loop().call_later(wake_at - now + TIMER_SLACK_SECONDS, self._wake)

    def _wake(self) -> None:
        self._timer_at = math.inf
        self.poll()

    def _mind_stall(self) -> None:
        now, notices, topic = self._clock(), self._services.notices, f"stall {self.module}"
        self._fed_since = min(self._fed_since, now) if self.holder.group.trainers else math.inf
        if now - max(self._fed_since, self.holder.opened_at) > STALL_ROUNDS * self.holder.log.rules.round_seconds:
            text = f"{self.module}: no commit for three rounds, {self.holder.waiting_for()}."
            notices.tell(topic, f"{text} If it lasts, check this machine's connection, and `status` for the others'.")
        else:
            notices.show(topic, None)

    async def _tell(self, action: Offer | Announce) -> None:
        network = self._services.host.network
        if isinstance(action, Announce):
            with suppress(PeerFailed):
                folder = self._services.folder
                news = PutHead(run=folder.id, module=self.module, head=action.head, revision=folder.phase.revision)
                await network.call(action.peer, news)
            return
        try:
            await network.call(action.peer, PutOffer(input=action.input.text))
        except PeerFailed as error:
            # One peer's refusal settles nothing. The log does, and the contributor reports that.
            if isinstance(error, Refused) and action.input == self.contributor.outstanding:
                self._say(Notify(f"{short(action.peer)} refused our work, as {error}. It is offered again", "refusal"))
            for offering in (self.contributor.offering, self.holder.proposer.offering):
                offering.failed(self._clock(), action)
            self.poll()

    async def _perform(self, job: Job) -> None:
        if isinstance(job, Adopt):
            self._adopting = job
        try:
            result = await self._result_of(job)
        except (PeerFailed, Invalid, Missing) as error:
            if isinstance(error, BadMerge):
                self._services.convict(error.evidence)
            self.holder.failed(self._clock(), job, str(error))
            if isinstance(job, FetchPayload) and job.input == self.contributor.outstanding:
                self._say(self.contributor.abandon())
        else:
            self.holder.done(self._clock(), job, result)
            if isinstance(job, Adopt):
                self._count_losses(job.previous, job.log)
                self._services.validator.note_branch(job.log)
        self._jobs -= 1
        if job is self._adopting:
            self._adopting = None
        if isinstance(job, Adopt | FetchLog | Audit):
            self._services.changed.set()
        self.poll()

    async def _result_of(self, job: Job) -> object:
        services = self._services
        if isinstance(job, FetchLog):
            log = await fetch_log(services.host.network, job.peer, job.known)
            services.validator.note_branch(log)
            return log
        if isinstance(job, Screen):
            return await services.validator.screen(job, self.contributor.last)
        if isinstance(job, Audit):
            if not self.holder.group.digits:  # the root cell does it for all, or a large group would swamp its proposer
                await services.validator.audit(job, self.contributor.last)
            return None
        if isinstance(job, FetchBlobs):
            for blob in reversed(job.blobs):  # a snapshot comes last, so the updates after it are fetched while fresh
                await services.fetch(blob, job.sources)
            return None
        if isinstance(job, FetchPayload):
            await services.fetch(job.input.body.payload, job.sources)
        async with services.computing:
            return await asyncio.to_thread(services.states.perform, job)

    def _count_losses(self, before: Log, after: Log) -> None:
        notices = self._services.notices
        notices.show(f"catch-up {self.module}", None)
        for each in before.undone_by(after):
            if each.signer == self._me:
                notices.lose(each)
                if notices.ledger.knows(each):
                    notices.ledger.note(each, "undone by a switch of branch")
        if notices.tokens_lost:
            for each in after.contributions_after(before.fork_round(after)):
                notices.regain(each)
                if notices.ledger.knows(each):
                    notices.ledger.note(each, "merged", merged=True)

    def _say(self, say: Notify) -> None:
        notices, text = self._services.notices, f"{self.module}: {say.text}."
        if say.lost:
            notices.lose(say.lost)
        if ours := say.lost or say.merged:
            notices.ledger.note(ours, say.text, merged=ours is say.merged, counted=say.counted)
        if say.trouble:
            notices.tell(f"{say.trouble} {self.module}", text, recurring=say.trouble in ("refusal", "catch-up"))
        else:
            notices.say(self.module, text)
