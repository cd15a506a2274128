"""What peers sign: contributions, partial merges and commits."""

from pydantic import Field

from dipaco.run.config import MAX_COMMIT_INPUTS
from dipaco.run.schema import Count, Hash, Name, Positive, Schema
from dipaco.run.signed import Signed
from dipaco.run.store import Blob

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


class Partial(Schema):
    """A cell's merge of some inputs, which a merge further up takes as one."""

    run: Hash
    module: Name
    inputs: tuple[Hash, ...] = Field(min_length=2, max_length=MAX_COMMIT_INPUTS)
    crowd_tokens: dict[int, Count]  # what all trainers of each of its paths are expected to bring to the commit
    payload: Blob


class Commit(Schema):
    """One outer step of one module."""

    run: Hash
    module: Name
    round: Positive
    parent: Hash
    time_ms: Count
    lock_step: bool
    inputs: tuple[Hash, ...] = Field(min_length=1, max_length=MAX_COMMIT_INPUTS)
    update: Blob
    state: Blob  # its id is the module's digest


class Head(Schema):
    """The end of a log, with all that fork choice reads."""

    commit: Hash
    round: Count
    tokens: Count
    digest: Hash
