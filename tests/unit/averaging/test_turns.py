"""Rules 1 to 5 at one holder: when it contributes, whom it offers to, when it closes, and whom it tells."""

from dataclasses import replace

import pytest

from dipaco.averaging.actions import Adopt, Announce, Merge, Merged
from dipaco.averaging.contributor import Contributor
from dipaco.averaging.group import Group, Offering
from dipaco.averaging.holder import Holder
from dipaco.averaging.reputation import Reputation
from dipaco.run.store import Blob
from tests.support.logs import ROUND_MS, closed, work
from tests.support.offers import EMPTY, RULES, offer
from tests.support.protocol_world import ROUND_SECONDS, key

KEYS = {each.id: each for each in map(key, range(4))}
GROUP = Group.of(dict.fromkeys(KEYS, True))
RANKS = GROUP.ranked(EMPTY)
TURN = ROUND_SECONDS / 4


def holder_at(rank, authors=(), group=GROUP, log=EMPTY):
    """At time 0 it has an admitted contribution by each of these."""
    holder = Holder(KEYS[RANKS[rank]], log, True, 0, Reputation(RANKS[rank], RULES.policy, 0))
    holder.see_group(group)
    for author in authors:
        holder.offer(offered := offer(KEYS[author]), author)
        holder.proposer.pool.arrived(0, offered)
        holder.proposer.pool.screened(offered, "admitted")
    return holder


def first_merge(holder):
    polled = ((now, action) for now in range(5 * ROUND_SECONDS) for action in holder.poll(now))
    return next(((now, action) for now, action in polled if isinstance(action, Merge)), (None, None))


def test_a_trainer_contributes_after_its_steps_or_a_round_length_and_once_at_a_time():
    contributor, steps = Contributor(KEYS[RANKS[0]], holder_at(0)), RULES.config.training.inner_steps
    assert contributor.due(1, steps) and not contributor.due(1, steps - 1)
    assert contributor.due(ROUND_SECONDS, steps - 1)
    contributor.enqueue(1, offer(KEYS[RANKS[0]]))
    assert not contributor.due(3 * ROUND_SECONDS, 3 * steps)


def test_trainers_rank_before_keepers():
    assert Group.of({peer: peer in RANKS[2:] for peer in RANKS}).ranked(EMPTY) == (*RANKS[2:], *RANKS[:2])


def test_an_offer_goes_to_two_ranks_and_to_one_more_for_each_late_turn():
    offering, times = Offering(key(9).id, RULES), (0, 1, ROUND_SECONDS, ROUND_SECONDS + TURN, ROUND_SECONDS + 2 * TURN)
    receivers = [tuple(each.peer for each in offering.poll(now, offer(key(9)), GROUP, EMPTY)) for now in times]
    assert receivers == [RANKS[:2], (), RANKS[:2], RANKS[:3], RANKS]


@pytest.mark.parametrize("rank", range(3))
def test_each_rank_closes_a_turn_after_the_one_before_when_the_round_is_full_or_late(rank):
    assert first_merge(holder_at(rank, RANKS))[0] == rank * TURN
    assert first_merge(holder_at(rank, RANKS[:3]))[0] == ROUND_SECONDS + (1 + rank) * TURN


def test_a_round_merges_only_what_screening_has_admitted():
    holder = holder_at(0, RANKS[:3])
    holder.offer(unscreened := offer(KEYS[RANKS[3]]), RANKS[3])
    holder.proposer.pool.arrived(0, unscreened)
    now, merge = first_merge(holder)
    assert now == TURN and {each.signer for each in merge.inputs} == set(RANKS[:3])


def test_no_round_waits_for_a_straggler():
    log, slow = EMPTY, key(3).id
    for round in range(1, 7):  # the others take a fifth of a round length for a round, and it a whole one for a step
        last = [work(log, 3, round * ROUND_MS // 5, tokens=RULES.config.step_tokens)] * (round in (1, 6))
        log = closed(log, *(work(log, number, round * ROUND_MS // 5) for number in range(3)), *last)
    assert {peer for peer, _ in holder_at(0, log=log).group.trainers} == KEYS.keys() - {slow}


def test_a_lower_cell_passes_its_work_up_and_closes_the_round_itself_if_nothing_follows():
    cell = replace(Group.of({RANKS[0]: True}, digits="0"), above=Group.of({RANKS[1]: True}))
    holder = holder_at(0, RANKS[:1], cell)
    assert first_merge(holder)[0] == 3 * ROUND_SECONDS and holder.proposer.passed == offer(KEYS[RANKS[0]])


def test_a_proposer_announces_its_commit_once_it_is_saved():
    now, merge = first_merge(holder := holder_at(0, RANKS))
    holder.done(now, merge, Merged(Blob(id="1" * 64, size=RULES.update_size), Blob(id="2" * 64, size=RULES.state_size)))
    (adopt,) = holder.poll(now)
    assert isinstance(adopt, Adopt)
    holder.done(now, adopt, [])
    assert set(holder.poll(now)) == {Announce(peer, adopt.log.head) for peer in RANKS[1:]}
