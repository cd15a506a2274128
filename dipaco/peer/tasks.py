"""Concurrency helpers: a node's tasks, change notifications, and the thread that a trainer runs on."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, TypeVarTuple
from weakref import WeakKeyDictionary

from dipaco.averaging.anchor import Diverged
from dipaco.run.errors import Missing

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Args = TypeVarTuple("Args")


async def at_most(seconds: float, work: Awaitable[object]) -> None:
    """Wait with a time limit. Unlike `asyncio.wait_for` on Python 3.11, this never swallows a cancellation."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await work


class Signal:
    """Announces its owner's changes.

    Each subscriber has its own event, so none misses a change that another has seen.
    """

    def __init__(self) -> None:
        self._events = WeakKeyDictionary[asyncio.Event, None]()

    def subscribe(self, event: asyncio.Event | None = None) -> asyncio.Event:
        """Return an event that every later change sets. One event may subscribe to several signals."""
        event = event or asyncio.Event()
        self._events[event] = None
        return event

    def notify(self) -> None:
        for event in self._events:
            event.set()


async def next_change(event: asyncio.Event) -> None:
    """Return at once if the event was set since the last call, and otherwise when it is."""
    await event.wait()
    event.clear()


class Tasks:
    """The tasks of one node. If one fails, so does the node."""

    def __init__(self, group: asyncio.TaskGroup) -> None:
        self._group = group
        self._running: dict[asyncio.Task[None], None] = {}
        self._cancelled = False
        self._computing = asyncio.Lock()

    def __len__(self) -> int:
        return len(self._running)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        with suppress(RuntimeError):  # the group is already stopping
            if not self._cancelled:
                task = self._group.create_task(work)
                self._running[task] = None
                task.add_done_callback(self._running.pop)
                return
        work.close()

    async def compute(self, function: Callable[[*Args], T], *arguments: *Args) -> T:
        """Call it on a worker thread, one such call at a time, as a replay takes three times a state's memory."""
        async with self._computing:
            return await asyncio.to_thread(function, *arguments)

    def cancel(self) -> None:
        """Cancel every task, and start no more."""
        self._cancelled = True
        for task in self._running:
            task.cancel()


class BackgroundTask(Generic[T]):
    """Runs beside a trainer's steps, and keeps its outcome until the trainer asks between two of them.

    It keeps only the errors that a volunteer recovers from. Any other stops the node at once.
    """

    def __init__(self, tasks: Tasks, work: Callable[[*Args], Awaitable[T]], *arguments: *Args) -> None:
        self._ended = asyncio.Event()
        self._error: Diverged | Missing | None = None
        tasks.spawn(self._run(work, *arguments))

    @property
    def done(self) -> bool:
        return self._ended.is_set()

    async def wait(self, seconds: float) -> None:
        await at_most(seconds, self._ended.wait())

    async def outcome(self) -> T:
        await self._ended.wait()
        if self._error:
            raise self._error
        return self._result

    async def _run(self, work: Callable[[*Args], Awaitable[T]], *arguments: *Args) -> None:
        try:
            self._result = await work(*arguments)
        except (Diverged, Missing) as error:
            self._error = error
        self._ended.set()


@dataclass(frozen=True)
class TrainerThread(Generic[T_co]):
    """A trainer, and the one thread on which its model may be used."""

    trainer: T_co
    executor: Executor

    async def call(self, function: Callable[[*Args], T], *arguments: *Args) -> T:
        return await asyncio.get_running_loop().run_in_executor(self.executor, function, *arguments)
