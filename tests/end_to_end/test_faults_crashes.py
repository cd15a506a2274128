"""SIGKILL at the worst moments, in real processes. The numbers are those of docs/design/faults.md."""

import signal
from functools import partial

import pytest
from safetensors.numpy import load_file

from dipaco.run.folder import RunFolder
from dipaco.run.store import CHUNK_BYTES, Blob, read_chunks
from tests.support import hooks
from tests.support.hooks import arm, beside
from tests.support.processes import digests_of, free_port, run_folder_of, wait_until
from tests.support.slow_swarm import (
    ENDLESS,
    MERGED,
    ONE_PATH,
    STEP_SECONDS,
    address_of,
    id_of,
    inputs_of,
    logs_of,
    outbox_of,
    round_of,
    wait_for_agreement,
    wait_for_merges,
)

WIDE = ("model.experts=[1]", "model.vocabulary=28000", "seed_model.steps=1")  # a state of seven chunks


def strike(process):
    arm(process)
    wait_until(lambda: process.popen.poll() is not None, f"{process.home.name} to reach its fatal step")
    assert process.popen.returncode == -signal.SIGKILL


@pytest.mark.long
def test_03_peers_die_while_they_send_and_while_they_close(cli, make_run, slow_swarm, tmp_path):
    founder, address = slow_swarm.bootstrap(make_run(*ONE_PATH))
    survivors = [slow_swarm.join(f"survivor{number}", address) for number in range(2)]
    faults = [hooks.die_having_saved_its_commit, hooks.die_serving_its_commit, hooks.die_sending_a_contribution]
    victims = [slow_swarm.join(fault.__name__, address, fault=fault) for fault in faults]
    wait_for_merges([*survivors, *victims], founder)
    for victim in victims:
        arm(victim)
    for victim in victims:
        strike(victim)
    wait_for_agreement([founder, *survivors], max(map(round_of, victims)) + 3)
    wait_for_merges(survivors, founder)

    slow_swarm.bring_to_rest(survivors)
    wait_for_agreement([founder, *survivors])
    cli("pull", tmp_path / "pulled", "--initial-peers", address)
    cli("verify", tmp_path / "pulled")
    assert all(digests_of(run_folder_of(node)) == digests_of(tmp_path / "pulled") for node in (founder, *survivors))

    history = logs_of(founder)
    proposer = slow_swarm.join(victims[0].home.name, address)  # with a commit that nobody else has
    proposer.wait_for("switched to a better branch")
    wait_for_agreement([founder, *survivors, proposer])
    assert all(log.fork_round(history[module]) == history[module].round for module, log in logs_of(proposer).items())


def test_06_a_download_outlives_its_donor_and_keeps_its_chunks(make_run, slow_swarm, tmp_path):
    start, journal = RunFolder.open(make_run(*WIDE)), tmp_path / "chunks"
    (state,) = start.manifest.seeds
    chunks = [Blob.of(chunk).id for chunk in read_chunks(start.store.path(state)) if len(chunk) == CHUNK_BYTES]

    def donor(name, *arguments):
        hook = partial(hooks.die_half_way_through_an_upload, tmp_path / name, journal, tmp_path / "joiner")
        return slow_swarm.bootstrap(start.path, *arguments, name=name, prepare=hook)

    first, address = donor("first")
    second, _ = donor("second", "--initial-peers", address)
    address_of(second, known_to=first)
    for each in (first, second):
        arm(each)
    slow_swarm.allow_steps(0)
    joiner = slow_swarm.join("joiner", address)
    joiner.wait_for("Now training")
    (dead,) = (each for each in (first, second) if each.popen.poll() == -signal.SIGKILL)
    sent = [line.split() for line in journal.read_text().splitlines()]
    kept = [chunk for name, chunk in sent if name == dead.home.name]
    from_the_other = {chunk for name, chunk in sent if name != dead.home.name}
    assert len(kept) == 2 and from_the_other == set(chunks) - set(kept)
    assert RunFolder.open(run_folder_of(joiner)).store.get(state) == start.store.get(state)


