"""Virtual time. Each process has an event loop of its own, and one scheduler runs them all in a fixed order."""

import asyncio
import heapq
import math
from collections import deque
from itertools import count


class Crashed(asyncio.CancelledError):
    """What a dead process gets from its disk. Its code unwinds, and nothing that it then does has any effect."""


class Handle:
    __slots__ = ("arguments", "callback", "loop")

    def __init__(self, loop, callback, arguments):
        self.loop = loop
        self.callback = callback
        self.arguments = arguments

    def cancel(self):
        self.callback = self.arguments = None


class Scheduler:
    def __init__(self, start):
        self.now = start
        self.ready = deque()
        self.events = 0
        self.running = None
        self._timers = []
        self._order = count()

    def at(self, when, handle):
        heapq.heappush(self._timers, (when, next(self._order), handle))
        return handle

    def run_until(self, end):
        ready, timers, switch_to = self.ready, self._timers, asyncio._set_running_loop
        try:
            while True:
                spins = 0
                while ready:
                    handle = ready.popleft()
                    if handle.callback is None:
                        continue
                    loop = handle.loop
                    if loop.backlog is not None:
                        loop.backlog.append(handle)
                        continue
                    if loop is not self.running:
                        self.running = loop
                        switch_to(loop)
                    spins += 1
                    assert spins < 1_000_000, f"{loop.owner} spins without letting time pass"
                    handle.callback(*handle.arguments)
                self.events += spins
                if not timers or timers[0][0] > end:
                    break
                when, _, handle = heapq.heappop(timers)
                self.now = max(self.now, when)
                ready.append(handle)
            self.now = end if end < math.inf else self.now
        finally:
            self.running = None
            switch_to(None)


class ProcessLoop(asyncio.AbstractEventLoop):
    def __init__(self, scheduler, owner, thread_seconds, on_error):
        self.scheduler = scheduler
        self.owner = owner
        self.backlog = None  # while frozen
        self._thread_seconds = thread_seconds
        self._on_error = on_error

    def freeze(self):
        self.backlog = self.backlog or []

    def thaw(self):
        self.scheduler.ready.extend(self.backlog or ())
        self.backlog = None

    def time(self):
        return self.scheduler.now

    def call_soon(self, callback, *arguments, context=None):
        self.scheduler.ready.append(handle := Handle(self, callback, arguments))
        return handle

    def call_at(self, when, callback, *arguments, context=None):
        return self.scheduler.at(when, Handle(self, callback, arguments))

    def call_later(self, delay, callback, *arguments, context=None):
        return self.scheduler.at(self.scheduler.now + delay, Handle(self, callback, arguments))

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, **options):
        return asyncio.Task(coroutine, loop=self)

    def run_in_executor(self, executor, function, *arguments):
        """The work is done at once, and its result comes later. A trainer's executor says how much later."""
        future = self.create_future()
        try:
            settle, outcome = future.set_result, function(*arguments)
        except Crashed:
            future.cancel()
            return future
        except Exception as error:
            settle, outcome = future.set_exception, error
        seconds = executor.take_seconds() if executor else self._thread_seconds()
        if seconds < math.inf:
            self.call_later(seconds, _settle, future, settle, outcome)
        return future

    def get_debug(self):
        return False

    def is_closed(self):
        return False

    def call_exception_handler(self, context):
        if "exception" in context:
            self._on_error(context["exception"])


def _settle(future, settle, outcome):
    if not future.done():
        settle(outcome)
