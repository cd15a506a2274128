"""Large groups: partial merges, their bundles, and the tree of cells."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from dipaco.averaging.codec import FLOAT32, norm_of
from dipaco.averaging.log import Log
from dipaco.averaging.merge import in_merge_order, merge
from dipaco.averaging.pool import Pool
from dipaco.averaging.weighing import tokens_by_path
from dipaco.peer.placement import capacity_of
from dipaco.run.cells import NODES
from dipaco.run.errors import Invalid
from dipaco.run.messages import MAX_BUNDLE_CHARACTERS, Partial, open_input, partials_in, sign_bundle
from dipaco.run.store import Blob
from tests.support.protocol_world import MODULE, contribution, key, rules_with
from tests.support.simulator.scenes import SHARED, log_of, recover, wait_for_merges, world_with

RULES = rules_with("outer.payload=float32", "swarm.screening=false", shard_tokens=(1000, 3000, 1000, 1000))
PAYLOADS = {}


def work(number, path=0):
    change = np.random.default_rng(number).standard_normal(RULES.size, np.float32)
    signed, payload = contribution(RULES, key(number), change, path=path, tokens=RULES.config.round_tokens - number)
    PAYLOADS[signed.body.payload] = payload
    return signed


def part(number, inputs, crowd_tokens):
    inputs = in_merge_order(inputs)
    weights = Log(RULES).weigh(inputs, crowd_tokens).weights
    payload = merge(RULES, inputs, weights, PAYLOADS.get)
    PAYLOADS[Blob.of(payload)] = payload
    ids = tuple(each.id for each in inputs)
    norm = norm_of(FLOAT32.decode(payload, RULES.size))
    body = Partial(run=RULES.run, module=MODULE, inputs=ids, weights=weights, payload=Blob.of(payload), norm=norm)
    return sign_bundle(key(number), body, inputs)


def pool_of(*inputs):
    pool = Pool(MODULE, RULES.pool_size)
    for each in inputs:
        pool.add(each, each.signer, ours=False)
        pool.arrived(0, each)
    return pool


def test_a_tree_of_partial_merges_gives_the_flat_merge():
    everyone = [work(number, path) for number, path in enumerate([0, 1, 0, 0, 2, 0, 1])]
    crowds = dict(tokens_by_path({each: each.body.tokens for each in everyone}))
    lower = part(0, everyone[:3], crowds)
    tree = [part(3, [lower, everyone[3]], crowds), part(4, everyone[4:6], crowds), everyone[6]]
    flat, nested = (
        FLOAT32.decode(merge(RULES, inputs, Log(RULES).weigh(inputs).weights, PAYLOADS.get), RULES.size)
        for inputs in (everyone, tree)
    )
    assert np.abs(flat - nested).max() < 1e-5 < np.abs(flat).max()


def test_a_bundle_opens_only_with_exactly_the_inputs_that_it_names():
    first, second, other = map(work, range(3))
    bundle = part(0, [first, second], {})
    assert set(open_input(bundle.text).contributions) == {first, second}
    changed = bundle.text.replace(second.text, other.text), bundle.text.replace(f"\n{second.text}", "")
    for text in (*changed, f"{bundle.text}\n{other.text}"):
        with pytest.raises(Invalid):
            open_input(text)


def test_no_contribution_counts_twice_by_way_of_partial_merges():
    first, second, third, fourth = map(work, range(4))
    larger, overlapping = part(0, [first, second, third], {}), part(3, [third, fourth], {})
    assert pool_of(overlapping, larger, first).inputs == (larger,)
    assert "two are by one author" in str(Log(RULES).refusal(part(1, [larger, overlapping], {})))


def test_a_closer_takes_no_more_text_than_others_will_read():
    parts = (part(number, [work(number), work(number + 1)], {}) for number in (0, 2))
    bulky = [replace(each, text=each.text.ljust(MAX_BUNDLE_CHARACTERS // 2)) for each in parts]
    assert len(pool_of(*bulky).inputs) == 1


def test_a_crowd_settles_into_cells_and_all_its_work_is_merged_through_them():
    with world_with("model.experts=[1]", "swarm.cell_size=2") as world:
        founder, *peers = world.found(20)
        wait_for_merges(world, *peers)
        world.wait(3)
        for topic in (NODES, SHARED):
            members = Counter(machine.node.membership.placement.cell(topic) for machine in world.machines)
            assert max(members.values()) <= capacity_of(topic, world.config)
            assert all(cell.parent in members for cell in members)
        fullest = max(log_of(founder).entries, key=lambda entry: len(entry.contributions))
        assert len(fullest.contributions) >= 18 and len(fullest.inputs) <= 8 and any(partials_in(fullest.inputs))
        assert len(world.status(founder).peers) == 21
        for machine in peers[::3]:
            machine.kill()
        recover(world)
