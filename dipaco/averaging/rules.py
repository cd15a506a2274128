"""What the manifest and its revisions say about one module's rounds, in one phase of the run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from dipaco.averaging.codec import CODECS, Codec
from dipaco.averaging.outer import OuterOptimiser, outer_optimiser
from dipaco.averaging.state import State
from dipaco.run.cells import FAN_OUT
from dipaco.run.config import MAX_COMMIT_INPUTS, Config, TrainingConfig
from dipaco.run.errors import UPGRADE, TooNew
from dipaco.run.messages import Bundle, Commit, Entry, Input
from dipaco.run.phase import Phase
from dipaco.run.policy import Policy
from dipaco.run.store import Blob
from dipaco.run.topology import block_of

VERSION = 2
"""Of the rules that new commits follow. Under 1, every token advanced a path, and commits could follow a run's end."""
WEIGHED_ROUNDS = 4  # in a merge, no contribution weighs more than so many full ones
HARMLESS_EPOCHS = 4
SMALL_SHARD_EPOCHS = 6  # that the smallest of several shards may get; docs/design/choices.md has where harm begins
STALE_AFTER_COMMITS = 8
SNAPSHOT_EVERY_COMMITS = 8
KEPT_FOR_JOINERS_COMMITS = 40  # a link that needs longer for a snapshot can't carry the updates either
PATIENCE_ROUNDS = 5
STALL_ROUNDS = 3
ROUNDS_AFTER_THE_END = 5
FUTURE_TOLERANCE_SECONDS = 30


def is_future(time_ms: int, now: float) -> bool:
    return time_ms > (now + FUTURE_TOLERANCE_SECONDS) * 1000


def _without_outer_step(config: Config) -> Config:
    """Return the settings under which a commit adds its update exactly, as a checkpoint must."""
    exact = {"learning_rate": 1.0, "momentum": 0.0, "sqrt_paths": False, "payload": "float32"}
    outer, swarm = config.outer.model_copy(update=exact), config.swarm.model_copy(update={"screening": False})
    return config.model_copy(update={"outer": outer, "swarm": swarm})


