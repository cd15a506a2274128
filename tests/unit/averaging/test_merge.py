"""The codec, the merge, the outer step and the trainer's anchor."""

import hashlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from dipaco.averaging.anchor import Anchor, Diverged
from dipaco.averaging.codec import BLOCK, CODECS, FLOAT32, FOUR_BIT, PIECE, TWO_BIT, Codec, Payload, norm_of
from dipaco.averaging.merge import merge, outer_step
from dipaco.averaging.state import State
from dipaco.run.errors import Invalid
from dipaco.run.store import Blob
from tests.support.protocol_world import contribution, key, rules_with
from tests.support.vectors import noise

vectors = arrays(np.float32, st.integers(1, 300), elements=st.floats(-1000, 1000, width=32))


class Float16(Codec):
    """A codec that the product doesn't have."""

    name, tag, rounding_slack = "float16", 16, 1.1

    def body_size(self, count):
        return 2 * count

    def write(self, body, piece, values):
        body.view("<f2")[piece] = values

    def read(self, body, piece):
        return body.view("<f2")[piece].astype(np.float32)


@pytest.mark.parametrize("codec", [*CODECS.values(), Float16()], ids=lambda codec: codec.name)
def test_every_codec_keeps_the_contract(codec):
    values = noise(PIECE + 77)
    payload = codec.encode(values)
    decoded = codec.decode(payload, len(values))
    assert len(payload) == codec.size(len(values)) and np.array_equal(values, noise(PIECE + 77))
    assert norm_of(decoded - values) < norm_of(values) and np.abs(decoded).max() <= 4 * np.abs(values).max()
    assert Payload(payload, len(values), codec).norm() == norm_of(decoded) <= codec.rounding_slack * norm_of(values)
    assert all(other.tag != codec.tag for other in CODECS.values() if other is not codec)


def test_another_codec_and_outer_optimiser_need_only_be_in_the_rules():
    class PlainStep:
        def step(self, state, update, present, paths, in_place):
            return State(state.weights + update.read(slice(0, len(state.weights))))

    rules, weights = rules_with(), noise(rules_with().size)
    vars(rules).update(codec=Float16(), outer=PlainStep())
    payload, norm = Anchor(np.zeros_like(weights), rules.codec).pseudo_gradient(weights)
    offered, _ = contribution(rules, key(0), weights, payload=Blob.of(payload), norm=norm)
    update = merge(rules, [offered], [1], lambda blob: payload)
    stepped = outer_step(rules, State(np.ones_like(weights)), [offered], update)
    assert np.array_equal(State.decode(stepped.encode(), rules.size).weights, weights.astype("f2").astype("f4") + 1)


@given(vectors)
def test_four_bits_stay_within_a_step_of_each_value(values):
    payload = FOUR_BIT.encode(values)
    assert len(payload) == FOUR_BIT.size(len(values))
    errors = np.abs(FOUR_BIT.decode(payload, len(values)) - values)
    for start in range(0, len(values), BLOCK):
        assert errors[start : start + BLOCK].max() <= np.abs(values[start : start + BLOCK]).max() * 0.135 + 1e-29


def test_four_bits_are_small_and_close_across_several_pieces():
    values = noise(2_500_000)
    payload = FOUR_BIT.encode(values)
    assert len(payload) / len(values) < 0.54
    assert np.std(FOUR_BIT.decode(payload, len(values)) - values) < 0.1


@given(vectors)
def test_float32_payloads_are_exact(values):
    assert np.array_equal(FLOAT32.decode(FLOAT32.encode(values), len(values)), values)


def test_two_bits_are_small_and_hold_back_only_noise():
    values = noise(100_000)
    payload = TWO_BIT.encode(values)
    held_back = values - TWO_BIT.decode(payload, len(values))
    assert len(payload) / len(values) < 0.27
    assert held_back.var() < 0.135 and abs(held_back @ values) / (values @ values) < 0.002


