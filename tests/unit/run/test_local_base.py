"""A base on one machine: the cache, and the copy in a run's folder."""

import errno
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from dipaco.run import base_cache
from dipaco.run.base_cache import CACHE_VARIABLE
from dipaco.run.base_model import BaseFiles
from dipaco.run.errors import DipacoError, Invalid, Missing
from dipaco.run.local_base import GATED, base_paths, pin_base
from dipaco.run.store import CHUNK_BYTES, resume_at
from tests.support.bases import BLOB, CONTENT, base_of


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def source(tmp_path):
    (file := tmp_path / "model.safetensors").write_bytes(CONTENT)
    return file


@pytest.fixture
def pinned(source, tmp_path):
    return pin_base([source], tmp_path / "run")


@pytest.fixture
def hashed(monkeypatch):
    files, read = [], base_cache.read_chunks
    monkeypatch.setattr(base_cache, "read_chunks", lambda file: files.append(file) or read(file))
    return files


def test_a_run_keeps_its_base_when_the_source_is_overwritten_and_the_cache_is_cleared(pinned, source, cache, tmp_path):
    with source.open("r+b") as file:
        file.write(b"other weights")
    shutil.rmtree(cache)
    base_of(tmp_path / "run", pinned).obtain()
    (path,) = base_paths(pinned)
    assert path.read_bytes() == CONTENT and path.samefile(tmp_path / "run" / "base" / BLOB.id)


def test_a_draft_finds_the_base_of_the_folder_that_it_is_in(pinned, cache, tmp_path):
    (tmp_path / "run" / "manifest").touch()
    shutil.rmtree(cache)
    assert base_of(tmp_path / "run" / "resharding", pinned).lacking() == []


def test_a_second_run_takes_no_more_disk(pinned, source, tmp_path):
    assert pin_base([source], tmp_path / "second") == pinned
    assert (tmp_path / "second" / "base" / BLOB.id).samefile(tmp_path / "run" / "base" / BLOB.id)


def test_a_cache_on_another_disk_links_to_the_folder_and_follows_it(source, tmp_path, monkeypatch, hashed):
    def refuse(*_):
        raise OSError(errno.EXDEV, "another file system")

    monkeypatch.setattr(Path, "hardlink_to", refuse)
    pinned = pin_base([source], tmp_path / "run")
    base_of((tmp_path / "run").rename(tmp_path / "moved"), pinned).obtain()
    assert base_paths(pinned)[0].readlink() == tmp_path / "moved" / "base" / BLOB.id and not hashed


def test_a_file_is_hashed_again_only_once_it_has_changed(pinned, tmp_path, hashed):
    base_of(tmp_path / "run", pinned).obtain()
    (path,) = base_paths(pinned)
    assert not hashed
    os.utime(path, (0, 0))
    assert base_paths(pinned) == base_paths(pinned) == hashed


@pytest.mark.parametrize("damage", [b"?" + CONTENT[1:], CONTENT[:-1]], ids=["altered", "cut short"])
def test_a_damaged_file_is_replaced_from_the_folder_or_else_named(pinned, cache, tmp_path, damage):
    (cache / BLOB.id).unlink()
    (cache / BLOB.id).write_bytes(damage)
    base_of(tmp_path / "run", pinned).obtain()
    assert base_paths(pinned)[0].read_bytes() == CONTENT
    (cache / BLOB.id).write_bytes(damage)  # and so the folder's, which is the same file
    os.utime(cache / BLOB.id, (0, 0))
    with pytest.raises(DipacoError, match=r"run/base/\w+ is missing or damaged.*`dipaco-peer pull`"):
        base_of(tmp_path / "run", pinned).obtain()


def test_damage_that_leaves_no_trace_is_found_when_the_file_is_served(pinned, cache, tmp_path):
    before, base = (cache / BLOB.id).stat(), base_of(tmp_path / "run", pinned)
    (cache / BLOB.id).write_bytes(b"?" + CONTENT[1:])
    os.utime(cache / BLOB.id, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(Missing, match="damaged"):
        base.cache.span(BLOB, 0, 1)
    assert base.lacking() == [BLOB]


def test_naming_a_hash_doesnt_get_a_run_another_runs_base(pinned, tmp_path):
    ours, strangers = base_of(tmp_path / "run", pinned), base_of(tmp_path / "stranger", pinned)
    assert ours.find(BLOB) and ours.may_serve(BLOB)
    assert strangers.find(BLOB) and not strangers.may_serve(BLOB)
    strangers.note_from_the_run(BLOB)
    assert strangers.may_serve(BLOB)
    ours.cache.mark(BLOB, GATED)
    assert not strangers.may_serve(BLOB)


def test_a_copy_of_a_model_that_is_known_to_be_gated_is_refused(pinned, source, tmp_path):
    base_of(tmp_path / "run", pinned).cache.mark(BLOB, GATED)
    with pytest.raises(DipacoError, match=r"of a gated model.*name on the hub"):
        pin_base([source], tmp_path / "second")


def test_a_disk_that_is_too_small_is_refused_with_the_way_to_another(pinned, tmp_path, monkeypatch):
    base = base_of(tmp_path / "run", pinned)
    base.cache.remove([BLOB.id])
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=BLOB.size - CHUNK_BYTES))
    with pytest.raises(DipacoError, match=CACHE_VARIABLE):
        base.cache.require_room([BLOB])
    base.cache.unfinished(BLOB).write_bytes(CONTENT[:CHUNK_BYTES])
    base.cache.require_room([BLOB])


def test_a_download_resumes_at_the_first_chunk_that_peers_left_out(tmp_path):
    with (unfinished := tmp_path / "part").open("wb") as file:
        file.write(CONTENT[:CHUNK_BYTES])
        file.seek(2 * CHUNK_BYTES)
        file.write(CONTENT[2 * CHUNK_BYTES :])
    assert resume_at(unfinished, BLOB) == CHUNK_BYTES


@pytest.mark.parametrize(
    "change",
    [
        *({"names": [name]} for name in ("../a.safetensors", "/a.safetensors", "a/../b.safetensors", "modeling.py")),
        *({"names": [name]} for name in ("a.bin?.safetensors", "a.safetensors\n", "%2e%2e/a.safetensors")),
        *({"repository": name} for name in ("../a", "datasets/a/b", "a/b?c", "https://a", "a/b@c", "a\x1b")),
        *({"commit": "main"}, {"names": []}, {"names": ["a.safetensors", "b.safetensors"]}),
    ],
    ids=repr,
)
def test_a_manifest_can_name_only_safetensors_files_of_one_commit(change):
    hub = {"repository": "Org/Model-3.1_x", "commit": "a" * 40, "names": ["model-1-of-2.safetensors"], "gated": False}
    assert BaseFiles.parse(json.dumps({"weights": [BLOB.model_dump()], "hub": hub})).name_of(BLOB) == hub["names"][0]
    with pytest.raises(Invalid):
        BaseFiles.parse(json.dumps({"weights": [BLOB.model_dump()], "hub": hub | change}))
