"""Runs hivemind's libp2p daemon. Every use of a private name of hivemind is in this file."""

import asyncio
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

from dipaco.dht.addresses import CIRCUIT, first_hop
from dipaco.dht.background import Background
from dipaco.dht.imports import P2P, Multiaddr, P2PDaemonError, PeerID
from dipaco.dht.throttle import Caps
from dipaco.dht.wire import PeerFailed, Pipe
from dipaco.run.errors import DipacoError, plain

DIAL_SECONDS = 8
MAX_REFERRALS = 8192
# In a session of its own the daemon doesn't get our Ctrl-C, so we can still say goodbye through it. It stops by
# itself when our connection to it closes, even if we are killed.
_DETACH = "import os, sys; os.setsid(); os.execv(sys.argv[1], sys.argv[1:])"
_P2P_CODE = b"\xa5\x03"
_MAX_ID_BYTES = 44
_Socket = tuple[asyncio.StreamReader, asyncio.StreamWriter]
_opened_for_a_call = ContextVar[ExitStack | None]("opened for a call", default=None)


@dataclass(frozen=True)
class Listening:
    """How a node appears on the network. With no host addresses it only dials out."""

    identity: Path | None = None
    host_addresses: Sequence[str] = ()
    announce_addresses: Sequence[str] = ()
    upnp: bool = False
    caps: Caps = field(default_factory=Caps)


class _UnfinishedCalls(dict[Any, asyncio.Future[bytes]]):
    """Hides finished calls from hivemind: a reply that lands as its call times out would kill its reader task."""

    def __contains__(self, call: object) -> bool:
        return super().__contains__(call) and not self[call].done()


