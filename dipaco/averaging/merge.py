"""Merges a round's payloads into one update, and applies it. The swarm and `train` both use this.

A merge uses only single float32 operations in a fixed order, which IEEE 754 defines to the bit, so every machine gets
the same bytes. Besides its result, it holds one sum and one input at a time. `storage/states.py` runs these functions
on stored payloads, and recomputes other nodes' merges with them.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from dipaco.averaging.codec import Payload, Vector, pieces
from dipaco.averaging.rules import Rules
from dipaco.averaging.state import State
from dipaco.run.errors import Invalid
from dipaco.run.messages import Bundle, Entry, Input, contributions_in
from dipaco.run.store import Blob

Inputs = Sequence[Input]


def in_merge_order(inputs: Iterable[Input]) -> tuple[Input, ...]:
    """Sort inputs by path, lane and key. A partial merge stands where its first contribution would."""

    def sort_key(each: Input) -> tuple[int, int, str]:
        first = each.contributions[0] if isinstance(each, Bundle) else each
        return first.body.path, first.body.lane, first.signer

    return tuple(sorted(inputs, key=sort_key))


def check_payload(rules: Rules, offered: Input, content: bytes) -> Payload:
    """Return an input's payload. Raises `Invalid` unless it has the size and the norm that were signed."""
    payload = payload_in(rules, content)
    if payload.norm() != offered.body.norm:
        raise Invalid("the payload has another norm than its header says")
    return payload


def payload_in(rules: Rules, content: bytes) -> Payload:
    return Payload(content, rules.size, rules.codec)


def change_in(rules: Rules, offered: Input, payload: bytes) -> Vector:
    check_payload(rules, offered, payload)
    return rules.codec.decode(payload, rules.size)


def merge(rules: Rules, inputs: Inputs, coefficients: Sequence[float], read: Callable[[Blob], bytes]) -> bytes:
    """Return the inputs' weighted sum, encoded like a contribution: a merged update, or a partial merge's payload."""
    total = np.zeros(rules.size, np.float32)
    for each, coefficient in zip(inputs, coefficients, strict=True):
        payload = check_payload(rules, each, read(each.body.payload))
        for piece in pieces(rules.size):
            change = payload.read(piece)
            change *= np.float32(coefficient)
            total[piece] += change
        del payload
    return rules.codec.encode(total)


def check_update(rules: Rules, entry: Entry, update: bytes) -> None:
    """Raise if an update is longer than any weighted sum of its inputs. Their payloads aren't needed."""
    longest = math.fsum(weight * each.body.norm for weight, each in zip(entry.body.weights, entry.inputs, strict=True))
    if payload_in(rules, update).norm() > rules.codec.rounding_slack * longest + 1e-30:
        raise Invalid("the update is longer than any merge of its inputs")


def outer_step(rules: Rules, state: State, inputs: Inputs, update: bytes, in_place: bool = False) -> State:
    """Apply a merged update with the run's outer optimiser."""
    present = len({each.body.path for each in contributions_in(*inputs)})
    return rules.outer.step(state, payload_in(rules, update), present, len(rules.shard_tokens), in_place)
