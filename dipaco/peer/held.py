"""Drives one module's protocol core over the real network, clock and disk."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dipaco.averaging.actions import Adopt, Announce, FetchBlobs, FetchLog, FetchPayload, Job, Offer, Say
from dipaco.averaging.contributor import Contributor, Work
from dipaco.averaging.group import Group
from dipaco.averaging.holder import Holder
from dipaco.averaging.log import Log
from dipaco.dht.network import Network
from dipaco.dht.requests import PutHead, PutOffer
from dipaco.dht.wire import PeerFailed
from dipaco.peer.contact import fetch_log
from dipaco.peer.roster import Roster
from dipaco.peer.states import BadCommit, States
from dipaco.run.errors import Invalid, Missing
from dipaco.run.files import write_atomically
from dipaco.run.folder import RunFolder
from dipaco.run.keys import Key
from dipaco.run.messages import Contribution, Holding
from dipaco.run.signed import open_signed
from dipaco.run.store import Blob

logger = logging.getLogger(__name__)
REPEAT_AFTER_SECONDS = 60


@dataclass(frozen=True)
class Services:
    """What a node lends to each module that it holds."""

    key: Key
    folder: RunFolder
    network: Network
    states: States
    fetch: Callable[[Blob, Sequence[str]], Coroutine[Any, Any, None]]
    spawn: Callable[[Coroutine[Any, Any, None]], object]
    changed: asyncio.Event


class HeldModule:
    def __init__(self, services: Services, log: Log) -> None:
        self._services = services
        self.module = log.rules.module
        folder = services.folder
        self.holder = Holder(services.key, log, all(map(folder.store.has, log.head_blobs())), time.time())
        self.contributor = Contributor(services.key, self.holder)
        self.training = False  # more of our contributions are to come
        self._jobs = 0
        self._said = ("", 0.0)
        self._outbox = folder.private / "outbox" / self.module
        with suppress(FileNotFoundError, Invalid):
            saved = open_signed(Contribution, self._outbox.read_bytes())
            if saved.signer == services.key.id and folder.store.has(saved.body.payload):
                self.contributor.send(time.time(), saved)

    @property
    def idle(self) -> bool:
        return not (self._jobs or self.feeding or self.holder.cut_off(time.time()))

    @property
    def feeding(self) -> bool:
        return self.training or self.contributor.outstanding is not None

    @property
    def advertised(self) -> bool:
        """Every node may have the seed, so that alone makes no holder of a module that has a history."""
        return self.holder.usable(time.time()) or (self.holder.has_state and self.holder.log.round > 0)

    def check_disk(self) -> None:
        if self.holder.has_state and not all(map(self._services.folder.store.has, self.holder.log.head_blobs())):
            logger.warning("%s: part of its state on disk is damaged or gone, and will be fetched again", self.module)
            self.holder.lose_state()

    def holding(self) -> Holding:
        log = self.holder.log
        return Holding(head=log.head, feeding=self.feeding, tokens_by_path=dict(log.tokens_by_path))

    def see(self, roster: Roster) -> None:
        me, holdings = self._services.key.id, roster.holdings(self.module)
        feeding = {peer: holding.feeding for peer, holding in holdings.items()}
        self.holder.see_group(Group.of(feeding | {me: self.feeding}))
        for peer, holding in holdings.items():
            if peer != me:
                self.holder.hear(peer, holding.head)
        self.poll()

    async def contribute(self, base: Log, work: Work) -> None:
        contribution = self.contributor.sign(time.time(), base, work)
        await asyncio.to_thread(write_atomically, self._outbox, contribution.text.encode())
        self.contributor.send(time.time(), contribution)
        self.poll()

    def poll(self) -> None:
        now = time.time()
        for action in [*self.contributor.poll(now), *self.holder.poll(now)]:
            if isinstance(action, Say):
                self._say(now, action.text)
            elif isinstance(action, Offer | Announce):
                self._services.spawn(self._tell(action))
            else:
                self._jobs += 1
                self._services.spawn(self._perform(action))

    async def _tell(self, action: Offer | Announce) -> None:
        network = self._services.network
        try:
            if isinstance(action, Announce):
                await network.call(action.peer, PutHead(module=self.module, head=action.head))
            else:
                await network.call(action.peer, PutOffer(contribution=action.contribution.text))
        except PeerFailed as error:
            # One peer's refusal settles nothing. The log does, and the contributor reports that.
            logger.debug("%s: %s didn't take our message: %s", self.module, action.peer, error)
            if isinstance(action, Offer):
                self.contributor.offer_failed(time.time(), action.peer)

    async def _perform(self, job: Job) -> None:
        try:
            result = await self._result_of(job)
        except (PeerFailed, Invalid, Missing) as error:
            self.holder.failed(time.time(), job, str(error), error.commit if isinstance(error, BadCommit) else None)
            if isinstance(job, FetchPayload) and job.contribution == self.contributor.outstanding:
                self.contributor.abandon()
        else:
            self.holder.done(time.time(), job, result)
        self._jobs -= 1
        if isinstance(job, Adopt):
            self._services.changed.set()
        self.poll()

    async def _result_of(self, job: Job) -> object:
        services = self._services
        if isinstance(job, FetchLog):
            return await fetch_log(services.network, job.peer, job.known)
        if isinstance(job, FetchBlobs):
            for blob in job.blobs:
                await services.fetch(blob, job.sources)
            return None
        if isinstance(job, FetchPayload):
            await services.fetch(job.contribution.body.payload, job.sources)
        return await asyncio.to_thread(services.states.perform, job)

    def _say(self, now: float, text: str) -> None:
        if text != self._said[0] or now > self._said[1] + REPEAT_AFTER_SECONDS:
            self._said = (text, now)
            logger.info("%s", text)
