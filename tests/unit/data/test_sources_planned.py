"""Every job of `prepare` numbers rows as `init` did, even the `init` of an earlier release."""

import json
from types import SimpleNamespace

import pytest

from dipaco.data.plan import Plan
from dipaco.data.survey import Survey
from dipaco.run.errors import DipacoError
from dipaco.run.events import silent
from tests.support.source_files import DEFAULTS, rows_of, saved, saver, sources_of

save = pytest.fixture(saver)


def plan_of(sources):
    list(survey := Survey(sources.parts, silent))
    return Plan.of("0" * 64, sources, survey, SimpleNamespace(held_out_hashes=tuple, sketches=()), 1)


def released_plan(documents):
    """As 0.1.0 stored it, having read these documents from each file."""
    stored = {"version": 1, "run": "0" * 64, "held_out": [], "estimated_tokens": 1}
    sources = sources_of(*documents)
    parts = [
        {"name": part.name, "size": part.size, "modified_ns": part.modified_ns, "fingerprint": part.fingerprint(True)}
        | {"rows": len(texts), "weight": len(texts) + sum(map(len, texts))}
        for part, texts in zip(sources.parts, documents.values(), strict=True)
    ]
    return Plan.parse(json.dumps(stored | {"sources": sources.pinned, "parts": parts}))


def rows_by(plan, **settings):
    return rows_of(plan.open_sources(DEFAULTS.model_copy(update=settings), None, range(1), 1))


def test_a_job_cuts_text_at_the_markers_that_init_knew(save):
    save({"a.txt": "a</s>b<|endoftext|>c"})
    (sources := sources_of("a.txt")).also_end_at("</s>")
    assert rows_by(Plan.parse(plan_of(sources).encode())) == ["a", "b", "c"]


def test_a_released_plan_goes_on_without_markers_and_with_the_fields_that_were_guessed(save):
    documents = {"a.txt": ["a<|endoftext|>b"], "b.csv": ["A story", "Another"], "c.jsonl": ["A review"]}
    save({"a.txt": "a<|endoftext|>b", "b.csv": saved("csv", documents["b.csv"], "story")})
    save({"c.jsonl": saved("jsonl", documents["c.jsonl"], "review")})
    assert rows_by(released_plan(documents)) == [text for texts in documents.values() for text in texts]


def test_a_released_plan_is_refused_where_a_file_now_reads_otherwise(save):
    save({"a.txt": "Привет", "b.json": '{"text": "Title", "data": [{"text": "a"}]}'})
    for documents in ({"a.txt": ["Привет"]}, {"b.json": ["a"]}):
        with pytest.raises(DipacoError, match=r"no longer gives the documents .* Finish this step with that version"):
            rows_by(released_plan(documents), encoding="cp1251")
