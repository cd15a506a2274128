"""Real processes with a mirror, and a founder whose corpus is beyond its budget."""

import errno
import shutil
from pathlib import Path

import pytest

from dipaco.run.folder import RunFolder
from tests.mirror_servers import aws, serve, serving_s3  # noqa: F401
from tests.processes import run_folder_of, wait_until

# Two paths of many more files than a trainer holds at once, and about one pass over them.
MANY_FILES = ("model.experts=[1,2]", "data.file_tokens=4096", "training.tokens_per_path=102400")


@pytest.fixture
def run(make_run, tmp_path):
    return RunFolder.open(shutil.copytree(make_run(*MANY_FILES), tmp_path / "run"))


def token_files_in(path, run):
    return {blob.id for blob in run.index.files()} & {file.name for file in (path / "blobs").iterdir()}


def drop_token_files(run):
    run.store.remove(blob.id for blob in run.index.files())


def test_volunteers_finish_a_run_whose_token_files_only_a_mirror_has(cli, run, swarm, serve, tmp_path):  # noqa: F811
    web = serve(tmp_path / "site")
    cli("publish", run.path, web.folder, "--public-url", web.url)
    drop_token_files(run)
    founder, address = swarm.bootstrap(run.path)
    founder.wait_for(f"--allow-mirror {web.url}")
    status = swarm.status(address)
    assert status["mirrors"] == [web.url] and not status["alarms"] and not web.connections

    frugal = swarm.join("frugal", address, "--allow-mirror", "127.0.0.1", "--keep-gb", 0)
    roomy = swarm.join("roomy", address, "--allow-mirror", web.url)
    for peer in (frugal, roomy):
        peer.finish()
        assert "paused" not in peer.output and "more than --keep-gb" not in peer.output
    assert web.files_asked().count(run.manifest.index.id) == 2, "they knew the mirror before they had the index"

    pulled = tmp_path / "pulled"
    lost = min({blob.id for blob in run.index.files()} - token_files_in(run_folder_of(founder), run))
    (web.folder / "blobs" / run.manifest.router.id).write_bytes(bytes(run.manifest.router.size))
    assert "--allow-mirror" in cli("pull", pulled, "--initial-peers", address).err
    RunFolder.open(pulled).store.remove([run.manifest.router.id])
    told = cli("pull", pulled, "--initial-peers", address, "--with-data", "--mirror", web.url).err
    assert "is not the run's" in told and lost in web.files_asked()
    assert "shards are not here" not in cli("verify", pulled).out


@pytest.mark.long
def test_a_volunteer_trains_from_an_s3_server(cli, assert_learned, run, swarm, aws, tmp_path):  # noqa: F811
    (tmp_path / "s3/bucket").mkdir(parents=True)
    with serving_s3(tmp_path / "s3") as endpoint:
        aws(endpoint)
        cli("publish", run.path, "s3://bucket/run")
        drop_token_files(run)
        _, address = swarm.bootstrap(run.path, "--keep-gb", 0.01, "--allow-mirror", "s3://bucket")
        swarm.join("peer", address, "--allow-mirror", "s3://bucket/run").finish()
        cli("pull", tmp_path / "pulled", "--initial-peers", address, "--allow-mirror", endpoint, "--with-data")
    assert_learned(run.path, tmp_path / "pulled")


def on_another_file_system():
    def refuse(path, target):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    Path.hardlink_to = refuse


def test_a_founder_only_links_to_token_files_beyond_its_budget_and_outlives_them(cli, run, swarm, tmp_path):
    founder, address = swarm.bootstrap(run.path, "--keep-gb", 0, prepare=on_another_file_system)
    state = run_folder_of(founder)
    links = {path.name for path in (state / "blobs").iterdir() if path.is_symlink()}
    assert links == token_files_in(run.path, run) and "Leave it there" in founder.output
    cli("pull", tmp_path / "pulled", "--initial-peers", address, "--with-data")
    assert token_files_in(tmp_path / "pulled", run) == links

    run.path.rename(tmp_path / "moved")
    wait_until(lambda: not token_files_in(state, run), "it to stop offering what is gone")
    cli("pull", tmp_path / "without data", "--initial-peers", address)
    (tmp_path / "moved").rename(run.path)
    founder.kill()
    swarm.bootstrap(run.path, "--keep-gb", 0, prepare=on_another_file_system)[0].kill()
    swarm.bootstrap(run.path, prepare=on_another_file_system)
    assert token_files_in(state, run) == links and not any(path.is_symlink() for path in state.glob("blobs/*"))
