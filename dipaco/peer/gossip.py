"""News that proves itself, and so may come from anyone: the organiser's amendments, and evidence of cheating.

Heartbeats say who has what. A node fetches what it lacks, checks it, saves it, and then offers it in turn.
"""

import asyncio
import logging
import math
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from dipaco.averaging.log import Log
from dipaco.averaging.reputation import Reputation
from dipaco.averaging.rules import Rules
from dipaco.dht.requests import GetEvidence
from dipaco.dht.wire import PeerFailed
from dipaco.peer.context import Host
from dipaco.peer.probing import Fetch
from dipaco.peer.rpc_client import MAX_REPLY_BYTES, fetch_amendments
from dipaco.run.errors import DipacoError, Invalid, Missing, TooNew
from dipaco.run.evidence import Evidence, SignedMerge
from dipaco.run.files import write_atomically
from dipaco.run.folder import RunFolder
from dipaco.run.heartbeat import Heartbeat
from dipaco.run.keys import short
from dipaco.run.messages import is_entry
from dipaco.run.policy import Amendment
from dipaco.run.signed import Signed
from dipaco.run.store import Blob
from dipaco.storage.states import States

logger = logging.getLogger(__name__)
MAX_EVIDENCE = 64
WITH_PAYLOADS = 2  # the latest bad merges, whose payloads are kept so that others can check
MAX_ASKED = 1024
ASK_AGAIN_ROUNDS = 2


