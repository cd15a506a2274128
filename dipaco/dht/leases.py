"""The relays of a node that can't be dialled. One is replaced without a restart, so other transfers go on."""

import asyncio
import logging
import random
import time
from collections.abc import Mapping, Sequence
from contextlib import closing

from dipaco.dht.addresses import CIRCUIT, MAX_ADDRESS_CHARACTERS, scope_of
from dipaco.dht.background import early_results
from dipaco.dht.daemon import Daemon
from dipaco.dht.relay import LEASE_PROTOCOL
from dipaco.dht.wire import PeerFailed, Silent, Stream
from dipaco.run.keys import short

logger = logging.getLogger(__name__)
WANTED = 2
ASKED_AT_ONCE = 4
ADDRESSES_PER_RELAY = 2
ANSWER_SECONDS = 4
ASK_AGAIN_SECONDS = 10


class Leases:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._asked_at: dict[str, float] = {}
        self.held: dict[str, list[str]] = {}  # each relay, and our addresses through it

    async def top_up(self, candidates: Mapping[str, Sequence[str]]) -> None:
        """Asks the most dependable, and others at random to spread the load. The quickest to agree are kept."""
        now = time.monotonic()
        self._asked_at = {peer: at for peer, at in self._asked_at.items() if now < at + ASK_AGAIN_SECONDS}
        free = [peer for peer in candidates if peer not in self.held and peer not in self._asked_at]
        if free and len(self.held) < WANTED:
            asked = [free[0], *random.sample(free[1:], min(len(free), ASKED_AT_ONCE) - 1)]
            self._asked_at.update(dict.fromkeys(asked, now))
            asking = [self._daemon.background.spawn(self._take(peer, candidates[peer])) for peer in asked]
            await early_results(asking, grace_seconds=0.2)

    async def _take(self, relay: str, addresses: Sequence[str]) -> bool:
        stream = None
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                stream = (await self._daemon.open(relay, LEASE_PROTOCOL)).framed()
                await stream.receive(0)
            if len(self.held) < WANTED and relay not in self.held and (ours := self._through(addresses)):
                self.held[relay] = ours
                self._daemon.background.spawn(self._keep(relay, stream))
                stream = None
                logger.info("Peer %s relays for this node.", short(relay))
                return True
        except (PeerFailed, TimeoutError):
            pass
        finally:
            if stream:
                stream.close()
        return False

    async def _keep(self, relay: str, stream: Stream) -> None:
        with closing(stream):
            try:
                while True:
                    await stream.send()
                    await stream.receive(0)
            except PeerFailed as error:
                logger.info("Peer %s no longer relays for this node (%s). Looking for another.", short(relay), error)
                if isinstance(error, Silent):  # or every connection through it would hang for as long again
                    await self._daemon.disconnect(relay)
            finally:
                del self.held[relay]

    def _through(self, addresses: Sequence[str]) -> list[str]:
        widest = max(map(scope_of, addresses))
        ours = [
            f"{address}{CIRCUIT}/p2p/{self._daemon.peer_id}" for address in addresses if scope_of(address) == widest
        ]
        return [address for address in ours if len(address) <= MAX_ADDRESS_CHARACTERS][:ADDRESSES_PER_RELAY]
