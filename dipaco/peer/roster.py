"""Who is in the swarm, by their heartbeats. A record lasts until it expires, so a failed lookup changes nothing."""

from collections.abc import Iterable, Mapping

from dipaco.averaging.log import merit
from dipaco.run.config import Config
from dipaco.run.messages import Heartbeat, Holding
from dipaco.run.signed import Signed
from dipaco.run.topology import Topology


def heartbeat_seconds(config: Config) -> float:
    return min(max(config.training.round_seconds / 12, 1), 30)


def lifetime_seconds(config: Config) -> float:
    """How long a silent node still counts as live."""
    return 3 * heartbeat_seconds(config) + 6


class Roster:
    def __init__(self) -> None:
        self._latest: dict[str, Heartbeat] = {}
        self._files: dict[str, int] = {}
        self.live: dict[str, Heartbeat] = {}

    def update(self, now: float, heartbeats: Iterable[Signed[Heartbeat]]) -> None:
        for each in heartbeats:
            known = self._latest.get(each.signer)
            if known is None or each.body.expires_ms > known.expires_ms:
                self._latest[each.signer] = each.body
        self._latest = {peer: beat for peer, beat in self._latest.items() if beat.expires_ms > now * 1000}
        self.live = {peer: beat for peer, beat in sorted(self._latest.items()) if beat.stage != "gone"}
        self._files = {peer: int(beat.files, 16) for peer, beat in self.live.items()}

    def holdings(self, module: str) -> dict[str, Holding]:
        """Its live holders, those with the best head first."""
        held = [(peer, beat.holdings[module]) for peer, beat in self.live.items() if module in beat.holdings]
        return dict(sorted(held, key=lambda pair: merit(pair[1].head), reverse=True))

    def bootstrap_nodes(self) -> list[str]:
        return [peer for peer, beat in self.live.items() if beat.role == "bootstrap"]

    def file_holders(self, number: int) -> list[str]:
        return [peer for peer, bits in self._files.items() if bits >> number & 1]

    def files_held(self) -> tuple[int, int]:
        """Two sets of bits: the files that at least one live node has, and those that at least two have."""
        once = twice = 0
        for bits in self._files.values():
            once, twice = once | bits, twice | once & bits
        return once, twice


def path_progress(topology: Topology, tokens: Mapping[str, Mapping[int, int]]) -> list[int]:
    """For each path, the least over its modules of the tokens merged from it."""
    return [
        min(tokens.get(module, {}).get(index, 0) for module in path.modules)
        for index, path in enumerate(topology.paths)
    ]
