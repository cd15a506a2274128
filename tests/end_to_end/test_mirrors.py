"""Real processes with a mirror, and a founder whose corpus is beyond its budget."""

import asyncio
import errno
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from dipaco.data.bucket import LANES
from dipaco.peer import keeper
from dipaco.peer.context import NodeContext, Presence
from dipaco.peer.host import Host
from dipaco.peer.peer_table import PeerTable
from dipaco.peer.placement import Placement
from dipaco.peer.replica_logs import ReplicaLogs
from dipaco.peer.replicas import Replicas
from dipaco.run.errors import Missing
from dipaco.run.folder import RunFolder
from dipaco.run.heartbeat import Heartbeat
from dipaco.run.signed import sign
from dipaco.run.store import Store
from dipaco.storage import mirrors
from dipaco.storage.mirror_errors import NO_MIRROR_WORKS
from dipaco.workflows import pull
from dipaco.workflows.publish import name_mirrors
from tests.support.commands import BRIEF
from tests.support.mirror_servers import aws, dead_url, serve, serving_s3  # noqa: F401
from tests.support.processes import run_folder_of, wait_until
from tests.support.protocol_world import key

MANY_FILES = ("data.packing=chunks", "data.file_tokens=1024")  # far more than a trainer holds at once
TWO_PATHS = (*MANY_FILES, "model.experts=[1,2]")


@pytest.fixture
def copy_of(make_run, tmp_path):
    return lambda *changes: RunFolder.open(shutil.copytree(make_run(*changes), tmp_path / "run"))


def token_files_in(path, run):
    return {blob.id for blob in run.index.files()} & {file.name for file in (path / "blobs").iterdir()}


def drop_token_files(run):
    run.store.remove(blob.id for blob in run.index.files())


@pytest.mark.long
def test_a_volunteer_trains_from_a_mirror_alone_with_a_bounded_cache(cli, copy_of, swarm, serve, tmp_path):  # noqa: F811
    run, web = copy_of(*MANY_FILES, "model.experts=[1,1]", "training.tokens_per_path=1024000"), serve(tmp_path / "site")
    cli("publish", "--expose-text", run.path, web.folder, "--public-url", web.url)
    drop_token_files(run)
    _, address = swarm.bootstrap(run.path)
    files, spare = {blob.id for blob in run.index.files()}, 8
    keep_gb = spare * run.index.files()[0].size / 1e9
    peer = swarm.join("peer", address, "--allow-mirror", web.url, "--keep-gb", f"{keep_gb:.9f}")

    bound = 3 * LANES + spare  # each lane's present stretch and its next, which may lie in three files
    wait_until(lambda: len(files.intersection(web.files_asked())) > 2 * bound, "it to read on through the corpus")
    wait_until(lambda: len(token_files_in(run_folder_of(peer), run)) <= bound, "it to drop the files it has used")
    status = swarm.wait_for_status(address, lambda found: all(each["round"] for each in found["modules"]), "commits")
    assert status["mirrors"] == [web.url] and not status["alarms"]
    assert "paused" not in peer.output and "more than --keep-gb" not in peer.output


def volunteers_keeper(run, peer_table, fetcher):
    """Of key 0, which holds no module."""
    context = NodeContext(Host(key(0), None), run, None, None, None, None)
    membership = SimpleNamespace(peer_table=peer_table, placement=Placement(context.id, run.config, peer_table))
    replicas = Replicas(context, membership, fetcher, None, None, None, ReplicaLogs(context))
    gossip = SimpleNamespace(blobs_in_use=list)
    return keeper.Keeper(context, Presence("volunteer", 0), membership, fetcher, replicas, gossip, None)


def test_a_broken_download_is_swept_unless_it_is_wanted_or_under_way(copy_of, monkeypatch):
    run = copy_of(*BRIEF)
    needed, duty, under_way, abandoned = (blob.id for blob in run.index.files()[:4])
    for name in (needed, duty, under_way, abandoned):
        (run.store.folder / name).rename(run.store.folder / f"{name}.part")
    fetcher = SimpleNamespace(mirrors=None, downloads=SimpleNamespace(under_way=lambda: {f"{under_way}.part"}))
    sweeper, pauses = volunteers_keeper(run, PeerTable(run.phase), fetcher), [None]
    sweeper._duties = {duty}

    async def only_once(seconds):
        pauses.pop()

    monkeypatch.setattr(keeper, "asyncio", SimpleNamespace(sleep=only_once, to_thread=asyncio.to_thread))
    with pytest.raises(IndexError, match="pop"):
        asyncio.run(sweeper._sweep_forever(SimpleNamespace(in_use=lambda: {needed})))
    assert {path.stem for path in run.store.folder.glob("*.part")} == {needed, duty, under_way}


