"""The same documents come from every format, however it was saved."""

import csv
import gzip
import json
import random
import re
from types import SimpleNamespace

import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dipaco.cli import use
from dipaco.data.readers import compression
from dipaco.run.folder import RunFolder
from tests.source_files import (
    PACKERS,
    TEXT_WRITERS,
    WRITERS,
    arrow,
    json_lines,
    json_list,
    parquet,
    reader,
    records,
    saved,
    short_id,
    table,
)

WESTERN = ["Première ligne\n\nand a second", 'She said "yes", then; left | for\tgood', "  indented \\n €5", "NA", "007"]
TEXTS = [*WESTERN, "A separator \u2028 or \x85 is no line end", "日本語 🙂"]
ROWS = records(TEXTS)
read = pytest.fixture(reader)


def as_text(suffix, texts):
    """A file's content, and the documents that it should give."""
    if suffix in TEXT_WRITERS:
        return TEXT_WRITERS[suffix](records(texts)), texts
    return "\n\n".join(texts) + "\n", ["\n\n".join(texts)]


@pytest.mark.parametrize("suffix", [*WRITERS, "txt", "md"])
def test_every_format_gives_the_same_documents_in_every_compression(read, suffix):
    content, expected = (saved(suffix, TEXTS), TEXTS) if suffix in WRITERS else as_text(suffix, TEXTS)
    content = content if isinstance(content, bytes) else content.encode()
    assert read(f"a.{suffix}", content) == expected
    for ending, pack in PACKERS.items():
        assert read(f"a.{suffix}.{ending}", pack(content)) == expected
        assert read(f"joined.{suffix}.{ending}", pack(content[:50]) + pack(content[50:])) == expected
        assert read.notes == ""


@pytest.mark.parametrize("suffix", [*TEXT_WRITERS, "txt"])
def test_encodings_and_line_ends_change_nothing(read, suffix):
    content, expected = as_text(suffix, TEXTS)
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
        for end in ("\n", "\r\n", "\r"):
            assert read(f"a.{suffix}", content.replace("\n", end).encode(encoding)) == expected, (encoding, end)
    assert read(f"a.{suffix}", content.rstrip("\n")) == read(f"a.{suffix}", f"\n \n{content}\n\n") == expected


@pytest.mark.parametrize("suffix", [*TEXT_WRITERS, "txt"])
def test_the_western_code_page_is_assumed_aloud_and_any_other_can_be_named(read, suffix):
    content, expected = as_text(suffix, WESTERN)
    assert read(f"a.{suffix}", content.encode("cp1252")) == expected
    assert "read as Windows-1252" in read.notes
    for encoding, text in {
        "cp1251": "Привет добрый мир",
        "shift_jis": "表示できる日本語",
        "gbk": "这是中文文本",
    }.items():
        content, expected = as_text(suffix, [text])
        assert read(f"a.{suffix}", content.encode(encoding), encoding=encoding) == expected
        assert read(f"a.{suffix}", content, encoding=encoding) == expected
        assert "is UTF-8, so it was read as that" in read.notes


