"""Full disks and damaged files, in real processes. The numbers are those of docs/design/faults.md."""

import errno
import subprocess
from contextlib import suppress

import pytest

from dipaco.run.errors import Missing
from dipaco.run.folder import RunFolder
from tests.support.processes import digests_of, run_folder_of, wait_until
from tests.support.slow_swarm import ONE_PATH, logs_of, round_of, wait_for_agreement, wait_for_merges


@pytest.fixture
def small_disk(tmp_path):
    """The state folder of the node that is named `peer`."""
    home = tmp_path / "peer"
    home.mkdir()
    try:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", home], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("a small disk needs Linux, and the right to mount a tmpfs")
    yield home
    subprocess.run(["umount", "--lazy", home], check=True)


def fill(file):
    """Take whatever room there is just now."""
    with file.open("ab", buffering=0) as filler, pytest.raises(OSError) as full:
        for _ in range(10_000):
            filler.write(bytes(4096))
    assert full.value.errno == errno.ENOSPC


def cut_short(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def alter(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def is_whole(store, blob):
    with suppress(Missing):
        return bool(store.get(blob))


def test_20_a_peer_with_a_full_disk_says_so_and_goes_on_when_there_is_room(cli, make_run, small_disk, slow_swarm):
    founder, address = slow_swarm.bootstrap(make_run(*ONE_PATH))
    peer, other = slow_swarm.join("peer", address), slow_swarm.join("other", address)
    wait_for_merges([peer, other], founder)
    wait_for_agreement([founder, peer], 3)
    before = logs_of(peer)

    def retried():
        fill(small_disk / "filler")  # again and again, as the node frees what it no longer needs
        assert peer.popen.poll() is None
        return "Trying again" in peer.output.partition("The disk is full")[2]

    wait_until(retried, "the peer to find the disk full")
    for module, log in logs_of(peer).items():
        assert log.round >= before[module].round
    cli("eval", run_folder_of(peer))  # it checks all that it reads
    wait_for_agreement([founder, other], round_of(peer) + 3)

    (small_disk / "filler").unlink()
    wait_for_merges([peer, other], founder)
    wait_for_agreement([founder, peer, other])
    assert "Traceback" not in peer.output and "damaged" not in peer.output


def test_20_a_volunteer_fetches_again_what_was_cut_short_or_altered(make_run, slow_swarm):
    founder, address = slow_swarm.bootstrap(make_run(*ONE_PATH))
    peer = slow_swarm.join("peer", address)
    wait_for_agreement([founder, peer], 2)
    slow_swarm.bring_to_rest([peer])
    wait_for_agreement([founder, peer])
    peer.kill()
    folder, history = RunFolder.open(run_folder_of(peer)), logs_of(founder)
    one, other = history.values()
    token_files = list(filter(folder.store.has, folder.index.files()))
    altered, cut = [one.head_blobs()[0], *token_files], [other.head_blobs()[-1], folder.manifest.tokenizer]
    for damage, blobs in [(alter, altered), (cut_short, cut)]:
        for blob in filter(folder.store.has, blobs):
            damage(folder.store.path(blob))
    cut_short(folder.private / "trainer.safetensors")

    slow_swarm.allow_steps(4)
    peer = slow_swarm.join("peer", address)
    wait_for_merges([peer], founder)
    for blob in (altered[0], *cut):
        wait_until(lambda blob=blob: is_whole(folder.store, blob), f"{blob.id} to be fetched again")
    assert any(is_whole(folder.store, blob) for blob in token_files)
    for name in (altered[0].id, "optimiser"):
        assert any(name in line and "damaged" in line for line in peer.output.splitlines())
    wait_for_agreement([founder, peer])
    assert all(log.fork_round(history[module]) == history[module].round for module, log in logs_of(peer).items())


def test_20_a_node_repairs_its_log_from_another_and_never_passes_the_seed_off_as_trained(
    cli, trained_run, swarm, tmp_path
):
    founder, address = swarm.bootstrap(trained_run)
    second, second_address = swarm.bootstrap("--initial-peers", address, name="second")
    wait_until(lambda: digests_of(run_folder_of(second)) == digests_of(trained_run), "the second's copy", pause=0.3)
    swarm.wait_for_status(address, lambda status: status["single_copy"] == 0, "the files to spread")
    folder = RunFolder.open(run_folder_of(second))
    log = logs_of(second)["level0-expert0"]
    snapshot = log.head_blobs()[0]
    folder.store.remove([snapshot.id])
    wait_until(lambda: folder.store.has(snapshot), "the snapshot to be fetched again")

    founder.kill()
    second.kill()
    (folder.module_folder("level0-expert0") / "commits" / log.commit_at(2)).write_text("damaged")
    second, second_address = swarm.bootstrap("--initial-peers", address, name="second")
    assert "Going on from the state folder" in second.output and f"{log.commit_at(2)} is damaged" in second.output
    assert list(folder.private.glob(f"damaged/*/blobs/{snapshot.id}"))
    assert "No live node holds level0-expert0" in swarm.status(second_address)["alarms"][0]
    assert "no live node holds" in cli("pull", tmp_path / "pulled", "--initial-peers", second_address, code=1).err
    cli("eval", tmp_path / "pulled", code=1)

    swarm.bootstrap(listen=address.rpartition("/p2p/")[0])
    swarm.wait_for_status(second_address, lambda status: status["complete"], "the nodes to find each other")
    cli("pull", tmp_path / "pulled", "--initial-peers", second_address)
    assert digests_of(tmp_path / "pulled") == digests_of(trained_run)
