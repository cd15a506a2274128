"""The benchmark on which the project's claims rest."""

import subprocess
import sys

import pytest

from benchmarks.quality.tuning import Rates, search
from tests.support.kinds import write_kinds


def test_tuning_climbs_to_the_best_outer_step_and_rate_and_spends_exactly_its_budget():
    tried = []

    def perplexity_at(rates):
        tried.append(rates)
        return abs(rates.inner - 0.015) + abs(rates.momentum - 0.6)

    assert search([Rates(0.01, 1, 0.25)], 5, perplexity_at) == (Rates(0.015, 0.8, 0.6), None, 5)
    assert [each.momentum for each in tried] == [0.25, 0.6, 0.75, 0.6, 0.75]


def test_an_unfinished_search_names_its_next_trial():
    known = {Rates(0.01, 1, 0.25): 90, Rates(0.01, 0.8, 0.6): 95}
    assert search([Rates(0.01, 1, 0.25)], 3, known.get) == (Rates(0.01, 1, 0.25), Rates(0.015, 1, 0.25), 2)


@pytest.mark.long
@pytest.mark.timeout(900)
def test_it_fills_its_table_resumes_and_refuses_other_settings(tmp_path):
    data, test = write_kinds(tmp_path / "train.jsonl"), write_kinds(tmp_path / "test.jsonl", 30_000, skip=300_000)
    small = [f"--set={each}" for each in ("model.experts=auto", "model.width=8", "training.inner_steps=2")]

    def run(*more):
        command = [sys.executable, "-m", "benchmarks.quality", "--data", data, "--test", test, "--out", tmp_path]
        command += ["--config", "tiny", *small, "--seeds", "1", "--trials", "1", "1", "--cases", "4", *more]
        return subprocess.run(command, capture_output=True, text=True)

    first, again = run(), run()
    assert "| 4 peers | 1 |" in first.stdout and "| cipher |" in first.stdout, first.stderr
    assert "Running" in first.stderr and "Running" not in again.stderr and again.stdout == first.stdout
    assert "other settings" in run("--set=seed_model.steps=1").stderr
