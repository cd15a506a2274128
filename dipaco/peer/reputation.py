"""What a node learns about other keys besides its own probes: proof of cheating, and other trainers' reports."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping

from dipaco.averaging.reputation import Reputation
from dipaco.averaging.rules import STALE_AFTER_COMMITS
from dipaco.peer.context import NodeContext
from dipaco.peer.peer_table import PeerTable
from dipaco.peer.replica_logs import ReplicaLogs
from dipaco.run.certificates import open_certificate
from dipaco.run.errors import DipacoError
from dipaco.run.events import Topic
from dipaco.run.evidence import Evidence, SignedMerge
from dipaco.run.files import write_atomically
from dipaco.run.heartbeat import Doubt, Heartbeat
from dipaco.run.keys import short
from dipaco.run.messages import is_entry
from dipaco.run.store import Blob

LEAST_ACCUSERS = 3
MAX_EVIDENCE = 64
WITH_PAYLOADS = 2  # the latest bad merges, whose payloads are kept so that others can check


class EvidenceStore:
    """Keeps checked evidence on disk, and marks its keys as convicted in the node's `Reputation`."""

    def __init__(self, context: NodeContext, reputation: Reputation, logs: ReplicaLogs) -> None:
        self.reputation = reputation
        self.against: dict[str, Evidence] = {}
        self._context = context
        self._directory = context.folder.path / "evidence"
        self._logs = logs
        self._payloads: OrderedDict[str, list[Blob]] = OrderedDict()
        for evidence in context.folder.stored_evidence():
            self._file(evidence)

    def blobs_in_use(self) -> list[Blob]:
        return [blob for blobs in self._payloads.values() for blob in blobs]

    def convict(self, evidence: Evidence) -> None:
        """Keep evidence that has been checked. A bad merge replaces other evidence, as it also voids a commit."""
        key, _ = evidence.accused(self._context.folder.id)
        if self.against.get(key) != evidence and (key not in self.against or evidence.merge()):
            write_atomically(self._directory / key, evidence.encode())
            self._file(evidence)

    def is_in_a_log(self, key: str) -> bool:
        return any(key in log.tokens_by_key or key in log.closed_ms for log in self._logs)

    def _file(self, evidence: Evidence) -> None:
        """Mark the accused key as convicted. Raises if it is our own."""
        (key, deed), merged = evidence.accused(self._context.folder.id), evidence.merge()
        if key == self._context.id:
            raise DipacoError(
                f"This node's key {deed}, so every peer shuns it. Either someone has a copy of the key, or this "
                "machine's memory is faulty. Check both, then start with another --identity-path."
            )
        self.against[key], self.reputation.convicted[key] = evidence, deed
        if merged:
            self._payloads[key] = blobs_of(merged)
            self.reputation.void.update({key: merged.id} if is_entry(merged) else {})
        if len(self._payloads) > WITH_PAYLOADS:
            self._payloads.popitem(last=False)
        if len(self.against) > MAX_EVIDENCE:
            oldest = min(self.against, key=self.is_in_a_log)  # so throwaway keys push out only each other
            del self.against[oldest], self.reputation.convicted[oldest]
            self.reputation.void.pop(oldest, None)
            (self._directory / oldest).unlink(missing_ok=True)


def blobs_of(merged: SignedMerge) -> list[Blob]:
    """Return what it takes to recompute a merge."""
    update = [merged.body.update] if is_entry(merged) else []
    return [*update, *(each.body.payload for each in merged.inputs)]


