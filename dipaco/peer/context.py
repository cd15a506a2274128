"""What every part of a node may use, and what a node says about itself in its heartbeat."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from dipaco.peer.clock import ClockMonitor
from dipaco.peer.host import Host
from dipaco.peer.notices import Notices
from dipaco.peer.tasks import Tasks
from dipaco.run.config import Config
from dipaco.run.folder import RunFolder


@dataclass(frozen=True)
class NodeContext:
    """What all parts of a node share. It lasts for one phase of the run, or until the node starts again."""

    host: Host
    folder: RunFolder
    certificate: str | None
    clock: ClockMonitor
    notices: Notices
    tasks: Tasks

    @cached_property
    def id(self) -> str:
        return self.host.key.id

    @property
    def config(self) -> Config:
        return self.folder.config

    def now(self) -> float:
        return self.clock.now()


@dataclass
class Presence:
    """The heartbeat's fields that the node's role decides."""

    role: Literal["volunteer", "bootstrap"]
    keep_bytes: int
    stage: Literal["running", "complete", "gone"] = "running"
    path: int | None = None
    path_since_ms: int = 0
    activity: str = "starting"
    device: str = ""
    tokens_per_second: int = 0
