"""One module on one node: performs what the protocol core asks for, over the node's network, clock and disk."""

import asyncio
import math
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from dipaco.averaging.actions import (
    Accuse,
    Action,
    Adopt,
    Announce,
    Audit,
    FetchBlobs,
    FetchLog,
    FetchPayload,
    Job,
    Merge,
    MergePart,
    Notify,
    Offer,
    Screen,
)
from dipaco.averaging.codec import Vector
from dipaco.averaging.contributor import Contributor
from dipaco.averaging.holder import Holder
from dipaco.averaging.log import Log
from dipaco.averaging.pace import TIMED_AFTER_COMMITS, Pace
from dipaco.averaging.rules import STALL_ROUNDS
from dipaco.dht.wire import PeerFailed, Refused
from dipaco.peer.context import NodeContext
from dipaco.peer.fetcher import BlobFetcher
from dipaco.peer.membership import Membership
from dipaco.peer.replica_logs import ReplicaLogs
from dipaco.peer.reputation import EvidenceStore
from dipaco.peer.rpc_client import fetch_log, put_head, put_offer
from dipaco.peer.slow_links import Lag, Retention
from dipaco.peer.tasks import Signal
from dipaco.peer.validator import Validator
from dipaco.run.errors import Invalid, Missing
from dipaco.run.events import Topic
from dipaco.run.evidence import Evidence
from dipaco.run.heartbeat import Holding
from dipaco.run.keys import short
from dipaco.run.messages import Contribution
from dipaco.run.signed import Signed
from dipaco.run.store import Blob
from dipaco.storage.outbox import Outbox
from dipaco.storage.states import BadMerge, States

TIMER_SLACK_SECONDS = 0.002  # timers run on another clock than the protocol does


