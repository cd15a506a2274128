"""When compiling pays, and how a function is compiled."""

import math
import os
from collections.abc import Callable
from typing import Any

import platformdirs
import torch
from torch._inductor.runtime.cache_dir_utils import default_cache_dir
from torch.utils._pytree import tree_leaves

from dipaco.model.device import from_environment
from dipaco.model.inventory import gpu_of
from dipaco.run.config import Config

# Compiling saves passes over activations. After so many, it has earned its cost with an empty cache.
ACTIVATIONS_TO_BREAK_EVEN = {"cpu": 2e10, "cuda": 1e12}
SHARE_BEFORE_A_VOLUNTEER_COMPILES = 0.1


def tokens_before_compiling(config: Config, device: torch.device, tokens: int, repeatable: bool) -> float:
    """For a job of so many tokens. A volunteer may leave at any time, and wants to see a first step, so it waits."""
    if (wish := from_environment("DIPACO_COMPILE", ("always", "never"))) is not None:
        return 0 if wish == "always" else math.inf
    break_even = ACTIVATIONS_TO_BREAK_EVEN.get(device.type, math.inf) / config.model.token_activations
    if tokens < break_even or (device.type == "cuda" and not gpu_of(device).has_triton):
        return math.inf
    return 0 if repeatable else SHARE_BEFORE_A_VOLUNTEER_COMPILES * break_even


def for_any_batch(function: Callable[..., Any], dimensions: int) -> Callable[..., Any]:
    """One compilation serves every size of the first `dimensions` of the tensors that it is given."""
    # torch's own place is among the temporary files, which a reboot clears.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(platformdirs.user_cache_path("dipaco") / "compiled")
    # No worker processes, each with its own torch, and no kernel chosen by a timing if that could change a sum.
    options: dict[str, Any] = {"compile_threads": 1, "deterministic": True}
    compiled = torch.compile(function, fullgraph=True, dynamic=False, options=options)

    def call(*arguments: Any, **named: Any) -> Any:
        for tensor in tree_leaves((arguments, named)):
            if isinstance(tensor, torch.Tensor):
                for dimension in range(min(dimensions, tensor.ndim)):
                    torch._dynamo.maybe_mark_dynamic(tensor, dimension)
        return compiled(*arguments, **named)

    return call
