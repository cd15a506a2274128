"""The value that each document gets from its record, for `eval --by`."""

import pytest

from dipaco.data.conversation import Conversation
from dipaco.data.readers.labels import MAX_VALUES, require_labels
from dipaco.data.sources import Sources
from dipaco.run.errors import DipacoError
from tests.support.chats import turns
from tests.support.source_files import DEFAULTS, WRITERS, rows_of


@pytest.fixture
def read(tmp_path):
    def save_and_read(suffix, records, by):
        content = records if isinstance(records, str) else WRITERS[suffix](records)
        (file := tmp_path / f"data.{suffix}").write_bytes(content.encode() if isinstance(content, str) else content)
        sources = Sources([str(file)], DEFAULTS, by=by)
        require_labels(rows := rows_of(sources), sources.context)
        return rows

    return save_and_read


def with_values(*values):
    return [{"Source": value, "text": f"text {number}"} for number, value in enumerate(values)]


@pytest.mark.parametrize("suffix", WRITERS)
def test_every_format_labels_its_documents_in_any_letter_case(read, suffix):
    rows = read(suffix, with_values("web", None, " cafe\u0301 ", ""), "source")
    assert rows == [f"text {number}" for number in range(4)]
    assert [each.label for each in rows] == ["web", None, "café", None]
    assert [each.label for each in read(suffix, with_values(2024, 0), "SOURCE")] == ["2024", "0"]
    assert [each.label for each in read(suffix, with_values("a"), "text")] == ["text 0"]
    with pytest.raises(DipacoError, match=r"No record .* 'origin'.* Source, text"):
        read(suffix, with_values("web"), "origin")


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet", "arrow"])
def test_values_may_be_nested_numbers_or_booleans_but_not_lists_or_objects(read, suffix):
    nested = with_values({"ok": True, "n": 2.0}, None, {"ok": False, "n": 0.5})
    assert [each.label for each in read(suffix, nested, "source.OK")] == ["true", None, "false"]
    assert [each.label for each in read(suffix, nested, "source.n")] == ["2", None, "0.5"]
    for records, kind in ((nested, "an object"), (with_values(["a"]), "a list")):
        with pytest.raises(DipacoError, match=rf"data\.{suffix}, \w+ \d+ has {kind} in 'source'"):
            read(suffix, records, "source")
    (chat,) = read(suffix, [{"messages": turns("Hi", "Hello"), "source": "talk"}], "source")
    assert isinstance(chat, Conversation) and chat.label == "talk"


def test_some_records_may_lack_the_field(read):
    lines = '{"text": "a"}\n{"text": "b", "source": NaN}\n{"text": "c", "source": "web"}\n'
    assert [each.label for each in read("jsonl", lines, "source")] == [None, None, "web"]
    assert [each.label for each in read("csv", "text,source\na\nb,web\n", "source")] == [None, "web"]


@pytest.mark.parametrize(
    ("suffix", "content", "cause"),
    [
        ("txt", "Some words.", "no records with fields"),
        ("json", '{"text": ["a", "b"], "source": ["c", "d"]}', "no records with fields"),
        ("jsonl", with_values(*range(MAX_VALUES + 1)), "limit of 1,000"),
        ("jsonl", with_values("x" * 201), "line 1 has more characters than the limit of 200"),
        ("jsonl", '{"text": "a", "source": "\\ud83d"}\n', "half a character"),
        ("csv", "text,source,source\na,b,c\n", "several fields called 'source'"),
        ("csv", "text,source,id\na,b,1\ntext,id,source\nc,2,d\n", "another order"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_makes_no_table_is_refused(read, suffix, content, cause):
    with pytest.raises(DipacoError, match=cause):
        read(suffix, content, "source")
