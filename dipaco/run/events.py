"""How long jobs report, without knowing what shows it."""

from collections.abc import Callable

Progress = Callable[[str, int, int | None], None]
"""Called with the stage's name, the units done, and the units in all where that is known."""


def silent(stage: str, done: int, total: int | None) -> None:
    """Report to nobody."""
