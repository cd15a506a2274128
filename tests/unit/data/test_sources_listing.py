"""Which files a name stands for."""

import os
import pickle

import pytest

from dipaco.data.readers.local import END_BYTES
from dipaco.run.errors import DipacoError
from tests.support.source_files import rows_of, saved, saver, sources_of

FRENCH = "Le café est déjà fermé."
save = pytest.fixture(saver)


def test_folders_and_patterns_are_read_in_order_and_once(save, tmp_path):
    save({"d/b.md": "second", "d/a.jsonl": '{"text": "first"}', "d/c/deep.txt": "third", "last.txt": "fourth"})
    (tmp_path / "d/c/circle").symlink_to(tmp_path / "d")
    sources = sources_of("d", "d/*.md", "last.txt")
    assert rows_of(sources) == ["first", "second", "third", "fourth"]
    assert sources.notes == [f"{tmp_path}/d/b.md was given twice, and is read once."]


def test_every_file_of_a_folder_that_is_not_read_is_mentioned(save, tmp_path):
    others = ["photo.png", ".hidden.txt", "README.md", "cache-1f.arrow", "dataset_info.json", "__MACOSX"]
    save({"d/data.arrow": saved("arrow", ["kept"]), "d/empty.txt": "", **{f"d/{name}": "{}" for name in others}})
    (tmp_path / "d/gone.txt").symlink_to("nowhere")
    sources = sources_of("d")
    assert rows_of(sources) == ["kept"]
    assert [name for name in [*others, "empty.txt", "gone.txt"] if name not in " ".join(sources.notes)] == []


def test_a_readme_among_other_prose_is_read(save):
    save({"d/README.md": "about", "d/guide.md": "guide"})
    assert rows_of(sources_of("d")) == ["about", "guide"]


def test_a_pattern_may_name_files_without_a_suffix(save):
    save({"part-0": '{"text": "a"}', "part-1": '{"text": "b"}'})
    assert rows_of(sources_of("part-*")) == ["a", "b"]


def test_many_files_alike_make_few_notes_however_often_they_are_read(save):
    save({f"d/{number}.txt": FRENCH.encode("cp1252") for number in range(20)})
    sources = sources_of("d")
    assert rows_of(sources) == rows_of(sources) == [FRENCH] * 20
    assert sources.notes[5:] == ["More files than these were read as Windows-1252."]


def test_pinned_names_and_pickled_parts_give_the_same_rows_from_elsewhere(save, tmp_path, monkeypatch):
    save({"in [x]/caf\udce9.md": "one", "in [x]/deep/er/b.txt": "two", "c4": "three"})
    monkeypatch.chdir("in [x]")
    sources = sources_of("caf\udce9.md", "**/*.txt", "../c4")
    monkeypatch.chdir("/")
    assert (
        rows_of(sources_of(*sources.pinned)) == rows_of(pickle.loads(pickle.dumps(sources))) == ["one", "two", "three"]
    )
    assert sources.parts[0].name == f"{tmp_path}/in [x]/caf\\xe9.md"


def test_a_quick_fingerprint_sees_the_ends_and_a_whole_one_sees_everything(save):
    end = "x" * END_BYTES
    save({"a.txt": f"{end}1{end}", "b.txt": f"{end}1{end}", "c.txt": f"{end}2{end}", "d.txt": f"{end}1{end[1:]}y"})
    first, *others = sources_of(".").parts
    assert [part.fingerprint(False) == first.fingerprint(False) for part in others] == [True, True, False]
    assert [part.fingerprint(True) == first.fingerprint(True) for part in others] == [True, False, False]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent.txt", "absent.txt does not exist"),
        ("", "'' does not exist"),
        ("*.csv", "matches no files"),
        ("allenai/c4", "If it is a dataset on the hub, write hf://allenai/c4"),
        ("https://example.invalid/a.jsonl", "is a URL, .*Download"),
        ("photos", "photos has no files of .*not a known format.: a.png"),
        ("pipe", "pipe is not a regular file"),
        ("gone.txt", "gone.txt can't be read: No such file"),
    ],
)
def test_a_name_that_gives_no_files_is_explained(save, tmp_path, name, message):
    save({"photos/a.png": "x"})
    os.mkfifo("pipe")
    (tmp_path / "gone.txt").symlink_to("nowhere")
    with pytest.raises(DipacoError, match=message):
        sources_of(name)


@pytest.mark.parametrize(
    "stray", ['{"api_token": "sk-secret", "port": 80}', '{"a": "b", "c": "d"}', '{"files": ["a"]}']
)
def test_a_lone_object_with_no_text_field_is_passed_over_in_a_folder(save, stray):
    save({"d/a.json": '{"body": "kept"}', "d/config.json": stray})
    for name in ("d", "d/*.json"):
        kept, left_out = rows_of(sources := sources_of(name))
        assert kept == "kept" and "no text field" in left_out.reason
        assert "config.json has no text field, so was not read" in sources.notes[-1]


def test_a_pattern_may_start_in_a_folder_with_brackets(save):
    save({"data [2024]/a.txt": "one", "data 2/a.txt": "two"})
    sources = sources_of("data [2024]/*.txt")
    assert rows_of(sources) == rows_of(sources_of(*sources.pinned)) == ["one"]
    assert rows_of(sources_of("data [0-9]/*.txt")) == ["two"]
