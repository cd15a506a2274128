"""What a node takes from the machine that it runs on, besides a folder. The simulator supplies its own."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random

from dipaco.dht.network import Network
from dipaco.run.keys import Key


@dataclass(frozen=True)
class Host:
    key: Key
    network: Network
    clock: Callable[[], float] = time.time
    random: Random = field(default_factory=Random)
    started_ms: int = field(default_factory=lambda: time.time_ns() // 1_000_000)
