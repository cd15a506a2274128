"""Whose turn it is to close."""

from itertools import pairwise

from dipaco.averaging.group import Group
from dipaco.averaging.merge import in_merge_order
from tests.protocol_world import commit, key
from tests.test_log import EMPTY, offer

KEYS = {each.id: each for each in map(key, range(4))}
GROUP = Group.of(dict.fromkeys(KEYS, True))


def first_ranks(rounds, silent=lambda round: ()):
    """All four contribute to every round, and the first that isn't silent closes it."""
    log, firsts = EMPTY, []
    for round in range(rounds):
        ranked = GROUP.ranked(log)
        firsts.append(ranked[0])
        inputs = in_merge_order(offer(each, sequence=round + 1, base_round=round) for each in KEYS.values())
        closer = next(peer for peer in ranked if peer not in silent(round))
        log = log.extended([commit(log, *inputs, closer=KEYS[closer])])
    assert log.prefix(rounds - 1).extended([log.entries[-1]]).turns == log.turns
    return firsts


def test_every_trainer_gets_turns_and_none_two_in_a_row():
    firsts = first_ranks(60)
    assert all(firsts.count(peer) >= 8 for peer in KEYS)
    assert all(one != other for one, other in pairwise(firsts))


def test_a_silent_key_gets_ever_fewer_turns_and_its_share_again_once_it_closes():
    quiet = min(KEYS)
    firsts = first_ranks(200, lambda round: [quiet] * (round < 100))
    assert firsts[:100].count(quiet) == 3 and firsts[-50:].count(quiet) >= 8
