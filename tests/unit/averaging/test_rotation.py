"""Whose turn it is to close."""

from itertools import pairwise

from dipaco.averaging.group import Group
from dipaco.averaging.merge import in_merge_order
from tests.support.offers import EMPTY, offer
from tests.support.protocol_world import commit, key

KEYS = {each.id: each for each in map(key, range(4))}
GROUP = Group.of(dict.fromkeys(KEYS, True))


def first_ranks(rounds, silent=lambda round: (), idle=()):
    """The first that isn't silent closes a round, with work by all that aren't idle."""
    log, firsts = EMPTY, []
    for round in range(rounds):
        ranked = GROUP.ranked(log)
        firsts.append(ranked[0])
        authors = (each for each in KEYS.values() if each.id not in idle)
        inputs = in_merge_order(offer(each, sequence=round + 1, base_round=round) for each in authors)
        proposer = next(peer for peer in ranked if peer not in silent(round))
        log = log.extended([commit(log, *inputs, proposer=KEYS[proposer])])
    assert log.prefix(rounds - 1).extended([log.entries[-1]]).rotation == log.rotation
    return firsts


def test_every_trainer_gets_turns_and_none_two_in_a_row():
    firsts = first_ranks(60)
    assert all(firsts.count(peer) >= 8 for peer in KEYS)
    assert all(one != other for one, other in pairwise(firsts))


def test_a_silent_key_gets_ever_fewer_turns_and_its_share_again_once_it_closes():
    quiet = min(KEYS)
    firsts = first_ranks(200, lambda round: [quiet] * (round < 100))
    assert firsts[:100].count(quiet) == 3 and firsts[-50:].count(quiet) >= 8


def test_a_key_that_brings_nothing_is_not_waited_for_as_a_closer():
    quiet = min(KEYS)
    assert quiet not in first_ranks(30, lambda round: [quiet], idle=[quiet])[1:]


def test_a_key_that_closes_out_of_turn_doesnt_come_first_for_it():
    pushy = min(KEYS)
    assert pushy not in first_ranks(100, lambda round: KEYS.keys() - {pushy})[1:]
