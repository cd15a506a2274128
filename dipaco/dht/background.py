"""Runs network tasks in the background, so that one slow peer holds up nobody."""

import asyncio
import logging
from collections.abc import Collection, Coroutine
from typing import Any, TypeVar

from dipaco.run.errors import plain

logger = logging.getLogger(__name__)
Result = TypeVar("Result")


class Background:
    """A set of tasks that are cancelled together. One that fails is logged, and stops nothing else."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    async def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.warning("A network task failed (%s). The node goes on.", plain(repr(error)))
            logger.debug("It failed here:", exc_info=error)


async def early_results(tasks: Collection[asyncio.Task[Result | None]], grace_seconds: float) -> list[Result]:
    """Wait for the first task that gives something, and a little longer for the others. Cancel none."""

    def results() -> list[Result]:
        finished = (task for task in tasks if task.done() and not task.cancelled())
        return [result for task in finished if (result := task.result())]

    pending = set(tasks)
    while pending and not results():
        _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
    if pending:
        await asyncio.wait(pending, timeout=grace_seconds)
    return results()
