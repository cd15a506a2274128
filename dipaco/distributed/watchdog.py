"""Ends all ranks together when one fails, and tells each why.

A thread of each rank reports to rank 0 a few times a second, and gets the verdict on the whole job in return. So a rank
may wait for the others for as long as it likes, and still never hangs on one that has died or frozen.
"""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import Literal, get_args

import torch.distributed as dist

from dipaco.distributed.collectives import as_bytes, as_tensor
from dipaco.distributed.launch import Launch
from dipaco.run.errors import DipacoError, explain, first_cause
from dipaco.run.schema import Count, Schema

TICK_SECONDS = 0.25
GRACE_SECONDS = 15  # for the main thread to leave by itself
REASON_CHARACTERS = 600
REPORT_BYTES = 4096

# The gravest first. A crash is often just what a collective does when another rank is lost.
Condition = Literal["lost", "failed", "stopped", "crashed", "working", "finished"]


class FailureReport(Schema):
    rank: Count
    condition: Condition
    reason: str = ""


class Watchdog:
    """One rank's reporting thread. It has torch's default process group to itself."""

    def __init__(self, launch: Launch, hosts: list[str]) -> None:
        self._launch = launch
        self._hosts = hosts
        self._ours = FailureReport(rank=launch.rank, condition="working")
        self._verdict = self._ours
        self._has_waited = False
        self._ending, self._decided = threading.Event(), threading.Event()
        signal.signal(signal.SIGTERM, self._on_sigterm)
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def end(self, error: BaseException | None) -> None:
        """Tell how our work ended, and wait for the verdict. Raises if the cause lies with another rank."""
        handlers = {each: signal.signal(each, signal.SIG_IGN) for each in (signal.SIGINT, signal.SIGTERM)}
        self._ours = _report_on(self._launch.rank, error)
        self._ending.set()
        if error is None:  # the others may be far from their end
            signal.signal(signal.SIGINT, handlers[signal.SIGINT])
        self._decided.wait(GRACE_SECONDS if error else None)
        verdict = self._verdict
        if self._ours.condition == "failed" or verdict.rank == self._launch.rank:
            return
        if verdict.condition == "stopped":
            raise KeyboardInterrupt
        if verdict.condition not in ("working", "finished"):
            raise DipacoError(self._explanation())

    def _on_sigterm(self, *_: object) -> None:
        """Raise the verdict's cause, as the signal may replace an exception that is already on its way."""
        if self._verdict.condition in ("lost", "failed", "crashed"):
            raise DipacoError(self._explanation())
        raise KeyboardInterrupt

    def _watch(self) -> None:
        while self._verdict.condition == "working":
            if self._launch.rank:
                time.sleep(TICK_SECONDS)
            self._verdict = self._ask() if self._launch.rank else self._judge()
        self._decided.set()
        if not self._ending.is_set():
            os.kill(os.getpid(), signal.SIGTERM)
        if not self._ending.wait(GRACE_SECONDS):  # it is in a collective with a frozen rank
            if not self._launch.is_child:
                print(f"error: {self._explanation()}", file=sys.stderr, flush=True)
            for child in self._launch.children:
                child.kill()
            os._exit(1)

    def _ask(self) -> FailureReport:
        """Report to rank 0, and return its verdict."""
        try:
            _send(self._ours, 0)
        except RuntimeError:
            return FailureReport(rank=0, condition="lost")
        return _receive(0)

    def _judge(self) -> FailureReport:
        """On rank 0: collect the reports, and send the gravest to every rank as the verdict."""
        others = range(1, self._launch.size)
        reports = [*map(_receive, others), self._ours]
        verdict = min(reports, key=lambda each: (get_args(Condition).index(each.condition), each.rank))
        if verdict.condition in ("crashed", "stopped") and not self._has_waited:  # a loss shows one tick later
            self._has_waited, verdict = True, FailureReport(rank=0, condition="working")
        for rank in others:
            with suppress(RuntimeError):
                _send(verdict, rank)
        return verdict

    def _explanation(self) -> str:
        verdict = self._verdict
        who = f"Rank {verdict.rank}, on {self._hosts[verdict.rank]},"
        if verdict.condition == "lost":
            return (
                f"{who} has died, or gave no answer for {self._launch.patience:g} s. See whether it ran out of "
                "memory or lost its network. The same command resumes."
            )
        return f"{who} was stopped." if verdict.condition == "stopped" else f"{who} failed: {verdict.reason}"


def _report_on(rank: int, error: BaseException | None) -> FailureReport:
    if error is None or isinstance(error, KeyboardInterrupt):
        return FailureReport(rank=rank, condition="stopped" if error else "finished")
    condition: Condition = "failed" if isinstance(first_cause(error), DipacoError | OSError) else "crashed"
    reason = explain(first_cause(error))[:REASON_CHARACTERS].encode(errors="replace").decode()
    return FailureReport(rank=rank, condition=condition, reason=reason)


def _send(report: FailureReport, rank: int) -> None:
    dist.send(as_tensor(report.encode(), REPORT_BYTES), rank)


def _receive(rank: int) -> FailureReport:
    try:
        dist.recv(message := as_tensor(b"", REPORT_BYTES), rank)
    except RuntimeError:
        return FailureReport(rank=rank, condition="lost")
    return FailureReport.parse(as_bytes(message))
