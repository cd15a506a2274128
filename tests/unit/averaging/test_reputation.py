"""Reading probes, a node's opinion of keys, and evidence."""

from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dipaco.averaging.merge import in_merge_order
from dipaco.averaging.misconduct import EquivocationDetector, note_refusal
from dipaco.averaging.probe import SAMPLES, ProbeBaseline, ProbeResult
from dipaco.averaging.refusals import RefusalKind
from dipaco.averaging.reputation import BANNED_FOR_ROUNDS, Reputation
from dipaco.run.errors import Invalid
from dipaco.run.evidence import Evidence
from dipaco.run.signed import sign
from tests.support.logs import work
from tests.support.offers import ALICE, BOB, EMPTY, RULES, offer
from tests.support.protocol_world import ORGANISER, ROUND_SECONDS, commit

WORK = offer().body


def trust_after(verdicts, controls=()):
    """One probe of Alice in each round."""
    reputation = Reputation(BOB.id, RULES.policy, 0)
    for round, verdict in enumerate(verdicts):
        reputation.advance(round * ROUND_SECONDS)
        if controls:
            reputation.note_control(f"own {round}", controls[round])
        reputation.note_probe(ALICE.id, str(round), WORK, verdict)
        if reputation.ban_reason(ALICE.id):
            break
    return reputation


def test_a_probe_reads_the_gain_against_its_own_noise():
    noise = np.resize([1.0, -1.0], SAMPLES[-1])
    readings = [ProbeResult.of(gains, 1) for gains in (noise + 0.5, noise, noise - 0.5, 0 * noise, noise * np.nan)]
    assert [each.verdict(0) for each in readings] == ["helps", "unclear", "harms", "unclear", "harms"]


def test_a_gain_that_is_small_for_the_changes_length_helps_only_if_it_is_beyond_doubt():
    assert [ProbeResult(3, error).verdict(usual_slope=20) for error in (1, 0.5)] == ["unclear", "helps"]
    assert ProbeResult(3, 1).verdict(usual_slope=10) == "helps"


def test_under_half_of_the_usual_gain_clears_no_suspect_unless_it_is_beyond_doubt():
    assert [ProbeResult(*each).is_weak(usual_slope=20) for each in [(8, 3), (12, 5), (8, 1)]] == [True, False, False]


def test_a_failure_counts_as_far_as_it_is_surely_worse_than_the_control():
    controls = [ProbeResult(slope, 4) for slope in (4, 10, 20)]
    assert [ProbeResult(0, 3).blame_beside(each) for each in controls] == [0, 0.5, 1]
    assert ProbeResult.of(np.array([np.nan]), 1).blame_beside(controls[0]) == 1


def test_a_probe_stops_early_only_when_the_verdict_is_plain():
    assert all(ProbeResult(*each).is_enough(usual_slope=20) for each in [(20, 5), (-30, 5), (0, 3)])
    assert not any(ProbeResult(*each).is_enough(usual_slope=20) for each in [(6, 5), (-15, 5), (0, 8), (4, 2)])


def test_others_can_lower_the_usual_slope_only_so_far_and_never_raise_it():
    baseline = ProbeBaseline()
    baseline.note_help("steep", 900)
    assert baseline.slope == 0
    baseline.own.append(ProbeResult(20, 1))
    assert baseline.slope == 20
    for _ in range(9):
        baseline.note_help("flat", 0.1)
    assert baseline.slope == 20, "one key has one voice"
    baseline.note_help("another", 10)
    assert baseline.slope == 10
    for number in range(9):
        baseline.note_help(str(number), 0.1)
    assert baseline.slope == pytest.approx(20 / 3)


def test_repeating_a_rumour_earns_no_more_probes_and_doesnt_drown_another():
    reputation, proven = trust_after(["helps"] * 3), []
    for round in range(10, 30):
        reputation.advance(round * ROUND_SECONDS)
        reputation.hear_report(ALICE.id, "slanderer")
        if round >= 12:
            reputation.hear_report(ALICE.id, "witness")
        proven.append(reputation.is_proven(ALICE.id))
        reputation.note_probe(ALICE.id, str(round), WORK, "helps")
    assert [round for round, each in enumerate(proven, 10) if not each] == [10, 14]


@given(st.permutations(["helps", "unclear"] * 10))
def test_a_key_that_passes_half_of_twenty_probes_is_shunned_whatever_their_order(verdicts):
    assert trust_after(verdicts).ban_reason(ALICE.id)
    assert trust_after(["helps"] * 20 + list(verdicts)).ban_reason(ALICE.id)


def test_one_failure_only_brings_more_probes():
    reputation = trust_after(["helps"] * 5 + ["harms"])
    assert not reputation.ban_reason(ALICE.id) and not reputation.is_proven(ALICE.id)
    assert trust_after(["harms"] + ["helps"] * 6).is_proven(ALICE.id)


