"""When a volunteer may work: within its owner's hours, and while it isn't paused."""

import asyncio
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, time
from typing import Any

from dipaco.peer.storage.state_dir import StateDir
from dipaco.peer.swarm.watch import Watch
from dipaco.run.errors import DipacoError
from dipaco.run.hours import Hours

LOOK_SECONDS = 0.25
WIND_DOWN_SECONDS = 90  # a `consumer` contribution reaches two holders in that time, at 20 Mbit/s
HAND_OVER_SECONDS = 30  # for a slow disk; it usually takes under three


class Resting(DipacoError):
    """The volunteer has left the swarm for now."""


@dataclass(frozen=True)
class Manners:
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

    async def work_until_rest(self, work: Coroutine[Any, Any, None], watch: Watch) -> None:
        """Raises `Resting` once the volunteer has sent what it had, and has left."""
        task = asyncio.ensure_future(work)
        try:
            while not task.done() and not (reason := self.reason_to_rest()):
                await asyncio.wait([task], timeout=LOOK_SECONDS)
            if not task.done():
                watch.wind_down()
                with suppress(TimeoutError):
                    async with asyncio.timeout(WIND_DOWN_SECONDS):
                        while not task.done() and watch.has_work_in_hand():
                            await asyncio.wait([task], timeout=LOOK_SECONDS)
        finally:
            try:
                await leave(task, watch)
            finally:
                task.cancel()
                await asyncio.wait([task])
        if task.cancelled():
            raise Resting(f"The volunteer is {reason}. Under torchrun, start it again then.")
        task.result()


async def leave(work: asyncio.Future[None], watch: Watch) -> None:
    """Before the work is cancelled. Whatever it has trained is saved for the next start, and sent if that is quick."""
    if watch.hand_over and not work.done():
        handing_over = asyncio.ensure_future(watch.hand_over())
        await asyncio.wait([work, handing_over], timeout=HAND_OVER_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        handing_over.cancel()
        await asyncio.wait([handing_over])
        if not handing_over.cancelled():
            handing_over.result()
