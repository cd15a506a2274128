"""Spreads what proves itself, and so may come from anyone: the organiser's amendments, and evidence of cheating.

Heartbeats say who has what. A node fetches what it lacks, checks it, saves it, and then offers it in turn.
Commits don't spread here, but through `Replica` and `averaging/catch_up.py`.
"""

import asyncio
import logging
import math
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Literal

from dipaco.averaging.rules import Rules
from dipaco.dht.wire import PeerFailed
from dipaco.peer.context import NodeContext
from dipaco.peer.fetcher import BlobFetcher
from dipaco.peer.membership import Membership
from dipaco.peer.replica_logs import ReplicaLogs
from dipaco.peer.reputation import EvidenceStore, blobs_of
from dipaco.peer.rpc_client import fetch_amendments, fetch_evidence
from dipaco.run.errors import Invalid, Missing, TooNew
from dipaco.run.evidence import SignedMerge
from dipaco.run.heartbeat import Heartbeat
from dipaco.run.keys import short
from dipaco.run.policy import Amendment
from dipaco.run.signed import Signed
from dipaco.run.store import Blob
from dipaco.storage.states import States

logger = logging.getLogger(__name__)
MAX_ASKED = 1024
ASK_AGAIN_ROUNDS = 2
_Kind = Literal["amendments", "evidence"]


class Gossip:
    def __init__(
        self,
        context: NodeContext,
        membership: Membership,
        fetcher: BlobFetcher,
        evidence: EvidenceStore,
        states: States,
        logs: ReplicaLogs,
    ) -> None:
        self._context = context
        self._folder = context.folder
        self._found = membership.found
        self._fetcher = fetcher
        self._evidence = evidence
        self._states = states
        self._logs = logs
        self._round_seconds = context.config.training.round_seconds
        self._checking: list[Blob] = []
        self._asked_at: OrderedDict[tuple[str, str], float] = OrderedDict()
        self._under_way: set[_Kind] = set()

    async def run(self) -> None:
        while True:
            self._read(await self._found.get())

    def blobs_in_use(self) -> list[Blob]:
        return [*self._checking, *self._evidence.blobs_in_use()]

    def amend(self, amendments: Iterable[Signed[Amendment]]) -> None:
        """Check and save amendments, and tell the user what they change."""
        policy = self._folder.policy
        mirrors_before, ticket_before = policy.mirrors, policy.ticket
        for each in self._folder.amend(amendments):
            if each.body.successor:
                logger.info("The organiser's key is now %s.", each.body.successor)
            elif each.body.revoked:
                logger.info("The organiser has revoked %s.", ", ".join(map(short, each.body.revoked[:8])))
        if policy.mirrors != mirrors_before:
            logger.info("The run's mirrors are now: %s.", ", ".join(policy.mirrors) or "none")
        if policy.ticket != ticket_before and self._context.id in policy.kept_nodes:
            logger.info(
                "The organiser has replaced the ticket. This node stays; a new one, or `pull`, needs the new one."
            )

    def _read(self, heartbeats: Sequence[Signed[Heartbeat]]) -> None:
        """Fetch what these heartbeats have and we lack.

        A node that we don't admit may bring the amendment that admits it.
        """
        digest, evidence, tasks = self._folder.policy.digest, self._evidence, self._context.tasks
        for each in heartbeats:
            if each.body.policy not in ("", digest) and self._may_ask(each.signer, each.body.policy, "amendments"):
                tasks.spawn(self._get_amendments(each.signer))
            for key, doubt in each.body.doubts.items():
                news = doubt == "evidence" and key not in evidence.against
                matters = news and (evidence.is_in_a_log(key) or any(other.signer == key for other in heartbeats))
                heeded = matters and not evidence.reputation.refusal(each.signer, each.body.certificate)
                if heeded and self._may_ask(each.signer, key, "evidence"):
                    tasks.spawn(self._get_evidence(each.signer, key))

    def _may_ask(self, peer: str, subject: str, kind: _Kind) -> bool:
        """Allow one request of each kind at a time, and the same one only after a pause."""
        now, asked_at = self._context.now(), self._asked_at.get((peer, subject), -math.inf)
        if kind in self._under_way or now < asked_at + ASK_AGAIN_ROUNDS * self._round_seconds:
            return False
        self._under_way.add(kind)
        self._asked_at[peer, subject] = now
        if len(self._asked_at) > MAX_ASKED:
            self._asked_at.popitem(last=False)
        return True

    async def _get_amendments(self, peer: str) -> None:
        try:
            self.amend(await fetch_amendments(self._context.host.network, peer))
        except TooNew as error:
            logger.warning("Peer %s has %s.", short(peer), error)
        except (PeerFailed, Invalid):
            pass
        self._under_way.discard("amendments")

    async def _get_evidence(self, peer: str, key: str) -> None:
        try:
            evidence = await fetch_evidence(self._context.host.network, peer, key)
            if evidence.accused(self._folder.id)[0] != key:
                raise Invalid("evidence against another key")
            if (merged := evidence.merge()) is None or await self._is_bad(merged, peer):
                self._evidence.convict(evidence)
            else:
                await asyncio.sleep(self._round_seconds)  # so false accusations cost few downloads
        except Invalid:
            self._evidence.reputation.note_conduct(peer, f"accusation of {key}", "harms")
        except (PeerFailed, Missing):
            pass
        self._checking = []
        self._under_way.discard("evidence")

    async def _is_bad(self, merged: SignedMerge, peer: str) -> bool:
        """Fetch an accused merge's payloads, and return whether it fails to recompute."""
        if merged.body.module not in self._folder.modules:
            return False  # it may be of a later phase
        rules, self._checking = Rules.of(self._folder.phase, merged.body.module), blobs_of(merged)
        if len(merged.inputs) > rules.pool_size or any(blob.size not in rules.sent_sizes for blob in self._checking):
            return False
        with suppress(PeerFailed):  # some faults show without them all
            for blob in self._checking:
                await self._fetcher.fetch(blob, [peer])
        ours = next((log for log in self._logs if log.rules.module == rules.module), None)
        return await asyncio.to_thread(self._states.is_bad, rules, merged, ours)
