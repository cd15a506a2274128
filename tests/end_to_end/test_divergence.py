"""A run that gets worse says so and keeps its best milestone. A healthy one, or one with a liar, raises no alarm."""

import json
import math
from random import Random

import numpy as np
import pytest

from dipaco.averaging.log import Log
from dipaco.averaging.rules import Rules
from dipaco.routing.scoring import ScoredDocument, Totals
from dipaco.run.folder import RunFolder
from dipaco.run.phase import Phase
from dipaco.run.policy import Amendment, Policy, Revision
from dipaco.run.signed import sign
from dipaco.storage.divergence import HealthReader
from dipaco.storage.logs import load_logs
from tests.support.processes import run_folder_of, wait_until
from tests.support.protocol_world import MODULE, ORGANISER, commit, contribution, key, small_run, with_added_text

ROUNDS = 40
RUN = ("model.experts=[1,1]", "training.inner_steps=4", "training.tokens_per_path=20480")
RUIN = ("--set", "training.learning_rate=1")


def healths(*trainers, added_at=None):
    """After each round of a run with a milestone every fourth. A trainer gives a round's path and loss, or None."""
    run = small_run(f"training.tokens_per_path={10240 * ROUNDS}", "swarm.screening=false")
    run = sign(ORGANISER, run.body.model_copy(update={"seed_losses": (5.0,) * 4}))
    log, gauge, found = Log(Rules.of(Phase(policy := Policy(run)), MODULE)), HealthReader(), []
    for round in range(ROUNDS - 1):
        if round == added_at:
            revision = Revision(number=1, config=run.body.config, sharding=with_added_text(run.body))
            policy.amend([sign(ORGANISER, Amendment(run=run.id, term=0, revisions=(revision,)))])
            log = Log(Rules.of(Phase(policy), MODULE)).following(log.entries)
        said = {number: each for number, trainer in enumerate(trainers) if (each := trainer(round))}
        common = {"sequence": round + 1, "base_round": round, "tokens": 40960 // len(said)}
        works = [
            contribution(log.rules, key(number), path=path, held_out_loss=loss, **common)[0]
            for number, (path, loss) in said.items()
        ]
        log = log.extended([commit(log, *sorted(works, key=lambda each: (each.body.path, each.signer)))])
        found.append(gauge.read({MODULE: log}))
        assert found[-1] == HealthReader().read({MODULE: log})
    return found


def honest(start, ruined_from=math.inf):
    """It rotates over the paths, which differ in how hard they are."""
    noise = Random(start)

    def say(round):
        path = (start + round // 2) % 4
        return path, 4.6 - 0.04 * round + 0.1 * path + noise.uniform(-0.1, 0.1) + (round >= ruined_from)

    return say


@pytest.mark.parametrize(
    "lie", [lambda round: 40.0, lambda round: 0.0, lambda round: 40.0 * (round > 20)], ids=["high", "low", "both"]
)
@pytest.mark.parametrize("others", [1, 3])
def test_one_liar_raises_no_alarm(lie, others):
    def liar(round):
        return (3 + round // 2) % 4, lie(round)

    assert not any(each.diverged for each in healths(*map(honest, range(others)), liar))


def test_nor_does_one_that_reports_before_the_others():
    assert not any(each.diverged for each in healths(lambda round: (round % 4, 40.0), lambda round: (round % 4, None)))


def test_the_alarm_comes_within_a_few_rounds_and_one_liar_cannot_hide_it():
    found = healths(*(honest(number, ruined_from=21) for number in range(3)), lambda round: ((3 + round // 2) % 4, 0.0))
    assert 21 <= [each.diverged for each in found].index(True) <= 24 and found[28].best == 5


def test_a_run_that_only_comes_back_to_its_seeds_loss_has_not_recovered():
    found = healths(lambda round: (round % 4, 7.0 if round < 8 else 4.98 if round < 20 else 4.5))
    assert found[19].diverged and not found[-1].diverged


def test_a_milestone_that_nobody_measured_is_not_offered_for_the_loss_before_it():
    found = healths(*(lambda round, path=path: (path, 9.0 if round >= 14 else None) for path in range(4)))
    assert found[-1].diverged and found[-1].best == 0


def test_newcomers_notice_what_those_before_them_had_reached():
    def on_path_0(rounds, loss):
        return lambda round: (0, loss) if round in rounds else None

    early, late = on_path_0(range(8), 3.0), on_path_0(range(8, 13), 4.0)
    rest = [lambda round: (1 + round % 3, None)]
    assert healths(early, early, late, late, *rest)[12].diverged


@pytest.mark.parametrize("ruined_from", [math.inf, 6, 29])
def test_added_text_that_is_far_harder_raises_no_alarm_and_hides_none(ruined_from):
    def on(path):
        return lambda round: (path, 4.6 - 0.04 * round + 5 * (round >= 14) + 3 * (round >= ruined_from))

    found = healths(*map(on, range(4)), added_at=14)
    assert all(each.diverged == (round >= ruined_from) for round, each in enumerate(found) if round != 14)
    assert found[-1].best == {math.inf: 9, 6: 1, 29: 7}[ruined_from]


def test_train_says_that_it_diverged_and_the_commands_offer_the_best_milestone(cli, make_run, tmp_path):
    run = make_run(*RUN)
    assert "diverged" not in cli("train", run).err
    assert all(each.inputs[0].body.held_out_loss for each in load_logs(RunFolder.open(run))[MODULE].entries)
    good = json.loads(cli("eval", run, "--json").out)["perplexity"]
    cli("amend", run, "--offline", *RUIN, "--set", "training.tokens_per_path=28672")
    trained = cli("train", run, code=1)
    assert trained.err.count("has diverged") == 2 and "complete" not in trained.out
    status = json.loads(cli("status", run, "--json").out)
    offer = f"--milestone {status['best_milestone']}"
    assert status["diverged"] and "complete" not in cli("status", run).out
    for command in (["eval"], ["generate", "Once"], ["export", "--out", tmp_path / "out"]):
        assert offer in cli(command[0], run, *command[1:]).err
    assert "diverged" in (tmp_path / "out" / "README.md").read_text()
    best = cli("eval", run, "--json", *offer.split())
    assert json.loads(best.out)["perplexity"] < 1.05 * good and "diverged" not in best.err


def test_synchronous_training_is_held_against_the_seed(cli, make_run):
    cli("amend", run := make_run(*RUN), "--offline", *RUIN)
    assert "milestone 0, the starting model" in cli("train", run, "--synchronous", code=1).err
    assert "best at milestone 0" in cli("eval", run, "--early-stop").err


def test_a_swarm_that_diverges_says_so_and_keeps_its_best_milestone_on_no_budget(cli, make_run, swarm, tmp_path):
    cli("train", run := make_run(*RUN))
    longer = ("--set", "training.tokens_per_path=81920")
    cli("amend", run, "--offline", *RUIN, *longer)
    founder, address = swarm.bootstrap(run, "--keep-gb", 0)
    peer = swarm.join("peer", address)
    peer.finish()
    founder.wait_for("The run is over, and has diverged")
    assert "has diverged" in peer.output and "complete" not in peer.output
    status = swarm.status(address)
    assert status["best_milestone"] in (9, 10) and any("diverged" in alarm for alarm in status["alarms"])
    log = load_logs(RunFolder.open(run))[MODULE]
    store, worse = RunFolder.open(run_folder_of(founder)).store, log.blobs_for(log.milestones[4])[-1]
    wait_until(lambda: not store.has(worse), "the milestones that it has no room for to go")
    pulled = cli("pull", tmp_path / "pulled", "--initial-peers", address)
    assert "complete" not in pulled.out and f"--milestone {status['best_milestone']}" in pulled.err
    scores = [cli("eval", each, "--milestone", status["best_milestone"]).out for each in (run, tmp_path / "pulled")]
    assert scores[0] == scores[1]


@pytest.mark.parametrize("nats", [1e5, math.inf, math.nan])
def test_a_ruined_model_gets_a_score(nats):
    totals = Totals(["0"])
    totals.add(ScoredDocument(np.arange(11), np.full(10, nats / 10, np.float32), np.zeros(10, int)), 10)
    score = totals.score()
    assert 1e300 < score.perplexity == score.paths[0].perplexity < math.inf and math.isfinite(score.bits_per_byte)
