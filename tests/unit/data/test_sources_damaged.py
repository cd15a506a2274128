"""Files that are damaged, ambiguous or beyond the limits."""

import gzip
import io
import json
import random
import re
import tarfile
import tracemalloc
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dipaco.data.readers.formats import read_file
from dipaco.data.readers.reading import (
    BAD_RECORD,
    FREE_BYTES,
    MAX_NESTING,
    MAX_RECORD_CHARACTERS,
    NO_TEXT,
    Context,
    Reading,
)
from dipaco.data.readers.streams import zstd
from dipaco.data.sources import LeftOut
from dipaco.run.errors import DipacoError
from tests.support.source_files import (
    DEFAULTS,
    PACKERS,
    TEXT_WRITERS,
    WRITERS,
    arrow,
    json_lines,
    parquet,
    reader,
    records,
    saved,
    short_id,
    sources_of,
)

GOOD = b'{"text": "good"}\n'
PROSE = "A sentence that is long enough to be the text of its record."
CHAT = [{"title": "About cats", "messages": [{"content": PROSE}]}]
read = pytest.fixture(reader)
pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")


def tar():
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"", "is empty"),
        ("a.txt", b" \n\n", "is empty"),
        ("a.json", b"[]", "is empty"),
        ("a.csv", b"id,text\n", "is empty"),
        ("a.txt.gz", gzip.compress(b""), "is empty"),
        ("a.jsonl", GOOD + b'{"text": "b', r"line 2 is not valid JSON \(unterminated string"),
        ("a.json", b'[\n{"text": "a"},\n{"text": b}\n]', "line 3 is not valid JSON"),
        ("a.json", b'[\n{"text": "a"}\n{"text": "b"}\n]', "line 3 is not valid JSON .Unexpected symbol '{'"),
        ("a.json", b'[\n{"text": "a"}', "line 2 is not valid JSON .Incomplete"),
        ("a.json", b'[\n{"text": "a", "score": NaN}]', "line 2 is not valid JSON.*JSON Lines, which may have NaN"),
        ("a.json", '[\n"déjà",\n"'.encode() + b'\xff"]', "line 3 is not valid UTF-8"),
        ("a.jsonl.gz", GOOD, "if it is already unpacked, take .gz off its name"),
        ("a.jsonl", gzip.compress(GOOD), "is compressed. Add its .gz"),
        ("a.json", b'[\n{"text": "a"}]\nmore', "line 3 is not valid JSON"),
        ("a.jsonl", json_lines([{"question": PROSE, "reason": PROSE}]), "line 1 has no .*only: question, reason"),
        ("a.jsonl", json_lines([{"content": "Hi", "body": PROSE}]), "line 1 has no .*only: content, body"),
        ("a.jsonl", json_lines(CHAT), "line 1 has a turn with no role"),
        ("a.parquet", parquet(CHAT), "row 1 has a turn with no role"),
        ("a.json", b'{"p1": {"text": "a"}, "p2": {"text": "b"}}', "line 1 has no field 'text'.*: p1.text, p2.text"),
        ("a.csv", "Content\nid,content\n1,a\n", "line 1 may be a title or the header"),
        ("a.csv", 'id,text\n1,"never closed\n2,"b"\n', "line 2 has a quote that is not properly closed"),
        ("a.jsonl", b'["u1", "hello there"]\n["u2", "hi"]\n', "line 1 is not a JSON object or string"),
        ("a.csv", f"Exported by,Alice\nid,text\n1,{PROSE}\n", "line 1 may be a title or the header"),
        ("a.csv", "id,text\n1,a\nText,id\nb,2\n", "line 3 repeats the header in another order"),
        ("a.csv", "id,text,language\n1,a,en\n2,cut sh", "line 3 has too few cells and no line end"),
        ("a.csv", f"Exported by,Alice\nid,Review\n1,{PROSE}\n2,{PROSE}\n", "line 1, as the header, has no field"),
        ("a.csv", "text,text\na,b\n", "has several fields called 'text'"),
        ("a.csv", f"1,{PROSE}\n2,{PROSE}\n", "line 1, as the header, has no field"),
        ("a.csv", f"{PROSE}\n{PROSE}\n", "line 1, as the header, has no field"),
        ("a.csv", "id,text\n1,one, two\n", "line 2 has 3 cells, but the header has 2"),
        ("a.csv", 'id,text\n1,"two\nlines"\n2,"cut sh', "line 4 has a quote that is not properly closed"),
        ("a.txt", "fine\n这是中文文本".encode("gbk"), "is neither UTF-8 nor clearly Windows-1252"),
        ("a.txt", b"plain\n" * 200_000 + b"caf\xe9", "line 200001 is not valid UTF-8.*data.encoding"),
        ("a.txt", b"Le caf\xe9 ferm\xe9\n" + b"plain\n" * 200_000 + "déjà".encode(), "line 200002 is UTF-8, but"),
        ("a.txt", "fine\ncut".encode("utf-16")[:-1], "line 2 is not valid UTF-16 text"),
        ("a.parquet", parquet({"text": [1]}), "row 1 has a number where its text should be"),
        ("a.parquet", parquet({"text": [["a"]]}), "has list<.* in 'text', not text"),
        ("a.parquet", parquet(records("abc"))[:-9], "is damaged, or is not Parquet"),
        ("a.parquet", GOOD, "is not Parquet"),
        ("a.arrow", arrow(records("abc"))[:-8], "is damaged"),
        ("a.feather", saved("feather", "abc")[:-3], "is damaged"),
        ("a.xlsx", b"PK\x03\x04", "is a zip archive or an Office file"),
        ("a.tar.gz", tar(), "is a tar archive"),
        ("a.txt", b"%PDF-1.7", "is a PDF"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    ],
    ids=short_id,
)
def test_a_bad_file_is_named_with_its_line_and_cause(read, name, content, message):
    with pytest.raises(DipacoError, match=f"{name}.*{message}"):
        read(name, content)


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_named_field_that_is_absent_is_not_replaced_by_a_guess(read, suffix):
    with pytest.raises(DipacoError, match=f"a.{suffix}.* has no field 'body', only: id, text, language"):
        read(f"a.{suffix}", saved(suffix, [PROSE]), text_field="body", skip_bad_records=True)


