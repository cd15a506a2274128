"""Runs the command on a real pseudo-terminal, and reads the screen as an emulator draws it."""

import os
import pty
import subprocess
import sys
import termios
import threading
from contextlib import suppress

import pyte

from tests.support.processes import command, wait_until

TAKE_THE_TERMINAL = (
    "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY); os.execv(sys.argv[1], sys.argv[1:])"
)


class Terminal:
    def __init__(self, *arguments, columns=80, rows=24):
        self._outside, self._inside = pty.openpty()
        termios.tcsetwinsize(self._inside, (rows, columns))
        self.screen, self._lock, self.everything = pyte.Screen(columns, rows), threading.Lock(), b""
        environment = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")}
        self.popen = subprocess.Popen(
            [sys.executable, "-c", TAKE_THE_TERMINAL, *command(*arguments)],
            **dict.fromkeys(["stdin", "stdout", "stderr"], self._inside),
            env=environment | {"TERM": "xterm-256color", "PYTHONUTF8": "1"},
            start_new_session=True,
        )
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