class Daemon(P2P):  # type: ignore[misc]
    """hivemind's `P2P`, with a time limit on every call.

    A call to a peer raises `PeerFailed`, also if the daemon died.
    """

    DHT_MODE_MAPPING: ClassVar[dict[str, dict[str, int]]] = {"off": {}}  # locator.py replaces it, and says why

    def __init__(self) -> None:
        super().__init__()
        self.background = Background()  # what ends with the daemon
        self.on_stop = ExitStack()
        self.caps = Caps()
        self.introduce: Callable[[str, str], Awaitable[bool]] | None = None  # to a peer, by the one that named it
        self._referrers: dict[bytes, PeerID] = {}

    @classmethod
    async def start(cls, listening: Listening, reachable: bool) -> "Daemon":
        """Start it without peers. hivemind would dial initial peers one by one, and give up after a few silent ones."""
        starting = asyncio.ensure_future(
            cls.create(
                host_maddrs=list(listening.host_addresses),
                no_listen=not listening.host_addresses,
                announce_maddrs=list(listening.announce_addresses) or None,
                dht_mode="off",
                auto_nat=not reachable,  # the flag for hole punching; a public daemon would also dial for strangers
                force_reachability="public" if reachable else "private",  # only a private daemon punches holes
                identity_path=listening.identity and str(listening.identity),
                check_if_identity_free=False,  # it only understands RSA keys; we lock the key's file instead
                nat_port_map=listening.upnp,
                startup_timeout=60,
            )
        )
        try:
            daemon: Daemon = await asyncio.shield(starting)
        except asyncio.CancelledError:  # a half-started daemon would outlive us
            with suppress(P2PDaemonError, OSError, EOFError):
                await (await starting).stop()
            raise
        except (P2PDaemonError, OSError, EOFError) as error:
            where = " ".join(listening.host_addresses)
            remedy = f"Check that it can listen on {where}, or give other --host-maddrs." if where else ""
            raise DipacoError(f"The network daemon didn't start ({plain(str(error))}). {remedy}") from None
        daemon._client.control._pending_calls = _UnfinishedCalls()
        connector = daemon._client.control.daemon_connector
        connector.open_connection = partial(_open_for_a_call, connector.open_connection)
        daemon.caps = listening.caps
        return daemon

    @staticmethod
    def _make_process_args(*args: object, **kwargs: object) -> list[str]:
        flags = P2P._make_process_args(*args, **kwargs, relayService=False)  # relay.py replaces it, and says why
        return [sys.executable, "-I", "-S", "-c", _DETACH, *flags]

    @property
    def running(self) -> bool:
        """Whether the process lives. hivemind's `is_alive` stays true after it has died."""
        return self._child.returncode is None

    async def call_protobuf_handler(self, peer: PeerID, *call: object) -> Any:
        """Make a call for hivemind's DHT.

        If it fails, ask the node that named the peer where that is, and try again.
        """
        try:
            reply = await super().call_protobuf_handler(peer, *call)
        except P2PDaemonError:
            referrer = self._referrers.get(peer.to_bytes())
            if not (referrer and self.introduce and await self.introduce(str(peer), str(referrer))):
                raise
            reply = await super().call_protobuf_handler(peer, *call)
        named = (each for result in getattr(reply, "results", ()) for each in result.nearest_peer_ids)
        self.note_referrals(named, peer)
        return reply

    def note_referrals(self, named: Iterable[bytes], referrer: PeerID) -> None:
        """Note whom to ask where these peers are, should a call to one fail."""
        if len(self._referrers) > MAX_REFERRALS:
            self._referrers.clear()
        self._referrers.update((each, referrer) for each in islice(named, MAX_REFERRALS) if len(each) <= _MAX_ID_BYTES)

    async def own_addresses(self) -> list[str]:
        """Return our addresses, without the id at the end. If the daemon doesn't answer, return the last known."""
        with suppress(PeerFailed):
            async with _limited():
                await self._ping_daemon()
        return [text for each in self._visible_maddrs if (text := _text(each)) and CIRCUIT not in text]

    async def direct_connections(self) -> dict[str, str]:
        """Return the far address of each peer to which we are connected without a relay."""
        with suppress(PeerFailed):
            async with _limited():
                found = [(str(each.peer_id), _text(each.addrs[0])) for each in await self.list_peers()]
            return {peer: address for peer, address in found if address and CIRCUIT not in address}
        return {}

    async def connect(self, peer: str, addresses: Sequence[str]) -> None:
        """Connect to a peer, unless there is a connection already. Each address ends in the peer's id."""
        async with _limited():
            await self._client.connect(PeerID.from_base58(peer), [_location(address) for address in addresses])

    async def disconnect(self, peer: str) -> None:
        with suppress(PeerFailed):
            async with _limited():
                await self._client.disconnect(PeerID.from_base58(peer))

    async def open(self, peer: str, protocol: str) -> Pipe:
        async with _limited():
            info, reader, writer = await self.call_binary_stream_handler(PeerID.from_base58(peer), protocol)
        return Pipe(peer, _text(info.addr), reader, writer, self.caps)

    async def accept(self, protocol: str, handler: Callable[[Pipe], Awaitable[None]]) -> None:
        """Handle a protocol's incoming streams. Each is closed when its handler ends."""

        async def handle(pipe: Pipe) -> None:
            with closing(pipe), suppress(PeerFailed):
                await handler(pipe)

        async def accepted(info: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self.background.spawn(handle(Pipe(str(info.peer_id), _text(info.addr), reader, writer, self.caps)))

        async with _limited():
            await self.add_binary_stream_handler(protocol, accepted)

    async def stop(self) -> None:
        if self.running:
            with suppress(ProcessLookupError):
                self._child.kill()  # it holds no state, and a polite stop waits for frozen peers
        try:
            self.on_stop.close()
            await self.background.cancel()
            await self.shutdown()
        finally:
            Path(self._daemon_listen_maddr["unix"]).unlink(missing_ok=True)


async def _open_for_a_call(open_connection: Callable[[], Awaitable[_Socket]]) -> _Socket:
    reader, writer = await open_connection()
    if opened := _opened_for_a_call.get():
        opened.callback(writer.close)
    return reader, writer


@asynccontextmanager
async def _limited() -> AsyncIterator[None]:
    """Limit a call's time. If it fails, close its sockets to the daemon, which hivemind leaves open."""
    token = _opened_for_a_call.set(opened := ExitStack())
    try:
        with opened:
            async with asyncio.timeout(DIAL_SECONDS):
                yield
            opened.pop_all()
    except (OSError, EOFError, ValueError, RuntimeError, P2PDaemonError):  # RuntimeError: uvloop's closed socket
        raise PeerFailed("it can't be reached") from None
    finally:
        _opened_for_a_call.reset(token)


def _location(address: str) -> Any:
    """Return an address without its last id.

    hivemind would encode a relay's id as a CID, which the daemon can't read.
    """
    location, _, last_id = first_hop(address).rpartition("/p2p/")
    if CIRCUIT not in address:
        return Multiaddr(location)
    relay = PeerID.from_base58(last_id).to_bytes()
    return Multiaddr.join(location, _P2P_CODE + bytes([len(relay)]) + relay, CIRCUIT)


def _text(address: Any) -> str:
    """Return an address as text, which is empty for a transport that the daemon knows and hivemind doesn't."""
    try:
        return str(address)
    except (ValueError, LookupError):
        return ""
