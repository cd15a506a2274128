"""A phase is a run between two changes: one revision of its settings, and one number of paths.

A split adds paths and modules, and renames none. A new module's log starts with the commits of the one that it was
split from, so splitting needs no agreement beyond the logs' own choice of branch.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property
from itertools import chain

from dipaco.run.config import Config, GrowthConfig
from dipaco.run.errors import Invalid
from dipaco.run.manifest import ShardIndex
from dipaco.run.messages import Entry
from dipaco.run.policy import Policy, Rollback, RunState, changed_settings
from dipaco.run.store import Blob
from dipaco.run.topology import topology_of
from dipaco.run.tree import apportion


class Phase:
    def __init__(self, policy: Policy, paths: int | None = None, revision: int | None = None) -> None:
        """Default to the latest revision, after its last split."""
        self.policy = policy
        self.revision = len(policy.revisions) if revision is None else revision
        if self.revision > len(policy.revisions):
            raise Invalid(f"the run's revision {self.revision}, which hasn't arrived here")
        self.revisions = policy.revisions[: self.revision]
        self.manifest = policy.manifests[self.revision]  # its topology and shards are those after the last split
        self.sizes = self.manifest.config.path_counts
        self.tree = self.manifest.config.tree
        self.paths = self.sizes[-1] if paths is None else paths
        if self.paths not in self.sizes:
            raise Invalid(f"{self.paths:,} paths, which the run never has")
        self._splits = self.sizes.index(self.paths)
        self.topology = topology_of(self.manifest.topology.slots, self.manifest.config.shapes[: self._splits + 1])
        self.modules = self.topology.modules()
        self.state: RunState = self.revisions[-1].state if self.revisions else "running"
        self._others = {(self.revision, self.paths): self}

    def other(self, revision: int, paths: int) -> "Phase":
        """Return another phase of the same run."""
        if (revision, paths) not in self._others:
            self._others[revision, paths] = Phase(self.policy, paths, revision)
        return self._others[revision, paths]

    @property
    def outdated(self) -> bool:
        """Whether the policy has revisions that this phase lacks."""
        return self.policy.revisions != self.revisions

    @cached_property
    def config(self) -> Config:
        """The settings in this phase. A path that has yet to split trains on the tokens of all that it will become."""
        final, share = self.manifest.config, self.sizes[-1] // self.paths
        if self.tree:
            whole = {name: getattr(final.training, name) for name in ("tokens_per_path", "warmup_steps")}
            training = final.training.model_copy(update={name: each // self.paths for name, each in whole.items()})
            model = final.model.model_copy(update={"experts": (self.paths,)})
            return final.model_copy(update={"model": model, "training": training, "growth": GrowthConfig()})
        if share == 1:
            return final
        scaled = ("tokens_per_path", "warmup_steps", "trainers_per_path")
        training = final.training.model_copy(update={name: share * getattr(final.training, name) for name in scaled})
        model = final.model.model_copy(update={"experts": final.shapes[self._splits]})
        growth = GrowthConfig(at=final.growth.at[: self._splits], experts=final.shapes[: self._splits])
        return final.model_copy(update={"model": model, "training": training, "growth": growth})

    @property
    def target(self) -> int:
        """The tokens up to which each path is to be trained."""
        return self.config.training.tokens_per_path if self.state == "running" else 0

    @property
    def splits_ahead(self) -> list[tuple[int, int]]:
        """For each scheduled split, the tokens that each present path must have, and the paths from then on."""
        if self.tree:
            return []
        shares, whole = self.manifest.config.growth.at[self._splits :], self.config.training.tokens_per_path
        return list(zip((int(share * whole) for share in shares), self.sizes[self._splits + 1 :], strict=True))

    @property
    def earliest_split(self) -> int:
        """With a tree, the tokens that the one path must have before it may split."""
        return int(self.manifest.config.growth.at[0] * self.config.training.tokens_per_path)

    def is_last(self, chosen: int) -> bool:
        """Return whether no split is to come. With a tree, that depends on how many paths the logs have `chosen`."""
        return self.paths >= (max(chosen, self.tree.ordered) if self.tree else self.sizes[-1])

    def paths_due(self, progress: int, chosen: int = 1) -> int:
        """Return how many paths the run should have at this progress.

        A schedule advances by one split at most: progress before a split is a mean, which says nothing of the slowest
        new path.
        """
        if self.tree:
            may_split = self.paths > 1 or progress >= self.earliest_split
            return max(self.paths, chosen, self.tree.ordered) if may_split else 1
        return next((paths for tokens, paths in self.splits_ahead[:1] if progress >= tokens), self.paths)

    def ancestor(self, path: int, paths: int) -> int:
        """Return the path that this one is split from, or is, at a time when the run has so many."""
        return self.tree.ancestor(path, paths) if self.tree else path % paths

    def heirs(self, path: int, paths: int) -> Sequence[int]:
        """Return the paths that one of this phase has become by the time that the run has so many."""
        if self.tree:
            return [each for each in range(paths) if self.tree.ancestor(each, self.paths) == path]
        return range(path, paths, self.paths)

    @cached_property
    def _shares(self) -> Sequence[int]:
        return self.tree.shares_of(self.paths) if self.tree else [1] * self.paths

    @cached_property
    def _loads(self) -> Sequence[Fraction]:
        total = sum(self._shares)
        return [Fraction(share * self.paths, total) for share in self._shares]

    def load_of(self, path: int) -> Fraction:
        """Return a path's work as a multiple of the mean. So many tokens advance it by one, so all end together."""
        return self._loads[path]

    def tokens_at(self, path: int, progress: int) -> int:
        """Return how many of the run's tokens a path's progress stands for."""
        return math.ceil(progress * self.load_of(path))

    @cached_property
    def trainers(self) -> list[int]:
        """Each path's trainers under `train`."""
        each = self.config.training.trainers_per_path
        return apportion(self._shares, each) if self.tree else [each] * self.paths

    def shards_of(self, path: int) -> Sequence[int]:
        """Return the shards that a path trains on, which are those of all the paths that it will split into."""
        return self.heirs(path, self.sizes[-1])

    def shard_tokens(self, path: int) -> int:
        return sum(self.manifest.shards[shard].tokens for shard in self.shards_of(path))

    def probes_of(self, path: int) -> list[Blob]:
        return [self.manifest.shards[shard].probe for shard in self.shards_of(path)]

    def buckets_of(self, index: ShardIndex, path: int) -> dict[int, Sequence[Blob]]:
        """Return a path's token files, by sequence length."""
        shards = [index.paths[shard] for shard in self.shards_of(path)]
        lengths = sorted(set(chain(*shards)))
        return {length: [file for shard in shards for file in shard.get(length, ())] for length in lengths}

    def module_in(self, other: "Phase", module: str) -> str:
        """Return a module's counterpart in another phase: the one that it was split from, or that keeps its name."""
        path = next(number for number, each in enumerate(self.topology.paths) if module in each.modules)
        return other.topology.paths[self.ancestor(path, other.paths)].modules[self.modules[module]]

    @cached_property
    def rollbacks(self) -> dict[int, Rollback]:
        return {each.number: each.rollback for each in self.revisions if each.rollback}

    @cached_property
    def since(self) -> int:
        """The revision of the latest rollback, or 0. Work from before it is void."""
        return max(self.rollbacks, default=0)

    @property
    def first_paths(self) -> int:
        """The number of paths at the start, or just after the latest rollback."""
        return self.rollbacks[self.since].paths if self.since else self.sizes[0]

    def paths_shown_by(self, head: Entry, module: str | None) -> int:
        """Return the fewest paths that the run can have, given the head of a module's stored log."""
        body = head.body
        if body.revision < self.since and head.id not in (p.commit for p in self.rollbacks[self.since].points.values()):
            return 1  # it is left from before the run was taken back
        born = next((size for size in self.sizes if module in self.other(self.revision, size).modules), 1)
        return max(born, body.paths if body.paths in self.sizes else 1)


def describe_changes(before: Phase, after: Phase) -> list[str]:
    changes = []
    if after.since != before.since:
        changes.append("The run is taken back to a milestone.")
    if added := after.manifest.added != before.manifest.added:
        changes.append("Text is added.")
    if after.manifest.router != before.manifest.router or (after.manifest.index != before.manifest.index and not added):
        changes.append("The documents are divided anew.")
    changed = changed_settings(before.manifest.config, after.manifest.config)
    if names := [name for name in changed if not name.startswith("growth.tree.")]:  # which is no setting
        changes.append(f"Changed: {', '.join(names)}.")
    if after.state != before.state:
        changes.append(f"The run is {after.state}.")
    if after.paths > before.paths:
        changes.append(f"The experts have split, into {after.paths:,} paths.")
    return changes
