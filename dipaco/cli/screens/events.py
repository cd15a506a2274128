"""What has changed in a swarm while the dashboard watched it."""

import time
from collections import deque
from collections.abc import Iterator

from dipaco.cli.screens.sections import notices
from dipaco.cli.screens.words import describe_progress, plural
from dipaco.monitoring.status import PeerStatus, Status
from dipaco.run.keys import short

REMEMBERED = 2000


class Events:
    def __init__(self) -> None:
        self.newest_first: deque[str] = deque(maxlen=REMEMBERED)
        self._last: Status | None = None

    def follow(self, status: Status) -> None:
        before, self._last, now = self._last, status, time.strftime("%H:%M:%S")
        if before:
            told = set(notices(before))
            texts = [*_changes(before, status), *(each for each in notices(status) if each not in told)]
        else:
            online = plural(sum(peer.online for peer in status.peers), "node")
            texts = [f"Began to watch: {describe_progress(status)}, {online} online.", *reversed(notices(status))]
        self.newest_first.extendleft(f"{now} {text}" for text in texts)


def _changes(before: Status, after: Status) -> Iterator[str]:
    were, are = ({peer.id: peer for peer in each.peers if peer.online} for each in (before, after))
    yield from (f"{_name(peer)} left." for key, peer in were.items() if key not in are)
    for key, peer in are.items():
        if key not in were:
            yield f"{_name(peer)} joined" + (f", on path {peer.path}." if peer.path else ".")
        elif peer.path and peer.path != were[key].path:
            yield f"{_name(peer)} moved to path {peer.path}."
    yield from (f"Alarm over: {alarm}" for alarm in before.alarms if alarm not in after.alarms)
    yield from (f"Alarm: {alarm}" for alarm in after.alarms if alarm not in before.alarms)
    if after.revision != before.revision:
        yield f"The organiser signed revision {after.revision}. The run is {after.state}."
    if len(after.paths) != len(before.paths):
        yield f"The run now has {plural(len(after.paths), 'path')}."
    if after.milestones > before.milestones:
        yield f"Every module has passed milestone {after.milestones}."
    if after.complete and not before.complete:
        yield "The run is over, and has diverged." if after.diverged else "The run is complete."


def _name(peer: PeerStatus) -> str:
    return short(peer.id) + f" ({peer.name})" * bool(peer.name)