def test_volunteers_leave_token_files_only_to_the_runs_mirror_and_a_bootstrap_node_together(copy_of):
    run, me, url = copy_of(*BRIEF), key(0), "https://example.org/run"  # only ever named, never read
    token_files = {blob.id for blob in run.index.files()}

    def duties(bootstrap_has, choices):
        peer_table = PeerTable(run.phase)
        bits = f"{sum(1 << number for number, blob in enumerate(run.files) if blob.id in bootstrap_has):x}"
        beat = Heartbeat(run=run.id, expires_ms=1000, role="volunteer", keep_bytes=10**12)
        founder = beat.model_copy(update={"role": "bootstrap", "bound_files": bits})
        peer_table.update(0, [sign(me, beat), sign(key(1), founder)])
        keeping = volunteers_keeper(run, peer_table, SimpleNamespace(mirrors=mirrors.Mirrors(run, choices, None)))
        asyncio.run(keeping._find_duties())
        return keeping._duties & token_files

    assert duties(token_files, mirrors.MirrorChoices(given=(url,))) == token_files, "others can't read our own"
    name_mirrors(run, (url,), 0)
    assert duties(token_files, mirrors.MirrorChoices()) == set()
    assert duties(token_files - {min(token_files)}, mirrors.MirrorChoices()) == {min(token_files)}


def test_a_pull_outlasts_a_failure_of_each_of_many_files(cli, copy_of, swarm, serve, tmp_path, monkeypatch):  # noqa: F811
    run, web = copy_of(*BRIEF), serve(tmp_path / "site")
    cli("publish", "--expose-text", run.path, web.folder)
    drop_token_files(run)
    _, address = swarm.bootstrap(run.path)
    unlucky = {blob.id for blob in run.index.files()[: 2 * pull.ATTEMPTS]}
    assert len(unlucky) > pull.ATTEMPTS

    def failing_once(request):
        name = request.path.rpartition("/")[2]
        request.answer(b"" if name in unlucky else request.content())
        unlucky.discard(name)

    web.fault = failing_once
    monkeypatch.setattr(pull, "RETRY_SECONDS", 0.05)
    monkeypatch.setattr(mirrors, "FIRST_PAUSE_SECONDS", 0)
    cli("pull", tmp_path / "pulled", "--initial-peers", address, "--with-data", "--mirror", web.url)
    assert len(token_files_in(tmp_path / "pulled", run)) == len(run.index.files()) and not unlucky


def test_peers_stand_in_for_mirrors_that_are_corrupt_dead_or_private(cli, copy_of, swarm, serve, tmp_path):  # noqa: F811
    run, private, corrupt, dead = copy_of(*BRIEF), serve(tmp_path / "site"), serve(tmp_path / "site"), dead_url()
    corrupt.fault = lambda request: request.answer(request.content()[::-1])
    cli("publish", "--expose-text", run.path, private.folder, "--public-url", private.url)
    _, address = swarm.bootstrap(run.path)
    peer = swarm.join("peer", address, "--mirror", corrupt.url, dead)
    peer.finish()
    assert f"{corrupt.url} is paused, as its copy of file" in peer.output
    assert f"{dead} is paused, as it can't be reached" in peer.output
    assert f"--allow-mirror {private.url}" in peer.output
    assert (
        "is not the run's" in cli("pull", tmp_path / "pulled", "--initial-peers", address, "--mirror", corrupt.url).err
    )
    cli("verify", tmp_path / "pulled")
    assert not private.connections


