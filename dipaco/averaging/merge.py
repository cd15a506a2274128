"""Rule 4: the one outer update, for the swarm and for `train`.

Both steps use only single float32 operations in a fixed order, which IEEE 754 defines to
the bit, so every machine gets the same bytes. Besides its result, a merge holds one sum and one input at a time.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from dipaco.averaging.codec import Payload, Vector, decode, encode, pieces
from dipaco.averaging.rules import Rules
from dipaco.averaging.state import State
from dipaco.run.errors import Invalid
from dipaco.run.messages import Bundle, Entry, Input, contributions_in
from dipaco.run.store import Blob

ROUNDING_SLACK = 2.1  # rounding to 4 bits at most doubles a value
Inputs = Sequence[Input]


def in_merge_order(inputs: Iterable[Input]) -> tuple[Input, ...]:
    """A partial merge stands where its first contribution would."""

    def place(each: Input) -> tuple[int, int, str]:
        first = each.contributions[0] if isinstance(each, Bundle) else each
        return first.body.path, first.body.lane, first.signer

    return tuple(sorted(inputs, key=place))


def check_payload(rules: Rules, offered: Input, content: bytes) -> Payload:
    payload = payload_in(rules, content)
    if payload.norm() != offered.body.norm:
        raise Invalid("the payload has another norm than its header says")
    return payload


def payload_in(rules: Rules, content: bytes) -> Payload:
    return Payload(content, rules.size, rules.config.outer.payload)


def change_in(rules: Rules, offered: Input, payload: bytes) -> Vector:
    check_payload(rules, offered, payload)
    return decode(payload, rules.size, rules.config.outer.payload)


def merge(rules: Rules, inputs: Inputs, weights: Sequence[float], read: Callable[[Blob], bytes]) -> bytes:
    """A merged update, or a partial merge's payload: the inputs' weighted sum, encoded like a contribution."""
    total = np.zeros(rules.size, np.float32)
    for each, weight in zip(inputs, weights, strict=True):
        payload = check_payload(rules, each, read(each.body.payload))
        for piece in pieces(rules.size):
            change = payload.read(piece)
            change *= np.float32(weight)
            total[piece] += change
        del payload
    return encode(total, rules.config.outer.payload)


def check_update(rules: Rules, entry: Entry, update: bytes) -> None:
    """What can be said without the inputs' payloads: no weighted sum of them is longer than this."""
    longest = math.fsum(weight * each.body.norm for weight, each in zip(entry.body.weights, entry.inputs, strict=True))
    if payload_in(rules, update).norm() > ROUNDING_SLACK * longest + 1e-30:
        raise Invalid("the update is longer than any merge of its inputs")


def outer_step(rules: Rules, state: State, inputs: Inputs, update: bytes, in_place: bool = False) -> State:
    """One Nesterov step. Momentum from a few of the module's paths would drag it their way, so it needs a quorum.

    `in_place` uses up `state`, even if the update is refused. It is for one that nobody else has seen.
    """
    outer = rules.config.outer
    present = len({each.body.path for each in contributions_in(*inputs)})
    momentum = np.float32(outer.momentum if present > outer.momentum_quorum * len(rules.shard_tokens) else 0)
    rate = np.float32(outer.learning_rate * (math.sqrt(present) if outer.sqrt_paths else 1))
    payload = payload_in(rules, update)
    weights = state.weights if in_place else np.empty(rules.size, np.float32)
    velocities = state.momentum if in_place and state.momentum is not None else np.empty(rules.size, np.float32)
    for piece in pieces(rules.size):
        change, velocity = payload.read(piece), velocities[piece]
        if state.momentum is None:
            velocity[:] = change
        else:
            np.multiply(state.momentum[piece], momentum, out=velocity)
            velocity += change
        _flush(velocity)
        change += velocity * momentum
        change *= rate
        np.add(state.weights[piece], change, out=weights[piece])
    return State(weights, velocities)


def _flush(velocity: Vector) -> None:
    """So that it never decays into subnormal numbers. Multiplying the bits gives +0, with no branch for each value."""
    bits = velocity.view(np.uint32)
    bits *= ~(np.abs(velocity) < 1e-30)
