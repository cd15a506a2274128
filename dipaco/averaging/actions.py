"""The actions that the protocol asks its driver to perform. For a `Job`, the driver also reports how it went."""

from dataclasses import dataclass
from typing import Literal

from dipaco.averaging.log import Log
from dipaco.averaging.weighing import Weighing
from dipaco.run.events import Topic
from dipaco.run.evidence import Evidence
from dipaco.run.messages import Contribution, Head, Input
from dipaco.run.signed import Signed
from dipaco.run.store import Blob


@dataclass(frozen=True)
class FetchPayload:
    """Store an input's payload and check it. The result is what is wrong with it, if anything."""

    input: Input
    sources: tuple[str, ...]


@dataclass(frozen=True)
class Screen:
    """Decide whether to merge an input. The result is an `Admission`."""

    log: Log
    input: Input


Admission = Literal["admitted", "refused", "undecided"]
"""A holder that has no way to judge an input is undecided, and leaves it for others to merge."""


@dataclass(frozen=True)
class Audit:
    """Probe some of what a log has after this round, before we follow it. Findings go to the node's `Reputation`."""

    log: Log
    after_round: int


@dataclass(frozen=True)
class FetchLog:
    """Get a peer's log. The result is a `Log`; `known` saves fetching what we have."""

    peer: str
    known: Log


@dataclass(frozen=True)
class FetchBlobs:
    """Store those of these blobs that are not stored yet."""

    blobs: tuple[Blob, ...]
    sources: tuple[str, ...]


@dataclass(frozen=True)
class Merge:
    """Merge the inputs onto the log's head and store the update. The result is `Merged`."""

    log: Log
    inputs: tuple[Input, ...]
    weighing: Weighing


@dataclass(frozen=True)
class Merged:
    """The result of a `Merge`: the stored update, and the digest of the state that it leads to."""

    update: Blob
    state: Blob


@dataclass(frozen=True)
class MergePart:
    """Merge a cell's inputs for the cell above, and store the payload. The result is a `MergedPart`."""

    log: Log
    inputs: tuple[Input, ...]
    weighing: Weighing


@dataclass(frozen=True)
class MergedPart:
    """The result of a `MergePart`."""

    payload: Blob
    norm: float


@dataclass(frozen=True)
class Adopt:
    """Rebuild the state at the head of `log`, check it, and save `log` in place of `previous`.

    The result is the `Evidence` against any partial merges in it.
    """

    log: Log
    previous: Log
    merged_here: bool = False  # so there is no merge to recompute


@dataclass(frozen=True)
class Offer:
    """Tell a peer of an input that we have. It may be lost, so it is repeated."""

    peer: str
    input: Input


@dataclass(frozen=True)
class Announce:
    """Tell a peer of our head. It may be lost, as heartbeats say the same."""

    peer: str
    head: Head


@dataclass(frozen=True)
class Accuse:
    """Convict a key, and pass the evidence on. It has been checked."""

    evidence: Evidence


@dataclass(frozen=True)
class Notify:
    """Tell the node's user. If the topic is a trouble, `status` also shows the text, until the next on that topic."""

    text: str
    topic: Topic = Topic.ROUND
    lost: Signed[Contribution] | None = None
    merged: Signed[Contribution] | None = None
    counted: int | None = None  # how many of the merged contribution's tokens count
    remarks: tuple[str, ...] = ()  # on how it was merged


Job = FetchPayload | Screen | Audit | FetchLog | FetchBlobs | Merge | MergePart | Adopt
Action = Job | Offer | Announce | Accuse | Notify
