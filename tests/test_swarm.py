"""Whole swarms of real processes on loopback."""

import json
import re
import shutil
import signal

import psutil
import pytest

from dipaco.peer.logbook import load_logs
from dipaco.run.folder import RunFolder
from dipaco.run.keys import Key
from tests.processes import digests_of, run, run_folder_of, wait_until

ENDLESS = "training.tokens_per_path=1000000000"
MERGED = "has our"


@pytest.fixture
def status(cli):
    return lambda address: json.loads(cli("status", "--initial-peers", address, "--json").out)


def id_of(process):
    return Key.load(process.home / "identity.key").id


def address_of(process):
    """Of a volunteer, as the founder remembers it."""
    book = next(process.home.parent.glob("founder/runs/*/private/addresses.json"))
    return next(each for each in json.loads(book.read_text())["addresses"] if each.endswith(id_of(process)))


def assert_learned(cli, start, pulled):
    cli("verify", pulled)
    assert json.loads(cli("status", pulled, "--json").out)["complete"]
    before, after = (json.loads(cli("eval", folder, "--json").out)["perplexity"] for folder in (start, pulled))
    assert after < 0.8 * before


def test_four_volunteers_finish_a_run_and_anyone_pulls_it(cli, status, make_run, trained_run, swarm, tmp_path):
    start, pulled = make_run(), tmp_path / "pulled"
    founder, address = swarm.bootstrap(start)
    cli("pull", pulled, "--initial-peers", address)
    assert not digests_of(pulled)
    dashboard = swarm.start("dashboard", "dashboard", "--initial-peers", address)
    peers = [swarm.join(f"peer{number}", address) for number in range(4)]
    for peer in peers:
        peer.finish()
    final = status(address)
    assert final["complete"] and not final["alarms"]
    assert {peer["id"] for peer in final["peers"] if peer["tokens_merged"]} == set(map(id_of, peers))

    cli("pull", pulled, "--initial-peers", address)
    assert digests_of(pulled) == {module["name"]: module["digest"] for module in final["modules"]}
    held = [digests_of(run_folder_of(node)) for node in (founder, *peers)]
    for module, digest in digests_of(pulled).items():
        copies = [digests[module] for digests in held if module in digests]
        assert len(copies) >= 3 and set(copies) == {digest}
    assert_learned(cli, start, pulled)
    assert not digests_of(start), "bootstrap only reads its DIR"
    assert "lacks the shards" in cli("train", pulled, code=1).err

    lost = RunFolder.open(pulled)
    lost.store.path(lost.manifest.router).write_bytes(b"damaged")
    cli("pull", pulled, "--initial-peers", address, "--with-data")
    assert "shards are not here" not in cli("verify", pulled).out
    trained = shutil.copytree(trained_run, tmp_path / "trained")
    assert "never overwritten" in cli("pull", trained, "--initial-peers", address, code=1).err
    assert digests_of(trained) == digests_of(trained_run)
    assert "another run" in cli("pull", make_run(ENDLESS), "--initial-peers", address, code=1).err

    dashboard.wait_for("complete, loss")
    swarm.join("latecomer", address).finish()


def test_the_run_finishes_after_the_founder_and_a_peer_are_killed(cli, status, make_run, swarm, tmp_path):
    start = make_run("training.tokens_per_path=307200")
    founder, address = swarm.bootstrap(start)
    victim, *survivors = (swarm.join(f"peer{number}", address) for number in range(4))
    for peer in (victim, *survivors):
        peer.wait_for(MERGED)
    wait_until(lambda: status(address)["single_copy"] == 0, "the files to spread")
    wait_until(lambda: all(len(each["holders"]) >= 3 for each in status(address)["modules"]), "three holders")
    assert max(path["tokens_merged"] for path in status(address)["paths"]) < 250_000, "too late to be mid-run"
    daemons = [child for each in (founder, victim) for child in psutil.Process(each.popen.pid).children()]
    founder.kill()
    victim.kill()
    wait_until(lambda: not any(map(alive, daemons)), "the daemons to die with their peers")

    newcomer = swarm.join("newcomer", address_of(survivors[0]))
    for peer in (*survivors, newcomer):
        peer.finish()
    _, revived = swarm.bootstrap(name="peer1")  # any state folder can serve what it has
    for name in ("peer2", "peer3", "newcomer"):
        swarm.bootstrap("--initial-peers", revived, name=name)
    wait_until(lambda: status(revived)["complete"], "the revived nodes to meet")
    cli("pull", tmp_path / "pulled", "--initial-peers", revived)
    assert_learned(cli, start, tmp_path / "pulled")


def alive(process):
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def test_one_peer_rotates_over_four_paths(cli, make_run, swarm, tmp_path):
    _, address = swarm.bootstrap(make_run())
    peer = swarm.join("peer", address)
    peer.finish()
    visits = re.findall(r"Now training path (\S+)\.", peer.output)
    assert set(visits) == {"0,0", "0,1", "1,0", "1,1"} and len(visits) > 8
    cli("pull", tmp_path / "pulled", "--initial-peers", address)
    assert_learned(cli, make_run(), tmp_path / "pulled")