def test_two_bits_keep_zeros_even_sizes_and_their_own_values():
    for values in np.zeros(300, np.float32), np.sign(noise(300)), TWO_BIT.decode(TWO_BIT.encode(noise(300)), 300):
        assert np.array_equal(TWO_BIT.decode(TWO_BIT.encode(values), 300), values)


@pytest.mark.parametrize(("codec", "count"), [(FOUR_BIT, 128), (TWO_BIT, 256), (TWO_BIT, 130)])
@given(st.binary(min_size=68, max_size=68), st.none() | st.lists(st.integers(0, 0x4A00), min_size=2, max_size=2))
def test_any_bytes_have_the_norm_of_their_finite_values_or_are_refused(codec, count, body, scales):
    content = codec.encode(noise(count))[:16] + (np.uint16(scales).tobytes() + body[4:] if scales else body)
    try:
        values = codec.decode(content, count)
    except Invalid:
        with pytest.raises(Invalid):
            Payload(content, count, codec).norm()
    else:
        assert np.abs(values).max() <= 1e6 and Payload(content, count, codec).norm() == norm_of(values)


@pytest.mark.parametrize(
    "payload",
    [b"", FLOAT32.encode(noise(64))[:-1], FOUR_BIT.encode(noise(64)), FLOAT32.encode(noise(64) * np.nan)],
)
def test_a_malformed_payload_is_refused(payload):
    with pytest.raises(Invalid):
        FLOAT32.decode(payload, 64)


def test_the_merge_is_the_weighted_mean():
    rules = rules_with("outer.payload=float32")
    made = [contribution(rules, key(path), noise(rules.size, path), path=path) for path in (0, 1)]
    payloads = {each.body.payload: payload for each, payload in made}
    merged = FLOAT32.decode(merge(rules, [each for each, _ in made], [0.25, 0.75], payloads.get), rules.size)
    assert np.allclose(merged, 0.25 * noise(rules.size, 0) + 0.75 * noise(rules.size, 1), atol=1e-6)


def step_twice(rules, paths):
    inputs = [contribution(rules, key(path), path=path)[0] for path in range(paths)]
    state = State(np.zeros(rules.size, np.float32))
    for seed in (1, 2):
        state = outer_step(rules, state, inputs, rules.merge_codec.encode(noise(rules.size, seed)))
    return state


@pytest.mark.parametrize(("sqrt_paths", "rate"), [("false", 0.7), ("true", 1.4)])
def test_the_outer_step_is_torchs_nesterov(sqrt_paths, rate):
    import torch

    rules = rules_with(
        "outer.payload=float32", "outer.learning_rate=0.7", "outer.momentum=0.9", f"outer.sqrt_paths={sqrt_paths}"
    )
    weights = torch.zeros(rules.size, requires_grad=True)
    reference = torch.optim.SGD([weights], lr=rate, momentum=0.9, nesterov=True)
    for seed in (1, 2):
        weights.grad = -torch.tensor(noise(rules.size, seed))
        reference.step()
    assert np.allclose(step_twice(rules, paths=4).weights, weights.detach(), atol=1e-5)


def test_there_is_no_momentum_without_a_quorum_of_paths():
    rules = rules_with("outer.payload=float32", "outer.momentum_quorum=0.5")
    plain_sum = noise(rules.size, 1) + noise(rules.size, 2)
    assert np.array_equal(step_twice(rules, paths=2).weights, plain_sum)
    assert not np.allclose(step_twice(rules, paths=3).weights, plain_sum)


def test_the_arithmetic_gives_the_same_bits_on_every_machine_and_release():
    """If this changes, peers on different versions disagree: that needs a new format version."""
    expected = "e2ee5ac2c9de9fb5a81bd2790252459a2308e0c924815015fbd966bd537cddcc"
    assert Blob.of(step_twice(rules_with(), paths=4).encode()).id == expected


