"""What the manifest says about one module's rounds."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from dipaco.averaging.codec import payload_size
from dipaco.run.cells import FAN_OUT
from dipaco.run.charter import Charter
from dipaco.run.config import Config
from dipaco.run.store import Blob

STALE_AFTER_COMMITS = 8
SNAPSHOT_EVERY_COMMITS = 8
PATIENCE_ROUNDS = 5
STALL_ROUNDS = 3
FUTURE_TOLERANCE_SECONDS = 30


def is_future(time_ms: int, now: float) -> bool:
    return time_ms > (now + FUTURE_TOLERANCE_SECONDS) * 1000


@dataclass(frozen=True)
class Rules:
    run: str
    charter: Charter
    module: str
    size: int
    seed: Blob
    shard_tokens: Mapping[int, int]  # for each path through the module
    config: Config

    @classmethod
    def of(cls, charter: Charter, module: str) -> "Rules":
        manifest, topology = charter.run.body, charter.run.body.topology
        slot = topology.modules()[module]
        shard_tokens = {path: manifest.shards[path].tokens for path in topology.paths_through(module)}
        size = topology.slots[slot].size
        return cls(charter.run.id, charter, module, size, manifest.seeds[slot], shard_tokens, manifest.config)

    @cached_property
    def payload_size(self) -> int:
        return payload_size(self.size, self.config.outer.payload)

    @cached_property
    def token_cap(self) -> int:
        return self.config.token_cap

    @cached_property
    def screening(self) -> bool:
        return self.config.swarm.screening

    @cached_property
    def least_usual_tokens(self) -> int:
        return max(1, self.config.round_tokens // 8)

    @cached_property
    def round_ms(self) -> int:
        return int(self.round_seconds * 1000)

    @cached_property
    def pool_size(self) -> int:
        """The most inputs that one holder takes for a round: twice what a full cell and the cells below it offer."""
        return 2 * (self.config.swarm.cell_size + FAN_OUT)

    @cached_property
    def round_seconds(self) -> float:
        return self.config.training.round_seconds

    @cached_property
    def turn_seconds(self) -> float:
        """The time allowed for a contribution to travel, and for each rank to close."""
        return self.round_seconds / 4

    @cached_property
    def retry_seconds(self) -> float:
        return self.round_seconds / 20

    @cached_property
    def patience_seconds(self) -> float:
        """How long a state that can't be had is waited for, before the module goes on from the best that can."""
        return PATIENCE_ROUNDS * self.round_seconds

    @cached_property
    def least_close_ms(self) -> int:
        """The least time between two commits by one key."""
        return int(self.round_seconds * 1000 / 100)
