"""Starts the command from a fork server that has done its imports, which saves eight seconds of CPU each time."""

import contextlib
import ctypes
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

from dipaco.cli.main import main
from tests.support import REPOSITORY

CLONE_NEWNET = 0x40000000
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.support.preloaded"])


def start_fork_server():
    with contextlib.chdir(REPOSITORY):  # it finds its modules by its working folder
        multiprocessing.forkserver.ensure_running()


class Forked:
    """A process that leads its own group, with the part of `subprocess.Popen`'s interface that tests use."""

    def __init__(self, arguments, log, netns=None, prepare=None):
        """`log` gets its output. If that is a terminal, the process has it as a user's would."""
        start_fork_server()
        self.args = arguments
        ours, theirs = FORKS.Pipe(duplex=False)
        self._process = FORKS.Process(target=_run, args=(arguments, log, dict(os.environ), netns, prepare, theirs))
        with ours:
            with theirs:
                self._process.start()
            ours.recv()  # from now on a signal reaches its group
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def kill(self):
        if self.returncode is None:
            self._process.kill()


def _run(arguments, log, environment, netns, prepare, started):
    if log.is_char_device():
        os.login_tty(os.open(log, os.O_RDWR))
        sys.stdin, sys.stdout, sys.stderr = (
            os.fdopen(descriptor, mode, encoding="utf-8", closefd=False) for descriptor, mode in enumerate("rww")
        )
    else:
        os.setpgid(0, 0)
        with log.open("a") as file:
            for descriptor in (1, 2):
                os.dup2(file.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.modules["tests.support.preloaded"].reseed()
    if netns:
        _enter(netns)
    if prepare:
        prepare()
    threading.Thread(target=_die_with_the_test, daemon=True).start()
    with started:
        started.send(None)
    main(arguments)


def _enter(netns):
    with Path("/run/netns", netns).open("rb") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), f"can't enter the network namespace {netns}")


def _die_with_the_test():
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)
