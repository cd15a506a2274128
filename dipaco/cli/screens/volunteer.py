"""A volunteer's own screen. Warnings scroll by above it."""

import asyncio
import logging
import math
import time
from collections import deque
from statistics import fmean

from rich.console import Group
from rich.live import Live
from rich.text import Text

from dipaco.cli.screens.canvas import Canvas
from dipaco.cli.screens.keyboard import POLL_SECONDS, keyboard
from dipaco.cli.screens.words import count, duration, figure, plural, size
from dipaco.cli.terminal import stderr
from dipaco.dht.throttle import Caps, Throttle
from dipaco.monitoring.own_status import OwnStatus
from dipaco.peer.handle import CreditRank, NodeHandle
from dipaco.peer.supervisor import NodeOptions
from dipaco.run.keys import short

DRAW_SECONDS = 1
RATE_OVER_DRAWS = 10
LOSS_POINTS = 40
DOWNLOADS_SHOWN = 3
OUTCOMES_SHOWN = 6
LABEL = 10
_REACH = {"direct": "others dial it directly", "relayed": "reached through relays", "none": "nobody can reach it"}


class OwnScreen:
    def __init__(self, options: NodeOptions) -> None:
        self._state, self._handle, self._caps = options.state, options.handle, options.listening.caps
        self._began_at = time.monotonic()
        self._traffic: deque[tuple[float, int, int]] = deque(maxlen=RATE_OVER_DRAWS)

    async def draw_forever(self) -> None:
        (handler,), drawn_at = logging.getLogger("dipaco").handlers, -math.inf
        handler.addFilter(self._is_worth_a_line)
        try:
            with Live(console=stderr, auto_refresh=False, transient=True) as live, keyboard() as pressed:
                while True:
                    if "p" in pressed():
                        self._state.pause(True)
                    if time.monotonic() > drawn_at + DRAW_SECONDS:
                        drawn_at = time.monotonic()
                        live.update(Group(*self.lines(Canvas.of(stderr), stderr.height - 1)), refresh=True)
                    await asyncio.sleep(POLL_SECONDS)
        finally:
            handler.removeFilter(self._is_worth_a_line)

    def _is_worth_a_line(self, record: logging.LogRecord) -> bool:
        """Drop INFO records once the node runs, as the screen shows the same."""
        return record.levelno != logging.INFO or self._handle.node is None

    def lines(self, canvas: Canvas, height: int) -> list[Text]:
        handle, keys = self._handle, canvas.line("p pauses, Ctrl-C leaves", "dim")
        if handle.node is None:
            return [Text(), _row(canvas, "Now", handle.activity), keys]
        own = OwnStatus.of(handle.node)
        title = f"Volunteer {short(own.id)} in run {own.run[:12]}, for {duration(time.monotonic() - self._began_at)}"
        rows = [
            ("Now", own.activity or "starting"),
            (
                "Why",
                "it was asked to rest, and first sends its work" if handle.winding_down else handle.stats.path_reason,
            ),
            ("Run", f"{canvas.bar(own.share_done, 30)} {math.floor(100 * own.share_done)}% trained"),
            ("Speed", f"{own.tokens_per_second:,} tokens a second on {own.device}"),
            ("Loss", self._loss(canvas)),
            ("Work", _work(handle, own)),
            ("Credit", _credit(handle.credit_rank)),
            ("Network", f"{plural(own.peers_in_sight, 'other node')} in sight; {_REACH[own.reach]}"),
            ("Traffic", self._rates()),
        ]
        for each in sorted(own.downloads, key=lambda each: -each.size)[:DOWNLOADS_SHOWN]:
            bar = canvas.bar(each.done_bytes / each.size, 20)
            rows.append(("Fetching", f"{bar} {size(each.done_bytes)} of {size(each.size)}: {each.what}"))
        lines = [Text(), canvas.line(title, "bold"), *(_row(canvas, label, text) for label, text in rows if text)]
        outcomes = [
            [each.module, f"{each.tokens:,}", figure(each.loss), each.words]
            for each in own.outcomes[: max(0, min(OUTCOMES_SHOWN, height - len(lines) - 3))]
        ]
        if outcomes:
            lines += [Text(), *canvas.table(["Contribution to", ">Tokens", ">Loss", "Fate"], outcomes)]
        return [*lines[: height - 1], keys]

    def _loss(self, canvas: Canvas) -> str:
        if not (losses := list(self._handle.stats.losses)):
            return ""
        span = math.ceil(len(losses) / LOSS_POINTS)
        means = [fmean(losses[end - span : end]) for end in range(len(losses), span - 1, -span)][::-1]
        return f"{figure(means[-1])} {canvas.sparkline(means)}"

    def _rates(self) -> str:
        upload, download = self._caps.upload, self._caps.download
        self._traffic.append((time.monotonic(), upload.passed_bytes, download.passed_bytes))
        seconds, sent, received = (new - old for old, new in zip(self._traffic[0], self._traffic[-1], strict=True))

        def rate(passed: float, throttle: Throttle) -> str:
            cap = f" of {throttle.mbit:g}" if throttle.mbit < math.inf else ""
            return f"{8e-6 * passed / (seconds or 1):.1f}{cap} Mbit/s ({size(throttle.passed_bytes)})"

        return f"up {rate(sent, upload)}, down {rate(received, download)}"


def summary(handle: NodeHandle, caps: Caps, seconds: float) -> str | None:
    """Return the volunteer's closing summary, or None if it never got into a run."""
    if handle.node is None:
        return None
    own = OwnStatus.of(handle.node)
    text = (
        f"In {duration(seconds)} this volunteer trained {handle.stats.tokens_trained:,} tokens, and saw "
        f"{own.tokens_merged:,} of them merged ({own.contributions_merged:,} of "
        f"{plural(own.contributions_sent, 'contribution')}). It sent {size(caps.upload.passed_bytes)} and received "
        f"{size(caps.download.passed_bytes)}."
    )
    if credit_rank := handle.credit_rank:
        text += f" You rank {credit_rank.rank:,} of {credit_rank.owners:,}."
    return text


def _work(handle: NodeHandle, own: OwnStatus) -> str:
    text = f"{count(handle.stats.tokens_trained)} tokens trained, {count(own.tokens_merged)} merged"
    return text + f", {count(own.tokens_lost)} lost" * bool(own.tokens_lost)


def _credit(credit_rank: CreditRank | None) -> str:
    if credit_rank is None:
        return ""
    rank = f"rank {credit_rank.rank:,} of {credit_rank.owners:,}"
    return f"{rank}, with {count(credit_rank.tokens)} tokens that count in this run"


def _row(canvas: Canvas, label: str, text: str) -> Text:
    line = canvas.line(label.ljust(LABEL) + text)
    line.stylize("cyan", 0, LABEL)
    return line
