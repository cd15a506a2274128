"""Saved datasets keep their other splits out of training, and folders of source code their secrets."""

import shutil
import subprocess
from pathlib import Path

import pytest
from datasets import Dataset, DatasetDict, load_from_disk

from dipaco.run.errors import DipacoError
from tests.support.source_files import rows_of, saved, saver, sources_of

save = pytest.fixture(saver)


def dataset(*texts):
    return Dataset.from_dict({"text": texts})


def names_in(source):
    return [str(part.path.relative_to(Path.cwd())) for part in sources_of(source).parts]


@pytest.mark.parametrize("name", ["saved", ".", "saved/*.arrow"])
def test_a_dataset_that_was_saved_twice_is_read_as_datasets_reads_it(save, name):
    dataset(*"abcd").save_to_disk("saved", num_shards=2)
    dataset(*"xyz").save_to_disk("saved", num_shards=3)
    assert rows_of(sources := sources_of(name)) == list(load_from_disk("saved")["text"]) == list("xyz")
    assert "not listed in state.json" in " ".join(sources.notes)


def test_a_saved_dataset_that_is_not_whole_is_refused(save):
    dataset(*"ab").save_to_disk("saved", num_shards=2)
    Path("saved/data-00001-of-00002.arrow").unlink()
    with pytest.raises(DipacoError, match=r"lacks .*data-00001-of-00002\.arrow"):
        sources_of("saved")
    save({"saved/state.json": "{}"})
    with pytest.raises(DipacoError, match=r"state\.json is damaged"):
        sources_of("saved")


def test_of_saved_splits_only_train_is_read_unless_another_is_given(save):
    DatasetDict({name: dataset(name) for name in ("train", "test", "extra")}).save_to_disk("d/splits")
    for name in ("d", "d/splits", "d/**/*.arrow"):
        assert rows_of(sources := sources_of(name)) == ["train"]
        assert "(another split): " in sources.notes[0] and "extra/" in sources.notes[0]
    assert rows_of(sources_of("d/splits/test")) == ["test"]


def test_saved_splits_without_train_are_read_only_if_there_is_one(save):
    DatasetDict(en=dataset("one")).save_to_disk("one")
    DatasetDict(en=dataset("one"), fr=dataset("un")).save_to_disk("two")
    assert rows_of(sources_of("one")) == ["one"]
    with pytest.raises(DipacoError, match="two has no split 'train', only: en, fr"):
        sources_of("two")


@pytest.mark.parametrize(
    ("training", "others"),
    [
        ("train.jsonl", ["test.jsonl", "Valid.jsonl"]),
        ("data/train-00003-of-00040-f3a9.jsonl", ["data/validation-00000-of-00001-77be.jsonl"]),
        ("train/part1.jsonl", ["dev/part2.jsonl"]),
        ("wiki_train.txt", ["wiki_test.txt"]),
    ],
)
def test_a_file_that_is_the_training_file_s_other_split_is_not_pooled_with_it(save, training, others):
    prose = ["d/the test of time.txt", "d/the train robbery.txt", "d/train.md", "d/eval.md"]
    save(dict.fromkeys([f"d/{name}" for name in (training, *others)] + prose, saved("jsonl", ["a"])))
    assert set(names_in("d")) == {f"d/{training}", *prose}
    assert all(name in sources_of("d").notes[0] for name in others)
    assert names_in(f"d/{others[0]}") == [f"d/{others[0]}"]


def test_source_code_is_text_and_the_data_among_it_is_not(save):
    code = {
        "r/README.md": "About",
        "r/a.py": "    indented = 1",
        "r/test.rs": "fn t() {}",
        "r/train.rs": "fn main() {}",
    }
    save({**code, "r/users.csv": "name,password\nada,x\n", "r/.env": "KEY=1", "r/.git/a.txt": "x", "r/a.yaml": "k: v"})
    assert rows_of(sources := sources_of("r")) == list(code.values())
    assert all(name in " ".join(sources.notes) for name in ("users.csv", ".env", ".git", "a.yaml"))


@pytest.mark.parametrize("data", ["a.jsonl", "a.txt"])
def test_scripts_beside_the_data_are_not_read(save, data):
    save({f"d/{data}": saved("jsonl", ["word " * 1000]), "d/fetch.py": "KEY = 1", "d/clean.sh": "true"})
    assert names_in("d") == [f"d/{data}"]
    assert "(source code beside the data): clean.sh, fetch.py" in sources_of("d").notes[0]


