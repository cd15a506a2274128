"""`publish` and `amend --mirrors`."""

import shutil
from pathlib import Path

import fsspec
import pytest
import uvloop
from fsspec.implementations.local import LocalFileSystem

from dipaco.dht.transfer import Downloads
from dipaco.dht.wire import PeerFailed
from dipaco.run.folder import RunFolder
from dipaco.storage.mirrors import MirrorChoices, Mirrors
from tests.support.commands import BRIEF
from tests.support.mirror_servers import aws, serving_s3  # noqa: F401
from tests.support.processes import digests_of

URL = "https://example.org/run"  # only ever named, never read
INVITED = (*BRIEF, "swarm.access=invited")


@pytest.fixture
def run(trained_run, tmp_path):
    return shutil.copytree(trained_run, tmp_path / "run")


@pytest.fixture
def publish(cli):
    return lambda *arguments, **expected: cli("publish", *arguments, "--expose-text", **expected)


def mirrors_of(path):
    return RunFolder.open(path).policy.mirrors


def test_a_published_copy_is_a_whole_run_with_nothing_private(cli, publish, run, tmp_path):
    for name in ("private/trainer", "invitations/guest", "preparation/job", "shards/0", "blobs/stray", "notes.txt"):
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text("for the organiser's eyes")
    site = tmp_path / "a site" / "blobs" / "run"
    told = publish(run, site).out
    assert "--public-url" in told and "--mirror" in told and not mirrors_of(run)
    assert "now names" in publish(run, site, "--public-url", f"{URL}/").out
    again = publish(run, site, "--public-url", URL).out
    assert "uploaded 0 of" in again and "already names" in again
    assert mirrors_of(run) == mirrors_of(site) == (URL,) and len(list(site.glob("amendments/*"))) == 1
    assert {path.name for path in site.iterdir()} == {"manifest", "amendments", "blobs", "modules"}
    assert not (site / "blobs/stray").exists()
    assert "shards are not here" not in cli("verify", site).out and digests_of(site) == digests_of(run)


def test_a_broken_upload_shows_no_half_file_names_no_mirror_and_resumes(cli, publish, run, tmp_path, monkeypatch):
    site, folder, put_file = tmp_path / "site", RunFolder.open(run), LocalFileSystem.put_file
    unlucky, cut = folder.files[-1], folder.files[0]

    def breaking(system, source, target):
        if unlucky.id in target:
            Path(target).write_bytes(b"half")
            raise ConnectionError("the line broke")
        put_file(system, source, target)

    with monkeypatch.context() as patch:
        patch.setattr(LocalFileSystem, "put_file", breaking)
        assert "the line broke" in publish(run, site, "--public-url", URL, code=1).err
    assert not (site / "blobs" / unlucky.id).exists() and not (site / "manifest").exists() and not mirrors_of(run)
    (site / "blobs" / cut.id).write_bytes(b"cut short")
    whole = {path: path.stat().st_ino for path in site.glob("blobs/" + "?" * 64) if path.name != cut.id}
    publish(run, site)
    assert whole and all(path.stat().st_ino == inode for path, inode in whole.items())
    assert not list(site.rglob("*.part"))
    cli("verify", site)


def test_any_fsspec_target_will_do(cli, publish, run, tmp_path):
    memory, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    publish(run, url)
    assert "uploaded 0 of" in publish(run, url).out
    memory.get(url, str(tmp_path / "copy"), recursive=True)
    memory.rm(url, recursive=True)
    cli("verify", tmp_path / "copy")


