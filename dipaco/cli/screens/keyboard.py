"""Reads single keys from the terminal, without waiting for them."""

import os
import re
import select
import sys
import termios
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

POLL_SECONDS = 0.05
_LOCAL_MODES = 3
_KEY = re.compile(r"\x1b[\[O]([0-9;]*[A-Za-z~])|(.)", re.DOTALL)
_NAMES = {"A": "up", "B": "down", "C": "right", "D": "left", "5~": "page up", "6~": "page down"}
_NAMES |= {"H": "home", "1~": "home", "F": "end", "4~": "end"}


@contextmanager
def keyboard() -> Iterator[Callable[[], list[str]]]:
    """Yields a function that returns the keys pressed since its last call. Ctrl-C and Ctrl-Z work as ever."""
    before = None

    def pressed() -> list[str]:
        nonlocal before
        if not _is_ours():
            return []
        with suppress(OSError, termios.error):  # the terminal may be gone
            modes = termios.tcgetattr(0)
            if modes[_LOCAL_MODES] & termios.ICANON:  # at first, and after the shell has had it back
                before = termios.tcgetattr(0)
                modes[_LOCAL_MODES] &= ~(termios.ICANON | termios.ECHO)
                modes[-1][termios.VMIN], modes[-1][termios.VTIME] = 1, 0
                termios.tcsetattr(0, termios.TCSANOW, modes)
            if select.select([0], [], [], 0)[0]:
                typed = os.read(0, 256).decode(errors="ignore")
                return [letter or _NAMES.get(code, "") for code, letter in _KEY.findall(typed)]
        return []

    try:
        yield pressed
    finally:
        if before and _is_ours():
            with suppress(termios.error):
                termios.tcsetattr(0, termios.TCSANOW, before)


def _is_ours() -> bool:
    """Return whether we are the foreground job. One in the background is stopped if it touches the terminal."""
    with suppress(OSError):
        return sys.stdin is not None and os.tcgetpgrp(0) == os.getpgrp()
    return False
