"""Formats the figures of a comparison, alike on a screen and in a report."""

import math

Interval = tuple[float, float] | None  # None for a single document, which shows no spread


def percent(share: float, sign: str = "+") -> str:
    """Format a change. A fall is never rounded to all of it, and a diverged model's rise stays short."""
    if share >= 1000:
        return f"{100 * share:{sign}.0e}%"
    return f"{math.copysign(0.999, share) if 0.999 < abs(share) <= 1 else round(share, 3) or 0.0:{sign}.1%}"


def percent_range(interval: Interval) -> str:
    return " to ".join(map(percent, interval)) if interval else "-"


def brief(number: float) -> str:
    """Format a number in three digits and a unit, as in 1.25M."""
    number = float(f"{number:.3g}")
    if number >= 1e15:
        return f"{number:.0e}"
    size, unit = next(
        (each for each in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")) if number >= each[0]), (1, "")
    )
    return f"{number / size:g}{unit}"


def brief_range(interval: tuple[float, float]) -> str:
    """Format a perplexity's interval by its ends, as it reaches further above the value than below."""
    return "-".join(map(brief, interval))
