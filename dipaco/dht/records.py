"""A node's share of the DHT: for each cell that it stores, the newest heartbeat of every node in it."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from functools import lru_cache

from dipaco.run.cells import MAX_CELL_SIZE, MAX_DEPTH, NODES, Cell, Priority, cell_on_route
from dipaco.run.errors import Invalid
from dipaco.run.heartbeat import Heartbeat, cells_of
from dipaco.run.signed import Signed, open_signed

MAX_RECORD_BYTES = 512_000
MAX_LIFETIME_SECONDS = 200  # twice that of the slowest heartbeat
MAX_RECORDS_PER_KEY = 3 * MAX_CELL_SIZE  # the largest cell of nodes, and half as many on their way in or out
MAX_BYTES_PER_KEY = 3_000_000
MAX_KEYS = 4096


def key_of(run: str, cell: Cell) -> str:
    return f"{run}/{cell.topic}/{cell.digits}"


@lru_cache(maxsize=128)  # a node both stores and reads some
def open_heartbeat(text: str) -> Signed[Heartbeat]:
    if len(text.encode()) > MAX_RECORD_BYTES:
        raise Invalid(f"a heartbeat of over {MAX_RECORD_BYTES:,} bytes")
    return open_signed(Heartbeat, text)


def cells_open_to(heartbeat: Signed[Heartbeat]) -> dict[str, Cell]:
    """Return the cells where a heartbeat may be stored, by key: those that its node is in, or may have just left."""
    body = heartbeat.body
    depths = {NODES: body.depth} | {module: holding.depth for module, holding in body.holdings.items()}
    cells = (
        cell_on_route(topic, heartbeat.signer, depth)
        for topic, own_depth in depths.items()
        for depth in range(min(own_depth + 1, MAX_DEPTH) + 1)
    )
    return {key_of(body.run, cell): cell for cell in cells}


def _worth_storing(cell: Cell, heartbeats: Iterable[Signed[Heartbeat]]) -> list[Signed[Heartbeat]]:
    """Return the heartbeats with the best claim to the cell, less the largest if they are too large together."""

    def claim(heartbeat: Signed[Heartbeat]) -> tuple[bool, Priority | None]:
        priority = cells_of(heartbeat).get(cell)
        return priority is None, priority

    kept = list(heartbeats)
    if len(kept) > MAX_RECORDS_PER_KEY:
        kept = sorted(kept, key=claim)[:MAX_RECORDS_PER_KEY]
    while sum(len(each.text.encode()) for each in kept) > MAX_BYTES_PER_KEY:
        kept.remove(max(kept, key=lambda each: len(each.text)))
    return kept


def after_storing(
    cell: Cell, stored: Iterable[Signed[Heartbeat]], new: Signed[Heartbeat], now: float
) -> dict[str, Signed[Heartbeat]] | None:
    """Return a key's records, by node, with a new one.

    Return None if that is expired, replayed or dated too far ahead.
    """
    earliest_ms, latest_ms = now * 1000, (now + MAX_LIFETIME_SECONDS) * 1000
    # One that was stored while our clock was ahead would hide its node's newer ones.
    records = {each.signer: each for each in stored if earliest_ms < each.body.expires_ms <= latest_ms}
    known = records.get(new.signer)
    if not (known.body.expires_ms if known else earliest_ms) < new.body.expires_ms <= latest_ms:
        return None
    return {each.signer: each for each in _worth_storing(cell, (records | {new.signer: new}).values())}


class Records:
    """Stores only signed heartbeats, under their own keys and within limits."""

    def __init__(self, admits: Callable[[Signed[Heartbeat]], bool]) -> None:
        self._admits = admits
        self._by_key: OrderedDict[str, dict[str, Signed[Heartbeat]]] = OrderedDict()  # the last written comes last

    def __len__(self) -> int:
        return len(self._by_key)

    def store(self, keys: Iterable[str], heartbeat: Signed[Heartbeat]) -> None:
        cells = cells_open_to(heartbeat) if self._admits(heartbeat) else {}
        for key in cells.keys() & keys:
            if records := after_storing(cells[key], self._by_key.get(key, {}).values(), heartbeat, time.time()):
                self._by_key[key] = records
                self._by_key.move_to_end(key)
        while self._by_key and (len(self) > MAX_KEYS or not self.under([next(iter(self._by_key))])):
            self._by_key.popitem(last=False)

    def under(self, keys: Iterable[str]) -> dict[str, Signed[Heartbeat]]:
        """Return each node's newest live record under any of these keys."""
        now_ms = time.time() * 1000
        stored = (each for key in keys for each in self._by_key.get(key, {}).values())
        live = (each for each in stored if now_ms < each.body.expires_ms <= now_ms + 1000 * MAX_LIFETIME_SECONDS)
        return {each.signer: each for each in sorted(live, key=lambda each: each.body.expires_ms)}
