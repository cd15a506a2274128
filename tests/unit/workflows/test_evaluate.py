"""`eval --by` and `eval --baseline`, against scoring each part by itself."""

import json
import re

import numpy as np
import pytest
from scipy import stats

from dipaco import api
from dipaco.routing import routed_model
from dipaco.workflows.baseline import compare, verdict
from dipaco.workflows.figures import percent
from tests.support.source_files import json_lines

ODD = "[red]\x1b[2J:smile:"
SOURCES = ["web", ODD, None, 10, 9, "web"] * 2


@pytest.fixture(scope="module")
def texts(documents):
    return [text[:500] for text in documents[:: len(documents) // len(SOURCES)][: len(SOURCES)]]


@pytest.fixture
def file(texts, tmp_path):
    records = [{"text": text, "source": source} for text, source in zip(texts, SOURCES, strict=True)]
    (file := tmp_path / "data.jsonl").write_text(json_lines([{"text": "a", "source": "too short"}, *records]))
    return file


def test_each_value_has_the_score_of_its_documents_alone(cli, trained_run, texts, file):
    found = json.loads(cli("eval", trained_run, "--data", file, "--by", "Source", "--json").out)
    assert [each["value"] for each in found["by"]] == [ODD, "web", "9", "10", None] and "baseline" not in found
    assert sum(each["tokens"] for each in found["by"]) == found["tokens"]
    run = api.Run(trained_run)
    alone = run.evaluate([text for text, source in zip(texts, SOURCES, strict=True) if source == "web"])
    names = ("documents", "tokens", "perplexity", "perplexity_each_window", "bits_per_byte")
    assert [found["by"][1][name] for name in names] == pytest.approx([getattr(alone, name) for name in names], 1e-5)
    assert [vars(each) for each in run.evaluate(texts, by=SOURCES).by] == found["by"]


def test_the_tables_show_a_value_as_plain_text(cli, trained_run, file):
    shown = cli("eval", trained_run, "--data", file, "--by", "source", "--baseline").out
    assert re.search(r"^\[red\]\?\[2J:smile: +2 ", shown, re.MULTILINE) and "\x1b" not in shown
    assert re.search(r"^\(no value\) +2 ", shown, re.MULTILINE) and "Training helped" in shown
    assert re.search(r"^All( +[\d.]+ \([\d.]+-[\d.]+\)){2} +-[\d.]+% +-[\d.]+% to -[\d.]+%", shown, re.MULTILINE)


def test_by_needs_a_value_for_some_documents(cli, trained_run, texts, file):
    assert "Add --data" in cli("eval", trained_run, "--by", "source", code=1).err
    assert "text, source" in cli("eval", trained_run, "--data", file, "--by", "origin", code=1).err
    for given, by in ((texts, "source"), (texts, SOURCES[1:]), (None, SOURCES), (texts[:1], [["web"]])):
        with pytest.raises(api.DipacoError, match="`by`"):
            api.Run(trained_run).evaluate(given, by=by)


def test_the_baseline_is_the_starting_model_on_each_paths_documents(trained_run, texts, monkeypatch):
    run = api.Run(trained_run)
    start = run.evaluate(texts, milestone=0, by=SOURCES)
    monkeypatch.setattr(routed_model, "GROUP_CHARACTERS", 3000)  # so the two models take turns
    score = run.evaluate(texts, by=SOURCES, baseline=True)
    found = score.baseline
    pairs = [(found, start, score), *zip(found.by, start.by, score.by, strict=True)]
    pairs += [each for each in zip(found.paths, start.paths, score.paths, strict=True) if each[2].tokens]
    for each, before, after in pairs:
        assert (each.documents, each.tokens) == (after.documents, after.tokens)
        assert (each.before, each.after) == pytest.approx((before.perplexity, after.perplexity), rel=1e-5)
    assert found.each_window.after == pytest.approx(score.perplexity_each_window)
    assert score.perplexity == pytest.approx(run.evaluate(texts).perplexity)
    assert "no clear difference" in verdict(run.evaluate(texts, milestone=0, baseline=True).baseline)


def test_for_documents_of_one_length_the_interval_is_that_of_a_paired_t_test():
    random = np.random.default_rng(0)
    before = random.normal(3, 0.5, 12)
    after = before + random.normal(-0.05, 0.02, 12)
    found = compare([(100, 100 * first, 100 * second) for first, second in zip(before, after, strict=True)])
    assert found.change_interval == pytest.approx(np.expm1(stats.ttest_rel(after, before).confidence_interval()))
    assert found.after_interval[1] > found.before and "helped" in verdict(found)
    assert "harm" in verdict(compare([(10, 20, 30), (10, 21, 31.1)]))
    assert compare([(10, 20, 30)]).change_interval is None
    assert list(map(percent, [-0.99999, -1e-9, 0.1234, 1e300])) == ["-99.9%", "+0.0%", "+12.3%", "+1e+302%"]


def test_the_interval_covers_the_true_change_when_lengths_differ():
    random, covered = np.random.default_rng(0), 0
    for _ in range(2000):
        tokens = random.integers(10, 1000, 40)
        before = tokens * random.normal(3, 0.5, 40)
        after = before + tokens * random.normal(-0.1, 0.1, 40)
        low, high = compare(list(zip(tokens, before, after, strict=True))).change_interval
        covered += low < np.expm1(-0.1) < high
    assert 0.93 < covered / 2000 < 0.97
