"""What peers sign: contributions, partial merges and commits."""

from typing import Annotated

from pydantic import Field

from dipaco.run.cards import CardText
from dipaco.run.config import MAX_COMMIT_INPUTS
from dipaco.run.schema import Advisory, Count, Hash, Message, Name, Positive, Schema
from dipaco.run.signed import Signed
from dipaco.run.store import Blob

Author = tuple[str, int]
"""A key and its lane."""
Loss = Annotated[float, Field(ge=0, le=1e6)]
Norm = Annotated[float, Field(ge=0, le=1e12)]
Weights = tuple[Annotated[float, Field(ge=0, le=1)], ...]
"""What each input's payload is multiplied by."""


class Contribution(Message):
    """One trainer's change to one module."""

    KIND = "contribution"
    run: Hash
    module: Name
    lane: Count  # 0 in a swarm; under `train`, tells the organiser's trainers apart
    sequence: Positive
    life: Count  # changes whenever its signer may have forgotten what it signed before
    base: Hash  # the commit that the trainer had taken up
    base_round: Count
    revision: Count = 0
    path: Count
    steps: Positive
    tokens: Positive
    loss: Loss
    held_out_loss: Loss | None = None  # of the trainer's own weights, now and then
    payload: Blob
    norm: Norm
    card: CardText | None = None  # until the log has it


def author_of(contribution: Signed[Contribution]) -> Author:
    return contribution.signer, contribution.body.lane


def life_at(now: float) -> int:
    return int(now * 1_000_000)


class Partial(Message):
    """A cell's merge of some inputs, which a merge further up takes as one."""

    KIND = "partial"
    run: Hash
    module: Name
    inputs: tuple[Hash, ...] = Field(min_length=2, max_length=MAX_COMMIT_INPUTS)
    weights: Weights
    payload: Blob
    norm: Norm


class Usual(Schema):
    """The size of an ordinary contribution, at one commit."""

    tokens: Positive
    norm: float = Field(gt=0)
    best_norm: float = Field(gt=0)  # the highest that anyone gets from that many tokens
    rates: dict[int, float] = Field(default_factory=dict, exclude_if=lambda rates: not rates)  # of paths, where lower


class Commit(Message):
    """One outer step of one module."""

    KIND = "commit"
    run: Hash
    module: Name
    round: Positive
    parent: Hash
    rules: Positive = 1  # the version that it follows
    revision: Count = 0
    paths: Positive  # that the run had
    time_ms: Count
    life: Count
    lock_step: bool
    checkpoint: bool = False  # of synchronous training: the update is the change itself, in float32
    inputs: tuple[Hash, ...] = Field(min_length=1, max_length=MAX_COMMIT_INPUTS)
    usual: Usual
    weights: Weights
    update: Blob
    state: Blob  # its id is the module's digest
    card: CardText | None = None  # unless the run is open


class Head(Advisory):
    """The end of a log, with all that fork choice reads."""

    commit: Hash
    round: Count
    completed_ms: Count | None = None  # when all of the module's paths had their tokens
    merit: Count  # the counted tokens, less those beyond a path's end
    tokens: Count
    digest: Hash
