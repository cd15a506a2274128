"""Who may use the server: whoever has its key or, if it has none, programs on this machine other than web pages."""

import hmac
import ipaddress
import os
import re
import socket

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from dipaco.run.errors import DipacoError, plain
from dipaco.serving.errors import ApiError

LEAST_KEY_CHARACTERS = 16  # on an address that others can reach
_NEW_KEY = "Set DIPACO_API_KEY to a secret, such as one from `openssl rand -hex 16`"


def listen(host: str, port: int, key: str | None) -> socket.socket:
    """Return a listening socket. An address that others can reach is refused without a key, before it is bound."""
    if key is not None and not re.fullmatch("[!-~]+", key):
        raise DipacoError(f"The API key must be printable ASCII without spaces. {_NEW_KEY}.")
    if not 0 <= port <= 65_535:
        raise DipacoError(f"There is no port {port}. Give one up to 65535, or 0 for any that is free.")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError):
        raise DipacoError(f"{plain(host)!r} is no address. Give --host one of this machine's.") from None
    if not _is_loopback(str(address[0])) and len(key or "") < LEAST_KEY_CHARACTERS:
        raise DipacoError(
            f"Others can reach {plain(host)}, so serving there needs a key of {LEAST_KEY_CHARACTERS} characters or "
            f"more. {_NEW_KEY}, or leave out --host."
        )
    try:
        return socket.create_server(address, family=family)
    except OSError as error:
        where, cause = f"{plain(host)}, port {port}", os.strerror(error.errno or 0)
        raise DipacoError(f"Can't listen on {where}: {cause}. Give another --port or --host.") from None


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


class Guard:
    """Middleware that checks each request before any of its body is read."""

    def __init__(self, app: ASGIApp, key: str | None) -> None:
        self._app, self._key = app, key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        refusal = _unless_local(headers) if self._key is None else _unless_keyed(headers, self._key)
        await (refusal.response() if refusal else self._app)(scope, receive, send)


def _unless_keyed(headers: Headers, key: str) -> ApiError | None:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), key.encode()):
        return None
    return ApiError(401, "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.", "invalid_api_key")


def _unless_local(headers: Headers) -> ApiError | None:
    """A browser names the page in Origin. A site that points its own name at loopback shows in Host."""
    if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
        return ApiError(403, "A web page can't use this server. Call it from a program.", "origin_not_allowed")
    host = re.sub(r":\d+$", "", headers.get("host", "")).strip("[]").lower()
    if host != "localhost" and not _is_loopback(host):
        message = "Without a key, this server answers only as localhost or a loopback address. Start it with a key."
        return ApiError(403, message, "host_not_allowed")
    return None
