"""A node starts by getting the index, which lists the run's files."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from dipaco.dht.wire import PeerFailed
from dipaco.peer.peer_table import heartbeat_seconds, revisions_in_use
from dipaco.peer.rpc_client import learn_amendments
from dipaco.run.cells import NODES, Cell
from dipaco.run.errors import Missing

if TYPE_CHECKING:
    from dipaco.peer.node import Node

NO_INDEX = "If it lasts, the organiser must run `dipaco-peer bootstrap` on the folder with the shards."


async def read_index(node: "Node", initial_peers: Sequence[str]) -> bool:
    """Returns False if the node is to start again instead, under another revision."""
    while not node.file_numbers:
        try:
            node.file_numbers.update({blob.id: number for number, blob in enumerate(node.folder.files)})
        except Missing:
            await node.heartbeat.read([Cell(NODES)])
            if any(beat.policy not in ("", node.folder.policy.digest) for beat in node.peer_table.live.values()):
                await learn_amendments(node.host.network, initial_peers, node.gossip.amend)  # for mirrors
            if node.folder.moved_on().phase.revision != node.folder.phase.revision:  # its index may be gone
                return False
            peers = node.host.random.sample(list(node.peer_table.live), len(node.peer_table.live))
            try:
                await node.fetch(node.folder.manifest.index, peers)
            except PeerFailed as error:
                if await _fetch_index_in_use(node, peers):
                    return False
                node.notices.say("index", f"Waiting for the run's index: {error}. {NO_INDEX}")
                await asyncio.sleep(heartbeat_seconds(node.folder.config))
                await node.host.network.seek(node.company.reachable())
                await node.keep_up_network()
    return True


async def _fetch_index_in_use(node: "Node", peers: Sequence[str]) -> bool:
    """If nobody serves the latest shards, the swarm keeps to earlier ones, and so does a newcomer."""
    policy = node.folder.policy
    for revision in revisions_in_use(policy, node.peer_table.live.values()):
        with suppress(PeerFailed):
            await node.fetch(policy.manifests[revision].index, peers)
            break
    return node.folder.moved_on().phase.revision != node.folder.phase.revision
