"""Path choice and keeping."""

from collections import Counter
from random import Random

import pytest

from dipaco.peer.keeping import keepers_of, within_budget
from dipaco.peer.path_choice import PathView, choose_path

ROUND = 100


def choose(me, *paths, stayed=False, seed=0):
    views = [PathView(number, *path) for number, path in enumerate(paths)]
    return choose_path(me, views, stayed, ROUND, Random(seed))


def test_a_crowds_surplus_fills_the_empty_paths_at_once_and_the_first_comer_stays():
    paths = [(1000, ("a", "b", "c", "d")), (1000, ()), (1000, ()), (1000, ())]
    chosen = {peer: choose(peer, *paths).path for peer in "abcd"}
    assert chosen["a"] == 0
    assert sorted(chosen.values()) == [0, 1, 2, 3]


def test_a_lone_peer_moves_to_a_path_that_is_behind_but_only_after_its_least_stay():
    paths = [(800, ("a",)), (700, ()), (1000, ())]
    assert choose("a", *paths).path == 0
    assert choose("a", *paths, stayed=True).path == 2


def test_a_sole_trainer_never_leaves_its_path_for_one_that_has_a_trainer():
    assert choose("a", (100, ("a",)), (9000, ("b",)), stayed=True).path == 0


def test_only_the_last_comer_leaves_a_crowd_for_a_needier_path():
    paths = [(900, ("a", "b", "c")), (900, ("d",))]
    assert [choose(peer, *paths, stayed=True).path for peer in "abc"] == [0, 0, 1]


def test_a_newcomer_leans_toward_paths_that_are_behind_or_that_it_holds():
    draws = Counter(choose("a", (1000, ()), (1000, (), 1.0), (200, ()), seed=seed).path for seed in range(500))
    assert draws[1] > draws[0] > draws[2] > 0


@pytest.mark.parametrize(
    ("paths", "reason"),
    [
        ([(0, ("a",)), (0, ())], "every path has its tokens"),
        ([(0, ("a",)), (ROUND, ("b",))], "others are finishing"),
        ([(1000, (), 0, "nobody has its data")], "nobody has its data"),
    ],
)
def test_an_idle_peer_has_a_reason(paths, reason):
    choice = choose("a", *paths)
    assert choice.path is None and reason in choice.reason


def test_each_item_has_three_copies_and_a_departure_moves_only_its_own():
    peers = [f"peer {number}" for number in range(10)]
    for item in map(str, range(100)):
        before, after = keepers_of(item, peers, False), keepers_of(item, peers[1:], False)
        assert len(before) == len(after) == 3 and len(keepers_of(item, peers, True)) == 2
        assert set(before) - set(after) <= {peers[0]}


def test_a_keeper_stays_within_its_budget():
    assert within_budget({"first": 6, "too big": 5, "small": 4, "late": 1}, 10) == ["first", "small"]
