"""Stands in for the DHT. A key lives on the nearest nodes that answer, among those that have met."""

import asyncio
from dataclasses import dataclass

from dipaco.dht.directory import DHT_SECONDS, after_storing
from dipaco.run.schema import hash_of

REPLICAS = 5
HOPS = 4
SILENT_PEER_SECONDS = 2


@dataclass
class DhtLoad:
    keys_read: int = 0
    keys_written: int = 0
    read_bytes: int = 0
    written_bytes: int = 0
    served_bytes: int = 0
    largest_value: int = 0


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
        self.load.keys_written += len(cells)
        self._network.process.on_publish(heartbeat)
        for cell, replicas in await self._find(cells):
            for replica in replicas:
                replica._store(cell, heartbeat)
                self.load.written_bytes += len(heartbeat.text) * (replica is not self)

    async def heartbeats(self, run, cells):
        self.load.keys_read += len(cells)
        located, found = await self._find(cells), {}
        if self.failures_to_come:
            self.failures_to_come -= 1
            return []
        for cell, replicas in located:
            for replica in replicas:
                if records := replica.records.get(cell):
                    now_ms, size = replica._network.machine.clock() * 1000, 0
                    for each in list(records.values()):
                        if each.body.expires_ms <= now_ms:
                            del records[each.signer]
                        elif each.body.run == run:
                            found[each.id] = each
                            size += len(each.text)
                    if replica is not self:
                        replica.load.served_bytes += size
                        self.load.read_bytes += size
                    replica.load.largest_value = max(replica.load.largest_value, size)
        now_ms = self._network.machine.clock() * 1000
        return [each for each in found.values() if each.body.expires_ms > now_ms]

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
        orders, machines = self._links.replica_orders, self._links.machines
        if len(orders.get(cell, ())) != len(machines):
            key = int(hash_of(*cell)[:15], 16)
            orders[cell] = sorted(machines.values(), key=lambda machine: machine.dht_id ^ key)
        return orders[cell]

    def _store(self, cell, heartbeat):
        stored = self.records.get(cell, {}).values()
        now = self._network.machine.clock()
        if self._network.admits(heartbeat) and (records := after_storing(cell, stored, heartbeat, now)):
            self.records[cell] = records
