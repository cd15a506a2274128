"""What a node's owner sees of it, and what they can ask: that it winds down, or leaves. It outlasts phases."""

from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from dipaco.peer.node import Node

REMEMBERED_LOSSES = 2000


@dataclass(frozen=True)
class CreditRank:
    tokens: int  # of its owner, in the whole run
    rank: int
    owners: int


@dataclass
class NodeHandle:
    node: Node | None = None
    activity: str = "starting"  # until there is a node
    reason: str = ""  # for its path
    tokens_trained: int = 0
    losses: deque[float] = field(default_factory=lambda: deque(maxlen=REMEMBERED_LOSSES))
    standing: CreditRank | None = None
    winding_down: bool = False
    has_work_in_hand: Callable[[], bool] = lambda: False
    hand_over: Callable[[], Awaitable[None]] | None = None  # once there is a trainer; it takes no step afterwards

    def wind_down(self) -> None:
        """It takes no more steps, and sends what it has."""
        self.winding_down = True
        if self.node:
            self.node.changed.set()
