"""Starts and stops a server: its socket, its model, and a thread each for HTTP and for following the run."""

import asyncio
import logging
import math
import re
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
import uvicorn
import uvloop

from dipaco.run.errors import DipacoError
from dipaco.run.folder import holds_run
from dipaco.serving.access import listen
from dipaco.serving.app import Endpoints
from dipaco.serving.pulling import Source
from dipaco.serving.worker import Worker
from dipaco.storage.progress import is_complete
from dipaco.workflows.following import Follower
from dipaco.workflows.live_model import LiveModel

logger = logging.getLogger(__name__)
SPARE_CONNECTIONS = 256  # beside those in the queue
GRACE_SECONDS = 2  # for clients to read the end, when the server stops


@dataclass(frozen=True)
class Options:
    """Each is the flag of that name."""

    host: str
    port: int
    api_key: str | None
    max_tokens: int
    max_queue: int
    cache_gb: float
    refresh: float
    early_stop: bool
    milestone: int | None

    def __post_init__(self) -> None:
        for name, least in ("max_tokens", 1), ("max_queue", 0), ("cache_gb", 0), ("refresh", 0.01):
            if not least <= getattr(self, name) < math.inf:
                raise DipacoError(f"`{name}` can't be {getattr(self, name)}. Give a number of at least {least}.")


@dataclass(frozen=True)
class Server:
    url: str  # ends in /v1
    name: str  # of the model
    continues_text: bool
    _threads: list[Future[None]]

    def wait(self) -> None:
        """Block until Ctrl-C, or raise what has ended the server."""
        for each in wait(self._threads, return_when=FIRST_COMPLETED).done:
            each.result()


@contextmanager
def serving(path: Path, device: torch.device, options: Options, source: Source) -> Iterator[Server]:
    """Serve a folder's model until the block ends. With a `source`, the folder is pulled from there."""
    if source and (options.milestone is not None or options.early_stop):
        raise DipacoError("--initial-peers follows the run as it is now. For a milestone, `pull` it, and serve that.")
    stopping = threading.Event()
    with listen(options.host, options.port, options.api_key) as listener, ThreadPoolExecutor(2) as threads:
        if source:
            _pull_first(path, source, stopping)
        follower = Follower(path, options.milestone, options.early_stop)
        model, worker = LiveModel(follower, device, options.cache_gb * 1e9), Worker(options.max_queue)
        name = re.sub(r"[^\w.-]+", "-", path.resolve().name) or "dipaco"
        config = uvicorn.Config(
            Endpoints(model, worker, name, options.max_tokens).app(options.api_key),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            limit_concurrency=options.max_queue + SPARE_CONNECTIONS,
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
        url = _url_of(listener)
        try:
            answering = threads.submit(uvloop.run, _answer(uvicorn.Server(config), listener, worker, stopping))
            following = threads.submit(_follow, path, follower, source, options.refresh, stopping)
            yield Server(url, name, not model.converses, [answering, following])
        finally:
            stopping.set()


async def _answer(server: uvicorn.Server, listener: socket.socket, worker: Worker, stopping: threading.Event) -> None:
    answering = asyncio.create_task(server.serve([listener]))
    answering.add_done_callback(lambda _: stopping.set())
    await asyncio.to_thread(stopping.wait)
    server.should_exit = True
    await worker.close()
    await answering


def _pull_first(path: Path, source: Source, stopping: threading.Event) -> None:

    logger.info("Pulling the run into %s.", path)
    try:
        source.pull(path, stopping)
    except DipacoError as error:
        more = " To serve the folder as it is, leave out --initial-peers." if holds_run(path) else ""
        raise DipacoError(f"{error}{more}") from None


def _follow(path: Path, follower: Follower, source: Source, seconds: float, stopping: threading.Event) -> None:
    seen, failure = follower.latest, None
    while not stopping.wait(seconds):
        if source and not all(map(is_complete, seen.logs.values())):  # a complete run is final
            try:
                source.pull(path, stopping)
                failure = None
            except DipacoError as error:
                if failure != (failure := str(error)):
                    logger.warning("A pull failed, so the model stays as it is until one works. %s", error)
        if seen is not (seen := follower.look()):
            paths = f"{len(seen.paths):,} path{'s' * (len(seen.paths) > 1)}"
            logger.info("Now serving %s, each trained on %s tokens or more.", paths, f"{seen.trained_tokens:,}")


def _url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
