"""Reading probes, a node's opinion of keys, and evidence."""

from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dipaco.averaging.probe import FIRST_SAMPLE, FULL_SAMPLE, verdict_of
from dipaco.averaging.trust import SHUNNED_FOR_ROUNDS, Trust
from dipaco.averaging.witness import Witness
from dipaco.peer.probe_budget import MOST_NEEDED_AT_ONCE, ProbeBudget
from dipaco.run.errors import Invalid
from dipaco.run.evidence import Evidence
from tests.protocol_world import ORGANISER, ROUND_SECONDS, commit
from tests.test_log import ALICE, BOB, EMPTY, RULES, offer


def trust_after(verdicts, controls=()):
    """One probe of Alice in each round."""
    trust = Trust(BOB.id, RULES.charter, 0)
    for round, verdict in enumerate(verdicts):
        trust.advance(round * ROUND_SECONDS)
        if controls:
            trust.note_control(f"own {round}", controls[round])
        trust.note_probe(ALICE.id, str(round), verdict)
        if trust.reason_to_shun(ALICE.id):
            break
    return trust


def test_a_probe_reads_the_gain_against_its_own_noise():
    noise = np.resize([1.0, -1.0], FULL_SAMPLE)
    verdicts = [verdict_of(gains) for gains in (noise + 0.5, noise, noise - 0.5, 0 * noise, noise * np.nan)]
    assert verdicts == ["helps", "unclear", "harms", "unclear", "harms"]


@given(st.permutations(["helps", "unclear"] * 10))
def test_a_key_that_passes_half_of_twenty_probes_is_shunned_whatever_their_order(verdicts):
    assert trust_after(verdicts).reason_to_shun(ALICE.id)
    assert trust_after(["helps"] * 20 + list(verdicts)).reason_to_shun(ALICE.id)


def test_one_failure_only_brings_more_probes():
    trust = trust_after(["helps"] * 5 + ["harms"])
    assert not trust.reason_to_shun(ALICE.id) and not trust.is_proven(ALICE.id)
    assert trust_after(["harms"] + ["helps"] * 6).is_proven(ALICE.id)


@pytest.mark.parametrize("pass_rate", [0.93, 0.5])
def test_a_key_that_does_as_well_as_our_own_changes_is_not_shunned(pass_rate):
    draws = Random(0).choices(["helps", "unclear"], [pass_rate, 1 - pass_rate], k=4000)
    assert not trust_after(["helps"] * 3 + draws[:1997], controls=draws[2000:]).reason_to_shun(ALICE.id)


def test_a_shunned_key_gets_another_chance():
    trust = trust_after(["harms", "harms"])
    assert trust.doubts() == {ALICE.id: "probes"}
    trust.advance((SHUNNED_FOR_ROUNDS + 2) * ROUND_SECONDS)
    assert trust.doubts() == {ALICE.id: "suspect"}


def test_samples_stay_within_their_share_and_a_flood_of_new_keys_has_a_limit():
    budget, batch, probed = ProbeBudget(RULES.config, lambda: 0, Random(0)), RULES.config.training.batch_size, 0
    assert sum(budget.allows(needed=True) for _ in range(1000)) == MOST_NEEDED_AT_ONCE
    for _ in range(10_000):
        budget.count_step()
        probed += budget.allows(needed=False)
    assert 0.02 < probed * 2 * FIRST_SAMPLE / (3 * batch) / 10_000 < 0.03


@pytest.mark.parametrize(
    ("one", "other", "deed"),
    [
        (offer(), offer(steps=2), "two contributions under one number"),
        (commit(EMPTY, offer()), commit(EMPTY, offer(BOB)), "two commits on one parent"),
    ],
)
def test_two_messages_for_one_place_are_compact_evidence(one, other, deed):
    (accusation,) = Witness(Trust(BOB.id, RULES.charter, 0)).see([one, one, other])
    assert Evidence.parse(accusation.evidence.encode()).accused(RULES.run) == (ALICE.id, f"signed {deed}")
    assert len(accusation.evidence.encode()) < 2000
    with pytest.raises(Invalid, match="another run"):
        accusation.evidence.accused("0" * 64)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (offer(), offer()),
        (offer(), offer(sequence=2)),
        (offer(), offer(BOB)),
        (offer(), offer(module="level1-expert0")),
        (offer(), offer(steps=2, life=1)),
        (offer(), commit(EMPTY, offer())),
        (offer(ORGANISER, lane=1), offer(ORGANISER, lane=1, steps=2)),
        (commit(EMPTY, offer()), commit(EMPTY, offer(BOB), life=1)),
        (commit(EMPTY, offer()), commit(EMPTY, offer(), parent="3" * 64)),
        [commit(EMPTY, offer(ORGANISER, lane=lane), closer=ORGANISER, lock_step=True) for lane in (1, 2)],
    ],
)
def test_what_an_honest_key_may_sign_is_no_evidence(one, other):
    assert Witness(Trust(BOB.id, RULES.charter, 0)).see([one, other]) == []
    with pytest.raises(Invalid):
        Evidence.of_two(one, other).accused(RULES.run)


def test_a_key_that_keeps_claiming_to_have_forgotten_is_shunned_all_the_same():
    trust = Trust(BOB.id, RULES.charter, 0)
    assert Witness(trust).see(commit(EMPTY, offer(), life=life) for life in range(5)) == []
    assert trust.reason_to_shun(ALICE.id)
