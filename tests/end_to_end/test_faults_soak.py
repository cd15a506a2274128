"""Scenario 17 of docs/design/faults.md, in real processes."""

import subprocess
import sys

import pytest

from tests.support import REPOSITORY


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_17_a_thousand_rounds_with_churn_grow_only_the_logs():
    soak = subprocess.run(
        [sys.executable, "-m", "benchmarks.swarm.soak"], cwd=REPOSITORY, capture_output=True, text=True
    )
    assert soak.returncode == 0, soak.stdout + soak.stderr
