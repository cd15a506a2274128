"""A node starts by getting the index, which lists the run's files."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from dipaco.dht.wire import PeerFailed
from dipaco.peer.swarm.contact import learn_amendments
from dipaco.peer.swarm.roster import heartbeat_seconds
from dipaco.peer.swarm.shards_in_use import revisions_in_use
from dipaco.run.cells import NODES, Cell
from dipaco.run.errors import Missing

if TYPE_CHECKING:
    from dipaco.peer.swarm.node import Node

NO_INDEX = "If it lasts, the organiser must run `dipaco-peer bootstrap` on the folder with the shards."


async def read_index(node: "Node", initial_peers: Sequence[str]) -> bool:
    """Returns False if the node is to start again instead, under another revision."""
    while not node.file_numbers:
        try:
            node.file_numbers.update({blob.id: number for number, blob in enumerate(node.folder.files)})
        except Missing:
            await node.pulse.read([Cell(NODES)])
            if any(beat.charter not in ("", node.folder.charter.digest) for beat in node.roster.live.values()):
                await learn_amendments(node.host.network, initial_peers, node.bulletin.amend)  # for mirrors
            if node.folder.moved_on().phase.revision != node.folder.phase.revision:  # its index may be gone
                return False
            peers = node.host.random.sample(list(node.roster.live), len(node.roster.live))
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
    charter = node.folder.charter
    for revision in revisions_in_use(charter, node.roster.live.values()):
        with suppress(PeerFailed):
            await node.fetch(charter.manifests[revision].index, peers)
            break
    return node.folder.moved_on().phase.revision != node.folder.phase.revision
