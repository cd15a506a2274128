"""What a node makes of other trainers' signed opinions, which come in their heartbeats."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping

from dipaco.averaging.log import Log
from dipaco.averaging.reputation import Reputation
from dipaco.averaging.rules import STALE_AFTER_COMMITS
from dipaco.peer.notices import Notices
from dipaco.peer.peer_table import PeerTable
from dipaco.run.certificates import open_certificate
from dipaco.run.heartbeat import Doubt, Heartbeat
from dipaco.run.keys import short
from dipaco.run.topology import Topology

LEAST_ACCUSERS = 3


class PeerReports:
    """Only keys that have had work merged are listened to. Three must have probed for themselves."""

    def __init__(
        self,
        me: str,
        topology: Topology,
        peer_table: PeerTable,
        reputation: Reputation,
        notices: Notices,
        logs: Callable[[], Iterable[Log]],
    ) -> None:
        self._me = me
        self._paths = topology.paths
        self._peer_table = peer_table
        self._reputation = reputation
        self._notices = notices
        self._logs = logs
        self._banned: set[str] = set()

    def vouches_for(self, key: str) -> bool:
        return not self._reputation.is_suspect(key) and bool(self._vouchers(key))

    def listen(self) -> None:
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
        """Most of the trainers that share a module with it, or lately did. One guest's nodes have one voice."""
        live = self._peer_table.live
        modules = self._trained(live[key]) or live[key].holdings.keys()
        voices = {_voice(peer, live[peer].certificate) for peer in accusers}
        first_hand = {_voice(peer, live[peer].certificate) for peer, doubt in accusers.items() if doubt == "probes"}
        if len(first_hand) < LEAST_ACCUSERS:
            return False
        certificates = {peer: beat.certificate for peer, beat in live.items() if self._trained(beat) & modules}
        for log in (log for log in self._logs() if log.rules.module in modules):
            recent = log.contributions_after(max(0, log.round - STALE_AFTER_COMMITS))
            certificates |= {
                each.signer: log.certificate_of(each) if log.rules.policy.by_invitation else None for each in recent
            }
        others = (
            _voice(peer, certificate)
            for peer, certificate in certificates.items()
            if peer != key and peer not in self._banned
        )
        return 2 * len(voices) > len(voices.union(others))

    def _vouchers(self, key: str) -> list[str]:
        others = ((peer, beat) for peer, beat in self._peer_table.live.items() if peer not in (key, self._me))
        return [peer for peer, beat in others if short(key) in beat.proven and self._is_established(peer)]

    def _is_established(self, key: str) -> bool:
        return any(log.is_established((key, 0)) for log in self._logs())

    def _trained(self, beat: Heartbeat) -> set[str]:
        return set(self._paths[beat.path].modules) if beat.path is not None and beat.path < len(self._paths) else set()

    def _report(self, our_accusers: int) -> None:
        before, self._banned = self._banned, set(self._reputation.banned())
        for key in sorted(self._banned - before):
            reason = self._reputation.ban_reason(key)
            self._notices.tell("shunning", f"We shun {short(key)}, as {reason}. Its work is refused; nothing to do.")
        if our_accusers:
            self._notices.tell(
                "shunned",
                f"Trainers that refuse this node's work, as it fails their loss probe: {our_accusers}. They give it "
                "another chance later. If this lasts, try another --device; the hardware may be faulty.",
            )


def _blames_most(beat: Heartbeat, live: Mapping[str, Heartbeat]) -> bool:
    return 2 * sum(key in live for key in beat.doubts) > len(live)


def _voice(peer: str, certificate: str | None) -> str:
    return open_certificate(certificate).voice if certificate else peer
