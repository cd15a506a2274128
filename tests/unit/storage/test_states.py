"""Which states a node keeps in memory, and that a full cache costs only time."""

import pytest

from dipaco.averaging.actions import Adopt, Merge
from dipaco.run.folder import RunFolder
from dipaco.run.store import Blob
from dipaco.storage import states
from dipaco.storage.logs import load_log
from dipaco.storage.states import BadMerge, StateCache, States
from tests.support.protocol_world import MODULE, commit, contribution, key, seed_state, small_run


def step(name):
    return name, (), Blob.of(b"update"), Blob(id="0" * 64, size=10)


def test_old_states_go_first_then_kept_modules_then_those_trained_longest_ago():
    cache, names = StateCache(30, 2), ["a1", "a2", "b1", "kept1", "c1", "c0", "d1"]

    def after(name, is_head=True):
        cache.put(name[:-1], step(name), name, is_head)
        return [each for each in names if cache.get(step(each))]

    for module in "ab":
        cache.favour(module)
    assert [after(name) for name in names[:3]][-1] == ["a1", "a2", "b1"]
    assert after("kept1") == ["a2", "b1", "kept1"]
    for module in "cd":
        cache.favour(module)
    assert after("c1") == after("c0", is_head=False) == ["a2", "b1", "c1"]
    assert after("d1") == ["b1", "c1", "d1"]


def test_the_path_that_is_trained_stays_whatever_its_size():
    cache, names = StateCache(5, 2), ["a1", "b1", "a2", "kept1", "c1"]
    for name in names:
        if name != "kept1":
            cache.favour(name[:-1])
        cache.put(name[:-1], step(name), name, is_head=True)
    assert [each for each in names if cache.get(step(each))] == ["a2", "c1"]


def next_commit(folder, holder, log, **lie):
    offered, payload = contribution(log.rules, key(0), sequence=log.round + 1, base_round=log.round)
    folder.store.put(payload)
    merged = holder.merge(Merge(log, (offered,), log.weigh([offered])))
    return log.extended([commit(log, offered, **{"update": merged.update, "state": merged.state} | lie)])


def holding(path, monkeypatch, cached_states):
    folder = RunFolder(path, small_run())
    log = load_log(folder, MODULE)
    folder.store.put(seed_state(log.rules.size))
    monkeypatch.setattr(states, "cache_bytes", lambda *_: cached_states * log.rules.state_size)
    return folder, States(folder), log


def test_probing_a_branch_doesnt_vouch_for_a_commit_that_names_an_old_snapshot(tmp_path, monkeypatch):
    folder, holder, log = holding(tmp_path, monkeypatch, 1)
    for _ in range(16):
        log, before = next_commit(folder, holder, log), log
        holder.adopt(Adopt(log, before, merged_here=True))
    branch = next_commit(folder, States(folder), before, state=log.state_at(8))
    holder.at_head(log)
    with pytest.raises(BadMerge, match="digest"):
        holder.at(branch, 16)


@pytest.mark.parametrize("cached_states", [0, 1, 2])
def test_a_merge_changes_no_state_that_others_have(tmp_path, monkeypatch, cached_states):
    folder, holder, log = holding(tmp_path, monkeypatch, cached_states)
    seen = []
    for round in range(10):
        seen.append(holder.at_head(log) if round % 3 == 2 else holder.at(log, round))
        log, before = next_commit(folder, holder, log), log
        holder.adopt(Adopt(log, before))
    assert list(map(log.rules.digest_of, seen, range(10))) == list(map(log.state_at, range(10)))


@pytest.mark.parametrize("cached_states", [0, 1, 2])
def test_any_cache_gives_the_same_states_and_refuses_a_commit_that_names_an_old_snapshot(
    tmp_path, monkeypatch, cached_states
):
    folder, holder, log = holding(tmp_path, monkeypatch, cached_states)
    for _ in range(15):
        log, before = next_commit(folder, holder, log), log
        holder.adopt(Adopt(log, before, merged_here=True))
        for round in (before.round, log.round):
            assert log.rules.digest_of(holder.at(log, round), round) == log.state_at(round)
    with pytest.raises(BadMerge, match="digest"):
        holder.adopt(Adopt(next_commit(folder, holder, log, state=log.state_at(8)), log))
