"""The same documents come from every format, however it was saved."""

import csv
import gzip
import json
import random
from contextlib import nullcontext
from types import SimpleNamespace

import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dipaco.cli import eval as command
from dipaco.run.errors import DipacoError
from dipaco.run.folder import RunFolder
from tests.support.source_files import (
    PACKERS,
    TEXT_WRITERS,
    WRITERS,
    arrow,
    json_lines,
    json_list,
    parquet,
    reader,
    records,
    rows_of,
    saved,
    short_id,
    sources_of,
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
        assert read(f"a.{suffix}", content.encode("utf-8-sig"), encoding=encoding) == expected


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1254", "Bir kış günü yağmur yağıyordu, ve çocuk kapının önünde ışığı bekliyordu."),  # noqa: RUF001
        ("cp1250", "Zażółć gęślą jaźń, proszę pana o pomoc w tej sprawie."),
        ("cp1251", "Привет, добрый мир, как твои дела сегодня?"),
        ("cp1253", "Καλημέρα κόσμε, τι κάνεις σήμερα;"),
        ("cp949", "안녕하세요, 오늘 날씨가 좋습니다."),
    ],
)
def test_no_other_code_page_is_taken_for_the_western_one(read, encoding, text):
    text = "A line of English.\n" * 50 + text
    with pytest.raises(DipacoError, match=f"neither UTF-8 nor clearly Windows-1252; it may be {encoding}.*encoding="):
        read("a.txt", text.encode(encoding), skip_bad_records=True)
    assert read("a.txt", text.encode(encoding), encoding=encoding) == [text]


def test_a_named_encoding_wins_for_a_file_given_by_itself_and_a_folder_may_mix_in_utf8(read, tmp_path):
    assert read("a.txt", "目录: one".encode("gbk"), encoding="gbk") == ["目录: one"]
    assert "also valid UTF-8" in read.notes
    (tmp_path / "a.txt").write_bytes("这是中文文本".encode("gbk"))
    (tmp_path / "b.txt").write_bytes("这是中文文本".encode())
    assert rows_of(sources := sources_of(tmp_path, encoding="gbk")) == ["这是中文文本"] * 2
    assert "b.txt is UTF-8" in sources.notes[0]


def test_one_stray_byte_spoils_only_its_line_of_utf8(read):
    first, stray, last = read("a.txt", "déjà vu\n".encode() + b"\xe9\n" + "naïve".encode(), skip_bad_records=True)
    assert (first, last) == ("déjà vu", "naïve") and "line 2 is not valid UTF-8" in stray.where


def test_a_declaration_or_an_escape_inside_utf8_changes_nothing(read):
    for text in ("<meta charset=iso-8859-1> déjà vu", "# coding: latin-1\ndéjà", "\x1b[0m +AGE- ~{a~}"):
        assert read("a.txt", text) == [text]


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_long_field_is_read_whole(read, suffix):
    texts = ["short", 'é "long",\n' * 30_000, "after"]
    assert read(f"a.{suffix}", saved(suffix, texts)) == texts


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(st.lists(st.text('a é😀"\\,;\t\n[]{}:', min_size=1).filter(str.strip), min_size=1, max_size=5))
def test_any_text_survives(read, texts):
    for suffix, write in TEXT_WRITERS.items():
        content = write(records(texts)).replace("\n", "\r\n")
        assert read(f"a.{suffix}", content.encode("utf-8-sig")) == texts


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.JSONL.GZ", gzip.compress(json_lines(ROWS).encode())),
        ("c4.json.gz", gzip.compress(json_lines(ROWS).encode("utf-16"))),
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
        ("title.csv", "Reviews\nExported by Ada, 2024\n\n" + table(ROWS, ";")),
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
    assert "read from its member 'pages', and no other" in read.notes


