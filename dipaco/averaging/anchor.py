"""Rules 1 and 6: the arithmetic between a trainer's weights and a module's shared state."""

import numpy as np

from dipaco.averaging.codec import MAX_MAGNITUDE, Encoding, Vector, decode, encode, norm_of, within_bounds


class Diverged(Exception):
    """Training gave numbers that can't be sent."""


class Anchor:
    """`weights - anchor` is always the work that has not been sent yet."""

    def __init__(self, weights: Vector, encoding: Encoding, residual: Vector | None = None) -> None:
        self._anchor = weights
        self._encoding: Encoding = encoding
        self.residual = np.zeros_like(weights) if residual is None else residual  # what rounding has held back

    def cut(self, weights: Vector) -> tuple[bytes, float]:
        """The payload for the unsent work, and its norm."""
        with np.errstate(all="ignore"):
            change = weights - self._anchor + self.residual
        if not within_bounds(change, MAX_MAGNITUDE / 2):
            raise Diverged
        payload = encode(change, self._encoding)
        sent = decode(payload, len(change), self._encoding)
        self.residual, self._anchor = change - sent, weights
        return payload, norm_of(sent)

    def take_up(self, weights: Vector, state: Vector) -> Vector:
        """The new state with the unsent work on top. With none, that is the state to the bit."""
        with np.errstate(all="ignore"):
            moved = (weights - self._anchor) + state
        self._anchor = state
        return moved

    def clear_residual(self) -> None:
        self.residual = np.zeros_like(self.residual)
