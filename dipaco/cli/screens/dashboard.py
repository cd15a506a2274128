"""The dashboard: full screen with keys on a terminal, and elsewhere a page now and then."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from rich.console import Group
from rich.live import Live

from dipaco.cli.screens.canvas import Canvas
from dipaco.cli.screens.keyboard import POLL_SECONDS, keyboard
from dipaco.cli.screens.views import Viewer
from dipaco.cli.terminal import print_lines, stdout
from dipaco.monitoring.status import Status

PAGE_SECONDS = 15
PAGE_LINES = 48
ShowStatus = Callable[[Status], None]


@asynccontextmanager
async def showing_dashboard() -> AsyncIterator[ShowStatus]:
    """The key q cancels the caller's task, as Ctrl-C does. The last overview stays on the terminal."""
    if not stdout.is_interactive:
        yield _Pages()
        return
    screen = _Screen()
    try:
        with screen.opened():
            async with asyncio.TaskGroup() as tasks:
                drawing = tasks.create_task(screen.draw_forever(asyncio.current_task()))
                yield screen.show
                drawing.cancel()
    finally:
        if screen.status:
            print_lines(screen.viewer.page(screen.status, _now(), Canvas.of(stdout), stdout.height - 4))


class _Screen:
    def __init__(self) -> None:
        self.viewer = Viewer()
        self.status: Status | None = None
        self._read_at = 0.0
        self._live = Live(console=stdout, auto_refresh=False, screen=True)

    @contextmanager
    def opened(self) -> Iterator[None]:
        with self._live, keyboard() as self._pressed:
            self._live.update("Reading the swarm...", refresh=True)
            yield

    def show(self, status: Status) -> None:
        if self.status is None or any(peer.online for peer in status.peers):  # or these are the old facts
            self._read_at = time.monotonic()
        self.status = status
        self.viewer.events.follow(status)

    async def draw_forever(self, owner: asyncio.Task[object] | None) -> None:
        drawn = None
        while "q" not in (keys := self._pressed()):
            for key in keys:
                self.viewer.press(key)
            age = int(time.monotonic() - self._read_at)
            if self.status and (keys or drawn != (id(self.status), age, stdout.size)):
                drawn = id(self.status), age, stdout.size
                lines = self.viewer.screen(self.status, age, Canvas.of(stdout), stdout.height)
                self._live.update(Group(*lines), refresh=True)
            await asyncio.sleep(POLL_SECONDS)
        if owner:
            owner.cancel()


class _Pages:
    def __init__(self) -> None:
        self._viewer = Viewer()
        self._printed_at, self._was_complete = -math.inf, False

    def __call__(self, status: Status) -> None:
        self._viewer.events.follow(status)
        if time.monotonic() > self._printed_at + PAGE_SECONDS or status.complete != self._was_complete:
            self._printed_at, self._was_complete = time.monotonic(), status.complete
            print_lines(self._viewer.page(status, _now(), Canvas.of(stdout), PAGE_LINES))
            print(flush=True)


def _now() -> str:
    return time.strftime("at %H:%M:%S")
