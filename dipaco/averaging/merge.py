"""Rule 4: the one outer update, for the swarm and for `train`.

Both steps are pure functions. They use only single float32 operations in a fixed order, which IEEE 754 defines to
the bit, so every machine gets the same bytes.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from dipaco.averaging.codec import decode, encode
from dipaco.averaging.rules import Rules
from dipaco.averaging.state import State
from dipaco.run.bundle import Bundle, Input, contributions_in
from dipaco.run.messages import Contribution
from dipaco.run.signed import Signed
from dipaco.run.store import Blob

Inputs = Sequence[Input]
Contributions = Sequence[Signed[Contribution]]


def in_merge_order(inputs: Iterable[Input]) -> tuple[Input, ...]:
    """A partial merge stands where its first contribution would."""

    def place(each: Input) -> tuple[int, int, str]:
        first = each.contributions[0] if isinstance(each, Bundle) else each
        return first.body.path, first.body.lane, first.signer

    return tuple(sorted(inputs, key=place))


def tokens_by_path(contributions: Contributions) -> Counter[int]:
    tokens: Counter[int] = Counter()
    for each in contributions:
        tokens[each.body.path] += each.body.tokens
    return tokens


def merge_weights(rules: Rules, inputs: Inputs, crowd_tokens: Mapping[int, int] | None = None) -> list[float]:
    """Trainers of a path share by tokens. Paths share by shard size times the part of a full round that they did.

    A partial merge has only some of a path's trainers, so `crowd_tokens` says what the whole crowd will bring.
    """
    shares = [tokens_by_path(contributions_in(each)) for each in inputs]
    present, expected, full = sum(shares, Counter[int]()), crowd_tokens or {}, rules.config.round_tokens
    divisors = {path: max(full, done, expected.get(path, 0)) for path, done in present.items()}
    # Integers until the one division, so nothing depends on the order of a sum.
    common = math.lcm(*divisors.values())
    worth = {path: rules.shard_tokens[path] * (common // divisor) for path, divisor in divisors.items()}
    says = [sum(worth[path] * tokens for path, tokens in share.items()) for share in shares]
    total = sum(says)
    return [say / total for say in says]


def merge(
    rules: Rules, inputs: Inputs, read: Callable[[Blob], bytes], crowd_tokens: Mapping[int, int] | None = None
) -> bytes:
    """A merged update, or a partial merge's payload: the inputs' weighted mean, encoded like a contribution."""
    encoding = rules.config.outer.payload
    mean = np.zeros(rules.size, np.float32)
    for each, weight in zip(inputs, merge_weights(rules, inputs, crowd_tokens), strict=True):
        change = decode(read(each.body.payload), rules.size, encoding)
        change *= np.float32(weight)
        mean += change
    return encode(mean, encoding)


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
