"""Reads one file from a mirror over HTTP(S). Nothing that the server says is believed."""

import asyncio
import hashlib
import re
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

import aiohttp
from yarl import URL

from dipaco.dht.throttle import Throttle
from dipaco.run.errors import plain
from dipaco.run.hosts import is_on_our_network, is_public
from dipaco.run.mirror_urls import permits, without_secrets
from dipaco.run.store import CHUNK_BYTES, HASH_BYTES, Blob, blob_id
from dipaco.storage.mirror_errors import MirrorFailed, MirrorRefusal, NotAllowed, TooSlow, WrongFile

IDLE_SECONDS = 10
MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)


@dataclass(frozen=True)
class MirrorDownload:
    blob: Blob
    least_rate: float  # bytes a second
    permissions: Sequence[str]  # the URLs and hosts that may be at a private address
    write: Callable[[bytes], object]  # gets each chunk in turn, before the whole is known to be right
    throttle: Throttle = field(default_factory=Throttle)
    resumed: bytes = b""  # the hashes of the first chunks, which `write` has had from an earlier download

    @property
    def _start(self) -> int:
        return len(self.resumed) // HASH_BYTES * CHUNK_BYTES

    async def run(self, link: str) -> None:
        """Download the blob, and return only if all that was written is right. Errors of `write` pass through."""
        try:
            async with asyncio.timeout(IDLE_SECONDS) as deadline:
                url = URL(link, encoded=True)  # quoting it again would break a signature
                for _ in range(MAX_REDIRECTS + 1):
                    async with self._get(url) as response:
                        if response.status not in _REDIRECTS or "Location" not in response.headers:
                            return await self._receive(response, deadline)
                        url = _redirected(url, response.headers["Location"])
                raise MirrorFailed("it redirects too often")
        except TimeoutError:
            raise TooSlow("it is silent or too slow") from None
        except aiohttp.ClientConnectorError as error:
            raise MirrorFailed("it can't be reached", plain(str(error))) from None
        except _WriteFailed as failure:
            raise failure.error from None
        except MirrorFailed:
            raise
        except Exception as error:  # no answer may stop a node, whatever the library makes of it
            raise MirrorFailed("its answer is broken or cut short", without_secrets(str(error))) from None

    @asynccontextmanager
    async def _get(self, url: URL) -> AsyncIterator[aiohttp.ClientResponse]:
        """Send one request on a connection of its own, with no proxy, cookie or saved password."""
        gate = _Gate(anywhere=any(permits(each, str(url)) for each in self.permissions))
        connector = _Connector(socket_factory=gate.open_socket)
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={self._start}-"} if self.resumed else {})
        try:
            async with (
                aiohttp.ClientSession(
                    connector=connector, auto_decompress=False, timeout=aiohttp.ClientTimeout(), trust_env=False
                ) as session,
                session.get(url, allow_redirects=False, headers=headers) as response,
            ):
                yield response
        except aiohttp.ClientConnectorError:
            if gate.refused and not gate.passed:
                raise NotAllowed(plain(str(url.origin()))) from None
            raise

    async def _receive(self, response: aiohttp.ClientResponse, deadline: asyncio.Timeout) -> None:
        blob, clock = self.blob, asyncio.get_running_loop().time
        skips = bool(self.resumed) and response.status == HTTPStatus.PARTIAL_CONTENT
        if response.status != HTTPStatus.OK and not skips:
            raise MirrorRefusal(response.status, blob, response.headers.get("x-amz-bucket-region"))
        hashes, chunk, left = bytearray(self.resumed), bytearray(), blob.size - skips * self._start
        if response.content_length not in (None, left):
            raise WrongFile(blob)
        due = clock() + IDLE_SECONDS
        deadline.reschedule(due)
        while piece := await response.content.read(min(left + 1, CHUNK_BYTES - len(chunk), self.throttle.piece_bytes)):
            if (left := left - len(piece)) < 0:
                raise WrongFile(blob)
            deadline.reschedule(None)
            due += await self.throttle.admit(len(piece))  # our own cap is no fault of the mirror's
            # Bytes buy time, but it can't be saved up, so a fast start earns no long trickle.
            due = min(due + len(piece) / self.least_rate, clock() + IDLE_SECONDS)
            deadline.reschedule(due)
            chunk += piece
            if len(chunk) == CHUNK_BYTES and blob.size - left <= self._start:  # this server can't skip it
                chunk.clear()
            elif len(chunk) == CHUNK_BYTES or not left:
                hashes += hashlib.sha256(chunk).digest()
                try:
                    self.write(bytes(chunk))
                except OSError as error:
                    raise _WriteFailed(error) from None
                chunk.clear()
        if left or blob_id(bytes(hashes)) != blob.id:
            raise WrongFile(blob)


def _redirected(url: URL, location: str) -> URL:
    """Return a redirect's target. A CDN's signed link must stay as it is, so only a link that needs it is quoted."""
    target = url.join(URL(location, encoded=re.fullmatch(r"[!-~]*", location) is not None))
    if target.scheme not in ("http", "https"):
        raise MirrorFailed("it redirects to something other than HTTP(S)")
    return target.with_user(None)


class _Connector(aiohttp.TCPConnector):
    """Keeps uvloop from reading ahead over TLS, as it drops what it has yet to decrypt when the server hangs up."""

    async def connect(self, *arguments: Any, **keywords: Any) -> aiohttp.connector.Connection:
        connection = await super().connect(*arguments, **keywords)
        if limit_tls_buffer := getattr(connection.transport, "set_read_buffer_limits", None):
            limit_tls_buffer(high=1, low=0)
        return connection


class _WriteFailed(Exception):
    def __init__(self, error: OSError) -> None:
        self.error = error


@dataclass
class _Gate:
    """Refuses private addresses as the socket opens, so a name can't change its answer after the check."""

    anywhere: bool
    passed: bool = False
    refused: bool = False

    def open_socket(self, target: tuple[Any, ...]) -> socket.socket:
        family, kind, protocol, _, (address, *_) = target
        if not self.anywhere and (not is_public(address) or is_on_our_network(address)):
            self.refused = True
            raise PermissionError("not a public address")
        self.passed = True
        return socket.socket(family, kind, protocol)
