"""Chat data in every shape and format gives the same conversations."""

import json

import pytest

from dipaco.data.conversation import Conversation
from dipaco.data.splits import HeldOut
from dipaco.run.errors import DipacoError
from tests.support.chats import turns
from tests.support.source_files import WRITERS, json_lines, reader, rows_of, sources_of, table

read = pytest.fixture(name="read")(reader)
PAIRS = [("Add these\n\n1, 2", 'It\'s "3"'), ("Say\n\nçay", "茶"), ("Count\n\nto 2", "1\n2")]
EXPECTED = [turns(*pair) for pair in PAIRS]
SYSTEM = {"role": "system", "content": "Be brief."}


def in_parts(text):
    return [{"type": "text", "text": text[:1]}, {"type": "text", "text": text[1:]}]


SHAPES = {
    "messages": lambda q, a: {"id": 1, "prompt": "unused", "messages": turns(q, a)},
    "sharegpt": lambda q, a: {"conversations": [{"value": q, "from": "human"}, {"value": a, "from": "GPT"}]},
    "parts": lambda q, a: {"Messages": turns(in_parts(q), in_parts(a))},
    "by key": lambda q, a: {"conversation": {"from": ["human", "gpt"], "value": [q, a]}},
    "alpaca": lambda q, a: dict(zip(("instruction", "input"), q.split("\n\n"), strict=True), output=a, text="no"),
    "dolly": lambda q, a: {"instruction": q, "context": "", "response": a},
    "completion": lambda q, a: {"prompt": q, "completion": a},
    "listed completion": lambda q, a: {"prompt": turns(q), "completion": turns(q, a)[1:]},
    "question": lambda q, a: {"question": q, "answer": a},
}


def turns_of(rows):
    return [row.turns if isinstance(row, Conversation) else row for row in rows]


@pytest.mark.parametrize("shape", SHAPES)
def test_every_format_gives_the_same_turns(read, shape):
    records = [SHAPES[shape](*pair) for pair in PAIRS]
    spelled = [{key: v if isinstance(v, str) else json.dumps(v) for key, v in each.items()} for each in records]
    for suffix, write in WRITERS.items():  # a table's cells are then as Python prints them
        assert turns_of(read(f"a.{suffix}", write(records))) == EXPECTED, suffix
    assert turns_of(read("a.csv", table(spelled))) == EXPECTED
    assert turns_of(read("a.json", json.dumps({"about": "us", "data": records}))) == EXPECTED
    assert turns_of(read("a.json", json.dumps(records[0], indent=1))) == EXPECTED[:1]


def test_a_record_may_be_a_bare_list_and_a_cell_a_numpy_array(read):
    assert turns_of(read("a.jsonl", json_lines(EXPECTED))) == turns_of(read("a.json", json.dumps(EXPECTED))) == EXPECTED
    cells = [{"messages": str(each).replace("}, {", "}\n {")} for each in EXPECTED]
    assert turns_of(read("a.csv", table(cells))) == EXPECTED


def test_records_may_differ_and_mix_with_text(read):
    records = [
        {"instruction": "Hi", "output": 4},
        {"text": "Plain."},
        {"instruction": "Hi", "input": "you", "output": "Yes", "system": "Be brief.", "history": [["A", "B"]]},
    ]
    expected = [turns("Hi", "4"), "Plain.", [SYSTEM, *turns("A", "B", "Hi\n\nyou", "Yes")]]
    assert turns_of(read("a.jsonl", json_lines(records))) == expected
    columns = {"messages": [EXPECTED[0], None], "text": [None, "Plain."]}
    assert turns_of(read("a.parquet", WRITERS["parquet"](columns))) == [EXPECTED[0], "Plain."]


def test_tool_turns_take_the_form_that_templates_expect_and_survive_being_held_out(read):
    function, tools = {"name": "add", "arguments": {"a": 1}}, [{"name": "add", "most": 2}]
    openai = {"role": "assistant", "content": None, "tool_calls": [{"function": function | {"arguments": '{"a": 1}'}}]}
    sharegpt = {"from": "function_call", "value": json.dumps(function)}
    records = [
        {"messages": [*turns("Sum?"), openai, {"role": "tool", "content": "1"}], "tools": tools},
        {"messages": [*turns("Sum?"), sharegpt, {"from": "observation", "value": "1"}], "tools": json.dumps(tools)},
    ]
    called = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
    rows = read("a.jsonl", json_lines(records)) + read("a.parquet", WRITERS["parquet"](records[:1]))
    for row in (*rows, *HeldOut.parse(HeldOut.of(rows).encode()).read()):
        assert (row.turns, list(row.tools)) == ([*turns("Sum?"), called, {"role": "tool", "content": "1"}], tools)


def test_a_named_field_wins_and_so_does_text_in_a_run_that_packs_text(read):
    content = json_lines([{"instruction": "Hi", "output": "Yes", "text": "Plain.", "chosen": EXPECTED[0]}] * 2)
    assert turns_of(read("a.jsonl", content))[0] == turns("Hi", "Yes") and "data.text_field=text" in read.notes
    for settings, expected in [
        ({"text_field": "text"}, "Plain."),
        ({"packing": "buckets"}, "Plain."),
        ({"text_field": "chosen"}, EXPECTED[0]),
        ({"text_field": "user=output,assistant=text"}, turns("Yes", "Plain.")),
    ]:
        assert turns_of(read("a.jsonl", content, **settings))[0] == expected
    assert read("a.jsonl", content, text_field="instruction,output")[0] == "Hi" and "not: output" in read.notes


def test_what_only_looks_like_chat_data_is_read_as_before(read, tmp_path):
    assert turns_of(read("a.jsonl", json_lines([{"text": json.dumps(EXPECTED[0])}] * 2)))[0] == json.dumps(EXPECTED[0])
    (tmp_path / "build.json").write_text(json.dumps({"input": "src", "output": "dist"}))
    assert "lone JSON objects" in rows_of(sources_of(tmp_path))[-1].reason
    export = {"name": "us", "messages": [{"from": "Ann", "text": "Hello"}, {"from": "Bo", "text": "Bye"}]}
    assert turns_of(read("a.json", json.dumps(export, indent=1))) == ["Hello", "Bye"]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([{"role": "narrator", "content": "x"}], "the role 'narrator'"),
        ([{"role": "user", "words": "x"}], "a turn with no content"),
        (["Hi", "Yes"], "a turn that is not an object"),
        ('[{"role": "user", ', "no list where its turns should be"),
        (turns([{"type": "image_url"}], "A cat"), "image_url where the text of a turn should be"),
        ("[" * 60 + "]" * 60, "nested over the limit"),
        (turns("\ud83d", "x"), "half a character"),
        (turns(*"x" * 10_001), "more turns than the limit"),
    ],
)
def test_a_bad_record_is_named_or_skipped(read, messages, cause):
    content = "".join(json.dumps({"messages": each}) + "\n" for each in (EXPECTED[0], messages))
    with pytest.raises(DipacoError, match=f"line 2 has .*{cause}"):
        read("a.jsonl", content)
    assert read("a.jsonl", content, skip_bad_records=True)[1].reason == "were bad records"


def test_a_conversation_with_nothing_to_learn_is_left_out(read):
    rows = read("a.jsonl", json_lines({"messages": each} for each in (turns("Hi"), turns("Hi", " "), [])))
    assert [row.reason for row in rows] == ["had no question with an answer"] * 2 + ["had no text"]
