"""The facts about one node, for its own screen and its metrics. Read them on the node's event loop."""

import asyncio
from dataclasses import dataclass

from dipaco.averaging.log import Log
from dipaco.peer.handle import CreditRank, NodeHandle
from dipaco.peer.node import Node
from dipaco.peer.notices import Outcome
from dipaco.run.heartbeat import Reach
from dipaco.run.store import Blob
from dipaco.storage.progress import credit_table

MOST_MODULES = 32
LEAST_PAUSE_SECONDS = 5


@dataclass(frozen=True)
class DownloadProgress:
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
    path_tokens: dict[str, int]  # each one's progress toward `tokens_per_path`, as far as it has heard
    tokens_per_path: int
    share_done: float  # of the run's tokens
    rounds: dict[str, int]  # of the modules that it holds
    tokens_per_second: int
    tokens_merged: int  # this and the next three: since it started
    tokens_lost: int
    contributions_sent: int
    contributions_merged: int
    outcomes: list[Outcome]  # newest first
    downloads: list[DownloadProgress]
    notices: tuple[str, ...]

    @classmethod
    def of(cls, node: Node) -> "OwnStatus":
        folder, presence, ledger = node.context.folder, node.heartbeat.presence, node.context.notices.ledger
        progress, target = node.progress.by_path(), folder.config.training.tokens_per_path
        done = sum(min(each, target) * folder.phase.load_of(path) for path, each in enumerate(progress))
        return cls(
            run=folder.id,
            id=node.context.id,
            role=presence.role,
            activity=presence.activity,
            device=presence.device,
            reach=node.context.host.network.reach,
            peers_in_sight=len(node.membership.others()),
            path_tokens=dict(zip((path.name for path in folder.topology.paths), progress, strict=True)),
            tokens_per_path=target,
            share_done=float(done / (target * len(progress))),
            rounds={module: replica.log.round for module, replica in node.replicas.items()},
            tokens_per_second=presence.tokens_per_second,
            tokens_merged=ledger.tokens_merged(folder.manifest.topology.modules()),
            tokens_lost=node.context.notices.tokens_lost,
            contributions_sent=ledger.sent,
            contributions_merged=ledger.merged,
            outcomes=ledger.latest(),
            downloads=_downloads_of(node),
            notices=node.context.notices.current(),
        )


def _downloads_of(node: Node) -> list[DownloadProgress]:
    fetcher = node.fetcher
    found = [DownloadProgress(_kind_of(node, blob), done, blob.size) for blob, done in fetcher.downloads.progress()]
    base = fetcher.base.progress() if fetcher.base else None
    return [DownloadProgress("the base model", *base), *found] if base else found


def _kind_of(node: Node, blob: Blob) -> str:
    if blob in node.context.folder.manifest.initial_weights():
        return "first weights"
    return "data" if blob.id in node.fetcher.file_numbers else "others' work"


async def follow_credit_rank(handle: NodeHandle) -> None:
    """Keep a volunteer's credit and rank up to date. That takes every module's log, so a large model goes without."""
    node, logs, due = None, dict[str, Log](), 0.0
    while True:
        await asyncio.sleep(LEAST_PAUSE_SECONDS)
        if handle.node is not node:
            node, logs = handle.node, {}
        if node is None or len((context := node.context).folder.modules) > MOST_MODULES or context.now() < due:
            continue
        if not node.membership.sees_the_run:
            node.membership.request_survey()
            continue
        for module in context.folder.modules:
            replica = node.replicas.get(module)
            logs[module] = replica.log if replica else await node.progress.best_log(module, logs.get(module))
        table = credit_table(context.folder.topology, logs)
        ranks = (
            CreditRank(row.tokens, rank, len(table)) for rank, row in enumerate(table, 1) if context.id in row.keys
        )
        handle.credit_rank, due = next(ranks, None), context.now() + context.config.training.round_seconds / 3
