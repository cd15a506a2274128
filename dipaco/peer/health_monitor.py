"""Has a node say so when the logs show that the run has diverged."""

import asyncio
import logging

from dipaco.averaging.log import Log
from dipaco.averaging.rules import Rules
from dipaco.peer.node import Node
from dipaco.peer.rpc_client import fetch_best_log
from dipaco.storage.divergence import Health, HealthReader

logger = logging.getLogger(__name__)
LOOKS_IN_A_ROUND = 2


def _held_logs(node: Node) -> dict[str, Log] | None:
    """None unless it holds all modules of the first slot. A few of them may rest on one trainer's word."""
    logs = {module: held.holder.log for module, held in node.modules.items() if held.advertised}
    return logs if all(module in logs for module, slot in node.folder.modules.items() if slot == 0) else None


async def watch_health(node: Node) -> None:
    gauge, heads = HealthReader(), None
    while True:
        if (logs := _held_logs(node)) and heads != (heads := [log.head for log in logs.values()]):
            _tell(node, await asyncio.to_thread(gauge.read, logs))
        await asyncio.sleep(node.folder.config.training.round_seconds / LOOKS_IN_A_ROUND)


async def check_health(node: Node) -> None:
    """At the end of the run, with other nodes' logs where it holds none."""
    logs = {module: held.holder.log for module, held in node.modules.items() if held.advertised}
    for module in (each for each, slot in node.folder.modules.items() if slot == 0):
        known = logs.get(module) or Log(Rules.of(node.folder.phase, module))
        logs[module] = await fetch_best_log(node.host.network, node.peer_table, known)
    _tell(node, await asyncio.to_thread(HealthReader().read, logs))


def ending_of(node: Node | None) -> str:
    """After `check_health`."""
    return "is over, and has diverged" if node and node.health and node.health.diverged else "is complete"


def _tell(node: Node, health: Health) -> None:
    if health.alarm and not (node.health and node.health.alarm == health.alarm):
        logger.warning("%s", health.alarm)
    elif node.health and node.health.diverged and not health.diverged:
        logger.info("Held-out loss has recovered.")
    node.health = health
