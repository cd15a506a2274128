"""What the benchmarks with real processes share."""

import argparse
import os
import signal
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from random import Random

from dipaco.cli.demo_text import write_python_text
from tests.support.processes import Process

DEMO_TEXT_BYTES = 1_200_000


def parser_for(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", nargs="+", help="training files (default: the source of this Python)")
    parser.add_argument("--set", action="append", default=[], help="change a setting of the run")
    return parser


def text_for(arguments, scratch):
    if not arguments.data:
        write_python_text(scratch / "python.jsonl", DEMO_TEXT_BYTES)
    return [str(Path(each).resolve()) for each in arguments.data or [scratch / "python.jsonl"]]


@contextmanager
def new_run(arguments, *settings, preset="tiny"):
    """Yields a scratch folder, with a run from `init` in `seed`."""
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["XDG_CONFIG_HOME"] = name
        data = text_for(arguments, scratch)
        changes = [word for setting in [*settings, *arguments.set] for word in ("--set", setting)]
        output_of(scratch, "init", scratch / "seed", "--config", preset, "--data", *data, *changes)
        yield scratch


def output_of(scratch, *arguments):
    process = Process(scratch / "command", *arguments)
    process.finish(seconds=None)
    return process.output


def print_header(*names):
    print_row(*names)
    print("|---|" + "--:|" * (len(names) - 1))


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def loopback_bytes():
    """All that has passed in this network namespace."""
    (line,) = (line for line in Path("/proc/net/dev").read_text().splitlines() if line.strip().startswith("lo:"))
    return int(line.partition(":")[2].split()[0])


class Visitors:
    """Volunteers who each stay for a random time. Every other one is killed, and the rest get Ctrl-C.

    A stranger with a new key and an empty disk takes each one's place.
    """

    def __init__(self, join, count, mean_rounds, seed):
        self._join = join
        self._mean_rounds = mean_rounds
        self._random = Random(seed)
        self.everyone = []
        self.departures = 0
        self._leaving_at = {}
        for _ in range(count):
            self._arrive(0)

    def follow(self, round, done, pause=0.2):
        """Until `done()`. `round()` is the swarm's round, by which stays are measured."""
        while not done():
            now = round()
            for process in [process for process, end in self._leaving_at.items() if end <= now]:
                del self._leaving_at[process]
                if process.popen.poll() is None:
                    self.departures += 1
                    process.kill() if self.departures % 2 else process.signal(signal.SIGINT)
                    self._arrive(now)
            time.sleep(pause)

    def _arrive(self, now):
        self.everyone.append(self._join(f"visitor{len(self.everyone)}"))
        self._leaving_at[self.everyone[-1]] = now + self._random.expovariate(1 / self._mean_rounds)
