"""Formats counts, sizes and durations in few characters."""

from dipaco.monitoring.status import Status


def count(number: float) -> str:
    for unit, size in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if number >= 0.9995 * size:
            return f"{number / size:.3g}{unit}"
    return f"{number:,.0f}"


def size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def duration(seconds: float) -> str:
    minutes, hours = round(seconds / 60), round(seconds / 3600)
    if seconds < 100:
        return f"{seconds:.0f} s"
    if minutes < 100:
        return f"{minutes} min"
    return f"{minutes // 60} h {minutes % 60} min" if hours < 48 else f"{hours / 24:,.0f} days"


def figure(value: float | None, digits: int = 3) -> str:
    return "-" if value is None else f"{value:.{digits}f}" if value < 1e6 else f"{value:.0e}"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def tokens_done(status: Status) -> tuple[int, int]:
    """Return the tokens that are merged, and those of the whole run."""
    done = sum(min(path.tokens_merged, path.target_tokens) for path in status.paths)
    return done, sum(path.target_tokens for path in status.paths)


def describe_progress(status: Status) -> str:
    done, whole = tokens_done(status)
    share = f"{done * 100 // whole}% trained"
    if status.diverged:
        return f"{share} and diverged"
    return "complete" if status.complete else share
