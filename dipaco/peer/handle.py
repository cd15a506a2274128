"""How a command reaches its running node: to show it, to wind it down, or to have it leave. It outlasts restarts."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from dipaco.peer.node import Node
from dipaco.peer.notices import TrainingStats

if TYPE_CHECKING:  # a bootstrap node never loads torch
    from dipaco.peer.volunteer import Volunteer


@dataclass(frozen=True)
class CreditRank:
    tokens: int  # of its owner, in the whole run
    rank: int
    owners: int


@dataclass
class NodeHandle:
    """A command's view of whichever node is running now."""

    node: Node | None = None
    volunteer: "Volunteer | None" = None
    activity: str = "starting"  # until there is a node
    stats: TrainingStats = field(default_factory=TrainingStats)
    credit_rank: CreditRank | None = None
    winding_down: bool = False

    def wind_down(self) -> None:
        """Have the volunteer send what it has, and take no more steps."""
        self.winding_down = True
        if self.volunteer:
            self.volunteer.wind_down()

    def has_work_in_hand(self) -> bool:
        return self.volunteer is not None and self.volunteer.has_work_in_hand()