@pytest.mark.parametrize("ending", PACKERS)
def test_damage_to_compressed_bytes_is_never_skipped(read, ending):
    member = PACKERS[ending](GOOD * 50)
    for content in (member[:-5], member + member[:-5], member + b"junk" + member):
        with pytest.raises(DipacoError, match=f"a.jsonl.{ending} is damaged"):
            read(f"a.jsonl.{ending}", content, skip_bad_records=True)


def between_good_lines(line):
    return GOOD + line + b"\n" + GOOD


def between_good_rows(row):
    return b'\xef\xbb\xbfid,text\n1,good\n%b\n3,"good"\n' % row


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", between_good_lines(b'{"text": "b'), "line 2 is not valid JSON"),
        ("a.jsonl", between_good_lines(b'{"body": "a"}'), "line 2 has no field 'text', only: body"),
        ("a.jsonl", between_good_lines(b"[1]"), "line 2 is not a JSON object"),
        ("a.jsonl", between_good_lines(b'{"text": 5}'), "line 2 has a number where its text should be"),
        ("a.jsonl", between_good_lines(b'{"text": ["a"]}'), "line 2 has a list where"),
        ("a.jsonl", between_good_lines(b'{"text": "\\ud83d"}'), "line 2 has the escape .*half a character"),
        ("a.jsonl", between_good_lines(b'{"text": "\xc3\xa9 \xff"}'), "line 2 is not valid UTF-8"),
        ("a.jsonl", between_good_lines(b'{"a":' * 100_000), "line 2 is nested over the limit"),
        ("a.jsonl", b'xt": "the end of a record"}\n' + GOOD * 2, "line 1 is not valid JSON"),
        ("a.jsonl", b'{"exported": 2024}\n' + GOOD * 2, "line 1 has no field 'text', only: exported"),
        ("a.jsonl", b"[INFO] Exporting\n" + GOOD * 2, "line 1 is not valid JSON"),
        ("a.json", b'[{"text": "good"},\n{"text": true},\n{"text": "good"}]', "line 2 has true or false where"),
        ("a.csv", between_good_rows(b'2,"closed" early'), "line 3 has a quote that is not properly closed"),
        ("a.csv", between_good_rows(b"2,one, two"), "line 3 has 3 cells"),
        ("a.csv", between_good_rows(b"2"), "line 3 has 1 cell,"),
        ("a.csv", between_good_rows(b"2,\xff"), "line 3 is not valid UTF-8"),
        ("a.txt", b"good\na\0\ngood", "line 2 has a NUL byte"),
        ("a.parquet", parquet({"text": pa.array([b"good", b"\xff", b"good"]).view(pa.string())}), "row 2 is not valid"),
    ],
    ids=short_id,
)
def test_a_bad_record_is_refused_unless_skipping_is_chosen_and_then_it_is_counted(read, name, content, cause):
    with pytest.raises(DipacoError, match=f"{name}, {cause}.*--set data.(skip_bad_records=true|text_field)"):
        read(name, content)
    rows = read(name, content, skip_bad_records=True)
    (skipped,) = [row for row in rows if row != "good"]
    assert (len(rows), skipped.reason) == (3, BAD_RECORD)
    assert re.search(f"{name}, {cause}", skipped.where)


@pytest.mark.parametrize("suffix", WRITERS)
def test_records_without_text_are_counted(read, suffix):
    *left_out, last = read(f"a.{suffix}", saved(suffix, ["", None, " \n", "good"]))
    assert ([row.reason for row in left_out], last) == ([NO_TEXT] * 3, "good")


