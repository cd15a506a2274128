"""Hours, pauses, caps, and going back to the last run."""

import asyncio
import json
import selectors
import signal
from datetime import time

import psutil
import pytest

from dipaco.cli.defaults import parse
from dipaco.dht import throttle
from dipaco.dht.wire import Stream, Traffic
from dipaco.peer.schedule import WorkSchedule
from dipaco.run.folder import RunFolder
from dipaco.run.hours import Hours
from dipaco.storage.state_dir import StateDir
from tests.support.commands import BRIEF
from tests.support.slow_swarm import ONE_PATH, inputs_of, logs_of, outbox_of


@pytest.mark.parametrize(
    ("spans", "now", "until"),
    [
        (["22-7"], time(23), None),
        (["22-7"], time(6, 59), None),
        (["22-7"], time(7), "22:00"),
        (["9:30-12", "18-24"], time(12), "18:00"),
        (["9:30-12", "18-24"], time(23, 59), None),
        (["9:30-12", "18-20"], time(21), "09:30"),
        ([], time(3), None),
    ],
)
def test_a_volunteer_rests_outside_its_hours(tmp_path, spans, now, until):
    schedule = WorkSchedule(StateDir(tmp_path, None), [Hours.parse(each) for each in spans])
    assert schedule.reason_to_rest(now) == (until and f"outside its hours, until {until}")


@pytest.mark.parametrize("text", ["7", "7-7", "25-3", "9:60-10", "24:30-1", "nine-five"])
def test_hours_that_mean_nothing_are_refused(cli, text):
    assert "two different times of day" in cli("join", "--hours", text, code=2).err


class Impatient(selectors.DefaultSelector):
    """It skips every wait, and its clock jumps."""

    now = 0.0

    def select(self, timeout=None):
        self.now += timeout
        return []


def test_streams_share_one_cap(monkeypatch):
    class Wire:
        def write(self, piece):
            written.append((loop.time(), len(piece)))

        async def drain(self):
            pass

    async def send_three():
        caps = throttle.Caps(upload=throttle.Throttle(8))
        await asyncio.gather(*(Stream(None, Wire(), Traffic(), caps).send(bytes(3_000_000)) for _ in range(3)))

    written, loop = [], asyncio.SelectorEventLoop(selector := Impatient())
    loop.time = lambda: selector.now
    monkeypatch.setattr(throttle, "monotonic", loop.time)
    loop.run_until_complete(send_three())
    loop.close()
    assert 9 < written[-1][0] - written[0][0] < 10.1
    assert max(sum(size for at, size in written if start <= at < start + 1) for start, _ in written) <= 1_000_000


def test_a_pause_loses_no_work_and_a_bare_join_goes_back(cli, make_run, slow_swarm):
    founder, address = slow_swarm.bootstrap(make_run(*ONE_PATH))
    peer = slow_swarm.join("peer", address, "--name", "Ada", "--max-upload-mbit", 5, "--log-format", "json")
    peer.wait_for("has our")
    cli("pause", "--state-dir", peer.home)
    peer.wait_for("Now paused")
    assert not psutil.Process(peer.popen.pid).children() and "-m" in psutil.Process(peer.popen.pid).cmdline()
    logs = logs_of(founder)
    assert all(last in inputs_of(logs[module]) for module, last in outbox_of(peer).items())
    lines = [json.loads(line)["message"] for line in peer.output.splitlines()]
    (summary,) = (line.split() for line in lines if "this volunteer trained" in line)
    assert summary[summary.index("trained") + 1] == summary[summary.index("saw") + 1] != "0"

    merged = peer.output.count("has our")
    cli("resume", "--state-dir", peer.home)
    peer.wait_for("has our", merged + 1)
    peer.signal(signal.SIGTERM)
    assert peer.popen.wait() == 130 and "Left the swarm" in json.loads(peer.output.splitlines()[-1])["message"]

    again = parse(["join", "--state-dir", str(peer.home), "--name", "Bo"])
    assert (again.initial_peers, again.max_upload_mbit, again.name) == ([address], 5, "Bo")
    assert again.run == RunFolder.open(make_run(*ONE_PATH)).id and again.log_format == "auto"
    slow_swarm.start("again", "join", "--state-dir", peer.home).wait_for("has our")


def test_a_bare_join_refuses_another_run_at_the_same_address(cli, make_run, swarm, tmp_path):
    _, address = swarm.bootstrap(make_run(*BRIEF))
    flags = {"--initial-peers": [address], "--run": ["0" * 64], "--host-maddrs": ["/ip4/127.0.0.1/tcp/0"]}
    StateDir(tmp_path / "state", None).note_join({flag: [flag, *values] for flag, values in flags.items()})
    assert "not 000000000000" in cli("join", "--state-dir", tmp_path / "state", code=1).err
    assert "has no run to go back to" in cli("join", "--state-dir", tmp_path / "new", code=2).err
