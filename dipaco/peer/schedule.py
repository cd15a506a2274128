"""When a volunteer may work: within its owner's hours, and while it isn't paused."""

import asyncio
import math
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass
from datetime import datetime, time
from typing import Any

from dipaco.dht.wire import IDLE_SECONDS
from dipaco.peer.handle import NodeHandle
from dipaco.run.errors import DipacoError
from dipaco.run.hours import Hours
from dipaco.run.store import CHUNK_BYTES
from dipaco.storage.state_dir import StateDir

LOOK_SECONDS = 0.25
WIND_DOWN_SECONDS = 90  # a `consumer` contribution reaches two holders in that time, at 20 Mbit/s
HAND_OVER_SECONDS = 30  # for a slow disk; it usually takes under three


class Resting(DipacoError):
    """The volunteer has left the swarm for now."""


@dataclass(frozen=True)
class WorkSchedule:
    state: StateDir
    hours: Sequence[Hours] = ()

    def reason_to_rest(self, now: time | None = None) -> str | None:
        now = datetime.now().time() if now is None else now
        if self.state.is_paused:
            return "paused, until `dipaco-peer resume`"
        if self.hours and not any(now in each for each in self.hours):
            starts = sorted(each.start for each in self.hours)
            return f"outside its hours, until {next((each for each in starts if each > now), starts[0]):%H:%M}"
        return None

    async def work_until_rest(self, work: Coroutine[Any, Any, None], handle: NodeHandle) -> None:
        """Run `work` until it ends or must rest.

        Raises `Resting` once the volunteer has sent what it had, and has left.
        """
        task = asyncio.ensure_future(work)
        try:
            while not task.done() and not (reason := self.reason_to_rest()):
                await asyncio.wait([task], timeout=LOOK_SECONDS)
            if not task.done():
                handle.wind_down()
                await _wait_for_last_work(task, handle)
        finally:
            try:
                await leave(task, handle)
            finally:
                task.cancel()
                await asyncio.wait([task])
        if task.cancelled():
            raise Resting(f"The volunteer is {reason}. Under torchrun, start it again then.")
        task.result()


async def _wait_for_last_work(work: asyncio.Future[None], handle: NodeHandle) -> None:
    """Wait for the last work to be merged. On a slow link, wait while the upload goes on, up to a round length."""
    clock = asyncio.get_running_loop().time
    began, deadline, sent_bytes = clock(), clock() + WIND_DOWN_SECONDS, math.inf
    while not work.done() and handle.has_work_in_hand() and clock() < deadline:
        await asyncio.wait([work], timeout=LOOK_SECONDS)
        if node := handle.node:
            sent_bytes = min(sent_bytes, total := node.context.host.network.traffic.sent_bytes)
            if total >= sent_bytes + CHUNK_BYTES:
                latest = began + node.context.config.training.round_seconds
                deadline, sent_bytes = max(deadline, min(clock() + IDLE_SECONDS, latest)), total


async def leave(work: asyncio.Future[None], handle: NodeHandle) -> None:
    """Let the volunteer save its work for the next start, and send it if that is quick. Call it before cancelling."""
    if handle.volunteer and not work.done():
        handing_over = asyncio.ensure_future(handle.volunteer.leave())
        await asyncio.wait([work, handing_over], timeout=HAND_OVER_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        handing_over.cancel()
        await asyncio.wait([handing_over])
        if not handing_over.cancelled():
            handing_over.result()
