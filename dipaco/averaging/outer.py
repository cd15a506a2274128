"""The outer optimiser, which applies a merged update to a module's state.

Its buffers are part of the state, and so of the digest. A step may use only single float32 operations in a fixed order,
which IEEE 754 defines to the bit, so that every machine gets the same bytes.
"""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from dipaco.averaging.codec import Payload, Vector, pieces
from dipaco.averaging.state import State, state_size
from dipaco.run.config import OuterConfig


class OuterOptimiser(Protocol):
    def state_size(self, count: int) -> int:
        """Return the bytes of a module's state after any step. A seed has weights alone."""

    def step(self, state: State, update: Payload, present: int, paths: int, in_place: bool) -> State:
        """Return the next state. The update has the work of `present` of the `paths` through the module.

        `in_place` uses up `state`, even if the update is refused. It is for one that nobody else has seen.
        """


def outer_optimiser(config: OuterConfig) -> OuterOptimiser:
    return Nesterov(config)


@dataclass(frozen=True)
class Nesterov:
    """DiLoCo's outer step: SGD with Nesterov momentum.

    Momentum from a few of a module's paths would drag it their way, so it needs a quorum of them. Without one,
    the step uses none, and the velocity starts again from that update.
    """

    config: OuterConfig

    def state_size(self, count: int) -> int:
        return state_size(count, buffers=1)

    def step(self, state: State, update: Payload, present: int, paths: int, in_place: bool) -> State:
        config, size, before = self.config, len(state.weights), next(iter(state.buffers), None)
        momentum = np.float32(config.momentum if present > config.momentum_quorum * paths else 0)
        rate = np.float32(config.learning_rate * (math.sqrt(present) if config.sqrt_paths else 1))
        weights = state.weights if in_place else np.empty(size, np.float32)
        velocities = before if in_place and before is not None else np.empty(size, np.float32)
        for piece in pieces(size):
            change, velocity = update.read(piece), velocities[piece]
            if before is None:
                velocity[:] = change
            else:
                np.multiply(before[piece], momentum, out=velocity)
                velocity += change
            _flush_to_zero(velocity)
            change += velocity * momentum
            change *= rate
            np.add(state.weights[piece], change, out=weights[piece])
        return State(weights, velocities)


def _flush_to_zero(velocity: Vector) -> None:
    """Zero tiny values before they become subnormal. Multiplying the bits gives +0, with no branch for each value."""
    if (sizes := np.abs(velocity)).min() < 1e-30:
        bits = velocity.view(np.uint32)
        bits *= sizes >= 1e-30
