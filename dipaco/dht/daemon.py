"""Starts hivemind's libp2p daemon. Every use of a private name of hivemind is in this file."""

import asyncio
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dipaco.dht.addresses import require_free_port
from dipaco.dht.imports import P2P, Multiaddr, P2PDaemonError, PeerID
from dipaco.run.errors import DipacoError, plain

# In a session of its own the daemon doesn't get our Ctrl-C, so we can still say goodbye through it. It stops by
# itself when our connection to it closes, even if we are killed.
_DETACH = "import os, sys; os.setsid(); os.execv(sys.argv[1], sys.argv[1:])"


@dataclass(frozen=True)
class Listening:
    """How a node appears on the network. With no host addresses it only dials out."""

    identity: Path | None = None
    host_addresses: Sequence[str] = ()
    announce_addresses: Sequence[str] = ()
    upnp: bool = False


class _UnfinishedCalls(dict[Any, asyncio.Future[bytes]]):
    """A reply that lands just as its call times out would otherwise kill the task that reads all replies."""

    def __contains__(self, call: object) -> bool:
        return super().__contains__(call) and not self[call].done()


class Daemon(P2P):  # type: ignore[misc]
    @classmethod
    async def start(cls, listening: Listening) -> "Daemon":
        """It starts alone. hivemind would dial initial peers one by one, and give up after a few silent ones."""
        for address in listening.host_addresses:
            require_free_port(address)
        try:
            daemon: Daemon = await cls.create(
                host_maddrs=list(listening.host_addresses),
                no_listen=not listening.host_addresses,
                announce_maddrs=list(listening.announce_addresses) or None,
                dht_mode="server" if listening.host_addresses else "client",
                identity_path=listening.identity and str(listening.identity),
                check_if_identity_free=False,  # it only understands RSA keys; we lock the key's file instead
                nat_port_map=listening.upnp,
                startup_timeout=60,
            )
        except P2PDaemonError as error:
            where = " ".join(listening.host_addresses)
            remedy = f"Check that it can listen on {where}, or give other --host-maddrs." if where else ""
            raise DipacoError(f"The network daemon didn't start ({plain(str(error))}). {remedy}") from None
        daemon._client.control._pending_calls = _UnfinishedCalls()
        return daemon

    @staticmethod
    def _make_process_args(*args: object, **kwargs: object) -> list[str]:
        return [sys.executable, "-I", "-S", "-c", _DETACH, *P2P._make_process_args(*args, **kwargs)]

    @property
    def running(self) -> bool:
        return self._child.returncode is None

    async def connect(self, address: str) -> None:
        location, _, peer = address.rstrip("/").rpartition("/p2p/")
        await self._client.connect(PeerID.from_base58(peer), [Multiaddr(location)])

    async def stop(self) -> None:
        if self.running:
            self._child.kill()  # it holds no state, and a polite stop waits for frozen peers
        await self.shutdown()
        Path(self._daemon_listen_maddr["unix"]).unlink(missing_ok=True)
