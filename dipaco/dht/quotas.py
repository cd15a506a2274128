"""How much one peer may ask of a node."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dipaco.dht.wire import Busy

MAX_INCOMING_STREAMS = 128
MAX_STREAMS_PER_PEER = 48
MAX_STREAMS_PER_PEER_WHEN_CROWDED = 4  # once half are taken, so that a few keys can't take them all
REQUESTS_PER_SECOND = 200
REQUEST_UNIT_BYTES = 20_000  # a longer request counts as several
BURST_SECONDS = 10
MAX_PEERS = 4096


class Quotas:
    """Each refusal is `Busy`, and comes before the request is read."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._streams: Counter[str] = Counter()
        self._paid_until: OrderedDict[str, float] = OrderedDict()

    @contextmanager
    def stream(self, peer: str) -> Iterator[None]:
        taken = self._streams.total()
        share = MAX_STREAMS_PER_PEER if 2 * taken < MAX_INCOMING_STREAMS else MAX_STREAMS_PER_PEER_WHEN_CROWDED
        if taken >= MAX_INCOMING_STREAMS or self._streams[peer] >= share:
            raise Busy
        self._streams[peer] += 1
        try:
            yield
        finally:
            self._streams -= Counter([peer])

    def charge(self, peer: str, size: int) -> None:
        now = self._clock()
        paid_until = max(now, self._paid_until.get(peer, now)) + (1 + size // REQUEST_UNIT_BYTES) / REQUESTS_PER_SECOND
        if paid_until > now + BURST_SECONDS:
            raise Busy
        self._paid_until[peer] = paid_until
        self._paid_until.move_to_end(peer)
        if len(self._paid_until) > MAX_PEERS:
            self._paid_until.popitem(last=False)
