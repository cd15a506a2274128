"""Nodes and their daemons stop, in real processes. The numbers are those of docs/design/faults.md."""

import math
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from dipaco.run.files import locked
from dipaco.run.keys import short
from tests.support.hooks import beside
from tests.support.processes import LOOPBACK, PATIENCE_SECONDS, wait_until
from tests.support.slow_swarm import (
    MERGED,
    ONE_PATH,
    address_of,
    alive,
    daemon_of,
    entry_of,
    id_of,
    inputs_of,
    logs_of,
    wait_for_merges,
)


@pytest.mark.long
def test_01_the_run_finishes_without_any_bootstrap_node(cli, make_run, slow_swarm, assert_learned, tmp_path):
    swarm, start = slow_swarm, make_run()
    swarm.allow_steps(30)  # a round and a half of ten
    founder, address = swarm.bootstrap(start)
    second, _ = swarm.bootstrap("--initial-peers", address, name="second")
    lost, restarted, *members = (swarm.join(f"peer{number}", address, step_seconds=0) for number in range(4))
    for peer in (lost, restarted, *members):
        peer.wait_for(MERGED)
    for peer in members:
        address_of(peer, known_to=restarted)

    def outlives_both(status):
        volunteers = {peer["id"] for peer in status["peers"] if peer["role"] == "volunteer"}
        return all(len(volunteers.intersection(module["holders"])) >= 2 for module in status["modules"])

    assert not swarm.wait_for_status(address, outlives_both, "two volunteers to hold each module")["complete"]
    files = {file.name for file in (start / "blobs").iterdir()}
    staying = (restarted, *members)
    wait_until(lambda: files <= {file.name for peer in staying for file in peer.home.glob("runs/*/blobs/*")}, "files")
    second.signal(signal.SIGTERM)
    second.finish()
    daemons = [daemon_of(each) for each in (founder, lost, restarted)]
    for each in (founder, lost, restarted):
        each.kill()
    wait_until(lambda: not any(map(alive, daemons)), "the daemons to die with their peers")

    restarted = swarm.join("peer1", address, step_seconds=0)
    newcomer = swarm.join("newcomer", address_of(members[0], known_to=founder), step_seconds=0)
    restarted.wait_for("with the nodes that we met before")
    for peer in (restarted, newcomer):
        peer.wait_for(short(id_of(members[1])))
        peer.wait_for("Now training")
    swarm.allow_steps(math.inf)
    for peer in (*members, restarted, newcomer):
        peer.finish()
        assert "No bootstrap node confirmed the final state" in peer.output

    _, revived = swarm.bootstrap(name="peer1")  # any state folder can serve what it has
    for name in ("peer2", "peer3", "newcomer"):
        swarm.bootstrap("--initial-peers", revived, name=name)
    final = swarm.wait_for_status(revived, lambda status: status["complete"], "the revived nodes to meet")
    assert entry_of(newcomer, final)["tokens_merged"] > 0
    cli("pull", tmp_path / "pulled", "--initial-peers", revived)
    assert_learned(start, tmp_path / "pulled")


def test_01_with_nobody_up_a_newcomer_retries_and_a_member_carries_on(make_run, slow_swarm):
    founder, address = slow_swarm.bootstrap(make_run(*ONE_PATH))
    member = slow_swarm.join("member", address)
    wait_for_merges([member], founder)
    founder.kill()
    newcomer = slow_swarm.join("newcomer", address)
    newcomer.wait_for("Trying again", times=2)
    assert f"Nobody answered at {address.partition('/ticket/')[0]}." in newcomer.output
    member.wait_for("No other node is in sight")
    member.wait_for(MERGED, times=member.output.count(MERGED) + 4)

    founder, _ = slow_swarm.bootstrap(listen=address.rpartition("/p2p/")[0])
    wait_for_merges([member, newcomer], founder)


def test_16_a_restored_key_restores_the_credit_and_serves_one_process(make_run, slow_swarm, tmp_path):
    founder, address = slow_swarm.bootstrap(make_run(*ONE_PATH))
    peer = slow_swarm.join("peer", address)
    key = peer.home / "identity.key"
    peer.wait_for(MERGED, times=4)
    assert f"Made a new key in {key}. Keep a copy" in peer.output

    same_folder = slow_swarm.start(
        "twin", "join", "--initial-peers", address, "--state-dir", peer.home, "--host-maddrs", LOOPBACK
    )
    same_key = slow_swarm.join("elsewhere", address, "--identity-path", key)
    for twin, used, remedy in [(same_folder, peer.home, "--state-dir"), (same_key, key, "--identity-path")]:
        assert twin.popen.wait(PATIENCE_SECONDS) == 1
        (line,) = twin.output.splitlines()
        assert f"Another dipaco-peer process is using {used}." in line and remedy in line
    wait_for_merges([peer], founder)

    peer.signal(signal.SIGINT)
    peer.popen.wait(PATIENCE_SECONDS)
    credit, earned = entry_of(peer, slow_swarm.status(address))["tokens_merged"], logs_of(founder)
    backup = shutil.copy(key, tmp_path / "backup")
    shutil.rmtree(peer.home)
    peer.home.mkdir()
    shutil.copy(backup, key)
    peer = slow_swarm.join("peer", address)
    peer.wait_for(MERGED, times=2)
    final = slow_swarm.wait_for_status(
        address, lambda status: entry_of(peer, status)["tokens_merged"] > credit > 0, "the credit to grow"
    )
    assert len(final["peers"]) == 2 and "Made a new key" not in peer.output and "dropped" not in peer.output
    for module, log in logs_of(founder).items():
        assert {each.id for each in inputs_of(earned[module])} <= {each.id for each in inputs_of(log, peer)}


