"""The peer table: the nodes in sight, by their heartbeats. A record lasts until it expires."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from operator import or_

from dipaco.averaging.log import head_order
from dipaco.run.cells import Cell, Priority
from dipaco.run.config import Config
from dipaco.run.heartbeat import Heartbeat, Holding, cells_of
from dipaco.run.phase import Phase
from dipaco.run.policy import Policy
from dipaco.run.signed import Signed

_NO_FILES = {"file_count": 0, "files": "0", "bound_files": "0"}


def heartbeat_seconds(config: Config) -> float:
    return min(max(config.training.round_seconds / 12, 1), 30)


def lifetime_seconds(config: Config) -> float:
    """Return how long a silent node still counts as live."""
    return 3 * heartbeat_seconds(config) + 6


def index_mark(phase: Phase) -> str:
    """Return what names the phase's shards in a heartbeat. It is empty for the run's first shards."""
    return "" if phase.manifest.index == phase.policy.run.body.index else phase.manifest.index.id[:8]


class PeerTable:
    def __init__(
        self, phase: Phase, admits: Callable[[Signed[Heartbeat]], bool] = lambda heartbeat: True, me: str = ""
    ) -> None:
        """Leave out nodes that have yet to hear of a rollback, as all that they hold may be void."""
        config, since = phase.config, phase.since
        self._admits: Callable[[Signed[Heartbeat]], bool] = lambda each: each.body.revision >= since and admits(each)
        self._me = me  # whose record stays, or after a slow lookup a node would take itself for absent
        self._index = index_mark(phase)
        self._longest_lifetime_ms = 2000 * lifetime_seconds(config)  # a record that claims more is from a wrong clock
        self._latest: dict[str, Signed[Heartbeat]] = {}
        self._members: defaultdict[Cell, dict[str, Priority]] = defaultdict(dict)
        self._holdings: defaultdict[str, dict[str, Holding]] = defaultdict(dict)
        self.live: dict[str, Heartbeat] = {}

    def update(self, now: float, heartbeats: Iterable[Signed[Heartbeat]]) -> None:
        now_ms = now * 1000
        for each in heartbeats:
            known, expires_ms = self._latest.get(each.signer), each.body.expires_ms
            newer = known is None or expires_ms > known.body.expires_ms
            if newer and expires_ms < now_ms + self._longest_lifetime_ms and self._admits(each):
                self._add(each)
        for expired in [each for each in self._latest.values() if each.body.expires_ms <= now_ms]:
            if expired.signer != self._me:
                self._remove(expired)

    def expel(self) -> None:
        """Drop those who are no longer admitted."""
        for unwelcome in [each for each in self._latest.values() if not self._admits(each)]:
            self._remove(unwelcome)

    def departed(self) -> dict[str, Heartbeat]:
        """Return the last heartbeats of those who have just said goodbye."""
        return {peer: each.body for peer, each in self._latest.items() if peer not in self.live}

    def members(self, cell: Cell) -> Mapping[str, Priority]:
        return self._members.get(cell, {})

    def holdings(self, module: str) -> Mapping[str, Holding]:
        return self._holdings.get(module, {})

    def best_holdings(self, module: str) -> list[tuple[str, Holding]]:
        """Return a module's holders, the best head first."""
        return sorted(self.holdings(module).items(), key=lambda pair: head_order(pair[1].head), reverse=True)

    def addresses_of(self, peer: str) -> list[str]:
        return [each for each in self.live[peer].addresses if each.endswith(peer)] if peer in self.live else []

    def bootstrap_nodes(self) -> list[str]:
        return [peer for peer, beat in self.live.items() if beat.role == "bootstrap"]

    def file_holders(self, number: int) -> list[str]:
        return [peer for peer, beat in self.live.items() if int(beat.files, 16) >> number & 1]

    def files_kept_by(self, peers: Iterable[str]) -> int:
        """Return a bit for each file that one of these live nodes has, and is bound to keep."""
        return reduce(or_, (int(self.live[peer].bound_files, 16) for peer in peers), 0)

    def file_coverage(self) -> tuple[int, int]:
        """Return two sets of bits: the files that at least one live node has, and those that at least two have."""
        return _coverage(beat.files for beat in self.live.values())

    def base_holders(self, number: int) -> list[str]:
        return [peer for peer, beat in self.live.items() if int(beat.base_files, 16) >> number & 1]

    def base_coverage(self) -> tuple[int, int]:
        """Like `file_coverage`, for the files of the base."""
        return _coverage(beat.base_files for beat in self.live.values())

    def _add(self, heartbeat: Signed[Heartbeat]) -> None:
        peer, body, cells = heartbeat.signer, heartbeat.body, cells_of(heartbeat)
        if (old := self._latest.get(peer)) and cells_of(old) != cells:  # most only renew the last
            self._remove(old)
        self._latest[peer] = heartbeat
        if body.stage != "gone":
            self.live[peer] = body if body.index == self._index else body.model_copy(update=_NO_FILES)
            for cell, priority in cells.items():
                self._members[cell][peer] = priority
            for module, holding in body.holdings.items():
                self._holdings[module][peer] = holding

    def _remove(self, heartbeat: Signed[Heartbeat]) -> None:
        peer = heartbeat.signer
        del self._latest[peer]
        if self.live.pop(peer, None):
            for cell in cells_of(heartbeat):
                del self._members[cell][peer]
                if not self._members[cell]:
                    del self._members[cell]
            for module in heartbeat.body.holdings:
                del self._holdings[module][peer]
                if not self._holdings[module]:
                    del self._holdings[module]


def _coverage(files: Iterable[str]) -> tuple[int, int]:
    once = twice = 0
    for bits in (int(each, 16) for each in files):
        once, twice = once | bits, twice | once & bits
    return once, twice


def revisions_in_use(policy: Policy, heartbeats: Iterable[Heartbeat]) -> list[int]:
    """Return, for each set of shards that a live node is on, the last revision that has them. The latest is first."""
    last = {each.index: number for number, each in enumerate(policy.manifests)}
    known = (beat.revision for beat in heartbeats if beat.revision < len(policy.manifests))
    return sorted({last[policy.manifests[revision].index] for revision in known}, reverse=True)


def revision_in_use(policy: Policy, heartbeats: Iterable[Heartbeat]) -> int:
    """Return the latest revision whose shards are in use. With nobody in sight, that is the latest of all."""
    return max(revisions_in_use(policy, heartbeats), default=len(policy.revisions))