@pytest.mark.parametrize("pass_rate", [0.93, 0.5])
def test_a_key_that_does_as_well_as_our_own_changes_is_not_shunned(pass_rate):
    draws = Random(0).choices(["helps", "unclear"], [pass_rate, 1 - pass_rate], k=4000)
    assert not trust_after(["helps"] * 3 + draws[:1997], controls=draws[2000:]).ban_reason(ALICE.id)


@pytest.mark.parametrize(
    ("changes", "banned"),
    [({"module": "level1-expert0"}, False), ({}, True), ({"module": "level1-expert0", "sequence": 10**6}, True)],
)
def test_one_cut_that_fails_in_two_modules_is_one_failure(changes, banned):
    reputation = trust_after(["harms"])
    reputation.advance(ROUND_SECONDS)
    reputation.note_probe(ALICE.id, "second", offer(**changes).body, "harms")
    assert bool(reputation.ban_reason(ALICE.id)) == banned


@pytest.mark.parametrize(("base_round", "blamed"), [(0, False), (1, True)])
def test_the_same_change_again_is_a_replay_unless_it_is_from_the_same_state(base_round, blamed):
    first, reputation = offer(base=EMPTY.head.commit), Reputation(BOB.id, RULES.policy, 0)
    log = EMPTY.extended([commit(EMPTY, first)])
    again = {"sequence": 2, "incarnation": 1, "base_round": base_round, "base": log.commit_at(base_round)}
    second = sign(ALICE, first.body.model_copy(update=again))
    note_refusal(reputation, log, second, log.refusal(second))
    assert log.refusal(second).kind is RefusalKind.COPY and reputation.is_suspect(ALICE.id) == blamed


def test_a_key_cant_pass_off_failures_in_many_rounds_as_one_cut():
    reputation = trust_after(["harms"])
    reputation.advance(3 * ROUND_SECONDS)
    reputation.note_probe(ALICE.id, "second", offer(module="level1-expert0").body, "harms")
    assert reputation.ban_reason(ALICE.id)


def test_a_shunned_key_gets_another_chance():
    reputation = trust_after(["harms", "harms"])
    assert reputation.doubts() == {ALICE.id: "probes"}
    reputation.advance((BANNED_FOR_ROUNDS + 2) * ROUND_SECONDS)
    assert reputation.doubts() == {ALICE.id: "suspect"}


@pytest.mark.parametrize(
    ("one", "other", "deed"),
    [
        (offer(), offer(steps=2), "two contributions under one number"),
        (commit(EMPTY, offer()), commit(EMPTY, offer(BOB)), "two commits on one parent"),
    ],
)
def test_two_messages_for_one_place_are_compact_evidence(one, other, deed):
    (accusation,) = EquivocationDetector(Reputation(BOB.id, RULES.policy, 0)).see([one, one, other])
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
        (offer(), offer(steps=2, incarnation=1)),
        (offer(), commit(EMPTY, offer())),
        (offer(ORGANISER, lane=1), offer(ORGANISER, lane=1, steps=2)),
        (commit(EMPTY, offer()), commit(EMPTY, offer(BOB), incarnation=1)),
        (commit(EMPTY, offer()), commit(EMPTY, offer(), parent="3" * 64)),
        [commit(EMPTY, offer(ORGANISER, lane=lane), proposer=ORGANISER, lock_step=True) for lane in (1, 2)],
    ],
)
def test_what_an_honest_key_may_sign_is_no_evidence(one, other):
    assert EquivocationDetector(Reputation(BOB.id, RULES.policy, 0)).see([one, other]) == []
    with pytest.raises(Invalid):
        Evidence.of_two(one, other).accused(RULES.run)


def test_a_key_that_keeps_claiming_to_have_forgotten_is_shunned_all_the_same():
    reputation = Reputation(BOB.id, RULES.policy, 0)
    assert (
        EquivocationDetector(reputation).see(
            commit(EMPTY, offer(), incarnation=incarnation) for incarnation in range(5)
        )
        == []
    )
    assert reputation.ban_reason(ALICE.id)


@pytest.mark.parametrize(
    ("verdict", "closer", "earlier", "others", "declined"),
    [
        ("unclear", BOB, 0, 7, False),
        ("unclear", BOB, 0, 2, True),
        ("unclear", ALICE, 0, 7, True),
        ("unclear", BOB, 1, 7, True),
        ("harms", BOB, 0, 7, True),
    ],
)
def test_a_light_first_unclear_change_forks_no_other_keys_commit(verdict, closer, earlier, others, declined):
    reputation, offered = Reputation(ORGANISER.id, RULES.policy, 0), work(EMPTY, 1)
    for number, subject in enumerate([*["earlier"] * earlier, offered.id]):
        reputation.advance(number * ROUND_SECONDS)
        reputation.note_probe(ALICE.id, subject, offered.body, verdict)
    inputs = in_merge_order([offered, *(work(EMPTY, 2 + number) for number in range(others))])
    log = EMPTY.extended([commit(EMPTY, *inputs, proposer=closer)])
    assert reputation.objects_to(offered)
    assert bool(reputation.first_objection(log, 0, can_probe=True)) == declined
    assert bool(reputation.first_distrusted(log, 0)) == declined