def test_the_second_header_of_joined_tables_is_counted(read, tmp_path):
    repeated = LeftOut("repeated a table's header", f"{tmp_path}/a.csv, line 3 repeats the header")
    assert read("a.csv", "\ufeffid,text\n1,a\n\ufeffid,text\n2,b\n") == ["a", repeated, "b"]


@pytest.mark.parametrize("suffix", WRITERS)
def test_any_damaged_byte_gives_rows_or_a_message(read, suffix):
    whole, chance = saved(suffix, [PROSE, 'é, "two"\nlines', "three"]), random.Random(0)
    for _ in range(100):
        at = chance.randrange(len(whole))
        with suppress(DipacoError):
            read(f"a.{suffix}", whole[:at] + chance.randbytes(1) + whole[at + 1 :], skip_bad_records=True)


def test_a_column_whose_statistics_contradict_its_schema_does_not_end_the_process(read):
    whole = parquet({"text": ["a"]}, store_schema=False)
    optional, required = b"\x25\x02\x18\x04text", b"\x25\x00\x18\x04text"  # in the schema's Thrift
    assert whole.count(optional) == 1
    with pytest.raises(DipacoError, match="is damaged"):
        read("a.parquet", whole.replace(optional, required))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_nesting_is_read_up_to_the_limit_and_no_further(read, name):
    def nested(levels):
        return '{"text": "a", "x": ' + "[" * (levels - 1) + "]" * (levels - 1) + "}"

    assert read(name, nested(MAX_NESTING)) == ["a"]
    for levels in (MAX_NESTING + 1, 1_000_000):
        with pytest.raises(DipacoError, match="line 1 is nested over the limit of 100 levels"):
            read(name, nested(levels))


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("a.jsonl", b'{"text": "'),
        ("a.json", b'[{"text": "'),
        ("a.json", b'{"text": "'),
        ("a.csv", b'id,text\n1,"'),
        ("a.csv", b'id,text\n1,"two\n'),
    ],
)
def test_a_record_over_the_limit_is_refused_without_reading_the_rest(tmp_path, name, start):
    with (tmp_path / name).open("w+b") as file:
        file.writelines([start, *[b"x" * 1_000_000] * (MAX_RECORD_CHARACTERS // 1_000_000 + 2)])
        file.truncate(4 * MAX_RECORD_CHARACTERS)
        file.seek(0)
        with pytest.raises(DipacoError, match=r"line [12] .*over the limit of 16,000,000 characters"):
            list(read_file(file, name, Reading(name, Context(DEFAULTS), alone=True)))
        assert file.tell() < MAX_RECORD_CHARACTERS + 2_000_000


@pytest.mark.parametrize("suffix", ["jsonl", "arrow"])
def test_reading_can_go_on_after_a_record_over_the_limit(read, suffix):
    content = saved(suffix, ["a", "x" * (MAX_RECORD_CHARACTERS + 1), "b"])
    first, skipped, last = read(f"a.{suffix}", content, skip_bad_records=True)
    assert (first, last) == ("a", "b") and "over the limit" in skipped.where


def test_a_json_file_may_be_larger_than_any_record(read):
    texts = [letter * (MAX_RECORD_CHARACTERS // 3) for letter in "abcd"]
    assert read("a.json", json.dumps({"version": 1, "data": records(texts)})) == texts


def test_a_file_that_unpacks_without_end_is_refused(read):
    member = zstd.compress(b"x" * 999 * 1000 + b"\n")
    with pytest.raises(DipacoError, match=r"a.parquet.zst unpacks to over 500 times its size"):
        read("a.parquet.zst", member * (100 * FREE_BYTES // 1_000_000))


@pytest.mark.parametrize("store_schema", [False, True])
def test_a_dictionary_that_repeats_a_long_value_is_refused(read, store_schema):
    column = pa.DictionaryArray.from_arrays([0] * 40, ["ab " * 1_000_000])
    pq.write_table(pa.table({"text": column}), file := io.BytesIO(), compression="zstd", store_schema=store_schema)
    with pytest.raises(DipacoError, match="unpacks to over 500 times its size"):
        read("a.parquet", file.getvalue())


def test_a_quote_that_may_have_swallowed_rows_is_not_skipped_as_one_row(read):
    with pytest.raises(DipacoError, match="line 2 has a quote that is not properly closed"):
        read("a.csv", 'id,text\n1,"a\n' + "2,good\n" * 5, skip_bad_records=True)


@pytest.mark.parametrize("suffix", [*TEXT_WRITERS, "txt"])
def test_memory_does_not_grow_with_the_file(tmp_path, suffix):
    texts = [PROSE * 1500] * 300
    write = {**TEXT_WRITERS, "json": json.dumps, "txt": lambda rows: " ".join(texts)}[suffix]
    (file := tmp_path / f"a.{suffix}").write_text(write(records(texts)))
    tracemalloc.start()
    try:
        characters = sum(map(len, sources_of(file).parts[0].rows()))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert characters > 26_000_000 and peak < 10_000_000