@pytest.mark.long
def test_12_a_peer_that_is_killed_again_and_again_loses_only_its_unsent_work(make_run, slow_swarm):
    run = make_run(*ONE_PATH)
    founder, address = slow_swarm.bootstrap(run)
    other = slow_swarm.join("other", address)
    faults = [None, hooks.die_sending_a_contribution, hooks.die_before_merging, hooks.die_before_saving_a_log]
    lives = []
    for fault in [*faults, hooks.die_having_saved_its_commit]:
        peer = slow_swarm.join("peer", address, fault=fault)
        wait_for_merges([peer], founder)
        peer.wait_for(MERGED, times=4)
        strike(peer) if fault else peer.kill()
        steps = beside(peer.home, "steps")
        lives.append(([int(line) for line in steps.read_text().split()], outbox_of(peer)))
        steps.unlink()
    peer = slow_swarm.join("peer", address)
    wait_for_merges([peer, other], founder)  # of any one module
    saved = lives[-1][1].items()
    wait_until(lambda: all(logs_of(founder)[module].has_merged(each) for module, each in saved), "the saved work")
    wait_for_agreement([founder, other, peer])

    steps_in_a_round = RunFolder.open(run).config.training.round_seconds / STEP_SECONDS
    for module, log in logs_of(founder).items():
        merged = inputs_of(log, peer)
        assert len({each.body.payload for each in merged}) == len(merged)
        for steps_ms, outbox in lives:
            last = outbox[module]
            sent = sum(ms <= last.body.sequence for ms in steps_ms)
            assert last.id in {each.id for each in merged}
            assert (
                sum(each.body.steps for each in merged if steps_ms[0] <= each.body.sequence <= last.body.sequence)
                == sent
            )
            assert len(steps_ms) - sent <= steps_in_a_round
    checkpoint = load_file(run_folder_of(peer) / "private" / "trainer.safetensors")
    steps_now = len(beside(peer.home, "steps").read_text().split())
    assert checkpoint["steps/1"].min() > steps_now + len(lives), "the optimiser lives on"


@pytest.mark.parametrize(
    "order",
    [("peer1", "peer0", "founder"), pytest.param(("founder", "peer0", "peer1"), marks=pytest.mark.long)],
    ids="-".join,
)
def test_12_after_every_process_is_killed_the_run_resumes_from_any_state_folder(make_run, slow_swarm, order):
    founder, address = slow_swarm.bootstrap(make_run("model.experts=[1,2]", *ENDLESS))
    peers = [slow_swarm.join(f"peer{number}", address) for number in range(2)]
    wait_for_merges(peers, founder)
    wait_until(lambda: min(log.round for log in logs_of(founder).values()) > 8, "a snapshot of each module", pause=0.5)
    for node in (founder, *peers):
        node.signal(signal.SIGKILL)
    for node in (founder, *peers):
        node.kill()
    on_disk = [logs_of(node) for node in (founder, *peers)]
    best = {module: max((logs[module] for logs in on_disk), key=lambda log: log.head.tokens) for module in on_disk[0]}

    # Volunteers come back on new ports, and each node is given only the address of the first that is up.
    nodes, entry = {}, address
    for name in order:
        if name == "founder":
            nodes[name], own = slow_swarm.bootstrap(*(["--initial-peers", entry] if nodes else []))
        else:
            port = free_port()
            nodes[name] = slow_swarm.join(name, entry, listen=port)
            own = f"{port}/p2p/{id_of(nodes[name])}{address[address.index('/ticket/') :]}"
            nodes[name].wait_for("Now training")
        entry = own if len(nodes) == 1 else entry
    peers = [nodes["peer0"], nodes["peer1"]]
    wait_for_merges(peers, nodes["founder"])

    def resumed():
        return all(log.round > best[module].round + 1 for module, log in logs_of(nodes["founder"]).items())

    wait_until(resumed, "new rounds of every module", pause=0.5)
    for module, log in logs_of(nodes["founder"]).items():
        assert log.fork_round(best[module]) >= best[module].round - 1
        assert len({each.body.payload for each in inputs_of(log)}) == len(inputs_of(log))
    assert not slow_swarm.status(entry)["alarms"]
    assert not any("damaged" in node.output for node in nodes.values())
