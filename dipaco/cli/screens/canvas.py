"""Draws lines of a given width. Nothing is ever read as markup, and no meaning rests on colour alone."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, zip_longest
from typing import overload

import plotille
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from dipaco.cli.screens.words import count, figure

HEADING = "bold cyan"
GAP = "  "
LEAST_LAST_COLUMN = 18
EMPTY_BRAILLE = "\u2800"
_CONSOLE = Console()


@dataclass(frozen=True)
class Canvas:
    width: int
    ascii_only: bool = False

    @classmethod
    def of(cls, console: Console) -> "Canvas":
        return cls(max(20, console.width), console.options.ascii_only)

    def half(self) -> "Canvas":
        return replace(self, width=(self.width - len(GAP)) // 2)

    def line(self, text: str, style: str = "") -> Text:
        if self.ascii_only:
            text = text.encode("ascii", "replace").decode()
        mark = "~" if self.ascii_only else "…"
        return Text(set_cell_size(text, self.width - 1) + mark if cell_len(text) > self.width else text, style)

    def paragraph(self, text: str, style: str = "") -> list[Text]:
        whole = replace(self, width=cell_len(text)).line(text, style)
        return list(whole.wrap(_CONSOLE, self.width))

    def bar(self, share: float, width: int) -> str:
        full, empty = "#." if self.ascii_only else "█░"
        filled = int(min(1, share) * width)
        return full * filled + empty * (width - filled)

    def sparkline(self, values: Sequence[float]) -> str:
        if len(values) < 2:
            return ""
        low, span = min(values), max(values) - min(values) or 1
        marks = "_.,-~=*^" if self.ascii_only else "▁▂▃▄▅▆▇█"
        return "".join(marks[round((value - low) / span * 7)] for value in values)

    def table(self, titles: Sequence[str], rows: Sequence[Sequence[str]]) -> "TableLines":
        """A title that starts with > is aligned right. Columns whose titles end with ? are dropped for room."""
        heading, last = [title.strip(">?") for title in titles], len(titles) - 1
        widths = {column: max(cell_len(row[column]) for row in [heading, *rows]) for column in range(len(titles))}
        spare = self.width + max(0, widths[last] - LEAST_LAST_COLUMN)  # the last column may be cut short
        for column in reversed(range(last)):
            if titles[column].endswith("?") and sum(widths.values()) + len(GAP) * (len(widths) - 1) > spare:
                del widths[column]
        body = TableLines(self, titles, widths, rows)
        return body.below(*body.render([heading], HEADING))

    def chart(self, title: str, points: Sequence[tuple[float, float]], height: int, style: str) -> list[Text]:
        """Plot a value against tokens. The height counts the title and the axis."""
        lines = [self.line(title, HEADING)]
        if len(points) < 2:
            return lines + [self.line("not enough measurements yet", "dim")] + [Text()] * (height - 2)
        tokens, values = zip(*points, strict=True)
        top, bottom = (figure(each, 2 if max(values) < 100 else 0) for each in (max(values), min(values)))
        margin = max(len(top), len(bottom))
        columns, rows = max(1, self.width - margin - 1), height - 2
        for row, marks in enumerate(self._curve(tokens, values, columns, rows)):
            label = top if row == 0 else bottom if row == rows - 1 else ""
            lines.append(
                Text.assemble((label.rjust(margin) + ("|" if self.ascii_only else "│"), "dim"), (marks, style))
            )
        start, end = count(tokens[0]), f"{count(tokens[-1])} tokens"
        return [*lines, self.line(" " * (margin + 1) + start + end.rjust(columns - len(start)), "dim")]

    def _curve(self, xs: Sequence[float], ys: Sequence[float], columns: int, rows: int) -> list[str]:
        """Draw a line in braille dots, 2 by 4 to a character, with its extremes on the outermost dots."""
        across, down = 2 * columns, 4 * rows
        plot = plotille.Canvas(columns, rows, xmax=across, ymax=down)
        length, high, span = xs[-1] - xs[0] or 1, max(ys), max(ys) - min(ys) or 1
        dots = [
            ((x - xs[0]) / length * (across - 1), (1 - (high - y) / span) * (down - 1))
            for x, y in zip(xs, ys, strict=True)
        ]
        for start, end in pairwise(dots):
            plot.line(*start, *end)
        drawn = plot.plot("\n").replace(EMPTY_BRAILLE, " ")
        return (re.sub(r"\S", "*", drawn) if self.ascii_only else drawn).split("\n")

    def side_by_side(self, left: Sequence[Text], right: Sequence[Text]) -> list[Text]:
        """Join two blocks of lines that were each drawn on `half`."""
        width = self.half().width + len(GAP)
        pairs = zip_longest(left, right, fillvalue=Text())
        return [Text.assemble(first, " " * (width - first.cell_len), second) for first, second in pairs]


@dataclass(frozen=True)
class TableLines(Sequence[Text]):
    """A table's lines, each rendered only when it is asked for. A screen shows a few rows of what may be thousands."""

    canvas: Canvas
    titles: Sequence[str]
    widths: Mapping[int, int]  # of the columns that are shown
    rows: Sequence[Sequence[str]]
    header: tuple[Text, ...] = ()  # the lines above the rows

    def below(self, *lines: Text) -> "TableLines":
        return replace(self, header=(*lines, *self.header))

    def split(self) -> tuple[Sequence[Text], Sequence[Text]]:
        """Return the header and the rows."""
        return self.header, replace(self, header=())

    def render(self, rows: Sequence[Sequence[str]], style: str = "") -> list[Text]:
        columns = [
            Column(width=max(1, width), justify="right" if self.titles[at].startswith(">") else "left", no_wrap=True)
            for at, width in self.widths.items()
        ]
        table = Table.grid(*columns, padding=(0, len(GAP)))
        for row in rows:
            table.add_row(*(Text(row[at]) for at in self.widths))  # a str would be read as markup
        whole = _CONSOLE.options.update_width(sum(width + 1 + len(GAP) for width in self.widths.values()))
        lines = _CONSOLE.render_lines(table, whole, pad=False) if rows else []
        return [self.canvas.line("".join(piece.text for piece in line).rstrip(), style) for line in lines]

    def __len__(self) -> int:
        return len(self.header) + len(self.rows)

    def __iter__(self) -> Iterator[Text]:
        return iter(self[:])

    @overload
    def __getitem__(self, index: int) -> Text: ...

    @overload
    def __getitem__(self, index: slice) -> list[Text]: ...

    def __getitem__(self, index: int | slice) -> Text | list[Text]:
        numbers, above = range(len(self))[index], len(self.header)
        if isinstance(numbers, int):
            return self[numbers : numbers + 1][0]
        rendered = iter(self.render([self.rows[number - above] for number in numbers if number >= above]))
        return [self.header[number] if number < above else next(rendered) for number in numbers]
