"""A joiner on a slow link: what holders keep for it, and what it tells its owner."""

import math

from dipaco.averaging.log import Log
from dipaco.averaging.rules import KEPT_FOR_JOINERS_COMMITS, SNAPSHOT_EVERY_COMMITS
from dipaco.dht.wire import Traffic
from dipaco.run.store import Blob

NEEDED_MARGIN = 2  # over the updates alone, as a trainer also fetches contributions and data


class Retention:
    """Keeps a snapshot, with every update since, for as long as someone is downloading from them."""

    def __init__(self) -> None:
        self._until: dict[int, float] = {}  # by the round of the snapshot

    def note(self, now: float, log: Log, blob: Blob) -> None:
        recent = (each.body for each in log.entries[max(0, log.round - KEPT_FOR_JOINERS_COMMITS) :])
        if commit := next((each for each in recent if blob in (each.state, each.update)), None):
            round = commit.round - (blob == commit.update)
            self._until[round - round % SNAPSHOT_EVERY_COMMITS] = now + log.rules.patience_seconds

    def blobs(self, now: float, log: Log) -> list[Blob]:
        recent = range(log.round - KEPT_FOR_JOINERS_COMMITS, log.round + 1)
        self._until = {round: until for round, until in self._until.items() if until > now and round in recent}
        return [*map(log.state_at, self._until), *log.updates_after(min(self._until, default=log.round))]


class Lag:
    """Measures what a node receives while it is far behind."""

    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self._since, self._received_then = math.inf, 0

    def explain(self, now: float, pursued: Log | None, is_behind: bool) -> str | None:
        """Return how its link compares with what the run needs, once it has been far behind for long."""
        if not is_behind or self._since == math.inf:
            self._since, self._received_then = now if is_behind else math.inf, self._traffic.received_bytes
        if pursued is None or (seconds := now - self._since) < pursued.rules.patience_seconds:
            return None
        rules, times = pursued.rules, [each.body.time_ms / 1000 for each in pursued.entries.last(16)]
        between = (times[-1] - times[0]) / (len(times) - 1) if len(times) > 1 else 0
        path_bytes = rules.update_size * rules.config.model.trainable_parameters / rules.size
        needed = 8e-6 * path_bytes / (between if between > 0 else rules.round_seconds)
        got = 8e-6 * (self._traffic.received_bytes - self._received_then) / seconds
        facts = f"it has received {got:.2g} Mbit/s, and a path's updates alone take {needed:.2g}"
        if got >= NEEDED_MARGIN * needed:
            return f"still catching up after {seconds:.0f} s: {facts}. It should get there"
        return f"this link is too slow for the run: {facts}. Use a faster one, or raise --max-download-mbit"