def test_a_code_page_is_noticed_after_many_blocks_of_ascii(read):
    texts = ["plain " * 20_000] * 10 + ["café"]
    assert read("a.jsonl", json_lines(records(texts)).encode("cp1252")) == texts


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_long_field_is_read_whole(read, suffix):
    texts = ["short", 'é "long",\n' * 30_000, "after"]
    assert read(f"a.{suffix}", saved(suffix, texts)) == texts


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(
    st.lists(st.text('a é😀"\\,;\t\n[]{}:', min_size=1).filter(str.strip), min_size=1, max_size=5), st.integers(4, 40)
)
def test_any_text_survives_wherever_the_blocks_end(read, monkeypatch, texts, block_bytes):
    monkeypatch.setattr(compression, "BLOCK_BYTES", block_bytes)
    for suffix, write in TEXT_WRITERS.items():
        content = write(records(texts)).replace("\n", "\r\n")
        assert read(f"a.{suffix}", content.encode("utf-8-sig")) == texts


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.JSONL.GZ", gzip.compress(json_lines(ROWS).encode())),
        ("c4.json.gz", gzip.compress(json_lines(ROWS).encode("utf-16"))),
        ("unpacked by the browser.jsonl.gz", json_lines(ROWS)),
        ("packed all the same.jsonl", gzip.compress(json_lines(ROWS).encode())),
        ("no suffix [1]", json_lines(ROWS)),
        ("list without a suffix", json_list(ROWS)),
        ("one line without a suffix", json.dumps(ROWS)),
        ("columns without a suffix", parquet(ROWS)),
        ("-données *?\n\udce9.ndjson", json_lines(ROWS)),
        ("list.jsonl", json_list(ROWS)),
        ("gaps.jsonl", json_lines(ROWS).replace("}\n", "}\r\n\r\n")),
        ("joined.jsonl", "".join("\ufeff" + json_lines([row]) for row in ROWS)),
        ("jq.jsonl", "\n".join(map(json_list, ROWS))),
        ("strings.jsonl", json_lines(TEXTS)),
        ("strings.json", json_list(TEXTS)),
        ("wrapped.json", json_list({"version": 1, "tags": [1], "result": {"data": ROWS}})),
        ("wrapped tightly.json", '{"data": [' + ",\n".join(map(json.dumps, ROWS)) + "]}"),
        ("columns.json", json.dumps({"id": list(range(7)), "text": TEXTS})),
        ("pandas.json", json.dumps({"id": dict(enumerate(range(7))), "text": dict(enumerate(TEXTS))})),
        ("cases.jsonl", json_lines({"Text" if row["id"] % 2 else "TEXT": row["text"]} for row in ROWS)),
        (
            "varied.jsonl",
            json_lines({"x": x, "text": t} for x, t in zip([1, "a", None, [], {}, 0.5, True], TEXTS, strict=True)),
        ),
        ("semicolons.csv", table(ROWS, ";")),
        ("bars.csv", table(ROWS, "|")),
        ("tabs.csv", table(ROWS, "\t")),
        ("commas.tsv", table(ROWS)),
        ("hint.csv", "sep=~\n" + table(ROWS, "~")),
        ("quoted.csv", table(ROWS, quoting=csv.QUOTE_ALL)),
        ("header.csv", table(records(TEXTS, " TEXT "))),
        ("title.csv", "Content\nExported by Ada, 2024\n\n" + table(ROWS, ";")),
        ("padded.csv", "Report,,,,\n,,,,\n" + table([{**row, "": "", " ": ""} for row in ROWS]) + ",,,,\n"),
        ("one column.csv", table([{"text": text} for text in TEXTS])),
        ("dictionary.parquet", parquet({"text": pa.array(TEXTS).dictionary_encode()}, compression="zstd")),
        ("bytes.parquet", parquet({"text": [text.encode() for text in TEXTS], "tags": [[1]] * 7})),
        ("large.arrow", arrow({"text": pa.array(TEXTS, pa.large_string())})),
        ("view.arrow", arrow({"text": pa.array(TEXTS, pa.string_view())})),
    ],
    ids=lambda value: ascii(short_id(value)),
)
def test_a_file_as_people_save_it_gives_the_clean_file_s_documents(read, name, content):
    assert read(name, content) == TEXTS


def test_what_lies_above_a_header_or_beside_the_records_is_mentioned(read):
    assert read("a.csv", "Survey results\nid,text\n1,a\n") == ["a"]
    assert "on line 2, so what is above it was not read: 'Survey results'" in read.notes
    assert read("a.json", json.dumps({"authors": [{"name": "Ada"}], "pages": ROWS})) == TEXTS
    assert "The list 'authors'" in read.notes and "read from its list 'pages'" in read.notes


