"""Prometheus, TensorBoard, Weights & Biases, and the systemd unit."""

import json
import shutil
import struct
import subprocess
import sys
from argparse import Namespace
from contextlib import suppress
from urllib.parse import quote
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from tensorboardX.proto.event_pb2 import Event

from dipaco.cli.reports import reporting
from dipaco.monitoring.history import History
from dipaco.run.folder import RunFolder
from dipaco.storage.logs import load_logs
from dipaco.storage.progress import at_milestone
from tests.support import REPOSITORY
from tests.support.processes import LOOPBACK, free_port, wait_until
from tests.support.slow_swarm import ONE_PATH


def a_port():
    return free_port().rpartition("/")[2]


def get(port, path):
    return build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}{path}", timeout=30).read().decode()


@pytest.fixture
def measured(make_run, slow_swarm):
    ports = a_port(), a_port()
    founder, address = slow_swarm.bootstrap(make_run(*ONE_PATH), "--metrics", ports[0])
    slow_swarm.join("peer", address, "--metrics", ports[1]).wait_for("has our", 4)
    return founder, ports


def test_metrics_are_on_loopback_and_in_the_manual(cli, measured, make_run, tmp_path):
    founder, ports = measured
    listening = [each.laddr for each in psutil.Process(founder.popen.pid).net_connections() if each.status == "LISTEN"]
    assert listening == [("127.0.0.1", int(ports[0]))]
    values = {
        s.name: s.value for each in text_string_to_metric_families(get(ports[1], "/metrics")) for s in each.samples
    }
    assert (
        values["dipaco_trained_tokens_total"] >= values["dipaco_merged_tokens"] > 0 < values["dipaco_sent_bytes_total"]
    )
    assert [name for name in values if f"`{name}`" not in (REPOSITORY / "docs/guide/monitoring.md").read_text()] == []
    taken = ["--metrics", ports[0], "--state-dir", tmp_path / "second", "--host-maddrs", LOOPBACK]
    assert "Give another --metrics" in cli("bootstrap", make_run(*ONE_PATH), *taken, code=1).err


@pytest.mark.skipif(not shutil.which("prometheus"), reason="no prometheus command")
def test_a_real_prometheus_sees_rounds_go_by(measured, tmp_path):
    targets, port = [f"127.0.0.1:{each}" for each in measured[1]], a_port()
    job = {"job_name": "dipaco", "scrape_interval": "1s", "static_configs": [{"targets": targets}]}
    (config := tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    flags = [f"--config.file={config}", f"--storage.tsdb.path={tmp_path}/db", f"--web.listen-address=127.0.0.1:{port}"]

    def count(query):
        with suppress(OSError):
            return len(json.loads(get(port, f"/api/v1/query?query={quote(query)}"))["data"]["result"])

    with subprocess.Popen(["prometheus", *flags]) as server:
        try:
            wait_until(lambda: count("changes(dipaco_module_round[5m]) > 0") == 4, "two modules on two nodes to move")
            assert count("dipaco_path_loss > 0") == count("rate(dipaco_received_bytes_total[5m]) > 0") == 2
        finally:
            server.kill()


def events_in(file):
    content = file.read_bytes()
    while content:
        (length,) = struct.unpack_from("<Q", content)
        yield Event.FromString(content[12 : 12 + length])
        content = content[16 + length :]


def test_the_curve_goes_to_tensorboard_and_to_weights_and_biases(cli, trained_run, tmp_path, monkeypatch, swarm):
    for name, value in {"MODE": "offline", "DIR": tmp_path, "BASE_URL": f"http://127.0.0.1:{a_port()}"}.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    reporter = swarm.start(
        "status", "status", trained_run, "--json", "--tensorboard", tmp_path / "tb", "--wandb", "test"
    )
    reporter.finish()
    curve = json.loads(reporter.output)["curve"]
    events = [each for file in tmp_path.glob("tb/*/events.*") for each in events_in(file) if each.summary.value]
    assert {each.summary.value[0].tag for each in events} == {"loss", "held_out_perplexity"}
    events = [each for each in events if each.summary.value[0].tag == "loss"]
    assert [each.step for each in events] == [point["tokens"] for point in curve] and len(curve) == 10
    assert [each.summary.value[0].simple_value for each in events] == pytest.approx([each["loss"] for each in curve])
    (record,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert all(repr(point["loss"]).encode() in record.read_bytes() for point in curve)
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install wandb" in cli("status", trained_run, "--wandb", "test", code=1).err


def test_tensorboard_gets_the_curve_anew_when_rounds_are_undone(trained_run, tmp_path):
    logs, history = load_logs(RunFolder.open(trained_run)), History()
    with reporting(Namespace(tensorboard=tmp_path, wandb=None), "run") as report:
        for seen in (logs, at_milestone(logs, 2)):
            report(history.follow(seen).curve(4), history.rewrites)
    events = sorted((each for file in tmp_path.glob("run/*") for each in events_in(file)), key=lambda e: e.wall_time)
    purged = max(number for number, each in enumerate(events) if each.HasField("session_log"))
    assert {each.step for each in events[purged:] if each.summary.value} == {4096, 8192}


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="no systemd")
def test_systemd_accepts_the_unit(tmp_path):
    unit = (REPOSITORY / "deploy" / "dipaco-bootstrap.service").read_text()
    (file := tmp_path / "dipaco.service").write_text(unit.replace("/opt/dipaco", sys.prefix))
    result = subprocess.run(["systemd-analyze", "verify", "--man=no", file], capture_output=True, text=True)
    assert (result.returncode, "dipaco" in result.stderr) == (0, False), result.stderr
