"""Merges a round's payloads into one update, and applies it. The swarm and `train` both use this.

A merge uses only single float32 operations in a fixed order, which IEEE 754 defines to the bit, so every machine gets
the same bytes. `storage/states.py` runs these functions on stored payloads, also to check other nodes' merges.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from dipaco.averaging.codec import Content, Payload, Vector, pieces
from dipaco.averaging.rules import Rules
from dipaco.averaging.state import State
from dipaco.run.errors import Invalid
from dipaco.run.messages import Bundle, Entry, Input, contributions_in
from dipaco.run.store import Blob

Inputs = Sequence[Input]
HELD_BYTES_PER_VALUE = 2.2  # of the inputs that a merge reads together: eight contributions in 2 bits


def in_merge_order(inputs: Iterable[Input]) -> tuple[Input, ...]:
    """Sort inputs by path, lane and key. A partial merge stands where its first contribution would."""

    def sort_key(each: Input) -> tuple[int, int, str]:
        first = each.contributions[0] if isinstance(each, Bundle) else each
        return first.body.path, first.body.lane, first.signer

    return tuple(sorted(inputs, key=sort_key))


def check_payload(rules: Rules, offered: Input, content: Content) -> Payload:
    """Return an input's payload. Raises `Invalid` unless it has the size and the norm that were signed."""
    payload = Payload(content, rules.size, rules.codec_of(offered))
    if payload.norm() != offered.body.norm:
        raise Invalid("the payload has another norm than its header says")
    return payload


def update_in(rules: Rules, content: Content) -> Payload:
    """Return a merged update, or a partial merge's payload."""
    return Payload(content, rules.size, rules.merge_codec)


def change_in(rules: Rules, offered: Input, payload: bytes) -> Vector:
    check_payload(rules, offered, payload)
    return rules.codec_of(offered).decode(payload, rules.size)


def merge(rules: Rules, inputs: Inputs, coefficients: Sequence[float], read: Callable[[Blob], Content]) -> Content:
    """Return the inputs' weighted sum, encoded: a merged update, or a partial merge's payload.

    A few inputs are summed piece by piece, within the processor's cache. Only more than that need a sum in memory.
    """
    terms, merged = list(zip(inputs, coefficients, strict=True)), Payload.blank(rules.size, rules.merge_codec)
    together = max(1, int(HELD_BYTES_PER_VALUE * rules.size / max(each.body.payload.size for each in inputs)))
    total = np.zeros(rules.size, np.float32) if len(terms) > together else None
    while terms:
        group, terms = terms[:together], terms[together:]
        payloads = [(check_payload(rules, each, read(each.body.payload)), weight) for each, weight in group]
        for piece in pieces(rules.size):
            part = np.zeros(piece.stop - piece.start, np.float32) if total is None else total[piece]
            _add_weighted(part, piece, payloads)
            if not terms:
                merged.write(piece, part)
        del payloads
    return merged.content


def _add_weighted(part: Vector, piece: slice, payloads: Iterable[tuple[Payload, float]]) -> None:
    for payload, weight in payloads:
        change = payload.read(piece)
        change *= np.float32(weight)
        part += change


def check_update(rules: Rules, entry: Entry, update: bytes) -> None:
    """Raise if an update is longer than any weighted sum of its inputs. Their payloads aren't needed."""
    longest = math.fsum(weight * each.body.norm for weight, each in zip(entry.body.weights, entry.inputs, strict=True))
    if update_in(rules, update).norm() > rules.merge_codec.rounding_slack * longest + 1e-30:
        raise Invalid("the update is longer than any merge of its inputs")


def outer_step(rules: Rules, state: State, inputs: Inputs, update: Content, in_place: bool = False) -> State:
    """Apply a merged update with the run's outer optimiser."""
    present = len({each.body.path for each in contributions_in(*inputs)})
    return rules.outer.step(state, update_in(rules, update), present, len(rules.shard_tokens), in_place)
