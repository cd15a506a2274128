"""Handles what any request to the Hugging Face hub may meet: a rate limit, a proxy, or no connection."""

import logging
import time
from collections.abc import Iterator
from functools import partial
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from huggingface_hub import constants, errors, get_session
from huggingface_hub.utils import http_backoff, httpx, tqdm  # type: ignore[attr-defined]

from dipaco.run.errors import plain

logger = logging.getLogger(__name__)
REPORT_EVERY_SECONDS = 10
LOG_IN = "log in with `hf auth login` or set HF_TOKEN."
_PROXY_SCHEMES = ("http", "https", "socks5", "socks5h")


class LoggedProgress(tqdm):
    """Stands in for the bars of `snapshot_download`, which would break ours, and logs a long download now and then."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords | {"disable": True})  # type: ignore[no-untyped-call]
        self._of_the_files = keywords.get("name") == "huggingface_hub.snapshot_download"
        self._done_bytes, self._reported_at = 0, time.monotonic()

    def update(self, n: float | None = 1) -> None:
        self._done_bytes += int(n or 0)
        if self._of_the_files and time.monotonic() > self._reported_at + REPORT_EVERY_SECONDS:
            self._reported_at = time.monotonic()
            log_fetched(self._done_bytes, self.total)


def log_fetched(done_bytes: int, size: int) -> None:
    logger.info("Fetched %s of %s MB from the hub.", f"{done_bytes / 1e6:,.0f}", f"{size / 1e6:,.0f}")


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
