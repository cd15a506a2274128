"""Runs the real command in real processes, on loopback or in network namespaces. The benchmarks use this too."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import psutil

from tests.support.forking import Forked

LOOPBACK = "/ip4/127.0.0.1/tcp/0"
PATIENCE_SECONDS = 600  # only a failure waits so long, and a loaded machine may be thirty times slower


def wait_until(condition, what, seconds=PATIENCE_SECONDS, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(pause)
    return result


def suspend(process):
    """Return once every thread has stopped. On a busy machine some run on after the signal."""

    def has_stopped(thread):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(thread.id).status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
        return True

    process.suspend()
    wait_until(lambda: all(map(has_stopped, process.threads())), "a process to stop", pause=0.005)


def free_port():
    """An address to listen on, for a node whose port must be known or must last."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"/ip4/127.0.0.1/tcp/{probe.getsockname()[1]}"


def command(*arguments):
    return [sys.executable, "-m", "dipaco", *map(str, arguments)]


def run(*arguments):
    """Returns what it printed, and fails if it does."""
    result = subprocess.run(command(*arguments), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


class Process:
    """It has a process group of its own, so that a test can press Ctrl-C on all of it as a terminal does.

    `netns` names a network namespace to run in. `cold` starts a new interpreter, as a user does, in place of a fork.
    `prepare` is a picklable function that a forked process calls first, to plant a fault.
    """

    def __init__(self, home: Path, *arguments, netns=None, cold=False, prepare=None):
        assert not (cold and prepare), "only a forked process can be prepared"
        home.mkdir(parents=True, exist_ok=True)
        self.home = home
        logs = (home.with_name(f"{home.name}.{start}.log") for start in count(1))
        self._log = next(log for log in logs if not log.exists())
        self._log.touch()
        if cold:
            inside = ["ip", "netns", "exec", netns] if netns else []
            with self._log.open("a") as log:
                self.popen = subprocess.Popen([*inside, *command(*arguments)], stdout=log, stderr=log, process_group=0)
        else:
            self.popen = Forked([*map(str, arguments)], self._log, netns, prepare)

    @property
    def output(self):
        return self._log.read_text()

    def wait_for(self, text, times=1):
        def printed():
            ended = self.popen.poll() is not None
            found = self.output.count(text) >= times
            assert found or not ended, f"it ended without printing {text!r}:\n{self.output}"
            return found

        wait_until(printed, f"{text!r} from {self.home.name}")

    def signal(self, number):
        os.killpg(self.popen.pid, number)

    @contextmanager
    def asleep(self):
        """Like a closed laptop: its daemon stops too, and its connections stay open."""
        itself = psutil.Process(self.popen.pid)
        family = [itself, *itself.children()]
        for each in family:
            suspend(each)
        try:
            yield
        finally:
            for each in family:
                with suppress(psutil.NoSuchProcess):
                    each.resume()

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def finish(self, seconds=PATIENCE_SECONDS):
        assert self.popen.wait(seconds) == 0, self.output


class Swarm:
    """Kills whatever is left when its `with` block ends. Its methods pass keywords on to `Process`."""

    def __init__(self, folder: Path, cold=False):
        self.folder = folder
        self.cold = cold
        self.processes = []

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        for process in self.processes:
            process.kill()
        if kind:
            self.show_output()

    def show_output(self):
        for process in self.processes:
            print(f"--- {process.home.name}\n{process.output[-6000:]}")

    def start(self, name, *arguments, **how):
        self.processes.append(Process(self.folder / name, *arguments, **{"cold": self.cold, **how}))
        return self.processes[-1]

    def node(self, name, *arguments, listen=LOOPBACK, **how):
        listening = ("--host-maddrs", listen) if listen else ()
        return self.start(name, *arguments, "--state-dir", self.folder / name, *listening, **how)

    def bootstrap(self, *arguments, name="founder", listen=LOOPBACK, **how):
        """Returns the process and its address."""
        process = self.node(name, "bootstrap", *arguments, listen=listen, **how)
        process.wait_for("dipaco-peer join --initial-peers")
        (line,) = (line for line in process.output.splitlines() if line.startswith("dipaco-peer join"))
        return process, line.split()[-1]

    def join(self, name, address, *arguments, **how):
        return self.node(name, "join", "--initial-peers", address, "--threads", 1, *arguments, **how)

    def status(self, address, **how):
        asker = Process(self.folder / "status", "status", "--initial-peers", address, "--json", **how)
        try:
            asker.finish()
        finally:
            asker.kill()
        return json.loads(asker.output)

    def wait_for_status(self, address, condition, what, **how):
        """Returns the first status that meets the condition."""
        return wait_until(lambda: condition(found := self.status(address, **how)) and found, what, pause=0.5)


def status(*arguments):
    return json.loads(run("status", *arguments, "--json"))


def digests_of(folder):
    """Each module's digest in a run's folder, for the modules that have commits there."""
    from dipaco.run.folder import RunFolder
    from dipaco.storage.logs import load_logs

    return {name: log.head.digest for name, log in load_logs(RunFolder.open(folder)).items() if log.round}


def run_folder_of(process):
    (folder,) = (process.home / "runs").iterdir()
    return folder
