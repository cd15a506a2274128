"""Stands in for the DHT. A key lives on the nearest nodes that answer, among those that have met."""

import asyncio
from bisect import insort
from collections import defaultdict
from dataclasses import dataclass
from itertools import islice

from dipaco.dht.directory import DHT_SECONDS
from dipaco.dht.records import MAX_LIFETIME_SECONDS, after_storing
from dipaco.dht.servers import REPLICAS
from dipaco.run.schema import hash_of

HOPS = 4
SILENT_PEER_SECONDS = 2
# On the wire, with packet headers, and deflated against what a channel has carried before.
CALL_BYTES = 400
LISTED_BYTES = 8
RECORD_BYTES = 200
NOTHING = {}


@dataclass
class DhtLoad:
    keys_read: int = 0
    asked_bytes: int = 0  # both ways, of its own calls
    served_bytes: int = 0  # and of others'


class FakeDirectory:
    def __init__(self, links, network):
        self.records = {}
        self.load = DhtLoad()
        self.lost = False  # with its daemon
        self.failures_to_come = 0
        self.has_peers = False
        self._links = links
        self._network = network
        self._island = self
        self._fetched = {}

    def island(self):
        if self._island is not self:
            self._island = self._island.island()
        return self._island

    def meet(self, other):
        self.has_peers = True
        other.has_peers |= not self._network.machine.behind_nat
        self.island()._island = other.island()

    @staticmethod
    def estrange(directories):
        """After a long partition, a side's routing tables list only that side."""
        for directory in directories:
            directory._island = directories[0]

    async def publish(self, heartbeat, cells):
        if not self._network.process.alive:
            return
        self._network.process.on_publish(heartbeat)
        located = await self._find(cells)
        for cell, replicas in located:
            results = {}  # replicas that agree share one dictionary, which is never changed
            for replica in replicas:
                if replica._network.admits(heartbeat):
                    stored, now = replica.records.get(cell, NOTHING), replica._network.machine.clock()
                    if (id(stored), now) not in results:
                        results[id(stored), now] = after_storing(cell, stored.values(), heartbeat, now), stored
                    replica.records[cell] = results[id(stored), now][0] or stored
        self._count({replica: RECORD_BYTES for _, replicas in located for replica in replicas})

    async def heartbeats(self, run, cells):
        self.load.keys_read += len(cells)
        located, found = await self._find(cells), {}
        if self.failures_to_come:
            self.failures_to_come -= 1
            return []
        listed, fetched, now_ms = defaultdict(int), defaultdict(int), self._network.machine.clock() * 1000
        for cell, replicas in located:
            seen = set()
            for replica in sorted(replicas, key=self._preference):
                stored, their_ms = replica.records.get(cell, NOTHING), replica._network.machine.clock() * 1000
                listed[replica] += LISTED_BYTES * len(stored)
                if (id(stored), their_ms) in seen:
                    continue
                seen.add((id(stored), their_ms))
                for node, each in stored.items():
                    after_ms = found[node].body.expires_ms if node in found else now_ms
                    is_live = their_ms < each.body.expires_ms <= their_ms + 1000 * MAX_LIFETIME_SECONDS
                    if is_live and each.body.expires_ms > after_ms and each.body.run == run:
                        found[node] = each
                        if self._fetched.get(node) is not each:
                            fetched[replica] += RECORD_BYTES
        self._count(listed)
        self._count(fetched)
        self._fetched = found
        return list(found.values())

    def _preference(self, server):
        return server is not self, server._network.machine.dht_id ^ self._network.machine.dht_id

    def _count(self, calls):
        """Count a call to each of these servers, with so many bytes of content."""
        for server, size in calls.items():
            if server is not self:
                self.load.asked_bytes += CALL_BYTES + size
                server.load.served_bytes += CALL_BYTES + size

    async def _find(self, cells):
        island, network, answers, located = self.island(), self._network, {}, []
        for cell in cells:
            replicas = []
            for machine in self._nearest(cell):
                if machine.up and not machine.behind_nat:
                    other = machine.process.network
                    if other not in answers and not other.directory.lost and other.directory.island() is island:
                        answers[other] = other is network or network.converses_with(other)
                    if answers.get(other):
                        replicas.append(other.directory)
                        if len(replicas) == REPLICAS:
                            break
            located.append((cell, replicas))
        seconds = 2 * HOPS * self._links.delay() + SILENT_PEER_SECONDS * (not all(answers.values()))
        await asyncio.sleep(min(seconds, DHT_SECONDS))
        return located if seconds < DHT_SECONDS and network.process.alive and not self.lost else []

    def _nearest(self, cell):
        order, machines = self._links.replica_orders.setdefault(cell, []), self._links.machines
        if len(order) < len(machines):
            key = int(hash_of(*cell)[:15], 16)
            for machine in islice(machines.values(), len(order), None):
                insort(order, machine, key=lambda each: each.dht_id ^ key)
        return order
