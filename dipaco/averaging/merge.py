"""Rule 4: the one outer update, for the swarm and for `train`.

Both steps are pure functions. They use only single float32 operations in a fixed order, which IEEE 754 defines to
the bit, so every machine gets the same bytes.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from dipaco.averaging.codec import Vector, decode, encode, norm_of
from dipaco.averaging.rules import Rules
from dipaco.averaging.state import State
from dipaco.run.bundle import Bundle, Entry, Input, contributions_in
from dipaco.run.errors import Invalid
from dipaco.run.store import Blob

ROUNDING_SLACK = 2.1  # rounding to 4 bits at most doubles a value
Inputs = Sequence[Input]


def in_merge_order(inputs: Iterable[Input]) -> tuple[Input, ...]:
    """A partial merge stands where its first contribution would."""

    def place(each: Input) -> tuple[int, int, str]:
        first = each.contributions[0] if isinstance(each, Bundle) else each
        return first.body.path, first.body.lane, first.signer

    return tuple(sorted(inputs, key=place))


def change_in(rules: Rules, offered: Input, payload: bytes) -> Vector:
    change = decode(payload, rules.size, rules.config.outer.payload)
    if norm_of(change) != offered.body.norm:
        raise Invalid("the payload has another norm than its header says")
    return change


def merge(rules: Rules, inputs: Inputs, weights: Sequence[float], read: Callable[[Blob], bytes]) -> bytes:
    """A merged update, or a partial merge's payload: the inputs' weighted sum, encoded like a contribution."""
    total = np.zeros(rules.size, np.float32)
    for each, weight in zip(inputs, weights, strict=True):
        change = change_in(rules, each, read(each.body.payload))
        change *= np.float32(weight)
        total += change
    return encode(total, rules.config.outer.payload)


def check_update(rules: Rules, entry: Entry, update: bytes) -> None:
    """What can be said without the inputs' payloads: no weighted sum of them is longer than this."""
    longest = math.fsum(weight * each.body.norm for weight, each in zip(entry.body.weights, entry.inputs, strict=True))
    if norm_of(decode(update, rules.size, rules.config.outer.payload)) > ROUNDING_SLACK * longest + 1e-30:
        raise Invalid("the update is longer than any merge of its inputs")


def outer_step(rules: Rules, state: State, inputs: Inputs, update: bytes) -> State:
    """One Nesterov step. Momentum from a few of the module's paths would drag it their way, so it needs a quorum."""
    outer = rules.config.outer
    present = len({each.body.path for each in contributions_in(*inputs)})
    momentum = np.float32(outer.momentum if present > outer.momentum_quorum * len(rules.shard_tokens) else 0)
    rate = np.float32(outer.learning_rate * (math.sqrt(present) if outer.sqrt_paths else 1))
    change = decode(update, rules.size, outer.payload)
    velocity = change if state.momentum is None else state.momentum * momentum + change
    velocity = np.where(np.abs(velocity) < 1e-30, np.float32(0), velocity)  # never decays into subnormal numbers
    return State(state.weights + (velocity * momentum + change) * rate, velocity)
