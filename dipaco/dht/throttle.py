"""Keeps all of a node's transfers under its owner's caps. Each waits its turn for one small piece at a time."""

import asyncio
import math
from dataclasses import dataclass, field
from time import monotonic

USABLE = 0.9  # of a cap; the rest is for packet headers, acknowledgements and the DHT
PIECE_SECONDS = 0.02
LARGEST_PIECE_BYTES = 65_536
BURST_SECONDS = 0.05  # makes up for a sleep that ends late


class Throttle:
    def __init__(self, mbit: float = math.inf) -> None:
        self.mbit = mbit
        self.passed_bytes = 0
        self._rate = USABLE * mbit * 1e6 / 8
        self.piece_bytes = int(min(LARGEST_PIECE_BYTES, PIECE_SECONDS * self._rate))
        self._paid_until = -math.inf

    async def admit(self, count: int) -> float:
        """Wait until so many bytes may pass. Return the seconds that it waited."""
        now = monotonic()
        self._paid_until = max(self._paid_until, now - BURST_SECONDS) + count / self._rate
        if (wait := max(0, self._paid_until - now)) > 0:
            await asyncio.sleep(wait)
        self.passed_bytes += count
        return wait


@dataclass(frozen=True)
class Caps:
    upload: Throttle = field(default_factory=Throttle)
    download: Throttle = field(default_factory=Throttle)