class Replica:
    """Drives one module's `Holder` and `Contributor`."""

    def __init__(
        self,
        context: NodeContext,
        log: Log,
        fetcher: BlobFetcher,
        evidence: EvidenceStore,
        validator: Validator,
        states: States,
        logs: ReplicaLogs,
        changed: Signal,
    ) -> None:
        key, has_state = context.host.key, all(map(context.folder.store.has, log.head_blobs()))
        self.module = log.rules.module
        self.holder = Holder(key, log, has_state, context.now(), evidence.reputation, context.certificate)
        self.contributor = Contributor(key, self.holder, certificate=context.certificate)
        self.outbox = Outbox(context.folder, self.module)
        self.training = False  # more of our contributions are to come
        self._context = context
        self._now = context.now
        self._fetcher = fetcher
        self._evidence = evidence
        self._validator = validator
        self._states = states
        self._logs = logs
        self._changed = changed
        self._jobs = 0
        self._adopting: Adopt | None = None
        self._stopped = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf
        self._trained_since = math.inf
        self._retention, self._lag = Retention(), Lag(context.host.network.traffic)
        for saved in self.outbox.load(key.id):
            self.contributor.enqueue(self._now(), saved)

    @property
    def log(self) -> Log:
        return self.holder.log

    @property
    def idle(self) -> bool:
        """Whether nothing is under way, so that the module can be released."""
        return not (self._jobs or self.contributing or self.holder.cut_off(self._now()))

    @property
    def contributing(self) -> bool:
        """Whether proposers should wait for a contribution of ours."""
        return self.training or self.contributor.outstanding is not None

    @property
    def advertised(self) -> bool:
        """Whether our heartbeat names the module. Every node may have the seed, so that alone isn't enough."""
        return self.holder.has_state and (self.log.round > 0 or self.holder.usable(self._now()))

    def holding(self, bound: bool = True, depth: int = 0) -> Holding:
        """Return the module's entry in our heartbeat."""
        log, height = self.log, self.holder.group.height
        return Holding(
            head=log.head,
            contributing=self.contributing,
            tokens_by_path=dict(log.tokens_by_path),
            crowds=log.crowds if height else {},
            bound=bound,
            depth=depth,
            height=height,
        )

    async def weights_at(self, log: Log) -> Vector:
        """Return the weights at a log's head, for the trainer. If a file is `Missing`, the state is fetched again."""
        try:
            return (await asyncio.to_thread(self._states.at_head, log)).weights
        except Missing:
            self.holder.lose_state()
            raise

    def audit_own_log(self) -> None:
        """Probe the latest commits, which we followed before our trainer had the module."""

        async def audit() -> None:
            await self._audit(Audit(self.log, 0))
            self.poll()

        self._context.tasks.spawn(audit())

    async def submit(self, contribution: Signed[Contribution]) -> None:
        """Save a contribution of ours. From then on `poll` offers it, until it is merged or refused for good."""
        await asyncio.to_thread(self.outbox.queue if self.contributor.outstanding else self.outbox.save, contribution)
        self.contributor.enqueue(self._now(), contribution)
        self._context.notices.ledger.note(contribution, "waiting for its round to close")
        self.poll()

    def refresh(self, membership: Membership) -> None:
        """Tell the holder who else holds the module, and at which heads."""
        holdings = membership.peer_table.holdings(self.module)
        if self.log.round < TIMED_AFTER_COMMITS:
            speeds = {peer: membership.peer_table.live[peer].tokens_per_second for peer in holdings}
            self.holder.claimed_pace = Pace.claimed(self.log.rules, speeds)
        self.holder.see_group(membership.placement.group(self.module, self.contributing))
        for peer, holding in holdings.items():
            if peer != self._context.id:
                self.holder.hear(peer, holding.head)
        self._report_stall()
        if lag := self._lag.explain(self._now(), self.holder.pursued, self.holder.is_stranded):
            self._context.notices.warn(Topic.SLOW_LINK, f"{self.module}: {lag}.", recurring=True)
        self.poll()

    def poll(self) -> None:
        """Start whatever the protocol core now asks for, and set a timer for when it may ask for more."""
        if self._stopped:
            return
        now = self._now()
        for action in [*self.contributor.poll(now), *self.holder.poll(now)]:
            self._start(action)
        wake_at = min(at for at in (*self.holder.timers, self.contributor.offering.wake_at, math.inf) if at > now)
        if wake_at < self._timer_at:
            if self._timer:
                self._timer.cancel()
            self._timer_at = wake_at
            self._timer = asyncio.get_running_loop().call_later(wake_at - now + TIMER_SLACK_SECONDS, self._wake)

    def check_disk(self) -> None:
        if self.holder.has_state and not all(map(self._context.folder.store.has, self.log.head_blobs())):
            text = f"{self.module}: part of its state on disk is damaged or gone, and is fetched again."
            self._context.notices.warn(Topic.DAMAGE, text)
            self.holder.lose_state()

    def blobs_in_use(self) -> list[Blob]:
        ours = [self.contributor.last, *self.contributor.queued]  # a switch of branch may revive the last
        for_joiners = self._retention.blobs(self._now(), self.log)
        return [*self.holder.blobs_in_use(), *(each.body.payload for each in ours if each), *for_joiners]

    def note_download(self, blob: Blob) -> None:
        """Note that a peer downloads a blob, so that what it needs next is kept for it."""
        if blob.size in (self.log.rules.update_size, self.log.rules.state_size):
            self._retention.note(self._now(), self.log, blob)

    def stop(self) -> None:
        self._stopped = True

    def report_last_adoption(self) -> None:
        """At shutdown, tell the user of a switch of branch that was saved just as its job was cancelled."""
        if (job := self._adopting) and self._states.saved.get(self.module) is job.log:
            self.holder.done(self._now(), job, [])
            self._count_losses(job.previous, job.log)
            for action in self.holder.poll(self._now()):
                if isinstance(action, Notify):
                    self._notify(action)

    def _start(self, action: Action) -> None:
        match action:
            case Notify():
                self._notify(action)
            case Accuse():
                self._evidence.convict(action.evidence)
            case Offer():
                self._context.tasks.spawn(self._offer(action))
            case Announce():
                self._context.tasks.spawn(self._announce(action))
            case _:
                self._jobs += 1
                self._context.tasks.spawn(self._run(action))

    def _perform(self, job: Job) -> Coroutine[Any, Any, object]:
        match job:
            case FetchPayload():
                return self._fetch_payload(job)
            case Screen():
                return self._validator.screen(job, self.contributor.last)
            case Merge():
                return self._context.tasks.compute(self._states.merge, job)
            case MergePart():
                return self._context.tasks.compute(self._states.merge_part, job)
            case FetchLog():
                return self._fetch_log(job)
            case FetchBlobs():
                return self._fetch_blobs(job)
            case Audit():
                return self._audit(job)
            case Adopt():
                return self._adopt(job)

    async def _run(self, job: Job) -> None:
        """Perform a job, and tell the holder how it went."""
        try:
            result = await self._perform(job)
        except (PeerFailed, Invalid, Missing) as error:
            if isinstance(error, BadMerge):
                self._evidence.convict(error.evidence)
            self.holder.failed(self._now(), job, str(error))
            if isinstance(job, FetchPayload) and job.input == self.contributor.outstanding:
                self._notify(self.contributor.abandon())
        else:
            self.holder.done(self._now(), job, result)
            if isinstance(job, Adopt):
                self._count_losses(job.previous, job.log)
                self._validator.note_branch(job.log)
        self._jobs -= 1
        if job is self._adopting:
            self._adopting = None
        if isinstance(job, Adopt | FetchLog | Audit):
            self._changed.notify()
        self.poll()

    async def _offer(self, action: Offer) -> None:
        try:
            await put_offer(self._context.host.network, action.peer, action.input)
        except PeerFailed as error:
            # One peer's refusal settles nothing. The log does, and the contributor reports that.
            if isinstance(error, Refused) and action.input == self.contributor.outstanding:
                text = f"{short(action.peer)} refused our work, as {error}. It is offered again"
                self._notify(Notify(text, Topic.OUR_WORK_REFUSED))
            for offering in (self.contributor.offering, self.holder.proposer.offering):
                offering.failed(self._now(), action)
            self.poll()

    async def _announce(self, action: Announce) -> None:
        with suppress(PeerFailed):
            await put_head(self._context.host.network, action.peer, self.log.rules, action.head)

    async def _fetch_payload(self, job: FetchPayload) -> str | None:
        await self._fetcher.fetch(job.input.body.payload, job.sources)
        return await self._context.tasks.compute(self._states.payload_problem, job.input)

    async def _fetch_log(self, job: FetchLog) -> Log:
        log = await fetch_log(self._context.host.network, job.peer, job.known)
        self._validator.note_branch(log)
        return log

    async def _fetch_blobs(self, job: FetchBlobs) -> None:
        for blob in reversed(job.blobs):  # a snapshot comes last, so the updates after it are fetched while fresh
            await self._fetcher.fetch(blob, job.sources)

    async def _audit(self, job: Audit) -> None:
        if not self.holder.group.digits:  # the root cell does it for all, or a large group would swamp its proposer
            await self._validator.audit(job, self.contributor.last)

    async def _adopt(self, job: Adopt) -> list[Evidence]:
        self._adopting = job
        return await self._context.tasks.compute(self._states.adopt, job, self._logs.keep_loser)

    def _wake(self) -> None:
        self._timer_at = math.inf
        self.poll()

    def _report_stall(self) -> None:
        now, notices = self._now(), self._context.notices
        self._trained_since = min(self._trained_since, now) if self.holder.group.trainers else math.inf
        if now - max(self._trained_since, self.holder.opened_at) > STALL_ROUNDS * self.log.rules.round_seconds:
            text = f"{self.module}: no commit for three rounds, {self.holder.waiting_for()}."
            remedy = "If it lasts, check this machine's connection, and `status` for the others'."
            notices.warn(Topic.STALL, f"{text} {remedy}", self.module)
        else:
            notices.show(Topic.STALL, None, self.module)

    def _count_losses(self, before: Log, after: Log) -> None:
        """Account for our contributions that a switch of branch has undone, or has brought back."""
        notices = self._context.notices
        notices.show(Topic.CATCH_UP, None, self.module)
        for each in before.undone_by(after):
            if each.signer == self._context.id:
                notices.lose(each)
                if notices.ledger.knows(each):
                    notices.ledger.note(each, "undone by a switch of branch")
        if notices.tokens_lost:
            for each in after.contributions_after(before.fork_round(after)):
                notices.regain(each)
                if notices.ledger.knows(each):
                    notices.ledger.note(each, "merged", merged=True)

    def _notify(self, news: Notify) -> None:
        notices, text = self._context.notices, f"{self.module}: {'; '.join([news.text, *news.remarks])}."
        if news.lost:
            notices.lose(news.lost)
            notices.ledger.note(news.lost, news.text)
        if news.merged:
            notices.ledger.note(news.merged, "; ".join(["merged", *news.remarks]), merged=True, counted=news.counted)
        if news.topic in (Topic.ROUND, Topic.MERGED):
            notices.log(news.topic, text, self.module)
        else:
            recurring = news.topic in (Topic.OUR_WORK_REFUSED, Topic.CATCH_UP)
            notices.warn(news.topic, text, self.module, recurring=recurring)
