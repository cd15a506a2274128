"""Lays the sections out: as views that fit a screen, and as the whole report that `status` prints."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from rich.text import Text

from dipaco.cli.screens import sections
from dipaco.cli.screens.canvas import HEADING, Canvas
from dipaco.cli.screens.events import Events
from dipaco.cli.screens.words import duration
from dipaco.monitoring.status import Status

VIEWS = ("Overview", "Map", "Paths", "Peers", "Credit", "Events")
TWO_COLUMNS_FROM = 150
LEAST_CHART, TALLEST_CHART = 5, 16
LEAST_SECTION = 3
_STEPS = {"down": 1, "j": 1, "up": -1, "k": -1}
_PAGES = {"page down": 1, " ": 1, "page up": -1, "end": 10**6, "G": 10**6, "home": -(10**6), "g": -(10**6)}
_TURNS = {"right": 1, "\t": 1, "l": 1, "left": -1, "h": -1}


@dataclass
class Viewer:
    """What is on the screen, and where the keys have taken it."""

    events: Events = field(default_factory=Events)
    view: str = VIEWS[0]
    offset: int = 0
    _page: int = 1

    def press(self, key: str) -> None:
        numbered = {str(number): view for number, view in enumerate(VIEWS, 1)}
        if key in numbered or key in _TURNS:
            self.view, self.offset = numbered.get(key) or VIEWS[(VIEWS.index(self.view) + _TURNS[key]) % len(VIEWS)], 0
        self.offset = max(0, self.offset + _STEPS.get(key, 0) + _PAGES.get(key, 0) * self._page)

    def screen(self, status: Status, age: float, canvas: Canvas, height: int) -> list[Text]:
        top = _top(status, f"read {duration(age)} ago", canvas, alarm_lines=max(2, height // 6))
        room = max(2, height - len(top) - 1)
        if self.view == "Overview":
            body, place = _overview(status, self.events, canvas, room), ""
        else:
            body, place = self._scrolled(*self._long_view(status, canvas), room)
        return [*top, *body, *[Text()] * (room - len(body)), self._tabs(canvas, place)][:height]

    def page(self, status: Status, when: str, canvas: Canvas, height: int) -> list[Text]:
        """Return the overview without tabs, for output that is no terminal."""
        return [*_top(status, when, canvas, height), *_overview(status, self.events, canvas, height)]

    def _long_view(self, status: Status, canvas: Canvas) -> tuple[Sequence[Text], Sequence[Text]]:
        """Return the lines that stay, and those that scroll."""
        if self.view == "Map":
            return [], [*sections.path_map(status, canvas), Text(), *sections.modules(status, canvas)]
        if self.view == "Events":
            wrapped = [line for text in self.events.newest_first for line in canvas.paragraph(text)]
            return [canvas.line("Events, newest first", HEADING)], wrapped
        if self.view == "Peers":
            return sections.peers(status, canvas).below(canvas.line(sections.bandwidth(status))).split()
        return (sections.paths if self.view == "Paths" else sections.leaderboard)(status, canvas).split()

    def _scrolled(self, fixed: Sequence[Text], rows: Sequence[Text], room: int) -> tuple[list[Text], str]:
        self._page = max(1, room - len(fixed))
        self.offset = max(0, min(self.offset, len(rows) - self._page))
        shown = rows[self.offset : self.offset + self._page]
        place = f"{self.offset + 1}-{self.offset + len(shown)}/{len(rows)}" if len(shown) < len(rows) else ""
        return [*fixed, *shown][:room], place

    def _tabs(self, canvas: Canvas, place: str) -> Text:
        tabs = [f"[{n} {view}]" if view == self.view else f"{n} {view}" for n, view in enumerate(VIEWS, 1)]
        scroll = f"{'j/k' if canvas.ascii_only else '↑↓'} {place}  " if place else ""
        left = " ".join(tabs) if canvas.width < 90 else "  ".join(tabs)
        line = canvas.line(left + f" {scroll}q quits".rjust(canvas.width - len(left)), "dim")
        line.highlight_regex(r"\[.*\]", "not dim reverse")
        return line


def report(status: Status, canvas: Canvas) -> list[Text]:
    """Return every row, and each alarm and notice in full."""
    lines = [*canvas.paragraph(sections.headline(status), "bold"), sections.progress(status, canvas)]
    lines += canvas.paragraph(status.shape, "") if status.shape else []
    lines += [line for alarm in status.alarms for line in canvas.paragraph(f"ALARM {alarm}", "bold red")]
    lines += [line for notice in sections.notices(status) for line in canvas.paragraph(notice, "yellow")]
    for table in (sections.paths(status, canvas), sections.modules(status, canvas), sections.peers(status, canvas)):
        lines += [Text(), *table] if len(table) > 1 else []
    return lines


def _top(status: Status, when: str, canvas: Canvas, alarm_lines: int) -> list[Text]:
    title = Canvas(max(2, canvas.width - len(when) - 2), canvas.ascii_only).line(sections.headline(status), "bold")
    alarms = [line for alarm in status.alarms for line in canvas.paragraph(f"ALARM {alarm}", "bold red")]
    if len(alarms) > alarm_lines:
        alarms = _truncated([canvas.line(f"ALARM {alarm}", "bold red") for alarm in status.alarms], alarm_lines, canvas)
    first = Text.assemble(title, (when.rjust(canvas.width - title.cell_len), "dim"))
    return [first, *alarms, sections.progress(status, canvas)]


def _overview(status: Status, events: Events, canvas: Canvas, room: int) -> list[Text]:
    chart = min(TALLEST_CHART, room // 3)
    lines = sections.curves(status, canvas, chart) if chart >= LEAST_CHART else []
    wide, room = canvas.width >= TWO_COLUMNS_FROM, room - len(lines)
    column = canvas.half() if wide else canvas
    paths, peers, modules = (each(status, column) for each in (sections.paths, sections.peers, sections.modules))
    credit = sections.leaderboard(status, column, with_keys=False)
    recent = [column.line("Events", HEADING), *map(column.line, list(events.newest_first)[:room])]
    if not wide:
        return lines + _stacked([paths, peers, recent, *([modules, credit] if room > 24 else [])], room, column)
    left = _stacked([paths, modules, sections.path_map(status, column), credit], room, column)
    right = _stacked([peers.below(column.line(sections.bandwidth(status))), recent], room, column)
    return lines + canvas.side_by_side(left, right)


def _stacked(parts: Sequence[Sequence[Text]], room: int, canvas: Canvas) -> list[Text]:
    """Fit sections into `room` lines. The longest are shortened first, and the last may be left out."""
    parts = [part for part in parts if len(part) > 1][: max(1, room // LEAST_SECTION)]
    gap = [Text()] * (room >= 6 * len(parts))
    limits = [min(len(part), room) for part in parts]
    while sum(limits) + len(gap) * len(parts) > room:
        limits[max(range(len(limits)), key=lambda at: (limits[at], at))] -= 1
    return [
        line for part, limit in zip(parts, limits, strict=True) for line in (*gap, *_truncated(part, limit, canvas))
    ]


def _truncated(lines: Sequence[Text], limit: int, canvas: Canvas) -> list[Text]:
    if len(lines) <= limit:
        return list(lines)
    return [*lines[: limit - 1], canvas.line(f"and {len(lines) - limit + 1:,} more", "dim")]
