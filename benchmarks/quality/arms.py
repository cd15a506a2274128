"""The ways to spend the peers' compute, each as settings of an ordinary run."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Arm:
    title: str
    shape: tuple[str, ...]  # settings that `init` needs
    training: tuple[str, ...] = ()
    has_outer_step: bool = True
    synchronous: bool = False


def arms_for(peers, config):
    """In the order in which they are run: those that the project's claims rest on come first."""
    tokens, warmup, side = config.training.tokens_per_path, config.training.warmup_steps, math.isqrt(peers)
    one, grid = ("model.experts=[1]",), (f"model.experts=[{side},{side}]",)
    plain = ("outer.momentum=0", "outer.learning_rate=1", "outer.payload=float32")
    longer = f"training.tokens_per_path={peers * tokens}"
    crowd = (longer, f"training.trainers_per_path={peers}", f"training.warmup_steps={peers * warmup}")
    crowd += ("training.least_rounds=1",)  # or it would train more tokens than the other arms
    return {
        "dense": Arm("Dense, equal steps", one, plain, has_outer_step=False),
        "dipaco": Arm("DiPaCo", grid),
        "diloco": Arm("DiLoCo", one, crowd),
        "late": Arm("DiPaCo, split at 80%", grid, ("growth.at=[0.8]",)),
        "synchronous": Arm("DiPaCo, synchronous", grid, has_outer_step=False, synchronous=True),
        "dense-long": Arm("Dense, equal tokens", one, (*plain, longer), has_outer_step=False),
        "flat": Arm("Flat mixture", (f"model.experts=[{peers}]",)),
        "random": Arm("DiPaCo on random shards", (*grid, "router.kind=random")),
    }