@pytest.mark.long
def test_volunteers_finish_a_run_whose_token_files_only_a_mirror_has(cli, copy_of, swarm, serve, tmp_path):  # noqa: F811
    run, web = copy_of(*TWO_PATHS), serve(tmp_path / "site")
    cli("publish", "--expose-text", run.path, web.folder, "--public-url", web.url)
    drop_token_files(run)
    founder, address = swarm.bootstrap(run.path)
    founder.wait_for(f"--allow-mirror {web.url}")
    wary = swarm.join("wary", address)
    wary.wait_for("no mirror works")
    status = swarm.wait_for_status(address, lambda found: "No live node has" in str(found["alarms"]), "an alarm")
    assert NO_MIRROR_WORKS in str(status["peers"]) and not web.connections
    wary.kill()

    frugal = swarm.join("frugal", address, "--allow-mirror", "127.0.0.1", "--keep-gb", 0)
    roomy = swarm.join("roomy", address, "--allow-mirror", web.url)
    for peer in (frugal, roomy):
        peer.finish()
        assert "paused" not in peer.output and "more than --keep-gb" not in peer.output
    assert web.files_asked().count(run.manifest.index.id) == 2, "they knew the mirror before they had the index"

    pulled = tmp_path / "pulled"
    lost = run.index.files()[0].id
    RunFolder.open(run_folder_of(founder)).store.remove([lost])  # the volunteers may have passed it on
    web.requests.clear()
    (web.folder / "blobs" / run.manifest.router.id).write_bytes(bytes(run.manifest.router.size))
    assert "--allow-mirror" in cli("pull", pulled, "--initial-peers", address).err
    RunFolder.open(pulled).store.remove([run.manifest.router.id])
    told = cli("pull", pulled, "--initial-peers", address, "--with-data", "--mirror", web.url).err
    assert "is not the run's" in told and lost in web.files_asked()
    assert "shards are not here" not in cli("verify", pulled).out


@pytest.mark.long
def test_training_outlives_a_mirror_that_breaks(cli, assert_learned, copy_of, swarm, serve, tmp_path):  # noqa: F811
    run, web = copy_of(*TWO_PATHS), serve(tmp_path / "site")
    cli("publish", "--expose-text", run.path, web.folder, "--public-url", web.url)
    web.fault = lambda request: request.answer(request.content() if len(web.requests) < 60 else b"")
    _, address = swarm.bootstrap(run.path)
    peer = swarm.join("peer", address, "--allow-mirror", web.url, "--keep-gb", 0)
    peer.finish()
    assert "is not the run's" in peer.output
    cli("pull", tmp_path / "pulled", "--initial-peers", address)
    assert_learned(run.path, tmp_path / "pulled")


@pytest.mark.long
def test_a_volunteer_trains_from_an_s3_server(cli, assert_learned, copy_of, swarm, aws, tmp_path):  # noqa: F811
    run = copy_of(*TWO_PATHS)
    (tmp_path / "s3/bucket").mkdir(parents=True)
    with serving_s3(tmp_path / "s3") as endpoint:
        aws(endpoint)
        cli("publish", "--expose-text", run.path, "s3://bucket/run")
        drop_token_files(run)
        _, address = swarm.bootstrap(run.path, "--keep-gb", 0.01, "--allow-mirror", "s3://bucket")
        swarm.join("peer", address, "--allow-mirror", "s3://bucket/run").finish()
        cli("pull", tmp_path / "pulled", "--initial-peers", address, "--allow-mirror", endpoint, "--with-data")
    assert_learned(run.path, tmp_path / "pulled")


def refuse_a_hard_link(path, target):
    raise OSError(errno.EXDEV, "Invalid cross-device link")


def on_another_file_system():
    Path.hardlink_to = refuse_a_hard_link


def test_a_link_to_a_file_that_has_gone_counts_as_absent_and_is_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "hardlink_to", refuse_a_hard_link)
    source, store = Store(tmp_path / "source"), Store(tmp_path / "node", discard_damaged=True)
    blob = source.put(b"tokens")
    store.link_to(source, blob)
    assert store.path(blob).is_symlink() and store.get(blob) == b"tokens"
    shutil.rmtree(source.folder)
    source.folder.touch()  # so that the link fails with another error than "not found"
    with pytest.raises(Missing):
        store.span(blob, 0, 1)
    store.discard_cut_short([blob])
    assert not store.has(blob) and not store.names()


@pytest.mark.long
def test_a_founder_only_links_to_token_files_beyond_its_budget_and_outlives_them(cli, copy_of, swarm, tmp_path):
    run = copy_of(*BRIEF)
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
    wait_until(lambda: token_files_in(state, run) == links, "it to offer them again")
    founder.kill()
    swarm.bootstrap(run.path, prepare=on_another_file_system)
    assert token_files_in(state, run) == links and not any(path.is_symlink() for path in state.glob("blobs/*"))
