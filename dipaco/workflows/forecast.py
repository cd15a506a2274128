"""Estimates whether a run fits its volunteers' cards and how long it takes, from its settings alone."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from dipaco.averaging.rules import Rules
from dipaco.peer.resources import TrafficEstimate
from dipaco.run.base_model import Bits
from dipaco.run.config import Config
from dipaco.run.footprint import (
    DRIVER_BYTES,
    USABLE,
    Fit,
    Kernels,
    fits_on_gpu,
    flops_per_token,
    least_step_bytes,
    most_bits,
)
from dipaco.run.phase import Phase
from dipaco.run.policy import Policy

UNPACKING_COST = 1.2  # of a quantised base, against one in 16 bits
LAUNCH_SECONDS = 0.002  # for a block's kernels in one pass, however small they are
DOWNLOAD_PER_UPLOAD = 5
_KERNELS = Kernels(mixed=True)


@dataclass(frozen=True)
class Crowd:
    """Volunteers with equal machines, who never leave."""

    volunteers: int
    gpu_bytes: float
    flops: float  # that a card sustains while it trains
    upload_mbit: float


@dataclass(frozen=True)
class Forecast:
    fits: bool
    bits: Bits  # of a base
    fit: Fit
    tokens_per_second: float  # of one volunteer
    seconds: float
    useful_volunteers: float  # more finish no sooner

    @classmethod
    def of(cls, policy: Policy, crowd: Crowd) -> "Forecast":
        """Choose as `join` does on such a card. If the run doesn't fit, the time is on a card that just holds it."""
        manifest = policy.manifests[-1]
        config, traffic = manifest.config, TrafficEstimate.of(manifest)
        allowed, needed = crowd.gpu_bytes - DRIVER_BYTES, partial(least_step_bytes, config, _KERNELS)
        bits = most_bits(needed, USABLE * allowed) if config.model.base else 16
        fit = fits_on_gpu(config, _KERNELS, USABLE * allowed, bits)[0]
        speed = _tokens_per_second(config, bits, fit, crowd.flops)
        sending = 8e-6 * traffic.round_bytes / crowd.upload_mbit  # training goes on meanwhile
        a_round = max(sending, min(config.round_tokens / speed, config.training.round_seconds))
        seconds, useful = 8e-6 * traffic.first_download_bytes / (DOWNLOAD_PER_UPLOAD * crowd.upload_mbit), 1.0
        for paths, (start, end) in zip(config.path_counts, pairwise((0, *config.growth.at, 1)), strict=True):
            phase = Phase(policy, paths)
            most = Rules.of(phase, phase.topology.paths[0].modules[0]).useful_tokens / a_round  # on a path, a second
            seconds += (end - start) * phase.target / min(most, crowd.volunteers * speed / paths)
            useful = max(useful, paths * most / speed)
        return cls(needed(bits) <= allowed, bits, fit, speed, seconds, useful)


def _tokens_per_second(config: Config, bits: Bits, fit: Fit, flops: float) -> float:
    arithmetic = flops_per_token(config, fit.recompute) / flops * (1 if bits == 16 else UNPACKING_COST)
    return 1 / max(arithmetic, LAUNCH_SECONDS * config.model.blocks / fit.tokens)
