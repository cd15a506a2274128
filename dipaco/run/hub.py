"""Handles what any request to the Hugging Face hub may meet: a rate limit, a proxy, or no connection."""

from collections.abc import Iterator
from functools import partial
from http import HTTPStatus
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from huggingface_hub import constants, errors, get_session
from huggingface_hub.utils import http_backoff, httpx  # type: ignore[attr-defined]

from dipaco.run.errors import plain

LOG_IN = "log in with `hf auth login` or set HF_TOKEN."
_PROXY_SCHEMES = ("http", "https", "socks5", "socks5h")


def wait_out_rate_limits() -> None:
    """Make the hub's client retry a request that gets a 429, after as long as the hub says.

    By itself it does that for downloads, but not for questions or commits. Call this before each use of the hub, as
    the client replaces its session after a failed connection.
    """
    for method in ("GET", "POST"):
        retrying = partial(http_backoff, method, retry_on_status_codes=429, retry_on_exceptions=())
        setattr(get_session(), method.lower(), retrying)


def connection_problem(error: BaseException) -> str | None:
    """If the hub gave no usable answer, return the cause and the remedy, to follow the name of what was asked for."""
    for cause in causes(error):
        if isinstance(cause, errors.OfflineModeIsEnabled):
            return "can't be read while HF_HUB_OFFLINE is set. Unset it, or download the files and give their folder."
        if isinstance(cause, errors.HfHubHTTPError):
            if cause.response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
                return f"is held back by the hub's rate limit. Try again later or, for a higher limit, {LOG_IN}"
            if cause.response.status_code >= HTTPStatus.INTERNAL_SERVER_ERROR:
                return f"can't be fetched, as {constants.ENDPOINT} is failing ({_text(cause)}). Try again later."
        if isinstance(cause, httpx.TransportError | ConnectionError) and not _proxy_in_use():
            return f"can't be fetched from {constants.ENDPOINT} ({_text(cause)}). Check the connection, then try again."
    problem = proxy_problem(error)
    return problem and f"can't be fetched. {problem}"


def proxy_problem(error: BaseException) -> str | None:
    """Return the cause and the remedy, if a request failed at a proxy or behind one."""
    for cause in causes(error):
        if isinstance(cause, ValueError) and "proxy" in str(cause).lower() and (variable := _unknown_proxy()):
            return (
                f"{variable} names a kind of proxy that the hub's client can't use. "
                "Start its address with socks5:// or http://, or unset it."
            )
        failed = isinstance(cause, httpx.TransportError | ConnectionError) or type(cause).__module__.startswith(
            "socksio"
        )
        if failed and (variable := _proxy_in_use()):
            return (
                f"The hub can't be reached through the proxy in {variable} ({_text(cause)}). "
                "Check that the proxy is running and lets you through, or unset it."
            )
    return None


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and its chain of causes. The libraries wrap the one that says what happened."""
    while error:
        yield error
        error = error.__cause__


def _text(error: BaseException) -> str:
    return plain(" ".join(str(error).split()) or type(error).__name__)


def _unknown_proxy() -> str | None:
    """Return the name of a variable with an unsupported proxy. Its value may hold a password."""
    for kind, address in getproxies().items():
        scheme, found, _ = address.lower().partition("://")
        if kind in ("http", "https", "all") and found and scheme not in _PROXY_SCHEMES:
            return f"{kind.upper()}_PROXY"
    return None


def _proxy_in_use() -> str | None:
    hub = urlsplit(constants.ENDPOINT)
    kinds = [kind for kind in (hub.scheme, "all") if getproxies().get(kind)]
    return f"{kinds[0].upper()}_PROXY" if kinds and not proxy_bypass(hub.netloc) else None
