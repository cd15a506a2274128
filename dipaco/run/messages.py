"""What peers sign: contributions, commits and heartbeats."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from dipaco.run.config import MAX_COMMIT_INPUTS
from dipaco.run.schema import Count, Hash, Name, Positive, Schema
from dipaco.run.signed import Signed, open_signed
from dipaco.run.store import Blob

MAX_ADDRESSES = 8
Line = Annotated[str, Field(max_length=400)]
Reach = Literal["direct", "relayed", "none"]
"""How other nodes can dial a node."""
Author = tuple[str, int]
"""A key and its lane."""


class Contribution(Schema):
    """One trainer's change to one module."""

    run: Hash
    module: Name
    lane: Count  # 0 in a swarm; under `train`, tells the organiser's trainers apart
    sequence: Positive
    base: Hash  # the commit that the trainer had taken up
    base_round: Count
    path: Count
    steps: Positive
    tokens: Positive
    loss: float = Field(ge=0, le=1e6)
    payload: Blob


def author_of(contribution: Signed[Contribution]) -> Author:
    return contribution.signer, contribution.body.lane


class Commit(Schema):
    """One outer step of one module."""

    run: Hash
    module: Name
    round: Positive
    parent: Hash
    time_ms: Count
    lock_step: bool
    inputs: tuple[Annotated[str, Field(max_length=1000)], ...] = Field(min_length=1, max_length=MAX_COMMIT_INPUTS)
    update: Blob
    state: Blob  # its id is the module's digest


@dataclass(frozen=True)
class Entry(Signed[Commit]):
    """A commit whose inputs' signatures have been checked as well."""

    inputs: tuple[Signed[Contribution], ...] = field(compare=False)


def open_commit(raw: str | bytes) -> Entry:
    commit = open_signed(Commit, raw)
    inputs = tuple(open_signed(Contribution, text) for text in commit.body.inputs)
    return Entry(commit.id, commit.signer, commit.body, commit.text, inputs)


class Head(Schema):
    """The end of a log, with all that fork choice reads."""

    commit: Hash
    round: Count
    tokens: Count
    digest: Hash


class Holding(Schema):
    head: Head
    feeding: bool  # closers should wait for this holder's contribution
    tokens_by_path: dict[int, Count]


class Heartbeat(Schema):
    """A node's record on the DHT. All of it is the node's own word; logs are the evidence."""

    run: Hash
    expires_ms: Count
    role: Literal["volunteer", "bootstrap"]
    stage: Literal["running", "complete", "gone"] = "running"
    addresses: tuple[Line, ...] = Field(default=(), max_length=MAX_ADDRESSES)
    reach: Reach = "direct"
    holdings: dict[Name, Holding] = Field(default_factory=dict)
    files: str = Field(default="0", pattern=r"^[0-9a-f]+$")  # a bit for each of the run's files
    keeps: bool = True
    path: Count | None = None
    path_since_ms: Count = 0
    activity: Line = ""
    device: Line = ""
    tokens_per_second: Count = 0
