"""What the protocol asks of the world. A driver performs each action and, for a `Job`, reports how it went."""

from dataclasses import dataclass

from dipaco.averaging.log import Log
from dipaco.run.messages import Contribution, Head
from dipaco.run.signed import Signed
from dipaco.run.store import Blob


@dataclass(frozen=True)
class FetchPayload:
    """Store a contribution's payload and check that it decodes."""

    contribution: Signed[Contribution]
    sources: tuple[str, ...]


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
    inputs: tuple[Signed[Contribution], ...]


@dataclass(frozen=True)
class Merged:
    update: Blob
    state: Blob


@dataclass(frozen=True)
class Adopt:
    """Rebuild the state at the head of `log`, check it, and save `log` in place of `previous`."""

    log: Log
    previous: Log
    merged_here: bool = False  # so there is no merge to recompute


@dataclass(frozen=True)
class Offer:
    """Tell a peer of our contribution. It may be lost, so it is repeated."""

    peer: str
    contribution: Signed[Contribution]


@dataclass(frozen=True)
class Announce:
    """Tell a peer of our head. It may be lost, as heartbeats say the same."""

    peer: str
    head: Head


@dataclass(frozen=True)
class Say:
    """Tell the person who runs this peer."""

    text: str


Job = FetchPayload | FetchLog | FetchBlobs | Merge | Adopt
Action = Job | Offer | Announce | Say
