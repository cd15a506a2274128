"""Runs requests one at a time on a thread of their own, with a bounded queue. It is used from the event loop."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from dipaco.run.errors import DipacoError, explain
from dipaco.serving.errors import ApiError
from dipaco.workflows.live_model import Reply

logger = logging.getLogger(__name__)
Start = Callable[[Callable[[], bool]], Reply]
"""Starts a reply, given a function that says whether it is still wanted."""
STOPPING = 503, "The server is stopping."


class Job:
    """One request's work. The model never waits for its client, as a reply is small enough to keep."""

    reply: Reply  # once it has started

    def __init__(self, start: Start, streams: bool) -> None:
        self._start, self._streams = start, streams
        self._stopped = threading.Event()
        self._events = asyncio.Queue[str | ApiError | None]()
        self._loop = asyncio.get_running_loop()

    async def next_piece(self) -> str | None:
        """Return the next piece of a stream, or None once the reply is whole. Raises `ApiError`."""
        if isinstance(event := await self._events.get(), ApiError):
            raise event
        return event

    def stop(self, why: ApiError) -> None:
        self._events.put_nowait(why)  # first, so that a reply that is cut short never seems whole
        self._stopped.set()

    def run(self) -> None:
        try:
            self.reply = self._start(lambda: not self._stopped.is_set())
            for piece in self.reply:
                if self._streams:
                    self._tell(piece)
            self._tell(None)
        except ApiError as error:
            self._tell(error)
        except Exception as error:  # the server outlives one request's failure
            logger.error("A request failed. %s", explain(error))
            logger.debug("Its traceback:", exc_info=not isinstance(error, DipacoError))
            self._tell(ApiError(500, "The model failed. The server's log says why."))

    def _tell(self, event: str | ApiError | None) -> None:
        self._loop.call_soon_threadsafe(self._events.put_nowait, event)


class Worker:
    def __init__(self, most_waiting: int) -> None:
        self._most_waiting = most_waiting
        self._thread = ThreadPoolExecutor(1, "generating")
        self._waiting = deque[Job]()
        self._running: Job | None = None
        self._closed = False

    def submit(self, job: Job) -> None:
        if self._closed:
            raise ApiError(*STOPPING)
        if self._running and len(self._waiting) >= self._most_waiting:
            raise ApiError(429, "The server's queue is full. Try again shortly.", "rate_limit_exceeded")
        self._waiting.append(job)
        if not self._running:
            self._run_next()

    def drop(self, job: Job, why: ApiError) -> None:
        """Stop a job at its next token, or free its place in the queue."""
        job.stop(why)
        if job in self._waiting:
            self._waiting.remove(job)

    async def close(self) -> None:
        self._closed = True
        for job in filter(None, [self._running, *self._waiting]):
            self.drop(job, ApiError(*STOPPING))
        await asyncio.to_thread(self._thread.shutdown)

    def _run_next(self, _: object = None) -> None:
        self._running = self._waiting.popleft() if self._waiting else None
        if self._running:
            asyncio.wrap_future(self._thread.submit(self._running.run)).add_done_callback(self._run_next)
