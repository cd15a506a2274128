"""Regroups rows of conversations for the network: one conversation a row, beside others of about its length.

Padding is on the right, where a causal model doesn't see it. So conversations stay apart in any family of model, with
no attention mask.
"""

from typing import NamedTuple

import numpy as np
import torch

from dipaco.run.token_marks import STARTS, Marked, are_targets, ids_of

IGNORED = -100  # a target that counts for nothing
# One more pass costs about as much as this many tokens: a CPU reads all weights again, and a GPU waits for launches.
MOST_PADDING_ON_A_CPU, MOST_PADDING_ON_A_GPU = 32, 256


class MicroBatch(NamedTuple):
    inputs: Marked
    targets: Marked  # shaped as the inputs
    rows: list[int]  # that each sequence came from


def regrouped(rows: Marked, most_tokens: int, device: torch.device) -> list[MicroBatch]:
    """Return micro-batches of up to `most_tokens`, or of one sequence, that have each target of the rows once."""
    most_padding = MOST_PADDING_ON_A_CPU if device.type == "cpu" else MOST_PADDING_ON_A_GPU
    groups: list[list[tuple[int, Marked]]] = []
    width = padding = 0
    for number, sequence in sorted(_sequences(rows), key=lambda each: -len(each[1])):
        padding += width - (len(sequence) - 1)
        if not groups or padding > most_padding or (len(groups[-1]) + 1) * width > most_tokens:
            groups.append([])
            width, padding = len(sequence) - 1, 0
        groups[-1].append((number, sequence))
    return list(map(_padded, groups))


def _sequences(rows: Marked) -> list[tuple[int, Marked]]:
    """Return each conversation that has a target, up to its last one, with the number of its row."""
    found = []
    for number, row in enumerate(rows):
        owners, targets = np.cumsum(row & STARTS > 0), 1 + np.flatnonzero(are_targets(row[1:]))
        lasts = targets[np.diff(owners[targets], append=-1) != 0]
        firsts = np.searchsorted(owners, owners[lasts])
        found += [(number, row[first : last + 1]) for first, last in zip(firsts, lasts, strict=True)]
    return found


def _padded(group: list[tuple[int, Marked]]) -> MicroBatch:
    inputs = np.zeros((len(group), len(group[0][1]) - 1), np.int64)
    targets = np.full_like(inputs, IGNORED)
    for row, (_, sequence) in enumerate(group):
        inputs[row, : len(sequence) - 1] = ids_of(sequence[:-1])
        targets[row, : len(sequence) - 1] = np.where(are_targets(sequence[1:]), ids_of(sequence[1:]), IGNORED)
    return MicroBatch(inputs, targets, [number for number, _ in group])
