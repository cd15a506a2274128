"""`report`: what its page says, and that strangers' text stays text in it."""

import base64
import hashlib
import json
import re
import shutil
from collections import Counter, defaultdict
from dataclasses import replace
from html.parser import HTMLParser
from types import SimpleNamespace

import pytest

from dipaco import api
from dipaco.run.folder import RunFolder
from dipaco.storage.progress import Credit
from dipaco.workflows.load_model import held_out, open_model
from dipaco.workflows.report import charts
from dipaco.workflows.report.facts import PathText
from dipaco.workflows.report.page import render, write_report
from dipaco.workflows.report.samples import Sample, write_samples
from dipaco.workflows.report.words import typical_words
from tests.support.chats import chats_of, save_instruct
from tests.support.devices import CPU
from tests.support.pretrained import write_openings
from tests.support.source_files import json_lines

MARKUP = """</pre></bdi></li>"'><script>alert(1)</script><img src=x>{{ 7 * 7 }}&lt;"""
SHORT = ("training.batch_size=2", "training.inner_steps=2", "training.tokens_per_path=1024")


class Page(HTMLParser):
    """A page's tags and attributes, and the text of each section."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text, self._part = Counter(), set(), defaultdict(str), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.attributes |= dict(attributes).keys()
        self._part = dict(attributes).get("id", tag if tag in ("header", "footer") else self._part)

    def handle_data(self, data):
        self.text[self._part] += data


@pytest.fixture(scope="module")
def report(trained_run, tmp_path_factory):
    """That of a folder without token files, as `pull` leaves it."""
    place = tmp_path_factory.mktemp("report")
    folder = RunFolder.open(shutil.copytree(trained_run, place / "run"))
    for blob in set(folder.index.files()):
        folder.store.path(blob).unlink()
    facts = write_report(folder.path, place / "report.html", CPU)
    return SimpleNamespace(folder=folder, facts=facts, html=(place / "report.html").read_text())


def test_the_page_has_the_figures_of_eval_and_status(cli, report):
    page, run = Page(report.html), report.folder.path
    baseline = json.loads(cli("eval", run, "--baseline", "--json").out)["baseline"]
    for each in filter(None, [baseline, *baseline["paths"]]):
        assert f"{each['after']:.2f}" in page.text["result"] and f"{each['change']:+.1%}" in page.text["result"]
    (credit,) = json.loads(cli("status", run, "--json").out)["credit"]
    assert f"{credit['tokens']:,}" in page.text["credit"] and credit["owner"][-8:] in page.text["credit"]
    assert "Training loss" in page.text["curves"] and page.tags["polyline"] == len(report.facts.charts)
    public = " ".join([*held_out(report.folder, "validation"), *held_out(report.folder, "test")])
    words = [word for path in report.facts.paths for word in path.words]
    assert words and all(word in public.lower() and word in page.text["paths"] for word in words)
    sample = report.facts.samples[0]
    assert len(report.facts.samples) == 4 and sample.prompt in public and sample.before != sample.after
    for text, when in ((sample.after, []), (sample.before, ["--milestone", 0])):
        assert text in cli("generate", run, "--tokens", 60, "--temperature", 0.7, *when, "--", sample.prompt).out
    secrets = [str(run), *(run / "ticket").read_text().split()]
    assert [each for each in secrets if each in report.html] == []


def test_it_has_no_script_and_loads_nothing(report):
    page, (style,) = Page(report.html), re.findall("<style>(.*?)</style>", report.html, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    assert f'<meta http-equiv="Content-Security-Policy" content="{policy}">' in report.html.partition("<title>")[0]
    assert "script" not in page.tags and not {"src", "href", "style"} & page.attributes
    assert not re.search(r"url\(|@import", style)


def test_names_words_and_samples_stay_text(report):
    def page_with(text):
        status = report.facts.status.model_copy(update={"credit": [Credit(owner=text, name=text, tokens=1, keys={})]})
        paths = [PathText(each.name, each.share, [text]) for each in report.facts.paths]
        facts = replace(report.facts, status=status, paths=paths, samples=[Sample(text, False, ["0,0"], text, text)])
        return Page(render(report.folder, facts))

    usual, odd = page_with("Ada"), page_with(MARKUP + "\u202e\x1b\ud800")
    assert (odd.tags, odd.attributes) == (usual.tags, usual.attributes)
    assert [odd.text[part].count(MARKUP + "???") for part in ("credit", "paths", "samples")] == [1, 4, 3]


def test_a_model_that_is_not_finite_writes_no_sample(report):
    model = open_model(report.folder, CPU)

    def load_path(path):
        model.load_path(path)
        if path is not None:
            model.model.network.get_input_embeddings().weight.data.fill_(float("nan"))

    (sample,) = write_samples(replace(model, load_path=load_path), [("import", False)], lambda *_: None)
    assert sample.before and sample.after is None
    assert "not finite" in Page(render(report.folder, replace(report.facts, samples=[sample]))).text["samples"]


def test_it_replaces_only_a_report_and_checks_its_prompts(cli, trained_run, tmp_path):
    (notes := tmp_path / "notes.html").write_text("mine")
    for out in (notes, tmp_path):
        assert "is not a report" in cli("report", trained_run, "--out", out, code=1).err
    assert "can't be written" in cli("report", trained_run, "--out", notes / "a.html", code=1).err
    assert "prompt is empty" in cli("report", trained_run, "--out", tmp_path / "a", "--prompt", " ", code=1).err
    assert list(tmp_path.iterdir()) == [notes] and notes.read_text() == "mine"


def test_a_run_on_volunteers_own_text_has_samples_only_on_request(cli, documents, tmp_path):
    config = api.load_config("tiny", ["data.allow_local=true", "model.experts=[1]", "seed_model.steps=0", *SHORT])
    run = api.init(tmp_path / "run", config, [write_openings(tmp_path / "few.jsonl", documents)], "cpu")
    out = tmp_path / "report.html"
    assert "no samples" in cli("report", run.folder, "--out", out).err
    page = Page(out.read_text())
    assert not page.tags["pre"] and "What it reads" in page.text["paths"] and "Nobody" in page.text["credit"]
    run.report(out, prompts=["Once upon a time"])
    assert "Once upon a time" in Page(out.read_text()).text["samples"]


@pytest.mark.long
def test_adapters_on_conversations_answer_held_out_questions(documents, tmp_path):
    save_instruct(tmp_path / "source", documents)
    (tmp_path / "chats.jsonl").write_text(json_lines({"messages": chat} for chat in chats_of(documents)))
    changes = [f"model.init_from={tmp_path / 'source'}", "model.context=256", "model.adapter_rank=2", *SHORT]
    run = api.init(
        tmp_path / "run", api.load_config("tiny", [*changes, "model.experts=[2]"]), [tmp_path / "chats.jsonl"]
    )
    run.train()
    run.report(out := tmp_path / "report.html")
    page, answers = Page(out.read_text()), run.evaluate(baseline=True).baseline.assistant
    assert answers.before == pytest.approx(run.evaluate(milestone=0).assistant.perplexity)
    assert f"{answers.change:+.1%}" in page.text["result"] and "rank 2" in page.text["header"]
    question = held_out(RunFolder.open(run.folder), "validation")[0].turns[0]["content"]
    assert question in page.text["samples"] and str(tmp_path) not in out.read_text()


def test_typical_words_set_a_path_apart_and_are_in_several_documents():
    kitchen = [f"The Recipe needs butter, today {name}" for name in ("Ada", "Grace", "Alan")]
    others = ["the kernel today: 操作系 हिन्दी"] * 3
    assert typical_words([kitchen, others, []])[::2] == [["butter", "needs", "recipe", "today"], []]
    assert typical_words([others]) == [["kernel", "today", "हिन्दी", "作系", "操作"]]


@pytest.mark.parametrize("values", [[3.2], [0.0, 0.0], [5.0, 5.0001], [6.9, 2.1], [2000, 35], [40, 5e21], [0, 1e6]])
def test_a_curve_stays_within_its_chart(values):
    chart = charts.chart_of("Loss", [(1000 * at, value) for at, value in enumerate(values, 1)], 1000 * len(values))
    assert all(charts.LEFT <= x <= charts.RIGHT and charts.TOP <= y <= charts.BOTTOM for x, y in chart.points)
    assert 2 <= len({label for _, label in chart.y_ticks}) == len(chart.y_ticks) <= 7
    assert (chart.points[0][1] < chart.points[-1][1]) == (values[0] > values[-1])
