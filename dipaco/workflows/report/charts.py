"""Lays out a line chart, for the page to draw in SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dipaco.workflows.figures import brief

WIDTH, HEIGHT = 360, 210
LEFT, RIGHT, TOP, BOTTOM = 46, 340, 10, 182  # of the plot, within the labels
MOST_STEPS = 5
LOGARITHMIC_FROM = 20  # highest over lowest, beyond which the early values would flatten the rest


@dataclass(frozen=True)
class Chart:
    title: str
    first: float
    last: float
    is_logarithmic: bool
    points: list[tuple[float, float]]  # in pixels, as are the ticks' places
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def chart_of(title: str, curve: Sequence[tuple[int, float]], all_tokens: int) -> Chart:
    """Lay out some values, each at its number of tokens."""
    values = [value for _, value in curve]
    low, high = min(values), max(values)
    if is_logarithmic := high > LOGARITHMIC_FROM * low > 0:
        heights = list(map(math.log10, values))
        levels = _ticks(math.floor(min(heights)), math.ceil(max(heights)))
    else:
        heights, levels = values, _ticks(max(0, low - 0.01 * high), 1.01 * high or 1)  # a flat line gets some room too
    across = _ticks(0, all_tokens or 1)

    def x(tokens: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * tokens / across[-1], 1)

    def y(height: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (height - levels[0]) / (levels[-1] - levels[0]), 1)

    points = [(x(tokens), y(height)) for (tokens, _), height in zip(curve, heights, strict=True)]
    y_ticks = [(y(each), brief(10**each if is_logarithmic else each)) for each in levels]
    return Chart(title, values[0], values[-1], is_logarithmic, points, [(x(n), brief(n)) for n in across], y_ticks)


def _ticks(low: float, high: float) -> list[float]:
    """Return round numbers, evenly spaced, that enclose a range."""
    unit = 10 ** math.floor(math.log10((high - low) / MOST_STEPS))
    step = next(unit * each for each in (1, 2, 5, 10) if unit * each * MOST_STEPS >= high - low)
    return [step * each for each in range(math.floor(low / step), math.ceil(high / step) + 1)]
