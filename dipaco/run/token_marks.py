"""Marks in the high bits of tokens, with which one array holds conversations and says what to learn from them.

An array without marks is plain text, in which every token but a row's first is a target.
"""

import numpy as np
from numpy.typing import NDArray

from dipaco.run.model_config import ROUTING_TOKENS

NOT_A_TARGET = 1 << 31
STARTS = 1 << 30  # nothing from here on attends to what is before it
ROUTED = 1 << 29  # the router reads it. This mark is never stored
PADDING = STARTS | NOT_A_TARGET
ID_BITS = ROUTED - 1

Marked = NDArray[np.int64]


def ids_of(tokens: Marked) -> Marked:
    return tokens & ID_BITS


def has_marks(tokens: Marked) -> bool:
    return bool(tokens.max(initial=0) > ID_BITS)


def is_conversation(document: Marked) -> bool:
    return bool(len(document) and document[0] & STARTS)


def are_targets(tokens: Marked) -> NDArray[np.bool_]:
    return ~(tokens & (STARTS | NOT_A_TARGET)).astype(np.bool_)


def count_targets(rows: Marked) -> int:
    """Return what a batch's summed loss is divided by. Only a stranger's file could have rows without any target."""
    return max(int(are_targets(rows[:, 1:]).sum()), len(rows))


def opening(document: Marked) -> Marked:
    """Return the ids that the router reads: the user's first words, or else the document's first tokens."""
    routed = document[document & ROUTED > 0]
    return ids_of((routed if len(routed) else document)[:ROUTING_TOKENS])


def readable(document: Marked) -> Marked:
    """Return the ids that a router of whole documents reads. Of a conversation, that is still only the opening."""
    return opening(document) if has_marks(document) else document
