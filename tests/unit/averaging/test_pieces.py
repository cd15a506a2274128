"""Work in bounded pieces gives the bits of the plain formulas, and takes no more memory than its results."""

import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dipaco.averaging import codec
from dipaco.averaging.anchor import Anchor, Diverged
from dipaco.averaging.codec import BLOCK, CODECS, FLOAT32, FOUR_BIT, Payload, norm_of
from dipaco.averaging.merge import check_payload, merge, outer_step
from dipaco.averaging.state import State
from dipaco.run import store as stores
from dipaco.run.errors import Invalid, Missing
from dipaco.run.store import Blob, Store, blob_id, hash_chunks
from tests.support.protocol_world import contribution, key, rules_with
from tests.support.vectors import noise

COUNT = 7 * BLOCK + 5
HEADER_BYTES = 16


@pytest.fixture(autouse=True, scope="module")
def small_pieces():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(codec, "PIECE", 2 * BLOCK)
        yield


def plain_encode(values):
    blocks = np.pad(values, (0, -len(values) % BLOCK)).reshape(-1, BLOCK)
    largest = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1, keepdims=True), axis=1)
    bits = (np.where(np.abs(largest) < 1e-30, 0, largest) / np.float32(-8)).view(np.uint32) >> 16
    scales = (bits << 16).view(np.float32)
    ratios = np.divide(blocks, scales, out=np.zeros_like(blocks), where=scales != 0)
    codes = (np.clip(np.rint(ratios), -8, 7) + 8).astype(np.uint8)
    return bits.astype("<u2").tobytes() + (codes[:, ::2] | codes[:, 1::2] << 4).tobytes()


