"""Packs whole conversations into rows of marked tokens. Nothing in a row attends to what comes before its start."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence

import numpy as np

from dipaco.run.token_marks import NOT_A_TARGET, PADDING, ROUTED, Marked, are_targets, ids_of, is_conversation


def pieces_of(document: Marked, context: int, end: int) -> list[Marked]:
    """Return a document as sequences of up to `context` + 1 tokens, in which each of its targets is a target once."""
    if is_conversation(document):
        pieces = list(_with_answers(document & ~ROUTED, context))
    else:
        tokens = np.append(ids_of(document), end)
        pieces = [tokens[start : start + context + 1].copy() for start in range(0, len(document), context)]
    for piece in pieces:
        piece[0] |= PADDING
    return pieces


def is_cut(document: Marked, context: int) -> bool:
    """Return whether a document is a conversation whose answers end beyond the context."""
    return is_conversation(document) and bool(are_targets(document[context + 1 :]).any())


def _with_answers(conversation: Marked, context: int) -> Iterator[Marked]:
    """Yield the start, if it has a target, and then the other targets with half a context of what precedes them."""
    targets = np.flatnonzero(are_targets(conversation))
    while len(targets):
        start = 0 if targets[0] <= context else targets[0] - context // 2
        ours, targets = np.split(targets, [np.searchsorted(targets, start + context, "right")])
        piece = conversation[start : ours[-1] + 1].copy()
        piece[: ours[0] - start] |= NOT_A_TARGET
        yield piece


def packed(pieces: Sequence[Marked], context: int) -> Marked:
    """Pack pieces into few rows, by best-fit decreasing."""
    rows: list[list[Marked]] = []
    rooms: list[tuple[int, int]] = []  # of each row, with its number
    for piece in sorted(pieces, key=len, reverse=True):
        if (best := bisect_left(rooms, (len(piece), 0))) == len(rooms):
            rooms.append((context + 1, len(rows)))
            rows.append([])
        room, number = rooms.pop(best)
        rows[number].append(piece)
        insort(rooms, (room - len(piece), number))
    return padded([np.concatenate(row) for row in rows], context)


def padded(sequences: Sequence[Marked], context: int) -> Marked:
    rows = np.full((len(sequences), context + 1), PADDING, np.int64)
    for row, sequence in zip(rows, sequences, strict=True):
        row[: len(sequence)] = sequence
    return rows