@dataclass(frozen=True)
class Rules:
    """The sizes, limits and timings that all holders of a module agree on."""

    run: str
    policy: Policy
    phase: Phase
    module: str
    slot: int
    size: int
    seed: Blob
    shard_tokens: Mapping[int, int]  # for each path through the module; all 1 if shards aren't weighed
    config: Config
    checkpoint: bool = False  # for synchronous training, whose commits only record its weights
    version: int = VERSION
    _in_other_phases: dict[tuple[int, int, bool, int], "Rules"] = field(default_factory=dict, init=False, compare=False)

    @classmethod
    def of(cls, phase: Phase, module: str, checkpoint: bool = False, version: int = VERSION) -> "Rules":
        slot, weighed = phase.modules[module], phase.config.outer.weigh_shards
        shards = {path: phase.shard_tokens(path) if weighed else 1 for path in phase.topology.paths_through(module)}
        size, seed = phase.topology.slots[slot].size, phase.manifest.seeds[slot]
        config = _without_outer_step(phase.config) if checkpoint else phase.config
        policy = phase.policy
        return cls(policy.run.id, policy, phase, module, slot, size, seed, shards, config, checkpoint, version)

    def under(self, revision: int, paths: int, checkpoint: bool = False, version: int = VERSION) -> "Rules":
        """Return the rules in another phase, for this module's ancestor or heir there.

        Raises if there is no such phase.
        """
        wanted = revision, paths, checkpoint, version
        if wanted == (self.phase.revision, self.phase.paths, self.checkpoint, self.version):
            return self
        if version > VERSION:
            raise TooNew(f"version {version} of the rules, and this program knows up to {VERSION}. {UPGRADE}")
        if wanted not in self._in_other_phases:
            other = self.phase.other(revision, paths)
            self._in_other_phases[wanted] = Rules.of(
                other, self.phase.module_in(other, self.module), checkpoint, version
            )
        return self._in_other_phases[wanted]

    def for_commit(self, commit: Commit) -> "Rules":
        return self.under(commit.revision, commit.paths, commit.checkpoint, commit.rules)

    def is_ahead(self, commit: Commit) -> bool:
        """Return whether a commit is of a later phase than these rules."""
        return commit.revision > self.phase.revision or commit.paths > self.phase.paths

    def is_taken_back(self, entry: Entry) -> bool:
        """Return whether the organiser has voided a commit, by a rollback or by ending the run."""
        for revision, rollback in self.phase.rollbacks.items():
            if entry.body.revision < revision:
                point = rollback.points[self.under(revision, rollback.paths).module]
                if entry.body.round >= point.round and entry.id != point.commit:
                    return True
        return entry.body.time_ms > self.final_ms

    @cached_property
    def final_ms(self) -> float:
        """The last date for a commit. A run that the organiser has ended still takes the work that was in hand."""
        ended_ms = self.phase.revisions[-1].ended_ms if self.phase.revisions else None
        return math.inf if ended_ms is None else ended_ms + ROUNDS_AFTER_THE_END * self.round_ms

    def is_over(self, now: float) -> bool:
        """Return whether an ended run takes no more merges.

        None begins in the last round length, or it would be late.
        """
        return now * 1000 > self.final_ms - self.round_ms

    @cached_property
    def peak_rate(self) -> float:
        """The highest inner learning rate of any revision so far, as work is carried from one into the next.

        The embedding may have a higher one, so it is a root mean square over the module. A head counts as such a table.
        """
        parameters = self.phase.topology.slots[self.slot].parameters
        tables = sum(each.size for each in parameters if block_of(each.name) is None) / self.size

        def rate(training: TrainingConfig) -> float:
            factor = max(1, training.embedding_rate_factor)
            return training.learning_rate * math.sqrt(1 + (factor * factor - 1) * tables)

        return max(rate(each.config.training) for each in self.policy.manifests[: self.phase.revision + 1])

    @cached_property
    def is_private(self) -> bool:
        """Whether only one of the run's several paths uses the module."""
        return len(self.shard_tokens) == 1 < self.phase.paths

    @cached_property
    def milestone_tokens(self) -> float:
        """The tokens of all paths together between two milestones. It stays as it is when a run is lengthened."""
        config = self.policy.run.body.config
        whole, milestones = config.whole_tokens, config.training.milestones
        return whole // milestones or 1 if milestones else math.inf

    @cached_property
    def codec(self) -> Codec:
        return CODECS[self.config.outer.payload]

    @cached_property
    def merge_codec(self) -> Codec:
        return self.codec.for_merges

    def codec_of(self, offered: Input) -> Codec:
        return self.merge_codec if isinstance(offered, Bundle) else self.codec

    @cached_property
    def outer(self) -> OuterOptimiser:
        return outer_optimiser(self.config.outer)

    @cached_property
    def payload_size(self) -> int:
        return self.codec.size(self.size)

    @cached_property
    def update_size(self) -> int:
        """The bytes of a merged update, and of a partial merge's payload."""
        return self.merge_codec.size(self.size)

    @cached_property
    def sent_sizes(self) -> tuple[int, int]:
        return self.payload_size, self.update_size

    def digest_of(self, state: State, round: int) -> Blob:
        """Return the digest of the state after a round.

        Only a snapshot is ever fetched by it. Any other state is computed from files that have such a hash, so a
        checksum is enough to show that holders agree. Runs of format 1 hash every state.
        """
        is_hashed = self.policy.run.version == 1 or round % SNAPSHOT_EVERY_COMMITS == 0
        return state.digest() if is_hashed else state.checksum()

    @cached_property
    def state_size(self) -> int:
        return self.outer.state_size(self.size)

    @cached_property
    def token_cap(self) -> int:
        return self.weighed_tokens if self.version == 1 else self.config.token_cap

    @cached_property
    def weighed_tokens(self) -> int:
        return WEIGHED_ROUNDS * self.config.round_tokens

    @cached_property
    def useful_tokens(self) -> int:
        """How far a crowd advances a path with one commit. That is a round at least, for each path that it becomes."""
        training, heirs = self.config.training, 1 if self.phase.tree else self.phase.sizes[-1] // self.phase.paths
        return max(heirs * self.config.round_tokens, -(-training.tokens_per_path // training.least_rounds))

    def useful_to(self, path: int) -> int:
        """Return the most tokens of a crowd that advance this path in one commit."""
        load = self.phase.load_of(path)
        return max(self.config.round_tokens, -(-self.useful_tokens * load.numerator // load.denominator))

    @cached_property
    def _path_parameters(self) -> int:
        return self.config.model.path_parameters

    def fresh_tokens(self, path: int) -> int:
        """Return how many of a commit's tokens a path can take without learning its shard by heart.

        A crowd's mean has less noise, so it fits the shard more closely. That does no harm over a few epochs, and
        over more the larger the shard is beside the model.
        """
        if self.config.data.allow_local:  # the shard is only a sample, and each trainer may bring text
            return MAX_COMMIT_INPUTS * self.token_cap
        shard, parameters = self.phase.shard_tokens(path), self._path_parameters
        harmless = HARMLESS_EPOCHS * shard * max(shard, parameters) // parameters
        return max(self.useful_to(path), self.useful_tokens * harmless // self.config.training.tokens_per_path)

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
