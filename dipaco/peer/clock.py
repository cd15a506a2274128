"""Checks this machine's clock for jumps, and against other nodes' clocks."""

import asyncio
from collections.abc import Sequence
from statistics import median

from dipaco.peer.host import Host
from dipaco.peer.notices import Notices
from dipaco.peer.rpc_client import clock_advice, clock_error, clock_tolerance
from dipaco.run.config import Config
from dipaco.run.errors import DipacoError
from dipaco.run.events import Topic
from dipaco.run.keys import short

PEERS_ASKED = 5


class WrongClock(DipacoError):
    """The node must stay out until its clock is right."""

    def __init__(self, topic: Topic, text: str) -> None:
        super().__init__(text)
        self.topic = topic


class ClockMonitor:
    def __init__(self, host: Host, config: Config, notices: Notices) -> None:
        self._host = host
        self._tolerance = clock_tolerance(config)
        self._notices = notices
        self._monotonic = asyncio.get_running_loop().time
        self._offset = self._highest_offset = host.clock() - self._monotonic()

    def now(self) -> float:
        """Return the time, and remember it: a jump ahead and back between two checks leaves timers in the future."""
        now = self._host.clock()
        self._highest_offset = max(self._highest_offset, now - self._monotonic())
        return now

    async def check_for_jump(self, peers: Sequence[str]) -> None:
        """Raise if the clock was set back. After a jump ahead, which a laptop also makes when it wakes, ask peers."""
        offset = self._host.clock() - self._monotonic()
        jump, self._offset = offset - self._offset, offset
        set_back, self._highest_offset = self._highest_offset - offset, offset
        if set_back > self._tolerance:
            text = f"This machine's clock was set back by {set_back:.0f} s, so the node starts afresh."
            raise WrongClock(Topic.CLOCK_SET_BACK, text)
        if jump > self._tolerance:
            await self.compare_with(peers)

    async def compare_with(self, peers: Sequence[str]) -> None:
        """Raise if a majority of at least two contradicts our clock, and warn if any peer does."""
        host, others = self._host, sorted(set(peers) - {self._host.key.id})
        asked = host.random.sample(others, min(len(others), PEERS_ASKED))
        answers = await asyncio.gather(*(clock_error(host.network, host.clock, peer) for peer in asked))
        errors = {peer: error for peer, error in zip(asked, answers, strict=True) if error is not None}
        wrong = {peer: error for peer, error in errors.items() if abs(error) > self._tolerance}
        if not wrong:
            return
        usual = median(wrong.values())
        against_us = sum(abs(error - usual) <= self._tolerance for error in wrong.values())
        if against_us >= 2 and against_us > len(errors) / 2:
            raise WrongClock(Topic.CLOCK_OUTVOTED, clock_advice(usual, "the other nodes"))
        peer = min(wrong)
        text = f"The clocks of this machine and of peer {short(peer)} are {abs(wrong[peer]):.0f} s apart."
        self._notices.warn(Topic.CLOCKS_DIFFER, f"{text} The one that is wrong needs automatic time turned on.")
