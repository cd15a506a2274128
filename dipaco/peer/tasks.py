"""Concurrency helpers: a node's task group, change notifications, and background tasks with a result."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, Generic, TypeVar

from dipaco.averaging.anchor import Diverged
from dipaco.run.errors import Missing

Result = TypeVar("Result")


async def at_most(seconds: float, work: Awaitable[object]) -> None:
    """Unlike `asyncio.wait_for` on Python 3.11, this never swallows a cancellation that comes as the work ends."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await work


class BackgroundTask(Generic[Result]):
    """Only the troubles that a volunteer recovers from are kept for it. Any other stops the node at once."""

    def __init__(self, spawn: Callable[[Coroutine[Any, Any, None]], None], work: Callable[[], Awaitable[Result]]):
        self._ended = asyncio.Event()
        self._trouble: Diverged | Missing | None = None
        spawn(self._run(work))

    @property
    def done(self) -> bool:
        return self._ended.is_set()

    async def wait(self, seconds: float) -> None:
        await at_most(seconds, self._ended.wait())

    async def outcome(self) -> Result:
        await self._ended.wait()
        if self._trouble:
            raise self._trouble
        return self._result

    async def _run(self, work: Callable[[], Awaitable[Result]]) -> None:
        try:
            self._result = await work()
        except (Diverged, Missing) as trouble:
            self._trouble = trouble
        self._ended.set()