def test_tables_that_quote_nothing_keep_their_quotes_and_commas(read):
    texts = ['"Yes," she said', 'a 5" nail', '"never closed', "one, two"]
    assert read("a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts)) == texts
    assert "stray quotes" in read.notes
    assert read("a.csv", "text\none; two\nContent, again\n") == ["one; two", "Content, again"]


def test_quotes_that_may_have_joined_rows_are_mentioned(read):
    assert read("a.tsv", 'id\ttext\n1\t"a\n2\tb"\n') == ["a\n2\tb"]
    assert "a quote on line 2 that joins 2 lines into one row" in read.notes


def test_a_space_after_every_separator_is_no_part_of_a_cell(read):
    assert read("a.csv", 'id, text\n1, one\n2, "two, three"\n') == ["one", "two, three"]


def test_a_value_that_could_name_a_column_is_not_taken_for_the_header(read):
    texts = ["It was a long day, and then\na longer night." * 2, "Nothing else happened that week." * 2]
    content = table([{"kind": "news", "story": texts[0]}, {"kind": "article", "story": texts[1]}])
    with pytest.raises(DipacoError, match="line 1 may be a title or the header, as line 5 could be"):
        read("a.csv", content)
    assert read("a.csv", content, text_field="story") == texts


@pytest.mark.parametrize("suffix", WRITERS)
def test_the_text_column_is_found_and_mentioned_or_else_named(read, suffix):
    prose = ["A sentence that is long enough to be the text of its record."] * 3
    assert read(f"a.{suffix}", saved(suffix, prose, "Body")) == prose
    assert "had its text taken from 'Body'" in read.notes
    with pytest.raises(DipacoError, match=r"no field 'text', only: id, story, language.*data\.text_field=NAME"):
        read(f"a.{suffix}", saved(suffix, prose, "story"))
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
    with pytest.raises(DipacoError, match="line 1 may be a title or the header"):
        read("a.csv", content)
    assert read("a.csv", content, text_field="message") == ["Hello", STORY]


@pytest.mark.parametrize(
    "top",
    [
        "Exported by,Alice\nid,body,language",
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
    assert "joins 4 lines into one row" in read.notes


@pytest.mark.parametrize(
    ("whole", "places"),
    [
        ({"text": "Export of my blog", "data": ROWS}, "a field of its own and in 'data'"),
        ({"pages": ROWS, "document": "export.pdf"}, "'pages' and in a field of its own"),
        ({"train": records([STORY] * 5000), "test": ROWS}, "'train' and in 'test'"),
    ],
)
def test_an_object_with_text_in_two_places_is_neither_cut_down_nor_pooled(read, whole, places):
    with pytest.raises(DipacoError, match=f"has text in {places}"):
        read("a.json", json.dumps(whole))


POSTS = [{"id": 7, "Post": {"title": "A", "text": "one"}}, {"id": 8, "Post": {"title": None, "text": "two"}}]


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet", "arrow"])
def test_a_field_may_be_nested(read, suffix):
    content = WRITERS[suffix]([*POSTS, {"id": 9, "Post": None}])
    *texts, empty = read(f"a.{suffix}", content, text_field="post.text")
    assert (texts, empty.reason, read.notes) == (["one", "two"], "had no text", "")
    assert read(f"a.{suffix}", WRITERS[suffix](POSTS), text_field="{post.title}: {post.text}") == ["A: one", ": two"]
    with pytest.raises(DipacoError, match=r"only: id, Post\.title, Post\.text"):
        read(f"a.{suffix}", content)


def test_a_template_refuses_a_list_even_after_an_empty_one(read):
    with pytest.raises(DipacoError, match="list"):
        read("a.jsonl", '{"a": [], "b": [1, 2]}', text_field="{a} {b}")


def test_nested_fields_are_found_in_a_wrapped_list(read):
    assert read("a.json", json.dumps({"data": POSTS}), text_field="post.text") == ["one", "two"]


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_template_joins_fields_and_a_name_may_have_a_dot(read, suffix):
    rows = [{"n": 1, "a.b": "Why?", "Answer": "So."}, {"n": 2, "a.b": " ", "Answer": ""}]
    content = WRITERS[suffix](rows)
    assert read(f"a.{suffix}", content, text_field=r"{n}, {a.b}\n\n{answer}")[0] == "1, Why?\n\nSo."
    joined, empty = read(f"a.{suffix}", content, text_field="Q: {a.b}\nA: {answer}")
    assert (joined, empty.reason, read.notes) == ("Q: Why?\nA: So.", "had no text", "")
    with pytest.raises(DipacoError, match=r"has no field '\{n\} \{reply\}', only: n, a.b, Answer"):
        read(f"a.{suffix}", content, text_field="{n} {reply}")


@pytest.mark.parametrize("between", ["\n<|endoftext|>\n", "<|endoftext|>", " <|endoftext|> ", "\n\n<|endoftext|>\n\n"])
def test_end_markers_end_documents_however_long_or_short(read, between):
    stories = ["Short.", "\n\n".join([STORY.strip()] * 40), *["字" * 2995] * 60]
    assert read("a.txt", between.join(["", *stories, ""])) == stories
    assert read("a.txt", between.join(stories[2:])) == stories[2:]


def test_the_tokenizer_s_own_marker_counts_too_but_none_in_records_or_code(read, tmp_path):
    text = "a</s>b<|endoftext|>c"
    assert read("a.jsonl", json_lines([{"text": text}])) == read("a.py", text) == [text]
    assert read("a.txt", text) == ["a</s>b", "c"]
    (sources := sources_of(tmp_path / "a.txt")).also_end_at("</s>")
    assert rows_of(sources) == ["a", "b", "c"]


@pytest.mark.parametrize("suffix", WRITERS)
def test_the_first_of_several_named_fields_is_taken_and_a_later_one_aloud(read, suffix):
    for field, named in [("Review", "review,language"), ("Well, then", "Well, then"), ("a,b", "a,b,language")]:
        assert read(f"a.{suffix}", saved(suffix, ["x"], field), text_field=named) == ["x"]
        assert ("and not: language. To join" in read.notes) == bool(read.notes) == ("language" in named)
    assert read(f"a.{suffix}", saved(suffix, ["x"]), text_field="Reveiw, text") == ["x"]
    assert "had its text taken from 'text'" in read.notes


def test_eval_falls_back_on_text_unless_it_is_given_a_field(cli, trained_run, tmp_path, monkeypatch):
    folder = RunFolder.open(trained_run)
    data = folder.config.data.model_copy(update={"text_field": "{Title}: {Review}"})
    config = folder.config.model_copy(update={"data": data})
    as_named = SimpleNamespace(config=config, manifest=folder.manifest, store=folder.store)
    model = command.open_model(folder, command.choose_device("cpu"))
    monkeypatch.setattr(command, "opened", lambda *arguments: nullcontext((as_named, {})))
    monkeypatch.setattr(command, "open_model", lambda *arguments, **options: model)
    (file := tmp_path / "a.jsonl").write_bytes(saved("jsonl", [STORY]))
    assert "1 documents" in cli("eval", trained_run, "--data", file).out
    (stories := tmp_path / "a.txt").write_text(f"{STORY}<|endoftext|>{STORY}<|end|>{STORY}")
    assert "3 documents" in cli("eval", trained_run, "--data", stories).out
    assert "several names" in cli("eval", trained_run, "--data", file, "--set", "data.text_field=txet", code=1).err


def test_json_lines_that_are_named_as_text_are_mentioned(read):
    assert len(read("a.txt", json_lines(ROWS))) == 1
    assert "looks like JSON Lines" in read.notes
