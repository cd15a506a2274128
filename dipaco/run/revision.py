"""A change to how a run trains. Revisions are numbered, and each commit names the one under which it was made."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from pydantic import Field

from dipaco.run.config import Config
from dipaco.run.errors import Invalid
from dipaco.run.manifest import Manifest, Shard
from dipaco.run.model_config import MAX_PATHS
from dipaco.run.schema import Count, Hash, Name, Positive, Schema
from dipaco.run.store import Blob
from dipaco.run.topology import topology_of

MAX_REVISIONS = 200
RunState = Literal["running", "paused", "ended"]
AMENDABLE = (
    "training.tokens_per_path",
    "training.learning_rate",
    "training.schedule",
    "training.weight_decay",
    "training.clip_norm",
    "training.inner_steps",
    "training.round_seconds",
    "training.stay_rounds",
    "training.least_rounds",
    "outer.learning_rate",
    "outer.momentum",
    "outer.momentum_quorum",
    "outer.sqrt_paths",
    "outer.weigh_shards",
    "curriculum.cycles",
    "curriculum.growth",
    "growth.at",
)
"""Any other setting is built into the stored weights, payloads or token files, or decides who may take part."""
_WITH_NEW_SHARDS = ("router.", "model.experts", "growth.experts")


class Sharding(Schema):
    router: Blob
    index: Blob
    shards: tuple[Shard, ...] = Field(min_length=1, max_length=MAX_PATHS)


class Point(Schema):
    round: Count
    commit: Hash


class Rollback(Schema):
    """Commits of earlier revisions beyond these points are void."""

    paths: Positive
    points: dict[Name, Point]


class Revision(Schema):
    number: int = Field(ge=1, le=MAX_REVISIONS)
    config: Config
    state: RunState = "running"
    sharding: Sharding | None = None
    rollback: Rollback | None = None
    ended_ms: Count | None = Field(default=None, exclude_if=lambda time: time is None)  # if the swarm was told at once


def revised(manifest: Manifest, revision: Revision) -> Manifest:
    """Raises if it changes what can't change."""
    old, new = manifest.config, revision.config
    for name in changed_settings(old, new):
        if name not in AMENDABLE and not (revision.sharding and name.startswith(_WITH_NEW_SHARDS)):
            raise Invalid(f"an amendment that changes {name}")
    if new.shapes[: len(old.shapes)] != old.shapes:
        raise Invalid("an amendment that undoes a split")
    slots = manifest.topology.slots
    if rollback := revision.rollback:
        every = (topology_of(slots, old.shapes[:end]) for end in range(1, len(old.shapes) + 1))
        if not any(len(each.paths) == rollback.paths and set(each.modules()) == set(rollback.points) for each in every):
            raise Invalid("an amendment that goes back to modules that the run never had")
    changes = {"config": new, "topology": topology_of(slots, new.shapes), **dict(revision.sharding or {})}
    return Manifest.parse(manifest.model_copy(update=changes).encode())


def changed_settings(old: Config, new: Config) -> list[str]:
    before, after = (dict(_settings(each.model_dump())) for each in (old, new))
    return [name for name in before | after if before.get(name) != after.get(name)]


def _settings(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in table.items():
        yield from _settings(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]