class Gossip:
    def __init__(
        self,
        host: Host,
        folder: RunFolder,
        states: States,
        reputation: Reputation,
        fetch: Fetch,
        spawn: Callable[[Coroutine[Any, Any, None]], None],
        logs: Callable[[], Iterable[Log]],
    ) -> None:
        self.evidence: dict[str, Evidence] = {}
        self._host = host
        self._folder = folder
        self._states = states
        self._reputation = reputation
        self._fetch = fetch
        self._spawn = spawn
        self._logs = logs
        self._round_seconds = folder.config.training.round_seconds
        self._payloads: OrderedDict[str, list[Blob]] = OrderedDict()
        self._checking: list[Blob] = []
        self._asked_at: OrderedDict[tuple[str, str], float] = OrderedDict()
        self._under_way: set[str] = set()
        for evidence in folder.stored_evidence():
            self._file(evidence)

    def blobs_in_use(self) -> list[Blob]:
        return [*self._checking, *(blob for blobs in self._payloads.values() for blob in blobs)]

    def convict(self, evidence: Evidence) -> None:
        """It has been checked. A bad merge replaces other evidence, as it also voids a commit."""
        key, _ = evidence.accused(self._folder.id)
        if self.evidence.get(key) != evidence and (key not in self.evidence or evidence.merge()):
            write_atomically(self._folder.path / "evidence" / key, evidence.encode())
            self._file(evidence)

    def amend(self, amendments: Iterable[Signed[Amendment]]) -> None:
        mirrors_before, ticket_before = self._folder.policy.mirrors, self._folder.policy.ticket
        for each in self._folder.amend(amendments):
            if each.body.successor:
                logger.info("The organiser's key is now %s.", each.body.successor)
            elif each.body.revoked:
                logger.info("The organiser has revoked %s.", ", ".join(map(short, each.body.revoked[:8])))
        if (mirrors := self._folder.policy.mirrors) != mirrors_before:
            logger.info("The run's mirrors are now: %s.", ", ".join(mirrors) or "none")
        if self._folder.policy.ticket != ticket_before and self._host.key.id in self._folder.policy.kept_nodes:
            logger.info(
                "The organiser has replaced the ticket. This node stays; a new one, or `pull`, needs the new one."
            )

    def read(self, heartbeats: Sequence[Signed[Heartbeat]]) -> None:
        """Also those of nodes that we don't admit: the amendment that would admit one may be what it brings."""
        digest = self._folder.policy.digest
        for each in heartbeats:
            if each.body.policy not in ("", digest) and self._may_ask(each.signer, each.body.policy, "charter"):
                self._spawn(self._get_amendments(each.signer))
            for key, doubt in each.body.doubts.items():
                news = doubt == "evidence" and key not in self.evidence
                matters = news and (self._is_in_a_log(key) or any(other.signer == key for other in heartbeats))
                heeded = matters and not self._reputation.refusal(each.signer, each.body.certificate)
                if heeded and self._may_ask(each.signer, key, "evidence"):
                    self._spawn(self._get_evidence(each.signer, key))

    def _is_in_a_log(self, key: str) -> bool:
        return any(key in log.tokens_by_key or key in log.closed_ms for log in self._logs())

    def _may_ask(self, peer: str, subject: str, kind: str) -> bool:
        now, asked_at = self._host.clock(), self._asked_at.get((peer, subject), -math.inf)
        if kind in self._under_way or now < asked_at + ASK_AGAIN_ROUNDS * self._round_seconds:
            return False
        self._under_way.add(kind)
        self._asked_at[peer, subject] = now
        if len(self._asked_at) > MAX_ASKED:
            self._asked_at.popitem(last=False)
        return True

    async def _get_amendments(self, peer: str) -> None:
        try:
            self.amend(await fetch_amendments(self._host.network, peer))
        except TooNew as error:
            logger.warning("Peer %s has %s.", short(peer), error)
        except (PeerFailed, Invalid):
            pass
        self._under_way.discard("charter")

    async def _get_evidence(self, peer: str, key: str) -> None:
        try:
            evidence = Evidence.parse(await self._host.network.call(peer, GetEvidence(key=key), MAX_REPLY_BYTES))
            if evidence.accused(self._folder.id)[0] != key:
                raise Invalid("evidence against another key")
            if (merged := evidence.merge()) is None or await self._is_bad(merged, peer):
                self.convict(evidence)
            else:
                await asyncio.sleep(self._round_seconds)  # so false accusations cost few downloads
        except Invalid:
            self._reputation.note_conduct(peer, f"accusation of {key}", "harms")
        except (PeerFailed, Missing):
            pass
        self._checking = []
        self._under_way.discard("evidence")

    async def _is_bad(self, merged: SignedMerge, peer: str) -> bool:
        if merged.body.module not in self._folder.modules:
            return False  # it may be of a later phase
        rules, self._checking = Rules.of(self._folder.phase, merged.body.module), list(_blobs_of(merged))
        if len(merged.inputs) > rules.pool_size or any(blob.size != rules.payload_size for blob in self._checking):
            return False
        with suppress(PeerFailed):  # some faults show without them all
            for blob in self._checking:
                await self._fetch(blob, [peer])
        ours = next((log for log in self._logs() if log.rules.module == rules.module), None)
        return await asyncio.to_thread(self._states.is_bad, rules, merged, ours)

    def _file(self, evidence: Evidence) -> None:
        (key, deed), merged = evidence.accused(self._folder.id), evidence.merge()
        if key == self._host.key.id:
            raise DipacoError(
                f"This node's key {deed}, so every peer shuns it. Either someone has a copy of the key, or this "
                "machine's memory is faulty. Check both, then start with another --identity-path."
            )
        self.evidence[key], self._reputation.convicted[key] = evidence, deed
        if merged:
            self._payloads[key] = list(_blobs_of(merged))
            self._reputation.void.update({key: merged.id} if is_entry(merged) else {})
        if len(self._payloads) > WITH_PAYLOADS:
            self._payloads.popitem(last=False)
        if len(self.evidence) > MAX_EVIDENCE:
            oldest = min(self.evidence, key=self._is_in_a_log)  # so throwaway keys push out only each other
            del self.evidence[oldest], self._reputation.convicted[oldest]
            self._reputation.void.pop(oldest, None)
            (self._folder.path / "evidence" / oldest).unlink(missing_ok=True)


def _blobs_of(merged: SignedMerge) -> Iterator[Blob]:
    if is_entry(merged):
        yield merged.body.update
    yield from (each.body.payload for each in merged.inputs)
