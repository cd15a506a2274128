"""The facts about one node, for its own screen and its metrics. Read them on the node's event loop."""

import asyncio
from dataclasses import dataclass

from dipaco.averaging.log import Log
from dipaco.averaging.rules import Rules
from dipaco.peer.handle import CreditRank, NodeHandle
from dipaco.peer.node import Node
from dipaco.peer.notices import Outcome
from dipaco.peer.progress import Planner
from dipaco.peer.rpc_client import fetch_best_log
from dipaco.run.heartbeat import Reach
from dipaco.run.store import Blob
from dipaco.storage.progress import credit_table

MOST_MODULES = 32
LEAST_PAUSE_SECONDS = 5


@dataclass(frozen=True)
class Download:
    what: str
    done_bytes: int
    size: int


@dataclass(frozen=True)
class OwnStatus:
    run: str
    id: str
    role: str
    activity: str
    device: str
    reach: Reach
    peers_in_sight: int
    path_tokens: dict[str, int]  # merged, as far as it has heard
    tokens_per_path: int
    rounds: dict[str, int]  # of the modules that it holds
    tokens_per_second: int
    tokens_merged: int  # this and the next three: since it started
    tokens_lost: int
    contributions_sent: int
    contributions_merged: int
    fates: list[Outcome]  # newest first
    downloads: list[Download]
    notices: tuple[str, ...]

    @classmethod
    def of(cls, node: Node) -> "OwnStatus":
        folder, presence, ledger = node.folder, node.presence, node.notices.ledger
        return cls(
            run=folder.id,
            id=node.id,
            role=presence.role,
            activity=presence.activity,
            device=presence.device,
            reach=node.host.network.reach,
            peers_in_sight=len(node.peer_table.live.keys() - {node.id}),
            path_tokens=dict(zip((path.name for path in folder.topology.paths), Planner(node).progress(), strict=True)),
            tokens_per_path=folder.config.training.tokens_per_path,
            rounds={module: held.holder.log.round for module, held in node.modules.items()},
            tokens_per_second=presence.tokens_per_second,
            tokens_merged=ledger.tokens_merged(folder.manifest.topology.modules()),
            tokens_lost=node.notices.tokens_lost,
            contributions_sent=ledger.sent,
            contributions_merged=ledger.merged,
            fates=ledger.latest(),
            downloads=[Download(_kind_of(node, blob), done, blob.size) for blob, done in node.downloads.progress()],
            notices=node.notices.current(),
        )


def _kind_of(node: Node, blob: Blob) -> str:
    if blob in node.folder.manifest.seeds:
        return "first weights"
    return "data" if blob.id in node.file_numbers else "others' work"


async def follow_standing(watch: NodeHandle) -> None:
    """Forever."""
    node, logs, due = None, dict[str, Log](), 0.0
    while True:
        await asyncio.sleep(LEAST_PAUSE_SECONDS)
        if watch.node is not node:
            node, logs = watch.node, {}
        if node is None or len(node.folder.modules) > MOST_MODULES or node.host.clock() < due:
            continue
        if not node.heartbeat.sees_the_run:
            node.heartbeat.want_survey()
            continue
        logs = {module: await _log_of(node, module, logs.get(module)) for module in node.folder.modules}
        table = credit_table(node.folder.topology, logs)
        ranks = (CreditRank(row.tokens, rank, len(table)) for rank, row in enumerate(table, 1) if node.id in row.keys)
        watch.standing, due = next(ranks, None), node.host.clock() + node.folder.config.training.round_seconds / 3


async def _log_of(node: Node, module: str, known: Log | None) -> Log:
    if held := node.modules.get(module):
        return held.holder.log
    return await fetch_best_log(node.host.network, node.peer_table, known or Log(Rules.of(node.folder.phase, module)))