RULES = {
    "r/.gitignore": "\ufefflocal_*.py\r\nbin\\\r\n/top.py\r\nbuild/\r\n!build/back.py\r\nnotes.md\r\n**/gen/*.c\r\n",
    "r/src/.gitignore": "!local_sample.py\nkeys.py\n!gen/\n",
    "r/.git/info/exclude": "mine.py\n",
}
KEPT = ["r/keys.py", "r/src/a.py", "r/src/gen/a.h", "r/src/local_sample.py", "r/src/top.py"]
IGNORED = ["r/top.py", "r/notes.md", "r/build/back.py", "r/src/build/a.py", "r/src/local_keys.py"]
IGNORED += ["r/src/keys.py", "r/src/gen/a.c", "r/src/mine.py"]


def test_what_git_ignores_is_left_out_of_a_folder_a_part_of_it_or_a_pattern(save):
    save({**RULES, **dict.fromkeys(KEPT + IGNORED, "x = 1"), ".gitignore": "a.py"})
    assert names_in("r") == KEPT
    assert names_in("r/src") == KEPT[1:]
    assert names_in("r/**/*.py") == [name for name in KEPT if name.endswith(".py")]
    with pytest.raises(DipacoError, match=r"top\.py is code that git ignores"):
        sources_of("r/keys.py", "r/top.py")


def test_an_ignored_folder_that_is_asked_for_follows_only_its_own_rules(save):
    save({"r/.gitignore": "data/\n", "r/data/p/.gitignore": "b.py", "r/data/p/a.py": "x = 1", "r/data/p/b.py": "x = 2"})
    assert names_in("r/data") == names_in("r/data/p") == ["r/data/p/a.py"]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_git_agrees(save):
    save({**RULES, **dict.fromkeys(KEPT + IGNORED, "x = 1")})
    subprocess.run(["git", "init", "-q", "r"], check=True)
    command = ["git", "-C", "r", "-c", "core.excludesFile=", "ls-files", "--others", "--exclude-standard"]
    listed = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()
    assert names_in("r") == [f"r/{name}" for name in listed if ".gitignore" not in name]


def test_data_that_is_kept_out_of_git_is_read_but_not_a_private_page_among_others(save):
    save({"r/.gitignore": "data/\n*.jsonl\nprivate.md\n", "r/a.py": "x = 1", "r/docs/a.md": "a"})
    save({"r/data/a.txt": "text", "r/data/b.jsonl": '"record"', "r/docs/private.md": "b"})
    assert rows_of(sources_of("r/data")) == ["text", "record"]
    assert names_in("r/docs") == ["r/docs/a.md"]
    assert names_in("r") == ["r/a.py", "r/docs/a.md"]


def test_a_link_among_source_code_brings_in_nothing_that_would_not_be_read(save, tmp_path):
    save(
        {"home/key.txt": "secret", "r/.env": "secret", "r/id": "secret", "r/local.py": "secret", "r/src/a.py": "x = 1"}
    )
    save({"r/.gitignore": "local.py"})
    links = {"b.txt": "home/key.txt", "c.py": "r/.env", "d.py": "r/local.py", "e.py": "r/id", "f": "home", "g": "r/src"}
    for link, target in links.items():
        Path("r", link).symlink_to(tmp_path / target)
    assert rows_of(sources_of("r")) == ["x = 1"]


@pytest.mark.parametrize(
    "secret",
    ["-----BEGIN RSA " + "PRIVATE KEY-----", "AKIA" + "A1" * 8, "hf_" + "aB3" * 12, "db://ada:" + "x9" * 5 + "@host"],
)
@pytest.mark.parametrize("name", ["b.py", "b.md"])
def test_text_that_seems_to_hold_a_secret_is_left_out_and_counted(save, secret, name):
    harmless = 'hf_hub_download(f"https://{user}:{password}@host:8080/a@b", "task-specific-tuning")'
    save({"r/a.py": harmless, f"r/{name}": f'KEY = "{secret}"'})
    kept, left_out = rows_of(sources_of("r"))
    assert kept == harmless and name in left_out.where and secret not in repr(left_out)
