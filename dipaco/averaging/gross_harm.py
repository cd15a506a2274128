"""Reads a loss probe in a run whose volunteers bring their own text. There, a change need only do no gross harm.

Honest work on another language or on code may raise the loss on the public sample, as it shifts which tokens are
likely. But it leaves the model's *use of order*: by how much it predicts a sequence better than the same tokens
shuffled. A change fails if it takes most of that away, or doubles the loss.
"""

import math

import numpy as np
from numpy.typing import NDArray

from dipaco.averaging.probe import CERTAIN_ABOVE, HARMS_BELOW, ProbeResult
from dipaco.run.token_marks import Marked, are_targets

LEAST_ORDER_KEPT = 0.5
MOST_LOSS_FACTOR = 2
HARMLESS_RISE = 1.0  # in nats a token, as the loss on easy answers doubles easily
HARMLESS, HARMFUL = ProbeResult(1, 1e-12), ProbeResult(-math.inf, 1)
"""Readings that count as "helps" and "harms" at any usual slope, so our own changes set no standard for others."""
Losses = NDArray[np.float64]


def with_shuffled_targets(rows: Marked, seed: int) -> Marked:
    """Return the rows with each one's targets in a random order. Prompts and the bounds of conversations stay."""
    generator, shuffled = np.random.default_rng(seed), rows.copy()
    for row, targets in zip(shuffled, are_targets(rows), strict=True):
        row[targets] = generator.permutation(row[targets])
    return shuffled


def does_gross_harm(before: Losses, after: Losses) -> bool:
    """Judge by the losses on either side of a change. Each has a row for some sequences, and one for them shuffled."""
    if not (np.isfinite(before).all() and np.isfinite(after).all()):
        return True
    had, has = before[1] - before[0], after[1] - after[0]
    order, spare = ProbeResult.of(had, 1), ProbeResult.of(has - LEAST_ORDER_KEPT * had, 1)
    loses_order = order.slope > CERTAIN_ABOVE * order.error and spare.slope < HARMS_BELOW * spare.error
    was, now = float(before[0].mean()), float(after[0].mean())
    return loses_order or (now > MOST_LOSS_FACTOR * was > 0 and now > was + HARMLESS_RISE)