def test_a_merge_of_two_bit_payloads_gives_the_same_bits_on_every_machine_and_release():
    rules, payloads = rules_with(), {}
    for number in range(3):
        body = np.frombuffer(hashlib.shake_128(bytes([number])).digest(rules.payload_size - 16), "<u2")
        content = TWO_BIT.encode(noise(rules.size))[:16] + (body & 0x3BFF).astype("<u2").tobytes()
        norm = Payload(content, rules.size, TWO_BIT).norm()
        payloads[contribution(rules, key(number), payload=Blob.of(content), norm=norm)[0]] = content
    update = merge(rules, list(payloads), [0.2, 0.3, 0.5], {Blob.of(each): each for each in payloads.values()}.get)
    state = outer_step(rules, State(np.zeros(rules.size, np.float32)), list(payloads), update)
    assert rules.digest_of(state, 1).id == "2cca82038f8caa40a9ff10d8134b4109ba84ea79019da061b80906a8dca07378"


def test_a_digest_shows_any_change_and_is_the_blobs_id_for_a_snapshot():
    rules, weights, velocity = rules_with(), noise(64), noise(64, 1)
    states = State(weights, velocity), State(velocity, weights), State(weights, weights), State(weights)
    assert len({rules.digest_of(each, 7) for each in states}) == len(states)
    assert rules.digest_of(states[0], 8) == Blob.of(states[0].encode())


@given(vectors, st.randoms())
def test_a_norm_is_never_too_low_and_is_the_same_in_any_order(values, random):
    true = np.linalg.norm(values.astype(float))
    assert true * (1 - 1e-12) <= norm_of(values) <= true * 1.002
    assert norm_of(np.float32(random.sample(list(values), len(values)))) == norm_of(values)


def test_error_feedback_sends_later_what_rounding_held_back():
    anchor, weights, received = Anchor(np.zeros(640, np.float32), FOUR_BIT), 0, 0
    for _ in range(50):
        weights = weights + noise(640)  # the same change each time, so plain rounding would err the same way
        received = received + FOUR_BIT.decode(anchor.pseudo_gradient(weights)[0], 640)
    assert np.abs(received - weights).max() < 0.5


def test_error_feedback_in_two_bits_catches_up_with_a_lone_value_that_keeps_moving():
    anchor, change, held_back = Anchor(np.zeros(128, np.float32), TWO_BIT), np.eye(128, dtype=np.float32)[0], []
    for round in range(1, 201):
        anchor.pseudo_gradient(round * change)
        held_back.append(norm_of(anchor.residual))
    assert max(held_back[100:]) < 1.2 * max(held_back[:100])


def test_a_short_round_after_a_full_one_is_not_mostly_its_rounding_error():
    anchor, short = Anchor(np.zeros(640, np.float32), TWO_BIT), noise(640, 1) / 100
    first, _ = anchor.pseudo_gradient(noise(640))
    second, norm = anchor.pseudo_gradient(noise(640) + short, rounds=0.01)
    assert norm < 2 * norm_of(short)
    received = TWO_BIT.decode(first, 640) + TWO_BIT.decode(second, 640)
    assert np.allclose(received + anchor.residual, noise(640) + short, atol=1e-6)


def test_taking_up_keeps_unsent_work():
    start, work, state = noise(64, 0), noise(64, 1), noise(64, 2)
    assert np.array_equal(Anchor(start, FLOAT32).apply(start.copy(), state), state)
    anchor = Anchor(start, FLOAT32)
    weights = anchor.apply(start + work, state)
    assert np.allclose(FLOAT32.decode(anchor.pseudo_gradient(weights)[0], 64), work, atol=1e-6)


def test_weights_that_are_not_finite_are_never_sent():
    with pytest.raises(Diverged):
        Anchor(noise(64), FOUR_BIT).pseudo_gradient(noise(64) * np.inf)
