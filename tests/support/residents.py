"""Bare `Network`s in the namespaces of a sealed internet, without a run. A namespace belongs to a thread, so each
gets a thread and not a process, which saves importing torch."""

import asyncio
import ctypes
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from dipaco.dht.daemon import Listening
from dipaco.dht.network import Network
from dipaco.dht.requests import Hello
from dipaco.dht.wire import PeerFailed
from dipaco.run.keys import Key
from tests.support.namespaces import sealed_internet
from tests.support.processes import PATIENCE_SECONDS, wait_until

ANY_PORT = "/ip4/0.0.0.0/tcp/0"
REPLY = bytes(range(256)) * 4096  # eight times what the daemon's own relay lets through
BEAT_SECONDS = 0.2
PUNCH_SECONDS = 12


class Resident:
    """Calls `upkeep` as a node does. In place of heartbeats, it posts its addresses and reach on a shared board."""

    def __init__(self, host, listening, board, initial_peers):
        self.host, self.board, self.initial_peers = host, board, list(initial_peers)
        self.network = Network(listening)
        self.network.addresses_of = lambda peer: board.get(peer, ("none", []))[1]
        self.handler = lambda peer, request, stream: stream.send(REPLY)
        self.reaches = []  # each that it has posted, without repeats
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.run(self._start())

    @property
    def id(self):
        return self.network.id

    @property
    def addresses(self):
        return self.board.get(self.id, ("none", []))[1]

    @property
    def relays(self):
        return {address.split("/")[6] for address in self.addresses if "/p2p-circuit/" in address}

    @property
    def link(self):
        return self.network._upkeep.link

    def run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(PATIENCE_SECONDS)

    def wait_until(self, condition, what):
        def met():
            if self._beating.done():
                self._beating.result()
            return condition()

        return wait_until(met, f"{what} at {self.host.netns}")

    def wait_for_reach(self, reach):
        self.wait_until(lambda: self.reaches[-1:] == [reach], f"reach {reach}")

    def fetches_from(self, other):
        try:
            return self.run(self.network.call(other.id, Hello(), len(REPLY))) == REPLY
        except PeerFailed:
            return False

    def has_direct_connection(self, other):
        return other.id in self.run(self.link.daemon.direct_connections())

    def punches_through_to(self, other):
        """Opens a circuit, which makes the daemons try. They report no failure, so only time can end the wait."""
        self.wait_until(lambda: self.fetches_from(other), "a circuit")
        deadline = time.monotonic() + PUNCH_SECONDS
        self.wait_until(lambda: self.has_direct_connection(other) or time.monotonic() > deadline, "the try to end")
        return self.has_direct_connection(other)

    def stop(self):
        if self._thread.is_alive():
            self.run(self._stop())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
            self.board.pop(self.id, None)

    async def _start(self):
        with Path("/run/netns", self.host.netns).open() as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
        await self.network.__aenter__()
        self.network.trust(self.initial_peers)
        await self.network.serve(lambda *call: self.handler(*call))
        self._beating = asyncio.create_task(self._beat_forever())

    async def _beat_forever(self):
        while True:
            direct = [each for reach, known in list(self.board.values()) if reach == "direct" for each in known]
            await self.network.upkeep([*self.initial_peers, *direct])
            addresses = await self.network.addresses()
            self.board[self.id] = self.network.reach, addresses
            if self.reaches[-1:] != [self.network.reach]:
                self.reaches.append(self.network.reach)
            await asyncio.sleep(BEAT_SECONDS)

    async def _stop(self):
        self._beating.cancel()
        await self.network.__aexit__()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)


class Town:
    def __init__(self, internet, folder, stack):
        self.internet = internet
        self.board = {}
        self._folder = folder
        self._stack = stack

    def settle(self, host, listen=ANY_PORT, announce=(), initial_peers=(), board=None):
        """With no `listen` it is an observer. With a board of its own it knows only its initial peers."""
        Key.load_or_create(identity := self._folder / f"{host.netns}.key")
        listening = Listening(identity, [listen], announce) if listen else Listening()
        resident = Resident(host, listening, self.board if board is None else board, initial_peers)
        self._stack.callback(resident.stop)
        return resident

    def public(self, name, **how):
        resident = self.settle(self.internet.public(name), **how)
        resident.wait_for_reach("direct")
        return resident

    def home(self, name, **how):
        return self.settle(self.internet.home(name), **how)


@contextmanager
def sealed_town(folder):
    with sealed_internet() as internet, ExitStack() as stack:
        yield Town(internet, folder, stack)
