"""The arithmetic between a trainer's weights and a module's shared state."""

import numpy as np

from dipaco.averaging.codec import MAX_MAGNITUDE, Codec, Payload, Vector, pieces, within_bounds


class Diverged(Exception):
    """Training gave numbers that can't be sent."""


class Anchor:
    """A trainer's reference point for one module: `weights - anchor + residual` is the work not yet sent.

    It never writes to an array that it keeps or has shown, so those may be shared with other threads.
    """

    def __init__(self, weights: Vector, codec: Codec, residual: Vector | None = None) -> None:
        self._anchor = weights
        self._codec = codec
        self.residual = _zeros(len(weights)) if residual is None else residual  # what rounding has held back

    def pseudo_gradient(self, weights: Vector, rounds: float = 1) -> tuple[bytes, float]:
        """Encode `weights - anchor` with error feedback, move the anchor there, and return the payload and its norm.

        That is DiLoCo's pseudo-gradient with the sign turned, so the outer optimiser adds it.
        The work is that of so many full `rounds`. Under half of one takes only a share of the residual, or it could be
        mostly the last round's noise, and fail others' screening.
        """
        payload, residual = Payload.blank(len(weights), self._codec), np.empty(len(weights), np.float32)
        share = np.float32(min(1, 2 * rounds))
        for piece in pieces(len(weights)):
            with np.errstate(all="ignore"):
                change, fed_back = weights[piece] - self._anchor[piece], self.residual[piece] * share
                change += fed_back
            if not within_bounds(change, MAX_MAGNITUDE / 4):
                raise Diverged
            payload.write(piece, change)
            np.subtract(change, payload.read(piece), out=residual[piece])
            if share < 1:
                residual[piece] += self.residual[piece] - fed_back
        self.residual, self._anchor = residual, weights
        return bytes(payload), payload.norm()

    def apply(self, weights: Vector, state: Vector) -> Vector:
        """Move `weights` in place to the new state with the unsent work on top, and return them.

        With no such work, that is the state to the bit. The trainer waits for this, so it makes no new array.
        """
        with np.errstate(all="ignore"):
            for piece in pieces(len(weights)):
                weights[piece] -= self._anchor[piece]
                weights[piece] += state[piece]
        self._anchor = state
        return weights

    def clear_residual(self) -> None:
        self.residual = _zeros(len(self.residual))


def _zeros(count: int) -> Vector:
    """Return zeros that take no memory until they are written to, unlike those of `zeros_like`."""
    return np.zeros(count, np.float32)