def test_publish_refuses_in_one_message(publish, run, make_run, tmp_path):
    site, folder = tmp_path / "site", RunFolder.open(run)

    def refusal(*arguments, source=run):
        (line,) = (line for line in publish(source, *arguments, code=1).err.splitlines() if "error" in line)
        assert "bug" not in line and "hunter2" not in line
        return line

    assert "pip install" in refusal("dropbox://ada:hunter2@run")
    assert "Protocol not known" in refusal("nonsense://run")
    assert "--public-url" in refusal(URL)
    assert "a password" in refusal(site, "--public-url", "https://ada:hunter2@example.org")
    assert "a password" in refusal("s3://ada:hunter2@bucket")
    assert "own folder" in refusal(run) and "own folder" in refusal(run / "site")
    (tmp_path / "file").touch()
    assert "Check the path" in refusal(tmp_path / "file" / "site")
    assert not site.exists()

    publish(run, site)
    assert "another run" in refusal(site, source=make_run(*INVITED))
    (site / "manifest").unlink()
    assert "another run" in refusal(site, source=make_run(*INVITED))

    last = folder.store.path(folder.files[-1])
    last.write_bytes(bytes(folder.files[-1].size))
    assert "is damaged" in refusal(tmp_path / "second") and not (tmp_path / "second/blobs" / last.name).exists()
    last.unlink()
    assert "lacks the shards" in refusal(tmp_path / "third")


def test_without_the_key_it_copies_and_says_how_to_use_the_mirror(publish, run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    assert f"--mirror {URL}" in publish(run, tmp_path / "site", "--public-url", URL).out
    assert not mirrors_of(run) and (tmp_path / "site/manifest").exists()


def test_only_an_open_runs_text_goes_to_a_mirror_unasked(cli, make_run, copy, tmp_path):
    site = tmp_path / "site"
    for name, settings in (("ticket", BRIEF), ("invitation", INVITED)):
        run = copy(make_run(*settings), name)
        for command in (["publish", run, site, "--public-url", URL], ["amend", run, "--offline", "--mirrors", URL]):
            refusal = cli(*command, code=1).err
            assert name in refusal and "--expose-text" in refusal
        assert not site.exists() and not mirrors_of(run)
    cli("publish", make_run(*BRIEF, "swarm.access=open"), site)


def test_amend_replaces_the_list_and_a_new_key_keeps_it(cli, publish, run, tmp_path):
    eight = tuple(f"{URL}{number}" for number in range(8))
    cli("amend", run, "--offline", "--expose-text", "--mirrors", *eight)
    cli("amend", run, "--offline", "--rotate-key")
    assert mirrors_of(run) == eight
    assert "the limit is 8" in publish(run, tmp_path / "site", "--public-url", URL, code=1).err
    assert "the limit is 8" in cli("amend", run, "--offline", "--mirrors", *eight, URL, code=1).err
    assert (
        "--allow-mirror http://nas/run"
        in cli("amend", run, "--offline", "--expose-text", "--mirrors", "http://nas/run").out
    )
    publish(run, tmp_path / "site", "--public-url", URL)
    assert mirrors_of(tmp_path / "site") == ("http://nas/run", URL)
    cli("amend", run, "--offline", "--mirrors", URL)  # a shorter list exposes nothing more
    cli("amend", run, "--offline", "--mirrors")
    assert mirrors_of(run) == ()


def test_publish_to_a_real_s3_server_and_read_it_back(cli, publish, run, aws, tmp_path):  # noqa: F811
    url, stored = "s3://bucket/runs/a+b", tmp_path / "s3/bucket/runs/a+b"
    (tmp_path / "s3/bucket").mkdir(parents=True)

    async def no_peers():
        raise PeerFailed("no live peer has it")

    async def read_back(folder):
        mirrors = Mirrors(folder, MirrorChoices(allowed=(url,)), Downloads(None, folder.store))
        for blob in source.files:
            await mirrors.fetch(blob, no_peers, peers_have_it=False)

    with serving_s3(tmp_path / "s3") as endpoint:
        aws(endpoint, "wrong")
        assert "AWS_SECRET_ACCESS_KEY" in publish(run, url, code=1).err
        aws(endpoint)
        assert "that the bucket exists" in publish(run, "s3://absent/run", code=1).err
        assert f"--allow-mirror {url}" in publish(run, url).out
        assert "uploaded 0 of" in publish(run, url).out
        source = RunFolder.open(run)
        node = RunFolder(tmp_path / "node", source.signed)
        node.amend(source.policy.amendments)
        uvloop.run(read_back(node))
    assert all(map(node.store.has, source.files))
    cli("verify", stored)
