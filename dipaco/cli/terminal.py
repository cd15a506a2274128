"""Results on stdout, progress on stderr, and an event loop that one Ctrl-C stops cleanly."""

import asyncio
import shlex
import signal
import time
from collections.abc import Coroutine, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import uvloop
from rich import progress as bars
from rich.console import Console
from rich.text import Text

from dipaco.run.events import Progress

Result = TypeVar("Result")
PLAIN_LINE_SECONDS = 10
stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
stdout = Console(markup=False, highlight=False, emoji=False)


def command_line(*words: object) -> str:
    return shlex.join(["dipaco-peer", *map(str, words)])


def print_lines(lines: Iterable[Text]) -> None:
    for line in lines:
        line.rstrip()
        stdout.print(line, soft_wrap=True)


@contextmanager
def showing_progress() -> Iterator[Progress]:
    """Show progress as bars on a terminal, and elsewhere as a line when a stage starts, ends, and now and then."""
    if not stderr.is_terminal:
        yield _PlainProgress()
        return
    columns = bars.TextColumn("{task.description}"), bars.BarColumn(), bars.MofNCompleteColumn()
    with bars.Progress(*columns, bars.TimeRemainingColumn(elapsed_when_finished=True), console=stderr) as shown:
        tasks: dict[str, bars.TaskID] = {}

        def report(stage: str, done: int, total: int | None) -> None:
            if stage not in tasks:
                tasks[stage] = shown.add_task(stage, total=total)
            shown.update(tasks[stage], completed=done, total=total)

        yield report


class _PlainProgress:
    def __init__(self) -> None:
        self._last = ("", False)
        self._last_at = 0.0

    def __call__(self, stage: str, done: int, total: int | None) -> None:
        now = time.monotonic()
        if (stage, done == total) != self._last or now > self._last_at + PLAIN_LINE_SECONDS:
            self._last, self._last_at = (stage, done == total), now
            stderr.print(f"{stage}: {done:,}" + (f" of {total:,}" if total else ""))


class _Workers(ThreadPoolExecutor):
    """A thread pool whose shutdown doesn't wait, since a merge or a copy may take minutes."""

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        super().shutdown(wait=False, cancel_futures=True)


def run_until_stopped(work: Coroutine[Any, Any, Result]) -> Result:
    """Run a coroutine. Ctrl-C or SIGTERM cancels it, lets it clean up, and then raises `KeyboardInterrupt`."""

    async def supervised() -> Result:
        loop, task = asyncio.get_running_loop(), asyncio.ensure_future(work)
        loop.set_default_executor(_Workers())
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, lambda: task.cancelling() or task.cancel())
        return await task

    try:
        return uvloop.run(supervised())
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
