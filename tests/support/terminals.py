"""Runs the command on a real pseudo-terminal, and reads the screen as an emulator draws it."""

import os
import pty
import termios
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pyte

from dipaco.cli import terminal
from tests.support.forking import Forked
from tests.support.hooks import all_of
from tests.support.processes import wait_until


def _notice_the_terminal():
    """The fork server made the consoles when it had none."""
    for console in (terminal.stdout, terminal.stderr):
        console.is_interactive, console._color_system = True, console._detect_color_system()


class Terminal:
    def __init__(self, *arguments, columns=80, rows=24, hooks=()):
        self._outside, self._inside = pty.openpty()
        termios.tcsetwinsize(self._inside, (rows, columns))
        self.screen, self._lock, self.everything = pyte.Screen(columns, rows), threading.Lock(), b""
        environment = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")}
        prepare = partial(all_of, _notice_the_terminal, *hooks)
        with patch.dict(os.environ, environment | {"TERM": "xterm-256color"}, clear=True):
            self.popen = Forked([*map(str, arguments)], Path(os.ttyname(self._inside)), prepare=prepare)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        print(self.text)
        self.popen.kill()
        self.popen.wait()
        os.close(self._inside)
        self._reader.join(10)
        os.close(self._outside)

    @property
    def text(self):
        with self._lock:
            return "\n".join(self.screen.display)

    @property
    def is_as_it_was(self):
        return bool(termios.tcgetattr(self._inside)[3] & termios.ECHO) and not self.screen.cursor.hidden

    def press(self, keys):
        os.write(self._outside, keys.encode())

    def wait_for(self, *texts):
        """Returns the screen that had them all."""
        return wait_until(
            lambda: all(map((shown := self.text).__contains__, texts)) and shown, f"{texts} on the screen"
        )

    def _read(self):
        stream = pyte.ByteStream(self.screen)
        with suppress(OSError):
            while written := os.read(self._outside, 65_536):
                with self._lock:
                    self.everything += written
                    stream.feed(written)
