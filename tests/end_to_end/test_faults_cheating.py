"""A cheat among real processes, with real models and real probes."""

import pytest

from tests.support import hooks
from tests.support.slow_swarm import entry_of, id_of, inputs_of, logs_of, wait_for_agreement, wait_for_merges

PROBED = ("model.experts=[1,1]", "training.tokens_per_path=1000000000", "training.inner_steps=6")


@pytest.mark.long
def test_a_volunteer_that_flips_its_changes_is_shunned_and_told_and_the_run_verifies(
    cli, make_run, slow_swarm, tmp_path
):
    founder, address = slow_swarm.bootstrap(make_run(*PROBED))
    honest = [slow_swarm.join(f"honest{number}", address) for number in range(3)]
    wait_for_merges(honest, founder)
    cheat = slow_swarm.join("cheat", address, fault=hooks.flip_changes)
    cheat.wait_for("Trainers that refuse this node's work")
    for node in (*honest, founder):
        node.wait_for(f"We shun {id_of(cheat)[-8:]}")
    slow_swarm.wait_for_status(address, lambda now: len(entry_of(cheat, now)["shunned_by"]) == 4, "their heartbeats")
    rounds = {module: log.round for module, log in logs_of(founder).items()}
    wait_for_agreement([founder, *honest], max(rounds.values()) + 3)
    for module, log in logs_of(founder).items():
        assert all(each.body.base_round < rounds[module] for each in inputs_of(log, cheat))
    assert not any(f"We shun {id_of(each)[-8:]}" in node.output for node in (founder, *honest) for each in honest)
    cli("pull", tmp_path / "pulled", "--initial-peers", address)
    cli("verify", tmp_path / "pulled")
