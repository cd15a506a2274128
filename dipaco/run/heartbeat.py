"""The heartbeat, which is a node's record on the DHT. All of it is the node's own claim, and only logs are proof."""

from collections.abc import Mapping
from typing import Annotated, Literal
from weakref import WeakKeyDictionary

from pydantic import Field

from dipaco.run.cells import MAX_DEPTH, NODES, Cell, Priority, cell_on_route, priority_in
from dipaco.run.certificates import CertificateText
from dipaco.run.manifest import MAX_SHARD_FILES
from dipaco.run.messages import Head
from dipaco.run.schema import Advisory, Count, Hash, Message, Name, PeerId, on_the_wire
from dipaco.run.signed import Signed

MAX_ADDRESSES = 8
MAX_NOTICES = 6
MAX_LINE = 400
MAX_PROVEN = 16
MAX_DOUBTS = 32
Line = Annotated[str, Field(max_length=MAX_LINE)]
Depth = Annotated[int, Field(ge=0, le=MAX_DEPTH)]
Bits = Annotated[str, Field(pattern=r"^[0-9a-f]+$")]  # one for each of the run's files
Reach = Literal["direct", "relayed", "none"]
"""How other nodes can dial a node."""
Doubt = Literal["suspect", "probes", "hearsay", "evidence"]
"""A node suspects a key, or else bans it on one of three grounds."""


class Holding(Advisory):
    """What a node reports of one module that it holds."""

    head: Head
    contributing: Annotated[bool, on_the_wire("feeding")]  # proposers should wait for this holder's contribution
    tokens_by_path: dict[int, Count]
    crowds: dict[int, Count] = Field(default_factory=dict)  # each path's trainers in the head commit
    bound: bool = True  # it trains the module or must keep it, so others may let go of theirs
    depth: Depth = 0  # of its cell in the module's tree
    height: Depth = 0  # levels of trainers below that cell


class Heartbeat(Message, Advisory):
    """A node's signed report of its addresses, modules, files and activity."""

    KIND = "heartbeat"
    run: Hash
    expires_ms: Count
    role: Literal["volunteer", "bootstrap"]
    started_ms: Count = 0  # tells apart two processes with one key
    stage: Literal["running", "complete", "gone"] = "running"
    addresses: tuple[Line, ...] = Field(default=(), max_length=MAX_ADDRESSES)
    reach: Reach = "direct"
    depth: Depth = 0  # of its cell in the tree of all nodes
    holdings: dict[Name, Holding] = Field(default_factory=dict)
    revision: Count = 0
    paths: Count = 0  # that the run has, as far as it knows
    index: str = Field(default="", max_length=8)  # after a resharding, marks the index that its file bits follow
    file_count: int = Field(default=0, ge=0, le=2 * MAX_SHARD_FILES)  # of the run
    files: Bits = "0"
    bound_files: Bits = "0"
    base_files: Bits = Field(default="0", exclude_if=lambda bits: bits == "0")  # those of the base that it serves
    keep_bytes: Count = 0
    path: Count | None = None
    path_since_ms: Count = 0
    activity: Line = ""
    notices: tuple[Line, ...] = Field(default=(), max_length=MAX_NOTICES)
    device: Line = ""
    tokens_per_second: Count = 0
    tokens_lost: Count = 0
    sent_bytes: Count = 0
    received_bytes: Count = 0
    certificate: Annotated[CertificateText | None, on_the_wire("card")] = None
    policy: Annotated[str, on_the_wire("charter")] = Field(default="", max_length=16)  # its `Policy.digest`
    proven: tuple[Annotated[str, Field(max_length=8)], ...] = Field(
        default=(), max_length=MAX_PROVEN
    )  # ends of cheats' ids
    doubts: dict[PeerId, Doubt] = Field(default_factory=dict, max_length=MAX_DOUBTS)


def node_priority(role: str, keep_bytes: int) -> int:
    """Rank a node in the tree of all nodes: bootstrap nodes first, then the largest disk budgets.

    Whatever no lower cell has room to keep is left to the cells above.
    """
    return keep_bytes + (1 << 64) * (role == "bootstrap")


_cells_by_heartbeat: WeakKeyDictionary[Signed[Heartbeat], Mapping[Cell, Priority]] = WeakKeyDictionary()


def cells_of(heartbeat: Signed[Heartbeat]) -> Mapping[Cell, Priority]:
    """Return the cells that a node says it is in, with its priority in each. Among holders, trainers come first."""
    if (cells := _cells_by_heartbeat.get(heartbeat)) is None:
        cells = _cells_by_heartbeat[heartbeat] = _find_cells(heartbeat)
    return cells


def _find_cells(heartbeat: Signed[Heartbeat]) -> Mapping[Cell, Priority]:
    peer, body = heartbeat.signer, heartbeat.body
    if body.stage == "gone":
        return {}
    cells = {
        cell_on_route(NODES, peer, body.depth): priority_in(NODES, peer, node_priority(body.role, body.keep_bytes))
    }
    for module, holding in body.holdings.items():
        cells[cell_on_route(module, peer, holding.depth)] = priority_in(module, peer, holding.contributing)
    return cells
