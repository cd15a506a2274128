"""Requests between peers. A stream carries one request, then frames of reply.

A frame is a status byte, a four-byte length and that many bytes. The reader names the most that it will take, and
checks the length before it reads on. A stream that ends early is always an error, since hivemind shows a dead
sender as a clean end. A long text is deflated, and the limit then holds for what it inflates to as well.
"""

import asyncio
import struct
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from functools import lru_cache
from typing import Annotated

from pydantic import Field

from dipaco.dht.addresses import CIRCUIT
from dipaco.dht.requests import MAX_REQUEST_BYTES, Request
from dipaco.dht.throttle import Caps, Throttle
from dipaco.run.errors import UPGRADE, DipacoError, Invalid, TooNew, plain
from dipaco.run.schema import Schema
from dipaco.run.signed import FORMAT_VERSION

PROTOCOL = "dipaco"
IDLE_SECONDS = 20
MAX_REASON_BYTES = 1024
DEFLATED_FROM_BYTES = 2000
_UPGRADE_THIS_NODE = "Ask its owner to upgrade dipaco-peer"
_FRAME = struct.Struct(">BI")


class _Envelope(Schema):
    request: Annotated[Request, Field(discriminator="kind")]


def parse_request(content: bytes) -> Request:
    """Parse a request. The error's words are for the asker, who gets them as a refusal."""
    if (theirs := int.from_bytes(content[:1])) != FORMAT_VERSION:
        remedy = UPGRADE if theirs < FORMAT_VERSION else _UPGRADE_THIS_NODE
        raise Invalid(f"it speaks protocol {FORMAT_VERSION}, and you {theirs}. {remedy}")
    try:
        return _Envelope.parse(content[1:]).request
    except TooNew:
        raise Invalid(f"it doesn't know that request. {_UPGRADE_THIS_NODE}") from None


class ReplyStatus(IntEnum):
    OK = 0
    REFUSED = 1
    BUSY = 2
    DEFLATED = 3


class PeerFailed(DipacoError):
    """A peer gave no usable answer."""


class Refused(PeerFailed):
    pass


class Busy(PeerFailed):
    pass


class BrokeOff(PeerFailed):
    pass


class Silent(PeerFailed):
    pass


def text_frame(text: bytes) -> tuple[bytes, ReplyStatus]:
    """Return the content and the status of the frame for a text."""
    return (_deflate(text), ReplyStatus.DEFLATED) if len(text) >= DEFLATED_FROM_BYTES else (text, ReplyStatus.OK)


@lru_cache(maxsize=4)  # a new commit goes to several holders
def _deflate(text: bytes) -> bytes:
    return zlib.compress(text)


def inflate(content: bytes, limit: int, inflater: "zlib._Decompress") -> bytes:
    try:
        text = inflater.decompress(content, limit + 1)
    except zlib.error:
        raise PeerFailed("it sent a damaged frame") from None
    if len(text) > limit:
        raise PeerFailed("it sent more than the limit")
    return text


@dataclass
class Traffic:
    """Frames that a node has sent and received, without the DHT's own."""

    frames: int = 0
    sent_bytes: int = 0
    received_bytes: int = 0


class Stream:
    """Sends and receives frames, under the node's caps and with a time limit on silence."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, traffic: Traffic, caps: Caps | None = None
    ) -> None:
        self._caps = caps or Caps()
        self.pace = Throttle()  # of this stream alone
        self._traffic = traffic
        self._reader = reader
        self._writer = writer

    async def send_request(self, request: Request) -> None:
        await self.send_text(bytes([FORMAT_VERSION]) + _Envelope(request=request).encode())

    async def send_text(self, text: bytes) -> None:
        await self.send(*text_frame(text))

    async def receive_request(self, charge: Callable[[int], None] | None = None) -> Request:
        """Read a request. `charge` gets its size before it is read, and may refuse it."""
        return parse_request(await self.receive(MAX_REQUEST_BYTES, charge))

    async def send(self, content: bytes = b"", status: ReplyStatus = ReplyStatus.OK) -> None:
        framed = _FRAME.pack(status, len(content)) + content
        self._traffic.frames += 1
        self._traffic.sent_bytes += len(framed)
        upload = self._caps.upload
        try:
            for start in range(0, len(framed), upload.piece_bytes):
                await self.pace.admit(len(piece := framed[start : start + upload.piece_bytes]))
                await upload.admit(len(piece))
                self._writer.write(piece)
                async with asyncio.timeout(IDLE_SECONDS):
                    await self._writer.drain()
        except (OSError, RuntimeError):  # uvloop raises RuntimeError for a closed socket
            raise PeerFailed("it stopped listening") from None

    async def refuse(self, error: DipacoError) -> None:
        status = ReplyStatus.BUSY if isinstance(error, Busy) else ReplyStatus.REFUSED
        with suppress(PeerFailed):
            await self.send(str(error).encode()[:MAX_REASON_BYTES], status)

    async def receive(
        self, limit: int, charge: Callable[[int], None] | None = None, patience: float | None = None
    ) -> bytes:
        """Return the next frame's content. Raises `PeerFailed` for a refusal, or for more than `limit` bytes.

        `patience` is the seconds to wait for it to begin, if those are more than usual.
        """
        status, length = _FRAME.unpack(await self._read(_FRAME.size, patience))
        if length > (limit if status in (ReplyStatus.OK, ReplyStatus.DEFLATED) else MAX_REASON_BYTES):
            raise PeerFailed("it sent more than the limit")
        if charge:
            charge(length)
        content = await self._read(length)
        self._traffic.frames += 1
        self._traffic.received_bytes += _FRAME.size + length
        if status == ReplyStatus.DEFLATED:
            content = inflate(content, limit, zlib.decompressobj())
            if charge:
                charge(len(content))
            return content
        if status == ReplyStatus.BUSY:
            raise Busy("it is busy")
        if status != ReplyStatus.OK:
            raise Refused(plain(content.decode(errors="replace")))
        return content

    async def wait_for_close(self) -> None:
        """Let the asker close first, for a limited time.

        The daemon sometimes resets a stream that we close, and the other end then loses what it hasn't read yet.
        """
        with suppress(PeerFailed):
            await self._read(1)

    def close(self) -> None:
        self._writer.close()

    async def _read(self, count: int, patience: float | None = None) -> bytes:
        content, download, seconds = bytearray(), self._caps.download, patience or IDLE_SECONDS
        try:
            while len(content) < count:
                async with asyncio.timeout(seconds):
                    piece = await self._reader.readexactly(min(download.piece_bytes, count - len(content)))
                await download.admit(len(piece))
                content += piece
        except TimeoutError:
            raise Silent(f"it was silent for {seconds} s") from None
        except (OSError, EOFError):
            raise BrokeOff("it broke off") from None
        return bytes(content)


@dataclass(frozen=True)
class Pipe:
    """A libp2p stream, without frames."""

    peer: str
    address: str  # of the far end, as our daemon sees it
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    caps: Caps = field(default_factory=Caps)

    @property
    def relayed(self) -> bool:
        return CIRCUIT in self.address

    def framed(self, traffic: Traffic | None = None) -> Stream:
        return Stream(self.reader, self.writer, traffic or Traffic(), self.caps)

    def close(self) -> None:
        self.writer.close()
