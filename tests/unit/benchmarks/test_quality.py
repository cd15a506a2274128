"""The benchmark on which the project's claims rest."""

import subprocess
import sys

import pytest

from benchmarks.quality.tuning import Rates, search


def test_tuning_follows_the_better_rate_then_tries_momentum_and_spends_exactly_its_budget():
    tried = []

    def perplexity_at(rates):
        tried.append(rates)
        return abs(rates.learning_rate - 0.02) + abs(rates.momentum - 0.5)

    assert search(Rates(0.005, 0.25), True, 4, perplexity_at) == (Rates(0.02, 0.5), None, 4)
    assert [each.learning_rate for each in tried] == [0.005, 0.01, 0.02, 0.02]
    assert search(Rates(0.005, 0.25), False, 4, perplexity_at).best == Rates(0.02, 0.25)


def test_an_unfinished_search_names_its_next_trial():
    known = {Rates(0.006, 0): 90, Rates(0.012, 0): 95}
    assert search(Rates(0.006, 0), False, 3, known.get) == (Rates(0.006, 0), Rates(0.003, 0), 2)


@pytest.mark.long
@pytest.mark.timeout(900)
def test_it_fills_its_table_resumes_and_refuses_other_settings(corpus, tmp_path):
    pytest.importorskip("matplotlib")

    def run(*more):
        command = [sys.executable, "-m", "benchmarks.quality", "--data", corpus, "--out", tmp_path, "--config", "tiny"]
        more = ["--tokens", "5120", "--seeds", "1", "--trials", "1", *more]
        return subprocess.run([*command, *more], capture_output=True, text=True)

    first = run("--peers", "9", "--arms", "dipaco")
    assert "| 9 | DiPaCo | 0.01, 0.25 | 1 |" in first.stdout and "not run" in first.stdout, first.stderr
    again = run("--peers", "9", "--arms", "dipaco")
    assert "Running" in first.stderr and "Running" not in again.stderr and again.stdout == first.stdout
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert "other settings" in run("--tokens", "6000").stderr
