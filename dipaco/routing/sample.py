"""The training documents that a router is fitted on."""

from dataclasses import dataclass

import numpy as np

from dipaco.data.tokenizer import Tokens
from dipaco.routing.features import Features
from dipaco.routing.router import Numbers


@dataclass(frozen=True, eq=False)
class Sample:
    starts: list[Tokens]  # what the router reads of each
    tokens: Numbers  # their whole lengths
    features: Features

    def distinct(self) -> tuple[Features, Numbers]:
        """Documents that start alike can't be parted, so here they are one, with all their tokens."""
        firsts: dict[bytes, int] = {}
        first = [firsts.setdefault(start.tobytes(), number) for number, start in enumerate(self.starts)]
        kept = list(firsts.values())
        return self.features[kept], np.bincount(first, self.tokens)[kept].astype(np.int64)