def plain_decode(body, count):
    blocks = -(-count // BLOCK)
    scales = (np.frombuffer(body, "<u2", blocks).astype(np.uint32) << 16).view(np.float32)
    packed = np.frombuffer(body, np.uint8, offset=2 * blocks)
    codes = np.stack([packed & 15, packed >> 4], axis=1).reshape(blocks, BLOCK).astype(np.float32) - 8
    return (codes * scales[:, None]).reshape(-1)[:count]


def plain_norm(values):
    unit = math.ldexp(1, math.frexp(np.abs(values).max())[1] - 15)
    return math.sqrt(sum(math.ceil(abs(float(each)) / unit) ** 2 for each in values)) * unit


def awkward(seed, top):
    """Zeros of both signs, ties, and sizes from subnormal up to about 2 ** top."""
    numbers = np.random.default_rng(seed)
    values = np.ldexp(noise(COUNT, seed), top - numbers.choice([0, 0, 1, 3, 20, 160], COUNT))
    values[:BLOCK] = np.ldexp(numbers.integers(-16, 17, BLOCK), top - 4)
    values[BLOCK : 2 * BLOCK] *= 0
    return values


@pytest.mark.parametrize("top", [-150, -140, -116, -114, -112, -100, -10, 0, 12, 14, 17])
def test_the_codec_and_the_norm_give_the_plain_bits(top):
    for seed in range(5):
        values = awkward(seed, top)
        payload = FOUR_BIT.encode(values)
        assert payload[HEADER_BYTES:] == plain_encode(values)
        decoded = FOUR_BIT.decode(payload, COUNT)
        assert decoded.tobytes() == plain_decode(payload[HEADER_BYTES:], COUNT).tobytes()
        assert norm_of(values) == plain_norm(values) == Payload(FLOAT32.encode(values), COUNT, FLOAT32).norm()
        assert Payload(payload, COUNT, FOUR_BIT).norm() == plain_norm(decoded)


@pytest.mark.parametrize("codes", [0x88, 0x98, 0xFF, 0x00])
@pytest.mark.parametrize("block", [0, 7])
def test_the_norm_is_right_when_the_largest_scale_has_only_small_values(block, codes):
    payload = bytearray(FOUR_BIT.encode(noise(COUNT)))
    payload[HEADER_BYTES + 2 * block : HEADER_BYTES + 2 * block + 2] = b"\x80\x40"  # 4.0
    start = HEADER_BYTES + 2 * 8 + block * BLOCK // 2
    payload[start : start + BLOCK // 2] = bytes([codes] * (BLOCK // 2 - 1) + [0 if block == 7 else codes])  # padding
    assert Payload(payload, COUNT, FOUR_BIT).norm() == plain_norm(plain_decode(payload[HEADER_BYTES:], COUNT))


@pytest.mark.parametrize("encoding", CODECS)
@pytest.mark.parametrize("bad", [np.nan, 1e9])
def test_a_bad_value_in_a_later_piece_is_refused(encoding, bad):
    values = noise(COUNT)
    values[3 * BLOCK] = bad
    with np.errstate(invalid="ignore"), pytest.raises(Invalid):
        Payload(CODECS[encoding].encode(values), COUNT, CODECS[encoding]).norm()


def test_a_cut_gives_the_plain_bits_and_changes_nothing_if_it_fails():
    start, residual, weights = noise(COUNT, 0), noise(COUNT, 1), noise(COUNT, 2)
    anchor, change = Anchor(start, FOUR_BIT, residual), weights - start + residual
    with pytest.raises(Diverged):
        anchor.pseudo_gradient(np.append(weights[:-1], np.float32(np.nan)))
    payload, norm = anchor.pseudo_gradient(weights)
    sent = plain_decode(plain_encode(change), COUNT)
    assert (payload[HEADER_BYTES:], norm) == (plain_encode(change), plain_norm(sent))
    assert anchor.residual.tobytes() == (change - sent).tobytes()
    assert np.array_equal(residual, noise(COUNT, 1))


@pytest.mark.parametrize(("encoding", "inputs"), [("2bit", 3), ("2bit", 20), ("4bit", 9)])
def test_a_merge_has_the_same_bits_however_many_inputs_it_holds_at_once(encoding, inputs):
    rules = rules_with(f"outer.payload={encoding}", "model.vocabulary=257")
    made = dict(contribution(rules, key(number), noise(rules.size, number)) for number in range(inputs))
    update = merge(rules, list(made), [0.3] * inputs, {each.body.payload: made[each] for each in made}.get)
    total = sum(rules.codec.decode(payload, rules.size) * np.float32(0.3) for payload in made.values())
    assert update[HEADER_BYTES:] == plain_encode(total)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_merge_and_an_outer_step_give_the_plain_bits(in_place):
    rules = rules_with("outer.payload=4bit", "outer.learning_rate=0.7", "outer.momentum=0.6")
    size, momentum, rate = rules.size, np.float32(0.6), np.float32(0.7)
    made = dict(contribution(rules, key(path), noise(size, path), path=path) for path in range(3))
    update = merge(rules, list(made), [0.3] * 3, {each.body.payload: made[each] for each in made}.get)
    total = sum(plain_decode(payload[HEADER_BYTES:], size) * np.float32(0.3) for payload in made.values())
    assert update[HEADER_BYTES:] == plain_encode(total)
    change, before = FOUR_BIT.decode(update, size), np.ldexp(noise(size, 4), np.arange(size) % 2 * -99)
    velocity = before * momentum + change
    velocity = np.where(np.abs(velocity) < 1e-30, np.float32(0), velocity)
    assert 0 < np.count_nonzero(velocity == 0) < np.count_nonzero(change == 0)
    state = State(noise(size, 5), before)
    stepped = outer_step(rules, state, list(made), update, in_place)
    assert stepped.encode() == State(noise(size, 5) + (velocity * momentum + change) * rate, velocity).encode()
    assert np.array_equal(state.weights, stepped.weights if in_place else noise(size, 5))


def test_no_stage_holds_a_module_that_it_doesnt_need(monkeypatch):
    monkeypatch.setattr(codec, "PIECE", 32 * BLOCK)
    monkeypatch.setattr(stores, "CHUNK_BYTES", 4096)
    rules = rules_with("model.vocabulary=16000")
    weights, (offered, payload) = noise(rules.size), contribution(rules, key(0))
    anchor, state = Anchor(weights, rules.codec), State(weights.copy(), weights.copy())
    update = FOUR_BIT.encode(weights)
    vectors_needed = [
        (1, lambda: anchor.pseudo_gradient(weights)),
        (0, lambda: anchor.apply(state.weights, weights)),
        (0, lambda: check_payload(rules, offered, payload)),
        (0, lambda: merge(rules, [offered] * 4, [0.25] * 4, lambda _: payload)),
        (1, lambda: merge(rules, [offered] * 10, [0.1] * 10, lambda _: payload)),
        (2, lambda: outer_step(rules, state, [offered], update)),
        (0, lambda: outer_step(rules, state, [offered], update, in_place=True)),
        (0, state.digest),
        (0, state.checksum),
    ]
    for needed, stage in vectors_needed:
        tracemalloc.start()
        stage()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert needed <= peak / weights.nbytes < needed + 0.5


@settings(max_examples=60)
@given(st.lists(st.binary(max_size=13), min_size=1, max_size=5).filter(any))
def test_a_blob_has_one_id_however_it_is_divided(parts):
    whole = b"".join(parts)
    expected = blob_id(hash_chunks(whole[start : start + 4] for start in range(0, len(whole), 4)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stores, "CHUNK_BYTES", 4)
        assert Blob.of_parts([memoryview(each) for each in parts]) == Blob(id=expected, size=len(whole))


@pytest.mark.parametrize("state", [State(noise(100)), State(noise(100), noise(100, 1))])
def test_a_state_is_stored_and_read_without_joining_it(tmp_path, state):
    store = Store(tmp_path, discard_damaged=True)
    blob = store.put_parts(state.parts())
    assert blob == state.digest() == Blob.of(state.encode()) and store.get(blob) == state.encode()
    assert State.read(blob, 100, store.read_into).encode() == state.encode()
    with pytest.raises(Invalid):
        State.read(store.put(b"DPCU" + state.encode()[4:]), 100, store.read_into)
    with pytest.raises(Missing, match="missing"):
        State.read(Blob(id=blob.id, size=blob.size + 400), 150 if state.buffers else 100, store.read_into)
    assert store.has(blob), "a peer that misnames a file can't get it discarded"
    for damaged in (state.encode()[:-1], state.encode() + b"x", state.encode()[:-1] + b"x"):
        store.path(blob).write_bytes(damaged)
        with pytest.raises(Missing, match="damaged"):
            State.read(blob, 100, store.read_into)
        assert not store.path(blob).exists()