class PeerReports:
    """Weighs the opinions in other trainers' heartbeats. Only keys that have had work merged are listened to."""

    def __init__(self, context: NodeContext, reputation: Reputation, peer_table: PeerTable, logs: ReplicaLogs) -> None:
        self._me = context.id
        self._paths = context.folder.topology.paths
        self._notices = context.notices
        self._reputation = reputation
        self._peer_table = peer_table
        self._logs = logs
        self._banned: set[str] = set()

    def vouches_for(self, key: str) -> bool:
        """Return whether an established trainer has proven this key, and we have nothing against it."""
        return not self._reputation.is_suspect(key) and bool(self._vouchers(key))

    def weigh(self) -> None:
        """Ban the keys that enough trainers accuse, three of them by their own probes, and report new bans."""
        reputation, live, accusers = self._reputation, self._peer_table.live, defaultdict[str, dict[str, Doubt]](dict)
        credible = {peer: beat for peer, beat in live.items() if peer != self._me and not _blames_most(beat, live)}
        for peer, beat in credible.items():
            if beat.doubts and self._is_established(peer):
                for key, doubt in beat.doubts.items():
                    reputation.hear_report(key, f"{peer} {doubt}")
                    accusers[key].update({peer: doubt} if doubt in ("probes", "hearsay") else {})
        doubters = Counter(key for beat in credible.values() for key in beat.doubts)
        reputation.reported = {
            key
            for key, count in doubters.items()
            if count >= LEAST_ACCUSERS and not reputation.is_proven(key) and count > len(self._vouchers(key))
        }
        for key, peers in accusers.items():
            if (
                key in live
                and not reputation.is_proven(key)
                and not reputation.ban_reason(key)
                and self._agree(key, peers)
            ):
                reputation.ban(key, "hearsay")
        self._report(len(accusers[self._me]))

    def _agree(self, key: str, accusers: Mapping[str, Doubt]) -> bool:
        """Return whether they are most of the trainers that share a module with it. One guest's nodes count as one."""
        live = self._peer_table.live
        modules = self._trained(live[key]) or live[key].holdings.keys()
        voters = {_voter(peer, live[peer].certificate) for peer in accusers}
        first_hand = {_voter(peer, live[peer].certificate) for peer, doubt in accusers.items() if doubt == "probes"}
        if len(first_hand) < LEAST_ACCUSERS:
            return False
        certificates = {peer: beat.certificate for peer, beat in live.items() if self._trained(beat) & modules}
        for log in (log for log in self._logs if log.rules.module in modules):
            recent = log.contributions_after(max(0, log.round - STALE_AFTER_COMMITS))
            certificates |= {
                each.signer: log.certificate_of(each) if log.rules.policy.by_invitation else None for each in recent
            }
        others = (
            _voter(peer, certificate)
            for peer, certificate in certificates.items()
            if peer != key and peer not in self._banned
        )
        return 2 * len(voters) > len(voters.union(others))

    def _vouchers(self, key: str) -> list[str]:
        others = ((peer, beat) for peer, beat in self._peer_table.live.items() if peer not in (key, self._me))
        return [peer for peer, beat in others if short(key) in beat.proven and self._is_established(peer)]

    def _is_established(self, key: str) -> bool:
        return any(log.is_established((key, 0)) for log in self._logs)

    def _trained(self, beat: Heartbeat) -> set[str]:
        return set(self._paths[beat.path].modules) if beat.path is not None and beat.path < len(self._paths) else set()

    def _report(self, our_accusers: int) -> None:
        before, self._banned = self._banned, set(self._reputation.banned())
        for key in sorted(self._banned - before):
            reason = self._reputation.ban_reason(key)
            text = f"We shun {short(key)}, as {reason}. Its work is refused; nothing to do."
            self._notices.warn(Topic.BANNED_A_PEER, text, peer=key)
        if our_accusers:
            self._notices.warn(
                Topic.BANNED_BY_PEERS,
                f"Trainers that refuse this node's work, as it fails their loss probe: {our_accusers}. They give it "
                "another chance later. If this lasts, try another --device; the hardware may be faulty.",
            )


def _blames_most(beat: Heartbeat, live: Mapping[str, Heartbeat]) -> bool:
    return 2 * sum(key in live for key in beat.doubts) > len(live)


def _voter(peer: str, certificate: str | None) -> str:
    """Return who casts a peer's vote: all nodes of one guest vote as one."""
    return open_certificate(certificate).voice if certificate else peer
