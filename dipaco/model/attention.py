"""Which kernel computes attention.

Training's sequences are never padded. transformers builds no mask for its kernels, and so doesn't wait for the GPU to
learn whether it needs one.
"""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from dipaco.model.inventory import gpu_of
from dipaco.run.footprint import LONGEST_WRITTEN_OUT


def attention_for(device: torch.device, precision: torch.dtype, longest: int) -> str:
    """On a CPU, the fused kernel's backward pass takes several times as long in bfloat16 as in float32."""
    if device.type == "cuda" and not gpu_of(device).has_flash_attention(precision):
        return "dipaco_ungrouped"
    if device.type != "cpu" or precision == torch.float32:
        return "dipaco_fused"
    return "dipaco_written_out" if longest <= LONGEST_WRITTEN_OUT else "dipaco_float32"


def evaluation_attention_for(device: torch.device) -> str:
    """Evaluation is in float32, for which no card has flash attention."""
    return "dipaco_ungrouped_masked" if device.type == "cuda" else "sdpa"


def keeps_scores(device: torch.device, precision: torch.dtype, longest: int, head_width: int) -> bool:
    """Whether training holds a number for each pair of positions."""
    if device.type == "cuda":
        return not gpu_of(device).fuses_attention(precision, head_width)
    return device.type == "mps" or attention_for(device, precision, longest) == "dipaco_written_out"


def _ungrouped(
    _module: torch.nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *rest: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """Given grouped heads, torch would pass over its memory-efficient kernel for the math kernel."""
    no_groups: Any = None  # transformers reads their number from the module
    return sdpa_attention_forward(no_groups, query, *_for_each_head(query, key, value), *rest, **options)


def _for_each_head(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if (sharers := query.shape[1] // key.shape[1]) > 1:
        return key.repeat_interleave(sharers, 1), value.repeat_interleave(sharers, 1)
    return key, value


def _in_float32(
    module: torch.nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *rest: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    with torch.autocast("cpu", enabled=False):
        return sdpa_attention_forward(module, query.float(), key.float(), value.float(), *rest, **options)


def _written_out(
    _module: torch.nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    key, value = _for_each_head(query, key, value)
    scores = (query @ key.mT).float() * (options.get("scaling") or query.shape[-1] ** -0.5)
    positions = torch.arange(query.shape[2], device=query.device)
    weights = scores.masked_fill(positions[:, None] < positions, -torch.inf).softmax(-1)
    return (weights @ value).transpose(1, 2), None


AttentionInterface.register("dipaco_fused", sdpa_attention_forward)
AttentionInterface.register("dipaco_ungrouped", _ungrouped)
AttentionInterface.register("dipaco_ungrouped_masked", _ungrouped)
AttentionMaskInterface.register("dipaco_ungrouped_masked", sdpa_mask)
AttentionInterface.register("dipaco_float32", _in_float32)
AttentionInterface.register("dipaco_written_out", _written_out)