def test_tables_that_quote_nothing_keep_their_quotes_and_commas(read):
    texts = ['"Yes," she said', 'a 5" nail', '"never closed', "one, two"]
    assert read("a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts)) == texts
    assert "stray quotes" in read.notes
    assert read("a.csv", "text\none; two\nContent, again\n") == ["one; two", "Content, again"]


def test_quotes_that_may_have_joined_rows_are_mentioned(read):
    assert read("a.tsv", 'id\ttext\n1\t"a\n2\tb"\n') == ["a\n2\tb"]
    assert "line 2 opens a quote, so 2 lines were read as one row" in read.notes


def test_a_space_after_every_separator_is_no_part_of_a_cell(read):
    assert read("a.csv", 'id, text\n1, one\n2, "two, three"\n') == ["one", "two, three"]


def test_a_value_that_could_name_a_column_is_not_taken_for_the_header(read):
    texts = ["It was a long day, and then\na longer night." * 2, "Nothing else happened that week." * 2]
    assert read("a.csv", table([{"kind": "news", "story": texts[0]}, {"kind": "article", "story": texts[1]}])) == texts


@pytest.mark.parametrize("suffix", WRITERS)
def test_the_text_column_is_found_and_mentioned_or_else_named(read, suffix):
    prose = ["A sentence that is long enough to be the text of its record."] * 3
    for field, texts in {"Body": ["a", "b"], "story": prose}.items():
        assert read(f"a.{suffix}", saved(suffix, texts, field)) == texts
        assert f"was taken from {field!r}" in read.notes
    assert read(f"a.{suffix}", saved(suffix, prose), text_field="Language") == ["en"] * 3
    assert read.notes == ""


def test_a_named_column_is_found_however_its_accents_and_spaces_are_stored(read):
    assert read("a.csv", "id,La\xa0le\u0301gende\n1,a\n", text_field="la légende") == ["a"]


def test_running_text_is_cut_at_blank_lines_and_loses_nothing(read):
    book = "\n\n".join(f"Paragraph {number} " + "word " * 100 + "end." for number in range(30))
    documents = read("book.txt", book)
    assert len(documents) == 5
    assert "\n\n".join(documents) == book
    assert read("book.md", "\n" * 1000 + book) == documents


@pytest.mark.parametrize("between", ["\n", " "])
def test_running_text_without_blank_lines_is_still_cut_between_words(read, between):
    words = [f"w{number}" for number in random.Random(0).sample(range(10**6), 40_000)]
    documents = read("a.txt", between.join(words))
    assert max(map(len, documents)) < 10_000
    assert " ".join(documents).split() == words


def test_a_file_of_no_known_format_is_read_as_running_text_aloud(read):
    assert read("wiki.train.raw", "[1] Some {words}\n") == ["[1] Some {words}"]
    assert "was read as running text" in read.notes


STORY = "It was a long day, and then a longer night. " * 5


@pytest.mark.parametrize("first", ["sender", "#", "Likes %"])
@pytest.mark.parametrize("end", ["\n", "\n\n"])
def test_a_row_with_the_word_text_does_not_replace_the_header(read, first, end):
    content = end.join([f"{first},type,message", "bob,text,Hello", f'ann,text,"{STORY}"', ""])
    assert read("a.csv", content) == ["Hello", STORY]


@pytest.mark.parametrize(
    "top",
    [
        "Exported by,Alice\nid,story,language",
        "Exported by,Alice\nDate,today\nid,text,language",
        "Exported by,Alice,Sales\n\nid,text,language",
        "Posts, pages, and drafts\nid,text,language",
    ],
)
def test_a_title_of_several_cells_is_not_taken_for_the_header(read, top):
    assert read("a.csv", f'{top}\n1,"{STORY}",en\n') == [STORY]
    assert "what is above it was not read" in read.notes


def test_quotes_that_join_rows_across_a_blank_or_short_one_are_mentioned(read):
    assert len(read("a.tsv", 'id\ttext\n1\t"a\n\n2\n3\tb"\n')) == 1
    assert "4 lines were read as one row" in read.notes


@pytest.mark.parametrize(
    ("whole", "expected", "unread"),
    [
        ({"text": "Export of my blog", "data": ROWS}, TEXTS, "text"),
        ({"document": "export.pdf", "pages": ROWS}, TEXTS, "document"),
        ({"data": ROWS, "drafts": {"a": {"text": "draft"}}}, TEXTS, "drafts"),
        ({"text": "A post", "comments": ROWS}, ["A post"], "comments"),
    ],
)
def test_of_an_object_with_text_and_records_what_is_not_read_is_mentioned(read, whole, expected, unread):
    assert read("a.json", json.dumps(whole)) == expected
    assert re.search(f"'{unread}'.* not read", read.notes)


@pytest.mark.parametrize("suffix", WRITERS)
def test_the_first_of_several_named_fields_is_taken_and_a_later_one_aloud(read, suffix):
    for field, named in [("Review", "review,language"), ("Well, then", "Well, then"), ("a,b", "a,b,language")]:
        assert read(f"a.{suffix}", saved(suffix, ["x"], field), text_field=named) == ["x"]
        assert read.notes == ""
    assert read(f"a.{suffix}", saved(suffix, ["x"]), text_field="Reveiw, text") == ["x"]
    assert "has no field 'Reveiw', so its text was taken from 'text'" in read.notes


def test_eval_falls_back_on_text_unless_it_is_given_a_field(cli, trained_run, tmp_path, monkeypatch):
    folder = RunFolder.open(trained_run)
    data = folder.config.data.model_copy(update={"text_field": "Review"})
    as_named = SimpleNamespace(config=folder.config.model_copy(update={"data": data}))
    model = use.open_model(folder, use.choose_device("cpu"))
    monkeypatch.setattr(use, "RunFolder", SimpleNamespace(open=lambda path: as_named))
    monkeypatch.setattr(use, "open_model", lambda *arguments, **options: model)
    (file := tmp_path / "a.jsonl").write_bytes(saved("jsonl", [STORY]))
    assert "1 documents" in cli("eval", trained_run, "--data", file).out
    assert "several names" in cli("eval", trained_run, "--data", file, "--set", "data.text_field=txet", code=1).err


def test_json_lines_that_are_named_as_text_are_mentioned(read):
    assert len(read("a.txt", json_lines(ROWS))) == 1
    assert "looks like JSON Lines" in read.notes


def test_a_rule_of_dashes_is_not_taken_for_a_word_of_another_script(read):
    text = "Café\n" + "\u2014" * 20
    assert read("a.txt", text.encode("cp1252")) == [text]