def test_16_a_second_process_with_a_copy_of_the_key_is_refused(make_run, slow_swarm, tmp_path):
    founder, address = slow_swarm.bootstrap(make_run(*ONE_PATH))
    peer = slow_swarm.join("peer", address)
    wait_for_merges([peer], founder)
    # It takes some heartbeats to notice. As in a real run, those are fewer than a round has.
    key = shutil.copy(peer.home / "identity.key", tmp_path)
    twin = slow_swarm.join("twin", address, "--identity-path", key, step_seconds=10)
    assert twin.popen.wait(PATIENCE_SECONDS) == 1
    assert "with the same key" in twin.output.splitlines()[-1] and "Traceback" not in twin.output
    wait_for_merges([peer], founder)


def test_18_a_node_whose_daemon_dies_starts_another(make_run, slow_swarm):
    founder, address = slow_swarm.bootstrap(make_run(*ONE_PATH))
    peer = slow_swarm.join("peer", address)
    wait_for_merges([peer], founder)
    for deaths in ({peer: 1}, {peer: 2, founder: 1}):  # when both die, only their old addresses can join them
        daemons = list(map(daemon_of, deaths))
        sockets = socket_files(*daemons)
        for daemon in daemons:
            daemon.kill()
        for node, times in deaths.items():
            node.wait_for("was started again", times)
        wait_for_merges([peer], founder)
        assert not any(map(Path.exists, sockets))
    assert "Traceback" not in peer.output + founder.output


def test_21_ctrl_c_says_goodbye_and_leaves_nothing(make_run, swarm):
    founder, address = swarm.bootstrap(make_run(*ONE_PATH))
    peer = swarm.join("peer", address, cold=True)
    wait_for_merges([peer], founder)
    dashboard = swarm.start("dashboard", "dashboard", "--initial-peers", address)
    dashboard.wait_for("loss")
    press_ctrl_c(peer, code=130)
    gone = entry_of(peer, swarm.status(address))  # without a goodbye, its heartbeat would last for nine seconds
    assert not gone["online"] and gone["tokens_merged"] > 0
    press_ctrl_c(dashboard, code=0)
    press_ctrl_c(founder, code=0)


def test_21_ctrl_c_needs_no_answer_from_anyone(make_run, slow_swarm):
    founder, address = slow_swarm.bootstrap(make_run(*ONE_PATH))
    peer = slow_swarm.join("peer", address)
    wait_for_merges([peer], founder)
    slow_swarm.bring_to_rest([peer])  # in a step that never ends
    with founder.asleep():
        press_ctrl_c(peer, code=130)
    founder.kill()
    newcomer = slow_swarm.join("newcomer", address)
    newcomer.wait_for("Trying again")
    press_ctrl_c(newcomer, code=130)


def test_21_ctrl_c_loses_no_step_even_in_the_middle_of_one(make_run, slow_swarm):
    founder, address = slow_swarm.bootstrap(make_run(*ONE_PATH))
    slow_swarm.allow_steps(5)  # a round and two thirds
    peer = slow_swarm.join("peer", address)
    wait_until(beside(peer.home, "still").exists, "its sixth step")
    press_ctrl_c(peer, code=130)
    slow_swarm.allow_steps(0)
    slow_swarm.join("peer", address)
    wait_until(lambda: all(log.head.tokens == 5 * 128 for log in logs_of(founder).values()), "five steps to count")


def press_ctrl_c(process, code):
    family = [psutil.Process(process.popen.pid), daemon_of(process)]
    sockets = socket_files(*family)
    process.signal(signal.SIGINT)
    assert process.popen.wait(PATIENCE_SECONDS) == code
    assert process.output.splitlines()[-1].startswith("Left the swarm." if code else "Stopped.")
    assert "Traceback" not in process.output
    assert not any(map(alive, family)) and not any(map(Path.exists, sockets))
    with pytest.raises(ProcessLookupError):
        os.killpg(process.popen.pid, 0)
    for path in [process.home, *process.home.glob("identity.key")]:
        with locked(path, "It was left locked."):
            pass


def socket_files(*processes):
    files = {Path(each.laddr) for process in processes for each in process.net_connections("unix") if each.laddr}
    assert files
    return files
