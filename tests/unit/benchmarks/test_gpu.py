"""The script behind `make gpu` wastes no time on a card."""

import math
import os
import subprocess
import sys

import psutil
import pytest

from benchmarks.gpu.__main__ import Part, run_all
from tests.support.processes import wait_until

STUCK = """
import subprocess, sys
child = subprocess.Popen([sys.executable, "-c", "import signal; signal.pause()"], process_group=0)
print("| child |", child.pid, flush=True)
child.wait()
"""


@pytest.fixture
def run(tmp_path):
    for name, text in {"fine": "print('| 1 | 2 |')", "broken": "raise SystemExit('no card')", "stuck": STUCK}.items():
        (tmp_path / f"{name}.py").write_text(text)

    def run(parts, chosen=(), seconds=math.inf):
        passed = run_all(parts, chosen, tmp_path / "out", seconds, os.environ | {"PYTHONPATH": str(tmp_path)}, "A card")
        return passed, (tmp_path / "out/summary.md").read_text()

    return run


def test_parts_go_on_after_a_failure_and_resume_with_those_that_did_not_fit(run, capsys):
    parts = {"bad": Part(100, ["broken"]), "long": Part(2000, ["fine"]), "good": Part(100, ["fine"])}
    passed, summary = run(parts, seconds=1000)
    assert not passed and all(each in summary for each in ("bad: failed", "no card", "long: not run", "| 1 | 2 |"))
    capsys.readouterr()
    passed, summary = run(parts)
    assert not passed and "long: passed" in summary and "bad" not in capsys.readouterr().out.partition("#")[0]
    assert run(parts | {"bad": parts["good"]}, ["bad"])[0]


@pytest.mark.long
def test_a_part_over_its_limit_is_stopped_with_all_that_it_started(run):
    passed, summary = run({"slow": Part(5, ["stuck"])})
    assert not passed and "stopped at its limit" in summary
    child = int(summary.partition("| child |")[2].split()[0])
    wait_until(lambda: not psutil.pid_exists(child) or psutil.Process(child).status() == "zombie", "its child's end")


@pytest.mark.long
@pytest.mark.timeout(2000)
def test_the_rehearsal_passes(tmp_path):
    subprocess.run([sys.executable, "-m", "benchmarks.gpu", "--rehearsal", "--out", tmp_path], check=True)
