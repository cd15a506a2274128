"""Reads a base's files from the Hugging Face hub. The manifest names them, and their hashes decide.

The client's own download can't keep to a cap or a size, and would leave files that a stranger chose in its cache.
"""

from collections.abc import Iterator
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_stream_backoff,
    httpx,
)

from dipaco.run.base_cache import BaseCache
from dipaco.run.base_model import HubFiles
from dipaco.run.errors import DipacoError, plain
from dipaco.run.hub import LOG_IN, connection_problem, wait_out_rate_limits
from dipaco.run.store import Blob, resume_at

PATIENCE_SECONDS = constants.HF_HUB_DOWNLOAD_TIMEOUT
_PASSING = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


class HubFailed(DipacoError):
    """The hub didn't give a file. If that is `lasting`, asking again won't help until the user has done something."""

    def __init__(self, hub: HubFiles, problem: str, lasting: bool) -> None:
        super().__init__(f"The run's base model, {hub.repository}, {problem}")
        self.lasting = lasting


def is_public(hub: HubFiles) -> bool:
    """Return whether the hub now says that anyone may download these files. If it doesn't answer, they may not."""
    with suppress(Exception):  # the client has many kinds of failure
        wait_out_rate_limits()
        model = HfApi().model_info(hub.repository, revision=hub.commit, token=False, timeout=PATIENCE_SECONDS)
        get_hf_file_metadata(hf_hub_url(hub.repository, hub.names[0], revision=hub.commit), token=False)
        return not model.gated and not model.private
    return False


def require_access(hub: HubFiles) -> None:
    """Raise `HubFailed` unless the hub gives this machine the start of a file."""
    next(_pieces(hub, hub.names[0], 0, 1), None)


def in_hub_cache(hub: HubFiles, name: str) -> Path | None:
    with suppress(ValueError):  # a name that the hub doesn't allow
        if isinstance(found := try_to_load_from_cache(hub.repository, name, revision=hub.commit), str):
            return Path(found)
    return None


def download(hub: HubFiles, name: str, blob: Blob, cache: BaseCache, piece_bytes: int) -> Iterator[int]:
    """Complete and check a blob's unfinished file, and yield the size of each piece that arrives.

    It goes on after a break for as long as each try gets further. Raises `HubFailed`.
    """
    unfinished = cache.unfinished(blob)
    for inherited in (True, False) if unfinished.exists() else (False,):  # what others left may be at fault
        while True:
            start = resume_at(unfinished, blob)
            try:
                yield from _write(_pieces(hub, name, start, piece_bytes), unfinished, blob.size)
                break
            except HubFailed as error:
                if error.lasting or resume_at(unfinished, blob) <= start:
                    raise
        if cache.is_copy(unfinished, blob):
            return
        unfinished.unlink(missing_ok=True)
        if not inherited:
            problem = f"has a {name} on the hub that is not the run's. Check HF_ENDPOINT, or tell the run's organiser."
            raise HubFailed(hub, problem, lasting=True)


def _write(pieces: Iterator[tuple[int, bytes]], unfinished: Path, size: int) -> Iterator[int]:
    """Write pieces at their offsets, and stop at the first that would make the file too long."""
    for offset, piece in pieces:
        if offset + len(piece) > size:
            unfinished.unlink(missing_ok=True)
            return
        unfinished.touch()
        with unfinished.open("r+b") as file:
            file.seek(offset)
            file.write(piece)
        yield len(piece)


def _pieces(hub: HubFiles, name: str, start: int, piece_bytes: int) -> Iterator[tuple[int, bytes]]:
    """Yield a file's pieces with their offsets, from `start` if the server can.

    The user's token is sent only for a gated base, which is never served. Otherwise a manifest could call a gated
    model open, and have volunteers fetch it for anyone.
    """
    try:
        headers = build_hf_headers(token=None if hub.gated else False)
        headers |= {"Accept-Encoding": "identity", "Range": f"bytes={start}-"}
        url = hf_hub_url(hub.repository, name, revision=hub.commit)
        with http_stream_backoff(
            "GET", url, headers=headers, timeout=PATIENCE_SECONDS, retry_on_status_codes=429, retry_on_exceptions=()
        ) as response:
            hf_raise_for_status(response)
            offset = start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
            for piece in response.iter_raw(piece_bytes):
                yield offset, piece
                offset += len(piece)
    except Exception as error:
        raise _failure(hub, error) from None


def _failure(hub: HubFiles, error: Exception) -> HubFailed:
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    refused = isinstance(error, errors.GatedRepoError | errors.RepositoryNotFoundError)
    if hub.gated and (refused or status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)):
        problem = (
            "is gated or private, so it comes only from the hub, which gives this machine no access. Accept its terms "
            f"at {constants.ENDPOINT}/{hub.repository}, or ask its owner, then {LOG_IN}"
        )
        return HubFailed(hub, problem, lasting=True)
    if isinstance(error, errors.OfflineModeIsEnabled):
        return HubFailed(hub, "can't be fetched while HF_HUB_OFFLINE is set. Unset it.", lasting=True)
    if status and status < HTTPStatus.INTERNAL_SERVER_ERROR and status not in _PASSING:
        problem = f"is no longer given out by the hub at commit {hub.commit[:12]} (HTTP {status})."
        return HubFailed(hub, f"{problem} Tell the run's organiser.", lasting=True)
    problem = connection_problem(error) or f"can't be fetched from the hub ({plain(str(error), 200)})."
    return HubFailed(hub, problem, lasting=not status and not isinstance(error, httpx.RequestError | OSError))
