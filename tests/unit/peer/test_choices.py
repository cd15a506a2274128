"""Path choice and keeping."""

from collections import Counter
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dipaco.peer.keeper import Spare, duties_of, has_room, items_of, to_release, within_budget
from dipaco.peer.path_choice import PathView, choose_path
from dipaco.run.cells import NODES, Cell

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


def test_a_newcomer_takes_a_path_without_a_trainer_however_little_is_left_of_it():
    assert choose("a", (9000, ("b",)), (ROUND, ())).path == 1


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


def test_a_peer_trains_on_where_it_is_while_the_other_paths_are_out_of_reach():
    finished, unreachable = (0, ()), (1000, (), 0, "nobody has its data")
    assert choose("a", (1000, (), 0, "nobody has its module", 0, True), unreachable).path == 0
    assert choose("a", (ROUND, ("b",), 0, None, 0, True), finished).path is None


def keepers(sizes, budgets, covered=()):
    duties = {peer: duties_of(peer, sizes, budgets, covered) for peer in budgets}
    return {item: {peer for peer in budgets if item in duties[peer]} for item in sizes}


def test_each_item_has_three_copies_and_a_departure_moves_only_its_own():
    sizes, budgets = dict.fromkeys(map(str, range(50)), 1), {f"peer {number}": 100 for number in range(10)}
    before, with_bootstrap = keepers(sizes, budgets), keepers(sizes, budgets, covered=sizes)
    del budgets["peer 0"]
    for item, after in keepers(sizes, budgets).items():
        assert len(before[item]) == len(after) == 3 and len(with_bootstrap[item]) == 2
        assert before[item] - after <= {"peer 0"}


def test_a_peer_without_room_is_passed_over_and_every_item_gets_one_copy_first():
    sizes = dict.fromkeys("abcd", 10)
    assert all(each == {"x", "y", "z"} for each in keepers(sizes, {"small": 9, "x": 40, "y": 40, "z": 40}).values())
    assert sorted(map(len, keepers(sizes, {"x": 20, "y": 20, "z": 10}).values())) == [1, 1, 1, 2]


def test_cells_divide_the_items_so_that_each_has_one_cell():
    sizes, root = dict.fromkeys(map(str, range(200)), 1), Cell(NODES)
    able = root.children[:2]
    shares = [items_of(root, sizes, able), *(items_of(child, sizes, ()) for child in able)]
    assert all(shares) and sorted(item for share in shares for item in share) == sorted(sizes)


@given(st.lists(st.integers(1, 9), max_size=8), st.lists(st.integers(0, 40), max_size=8))
def test_keepers_who_are_said_to_have_room_do_give_each_item_three_copies(sizes, budgets):
    copies = keepers(
        {str(at): size for at, size in enumerate(sizes)}, {str(at): room for at, room in enumerate(budgets)}
    )
    assert not has_room(sizes, budgets) or all(len(each) == 3 for each in copies.values())
    assert has_room(sizes, [*budgets, 72, 72, 72])


def test_a_spare_goes_when_it_is_well_kept_or_the_disk_is_over_budget_but_the_last_copy_never():
    spares = [Spare("module", 5, 3, True), Spare("rare module", 5, 2, True), Spare("file", 5, 3, False)]
    spares.append(Spare("last", 5, 0, False))
    assert to_release(spares, excess_bytes=0) == ["module"]
    assert to_release(spares, excess_bytes=10) == ["file", "module"]
    assert to_release(spares, excess_bytes=99) == ["file", "module", "rare module"]


def test_a_keeper_stays_within_its_budget():
    assert within_budget({"first": 6, "too big": 5, "small": 4, "late": 1}, 10) == ["first", "small"]
