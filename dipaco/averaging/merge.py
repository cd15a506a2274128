"""Rule 4: the one outer update, for the swarm and for `train`.

Both steps are pure functions. They use only single float32 operations in a fixed order, which IEEE 754 defines to
the bit, so every machine gets the same bytes.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from dipaco.averaging.codec import decode, encode
from dipaco.averaging.rules import Rules
from dipaco.averaging.state import State
from dipaco.run.messages import Contribution
from dipaco.run.signed import Signed
from dipaco.run.store import Blob

Inputs = Sequence[Signed[Contribution]]


def in_merge_order(inputs: Iterable[Signed[Contribution]]) -> tuple[Signed[Contribution], ...]:
    return tuple(sorted(inputs, key=lambda each: (each.body.path, each.body.lane, each.signer)))


def merge_weights(rules: Rules, inputs: Inputs) -> list[float]:
    """Trainers of a path share by tokens. Paths share by shard size times the part of a full round that they did."""
    tokens: Counter[int] = Counter()
    for each in inputs:
        tokens[each.body.path] += each.body.tokens
    # Integers until the one division, so nothing depends on the order of a sum.
    say = {path: rules.shard_tokens[path] * min(done, rules.config.round_tokens) for path, done in tokens.items()}
    total = sum(say.values())
    return [say[each.body.path] * each.body.tokens / (total * tokens[each.body.path]) for each in inputs]


def merge(rules: Rules, inputs: Inputs, read: Callable[[Blob], bytes]) -> bytes:
    """The merged update: the inputs' weighted mean, encoded like a contribution."""
    encoding = rules.config.outer.payload
    mean = np.zeros(rules.size, np.float32)
    for each, weight in zip(inputs, merge_weights(rules, inputs), strict=True):
        change = decode(read(each.body.payload), rules.size, encoding)
        change *= np.float32(weight)
        mean += change
    return encode(mean, encoding)


def outer_step(rules: Rules, state: State, inputs: Inputs, update: bytes) -> State:
    """One Nesterov step. Momentum from a few of the module's paths would drag it their way, so it needs a quorum."""
    outer = rules.config.outer
    present = len({each.body.path for each in inputs})
    momentum = np.float32(outer.momentum if present > outer.momentum_quorum * len(rules.shard_tokens) else 0)
    rate = np.float32(outer.learning_rate * (math.sqrt(present) if outer.sqrt_paths else 1))
    change = decode(update, rules.size, outer.payload)
    velocity = change if state.momentum is None else state.momentum * momentum + change
    velocity = np.where(np.abs(velocity) < 1e-30, np.float32(0), velocity)  # never decays into subnormal numbers
    return State(state.weights + (velocity * momentum + change) * rate, velocity)
