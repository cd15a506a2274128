"""Bare `Network`s on loopback, and heartbeats for them to store."""

import time
from contextlib import asynccontextmanager

from dipaco.dht.daemon import Listening
from dipaco.dht.network import Network
from dipaco.run.cells import NODES, Cell
from dipaco.run.heartbeat import Heartbeat
from dipaco.run.signed import sign
from tests.support.processes import LOOPBACK


@asynccontextmanager
async def serving(handler=None, identity=None):
    async with Network(Listening(identity, [LOOPBACK])) as network:
        if handler:
            await network.serve(handler)
        yield network


RUN = "a" * 64
ROOT = [Cell(NODES)]


def heartbeat(author, lifetime=60, role="volunteer", run=RUN, **fields):
    return sign(author, Heartbeat(run=run, expires_ms=int((time.time() + lifetime) * 1000), role=role, **fields))


def daemon_of(network):
    return network._upkeep.link.daemon