def test_six_peers_share_one_path(cli, make_run, swarm, tmp_path):
    start = make_run("model.experts=[1,1]", "training.tokens_per_path=700000")
    _, address = swarm.bootstrap(start)
    peers = [swarm.join(f"peer{number}", address) for number in range(6)]
    for peer in peers:
        peer.finish()
    cli("pull", tmp_path / "pulled", "--initial-peers", address)
    assert_learned(cli, start, tmp_path / "pulled")
    for log in load_logs(RunFolder.open(tmp_path / "pulled")).values():
        assert max(len(entry.inputs) for entry in log.entries) == 6
    assert all(digests_of(run_folder_of(peer)).items() <= digests_of(tmp_path / "pulled").items() for peer in peers)


def test_peers_come_and_go_and_carry_on_from_their_state_folders(cli, status, make_run, swarm):
    founder, address = swarm.bootstrap(make_run("model.experts=[1,2]", ENDLESS))
    stayer, leaver = swarm.join("stayer", address), swarm.join("leaver", address)
    leaver.wait_for(MERGED, times=6)
    assert (
        "Another dipaco-peer process"
        in cli(
            "join",
            "--initial-peers",
            address,
            "--state-dir",
            leaver.home,
            "--host-maddrs",
            "/ip4/127.0.0.1/tcp/0",
            code=1,
        ).err
    )

    (daemon,) = psutil.Process(leaver.popen.pid).children()
    leaver.signal(signal.SIGINT)
    assert leaver.popen.wait() == 130 and "Traceback" not in leaver.output
    assert not alive(daemon)
    (gone,) = (peer for peer in status(address)["peers"] if peer["id"] == id_of(leaver))
    assert not gone["online"] and gone["tokens_merged"] > 0

    (daemon,) = psutil.Process(stayer.popen.pid).children()
    daemon.kill()
    stayer.wait_for("was started again")
    founder.signal(signal.SIGTERM)
    founder.finish()
    stayer.wait_for(MERGED, times=stayer.output.count(MERGED) + 4)

    founder, address = swarm.bootstrap(listen=address.rpartition("/p2p/")[0])
    leaver = swarm.join("leaver", address)

    def together_again():
        peers = {peer["id"]: peer for peer in status(address)["peers"]}
        return peers[id_of(stayer)]["online"] and peers[id_of(leaver)]["tokens_merged"] > gone["tokens_merged"] + 50_000

    wait_until(together_again, "one swarm again")


def test_a_peer_finds_its_swarm_by_remembered_addresses_and_keeps_its_optimiser(make_run, swarm):
    from safetensors.numpy import load_file

    founder, address = swarm.bootstrap(make_run("model.experts=[1,2]", ENDLESS))
    swarm.bootstrap("--initial-peers", address, name="second")
    peer = swarm.join("peer", address)
    peer.wait_for(MERGED, times=20)
    peer.kill()
    founder.kill()

    def optimiser_steps():
        return load_file(run_folder_of(peer) / "private" / "trainer.safetensors")["lm_head.weight/step"]

    before = optimiser_steps()
    swarm.join("peer", address).wait_for("Now training")
    assert wait_until(lambda: optimiser_steps() != before, "a checkpoint") and optimiser_steps() > before >= 100


def test_a_node_repairs_damage_from_another_and_never_passes_the_seed_off_as_trained(
    cli, status, trained_run, swarm, tmp_path
):
    founder, address = swarm.bootstrap(trained_run)
    second, second_address = swarm.bootstrap("--initial-peers", address, name="second")
    wait_until(lambda: digests_of(run_folder_of(second)) == digests_of(trained_run), "the second node's copy")
    wait_until(lambda: status(address)["single_copy"] == 0, "the files to spread")
    folder = RunFolder.open(run_folder_of(second))
    log = load_logs(folder)["level0-expert0"]
    snapshot = log.head_blobs()[0]
    folder.store.remove([snapshot.id])
    wait_until(lambda: folder.store.has(snapshot), "the snapshot to be fetched again")

    founder.kill()
    second.kill()
    (folder.module_folder("level0-expert0") / "commits" / log.commit_at(2)).write_text("damaged")
    second, second_address = swarm.bootstrap("--initial-peers", address, name="second")
    assert "Going on from the state folder" in second.output
    assert list(folder.private.glob(f"damaged/*/blobs/{snapshot.id}"))
    assert "No live node holds level0-expert0" in status(second_address)["alarms"][0]
    assert "no live node holds" in cli("pull", tmp_path / "pulled", "--initial-peers", second_address, code=1).err
    cli("eval", tmp_path / "pulled", code=1)

    swarm.bootstrap(listen=address.rpartition("/p2p/")[0])
    wait_until(lambda: status(second_address)["complete"], "the nodes to find each other")
    cli("pull", tmp_path / "pulled", "--initial-peers", second_address)
    assert digests_of(tmp_path / "pulled") == digests_of(trained_run)


def test_demo_trains_a_swarm_and_shows_the_result(cli, tmp_path):
    output = run("demo", "--config", "tiny", "--set", "training.tokens_per_path=51200", "--out", tmp_path / "out")
    before, after = map(float, re.search(r"perplexity: (\S+) before, (\S+) after", output).groups())
    assert after < 0.8 * before
    assert output.count(">>>") > 3 and "level1-expert1" in output
    cli("verify", tmp_path / "out")
